from statistics import median


def row(work, seconds, baseline, baseline_seconds):
    ours, theirs = median(seconds), median(baseline_seconds)
    cells = [
        work,
        f"{ours * 1e3:.1f} ms",
        baseline,
        f"{theirs * 1e3:.1f} ms",
        f"{ours / theirs:.3g}",
    ]
    return f"| {' | '.join(cells)} |"
