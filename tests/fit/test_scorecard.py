import numpy as np
import pytest

from kernelbook import files
from kernelbook.device.device_files import device_file, read_device
from kernelbook.fit.scorecard import fitted_devices, scorecard

pytestmark = pytest.mark.xdist_group("fits")  # one process makes each fit once


def test_the_shipped_figures_are_what_fitting_gives():
    follow_another = {"sm8750", "sm8850", "x-elite"}
    bundled = set(files.bundled("data/devices", ".toml"))
    assert {device.name for device in fitted_devices()} == bundled - follow_another
    for fitted in fitted_devices():
        shipped = read_device(device_file(fitted.name))
        assert fitted.fit.covers == shipped.fit.covers
        for name in shipped.timed:
            assert fitted.cost(name) == pytest.approx(shipped.cost(name), rel=2e-3, abs=0), "run `make refit`"
        for field in ("errors", "speedup_errors"):
            assert getattr(fitted.fit, field) == pytest.approx(getattr(shipped.fit, field), rel=0.01)
        np.testing.assert_allclose(fitted.fit.covariance, shipped.fit.covariance, rtol=0.02, atol=1e-5)


def test_the_80_percent_intervals_hold_about_that_share_of_left_out_cells():
    scores = [score for score in scorecard() if score["coverage"] is not None]
    assert 0.72 < np.average([s["coverage"] for s in scores], weights=[s["cells"] for s in scores]) < 0.88
