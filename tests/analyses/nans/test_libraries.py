"""`--nans` cannot be switched off again, so each library's tests have their own process."""

import pytest

from tests.analyses.nans.support import under_nans


@pytest.mark.parametrize("library", ["diffrax", "optimistix or lineax", "blackjax", "numpyro"])
def test_under_nans(programs, library):
    done = programs.run(
        command=under_nans("in_libraries", "-k", library), env={"JAXTUI_UI": "auto"}
    )
    assert done.returncode == 0, done.stdout
