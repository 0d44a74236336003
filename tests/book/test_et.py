from dataclasses import replace

import numpy as np
import pytest

from kernelbook import InputError
from kernelbook.book import et as book
from kernelbook.chips.et.chip import EtKernel
from kernelbook.chips.et.gemm import Gemm
from kernelbook.fit import fitting, studies
from kernelbook.models.pricing import price

pytestmark = pytest.mark.xdist_group("fits")  # one process makes each fit once


def prefill_error(observations, et):
    measured = np.array([observation.seconds for observation in observations])
    return np.abs(measured / fitting.fit([et], observations, only=studies.ET_FITTED).left_out - 1)[:10].mean()


def test_the_left_out_error_on_the_ten_prefill_cells():
    score = book.scores().loc["et"]
    assert (score["cells"], score["fitted"]) == (10, 6)
    assert score["mean_error"] <= 0.08
    assert score["roofline_error"] > 5
    assert score["naive_error"] == pytest.approx(0.04, abs=0.005)


def test_it_holds_when_cells_are_left_out_singly_too(et):
    singly = [replace(seen, configuration=i) for i, seen in enumerate(studies.et_observations(et))]
    assert prefill_error(singly, et) <= 0.08


def test_the_left_out_speedups_have_the_right_sign_and_the_dip():
    speedup = book.comparison()["speedup_left_out"]
    assert speedup[100] < 1 < speedup[[220, 512, 700, 900]].min()
    assert speedup[700] < speedup[[512, 900]].min()


def test_the_error_without_the_rule_for_l3_that_hindsight_chose(et, monkeypatch):
    def all_or_nothing(plan, first, count, pieces):
        fits = plan.op.weight_bytes <= plan.device.size("l3_size")
        return min(count, max(pieces - first, 0) if fits else pieces)

    monkeypatch.setattr(EtKernel, "missing_l3", all_or_nothing)
    et = et.model_copy(update={"title": "one whose plans are in no cache"})
    assert f"{prefill_error(studies.et_observations(et), et):.1%}" == "3.0%"


@pytest.mark.parametrize(("slip", "error"), [(True, "4.5%"), (False, "2.1%")])
def test_the_error_without_the_rate_of_rereads_that_hindsight_added(et, slip, error, monkeypatch):
    """Every miss of L3 then counts as a first read. Without the slip, decode runs the chunked kernel."""
    rounds = Gemm.rounds
    monkeypatch.setattr(
        Gemm, "rounds", lambda plan: [r._replace(first_reads=r.from_dram, rereads=0) for r in rounds(plan)]
    )
    device = et.model_copy(update={"title": "one without rereads, whose plans are in no cache"})
    *prefill, before, after = studies.et_observations(device)
    calls = book.Case(device=device).ops(1, studies.ET_DECODE_DEPTH)
    before = replace(before, ops=price(calls, before.device, variant="before", overrides=(("slip", slip),)))
    assert f"{prefill_error([*prefill, before, after], device):.1%}" == error


def test_each_prefill_speedup_is_within_a_tenth_of_the_published_one():
    table = book.comparison()
    fitted = book.rates(book.Case(), table.index)["speedup"]
    assert (fitted - table["speedup"]).abs().max() < 0.1
    assert (table["speedup_left_out"] - table["speedup"]).drop(1).abs().max() < 0.1


def test_a_kernel_can_be_named_for_a_whole_prompt():
    case = book.Case()
    assert book.rate(case, 100, kernel="serial") == book.rate(case, 100, "before")


def test_the_three_way_rule_beats_both_published_builds():
    case = book.Case()
    limit = book.thresholds(case).loc["all layers"]
    assert limit.gemv_low <= limit.gemv < limit.gemv_alone < 16
    assert limit.serial_low <= 145 <= limit.serial_high  # where lines through the published cells cross
    for tokens in (1, 4, 32, 100, 220, 512):
        best = book.rate(case, tokens, gemv_max_tokens=limit.gemv, serial_max_tokens=limit.serial)
        assert best >= max(book.rate(case, tokens, variant) for variant in ("before", "after"))


def test_only_the_published_case_is_set_beside_published_rates(edited_device):
    assert book.Case(tokens=7, seed=3).is_published
    others = [{"ubatch": 256}, {"gemv_max_tokens": 4}, {"device": edited_device("value = 76\n", "value = 99\n")}]
    assert not any(book.Case(**other).is_published for other in others)


def test_a_files_own_weights_are_used_and_labelled(write_gguf):
    path, stored = write_gguf(kind="Q8_0")
    case = book.Case(path)
    np.testing.assert_array_equal(case.weight(case.largest).stored, stored["blk.0.ffn_gate.weight"])
    assert "Q8_0: every matrix is dequantised to f32" in case.origin
    assert not case.is_published


def test_what_does_not_fit_the_device_is_said(et):
    assert "They do not fit: they take 4.94 GB" in book.Case(device=et.with_values({"dram_size": 2})).origin
    with pytest.raises(InputError, match=r"pipelined kernel does not fit et-soc-1: .* holds 65,536"):
        book.check(book.Case(device=et.with_values({"l2_scratchpad": 2})))


def test_an_idea_that_the_kernel_ignores_is_not_passed():
    case = book.Case()
    assert book.what_if(case, case.largest, 1, {"x": {"window": 4}}).check[0] == "unused by the striped kernel"
