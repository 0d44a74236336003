import numpy as np
import pytest

import kernelbook as kb
from kernelbook import book
from kernelbook.bench import run
from kernelbook.shapes import MulMat


def test_a_files_own_weight_is_used_in_the_ops_type(write_gguf):
    path, stored = write_gguf(kind="Q8_0")
    np.testing.assert_array_equal(book.weight(path, MulMat(160, 64, 1)).stored, stored["blk.0.ffn_gate.weight"])
    cut = book.weight(path, MulMat(8, 160, 1, "q8_0"))
    assert cut.type == "q8_0"
    np.testing.assert_array_equal(kb.dequantize(cut), stored["blk.0.ffn_down.weight"][:8])


def test_a_preset_has_random_weights_that_follow_the_seed():
    first, again, other = (book.weight("llama-3.2-1b", MulMat(8, 64, 1), seed).stored for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_a_parameter_has_its_meaning_and_its_cost():
    row = book.parameters("et-soc-1").loc["dram_bandwidth"]
    assert (row.meaning, row.value, row.unit, row.cost) == ("DRAM at its peak", 76, "GB/s", pytest.approx(1 / 76e9))
    with pytest.raises(kb.InputError, match="cannot take the design hexagon-vtcm"):
        book.parameters("et-soc-1", "hexagon-vtcm")


@pytest.mark.parametrize("find", [book.study, book.sample])
def test_a_misspelt_name_is_refused(find):
    with pytest.raises(kb.InputError, match="'rnda'"):
        find("rnda")


@pytest.mark.parametrize(("disturbance", "ratios"), [(None, [2, 1, 0.5]), ("busy", [np.nan] * 3)])
def test_only_a_quiet_machine_gives_a_ratio(monkeypatch, disturbance, ratios):
    peers = {"peers": {"near": 2, "far": 4}, "spreads": {"near": [2, 3], "far": [3, 5]}}
    monkeypatch.setattr(run, "machine", lambda _: {"peaks": {}})
    monkeypatch.setattr(
        run, "measure", lambda *_: {"seconds": 1, "low": 1, "high": 2, "disturbance": disturbance} | peers
    )
    table = book.benchmark([MulMat(8, 64, 3)], 1).loc[3]
    np.testing.assert_array_equal(table.ratio, ratios)
    assert table.peer.tolist() == [False, True, True]
