import sys
import tempfile
from pathlib import Path

from tests.differential.compare import MODES, Trial

failures = 0
for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(seed, Path(folder))
        found = [f"{mode}: {fault}" for mode in MODES for fault in trial.faults(mode)]
    failures += len(found)
    print(f"seed {seed}: {len(found)} faults, {dict(trial.steps)}", *found, sep="\n", flush=True)
sys.exit(bool(failures))
