"""`make bench`: each measurement beside its baseline, from one run."""

import platform
import sys
from importlib.metadata import version

from benchmarks import app, arrays, capture, startup

GROUPS = {"startup": startup, "app": app, "arrays": arrays, "capture": capture}

print(
    f"Python {platform.python_version()}, jax {version('jax')}, Textual {version('textual')},"
    f" {platform.machine()}\n"
)
print("| Work | Median | Baseline | Median | Ratio |\n|---|---|---|---|---|")
for name in sys.argv[1:] or GROUPS:
    for row in GROUPS[name].measure():
        print(row, flush=True)
