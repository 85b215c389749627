from statistics import median


def row(work, seconds, baseline, baseline_seconds):
    ours, theirs = median(seconds), median(baseline_seconds)
    return f"| {work} | {ours * 1e3:.1f} ms | {baseline} | {theirs * 1e3:.1f} ms | {ours / theirs:.3g} |"
