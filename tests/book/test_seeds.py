from functools import partial

import nbformat
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.book import aie, et, hexagon, rdna, runs, rx2
from kernelbook.reports.notebooks import find

REFUSAL = "seed must be a whole number of at least 0"
SEEDED = {
    "equal_runs": partial(runs.equal_runs, 3),
    "aie.check": partial(aie.check, "npu2", aie.SHAPES),
    "rx2.errors": rx2.errors,
    "et.Case": partial(et.Case, "llama-3.2-1b", "et-soc-1"),
    "hexagon.Case": partial(hexagon.Case, "llama-3.2-1b", "s26+"),
    "rdna.Case": partial(rdna.Case, "llama-3.2-1b", "gfx1151"),
    "rx2.Case": partial(rx2.Case, "llama-3.2-1b", "8gen2"),
}


@pytest.mark.parametrize("name", SEEDED)
@given(seed=st.integers(max_value=-1) | st.floats() | st.text(max_size=2))
def test_a_bad_seed_is_named(name, seed):
    with pytest.raises(kb.InputError, match=REFUSAL):
        SEEDED[name](seed=seed)


@pytest.mark.parametrize("number", "1234567")
def test_a_notebook_refuses_a_negative_seed_before_it_works(number):
    cells = [cell for cell in nbformat.read(find(number), 4).cells if cell.cell_type == "code"]
    parameters, setup, *_ = (cell.source for cell in cells if "paste" not in cell.metadata.get("tags", []))
    with pytest.raises(kb.InputError, match=REFUSAL):
        exec(f"{parameters}\nseed = -1\n{setup}", {})
