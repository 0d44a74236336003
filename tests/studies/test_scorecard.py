import numpy as np
import pytest

from kernelbook.designs import load_device
from kernelbook.studies.scorecard import STUDIES


@pytest.mark.parametrize("study", STUDIES)
def test_the_shipped_figures_are_what_fitting_gives(study):
    for fitted in STUDIES[study]().devices:
        shipped = load_device(fitted.name)
        assert fitted.costs() == pytest.approx(shipped.costs(), rel=2e-3, abs=0), "run `make refit`"
        for field in ("errors", "speedup_errors"):
            assert getattr(fitted.fit, field) == pytest.approx(getattr(shipped.fit, field), rel=0.01)
        np.testing.assert_allclose(fitted.fit.covariance, shipped.fit.covariance, rtol=0.02, atol=1e-5)
