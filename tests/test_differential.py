"""A short run of the differential test. `python -m tests.differential` makes a long one."""

import pytest

from tests.differential.compare import MODES, Trial


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, 1])
def test_generated_programs_run_as_they_do_without_jaxtui(seed, tmp_path):
    trial = Trial(seed, tmp_path)
    assert [(mode, fault) for mode in MODES for fault in trial.faults(mode)] == []
    assert trial.steps["right"] > 10 * trial.steps["labelled"]
