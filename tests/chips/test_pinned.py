"""Every plan of the grid keeps its time, its buffers and its result."""

import pins
import pytest

PINS = pins.read()
DESIGNS = sorted({pin["request"]["design"] for pin in PINS})


@pytest.mark.parametrize("design", DESIGNS)
def test_times_choices_and_buffers(design):
    for pin in PINS:
        if pin["request"]["design"] == design:
            now = pins.answer(pin["request"])
            if "seconds" in now:
                now["seconds"] = pytest.approx(now["seconds"], rel=1e-8)
            assert now == pin["answer"], pin["request"]


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_results(design):
    for pin in PINS:
        if pin["request"]["design"] == design and "sketch" in pin:
            # Another CPU may fuse other multiply-adds, which can tip a rounding to f16 or bf16.
            tolerance = 1e-5 if design in ("et", "rdna") else 1e-3
            assert pins.sketch(pins.result(pin["request"])) == pytest.approx(pin["sketch"], abs=tolerance), pin
