"""Every plan of the grid keeps its time, its buffers and its result."""

import pins
import pytest

PINS = pins.read()
DESIGNS = sorted({pin["request"]["design"] for pin in PINS})


@pytest.mark.parametrize("design", DESIGNS)
def test_times_choices_and_buffers(design):
    own = [pin for pin in PINS if pin["request"]["design"] == design]
    now = [pin | {"answer": pins.answer(pin["request"])} for pin in own]
    for answer in (pin["answer"] for pin in now if "seconds" in pin["answer"]):
        answer["seconds"] = pytest.approx(answer["seconds"], rel=1e-8)
    assert now == own, f"if that is meant, run: python tests/pins.py {design}"


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_results(design):
    for pin in PINS:
        if pin["request"]["design"] == design and "sketch" in pin:
            # Another CPU may fuse other multiply-adds, which can tip a rounding to f16 or bf16.
            tolerance = 1e-5 if design in ("et", "rdna") else 1e-3
            assert pins.sketch(pins.result(pin["request"])) == pytest.approx(pin["sketch"], abs=tolerance), pin
