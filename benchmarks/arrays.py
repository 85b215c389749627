"""Exact statistics and histograms of a large array."""

import tracemalloc

import numpy as np

from benchmarks.table import row, seconds
from jaxtui.inspection.numerics.stats import summarize


def measure():
    array = np.random.default_rng(0).standard_normal(100_000_000, np.float32)
    runs = [(seconds(lambda: summarize(array)), seconds(lambda: _plain(array))) for _ in range(3)]
    tracemalloc.start()
    summarize(array)
    extra = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    ours, theirs = zip(*runs, strict=True)
    yield row(f"statistics of 100 M float32, in {extra:.0f} MiB", ours, "plain NumPy", theirs)


def _plain(x):
    counts = np.isnan(x).sum(), np.isinf(x).sum(), (x == 0).sum()
    return counts, x.min(), x.max(), x.mean(), x.std(), np.histogram(x, 256)
