from dataclasses import replace

import numpy as np
import pytest

import kernelbook as kb
from kernelbook.book import study
from kernelbook.chips.et.chip import EtKernel
from kernelbook.chips.et.gemm import Gemm
from kernelbook.fit import fitting, studies
from kernelbook.models.pricing import price

pytestmark = pytest.mark.xdist_group("fits")  # one process makes each fit once


def estimate(prompts, variant="after", depth=0):
    return kb.estimate("llama-3.2-1b", "et-soc-1", "F32", prompts, 0, depth, variant=variant, build=9900)


def prefill_error(observations, et):
    measured = np.array([observation.seconds for observation in observations])
    return np.abs(measured / fitting.fit([et], observations, only=studies.ET_FITTED).left_out - 1)[:10].mean()


def test_the_left_out_error_on_the_ten_prefill_cells():
    score = study("et").scores.loc["et"]
    assert (score["cells"], score["fitted"]) == (10, 6)
    assert score["mean_error"] <= 0.08
    assert score["roofline_error"] > 5
    assert score["naive_error"] == pytest.approx(0.04, abs=0.005)


def test_it_holds_when_cells_are_left_out_singly_too(et):
    singly = [replace(seen, configuration=i) for i, seen in enumerate(studies.et_observations(et))]
    assert prefill_error(singly, et) <= 0.08


def test_the_left_out_speedups_have_the_right_sign_and_the_dip():
    speedup = study("et").before_and_after("tokens")["speedup_left_out"]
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
    calls = {one.plan.op: one.calls for one in before.ops}
    before = replace(before, ops=price(calls, before.device, variant="before", overrides=(("slip", slip),)))
    assert f"{prefill_error([*prefill, before, after], device):.1%}" == error


def test_each_prefill_speedup_is_within_a_tenth_of_the_published_one():
    table = study("et").before_and_after("tokens")
    fitted = kb.speedup(estimate(table.index, "before"), estimate(table.index))["speedup"]
    assert (fitted - table["speedup"]).abs().max() < 0.1
    assert (table["speedup_left_out"] - table["speedup"]).drop(1).abs().max() < 0.1


def test_a_kernel_can_be_named_for_a_whole_prompt():
    assert estimate(100).what_if(kernel="serial")[0].tokens_per_s == estimate(100, "before")[0].tokens_per_s


@pytest.mark.parametrize("tokens", [1, 4, 32, 100, 220, 512])
def test_the_three_way_rule_beats_both_published_builds(tokens):
    (best,) = estimate(tokens).what_if(gemv_max_tokens=3, serial_max_tokens=176)
    assert best.tokens_per_s >= max(estimate(tokens, variant)[0].tokens_per_s for variant in ("before", "after"))


def test_the_kernels_may_well_cross_where_lines_through_the_published_cells_do():
    gain = kb.speedup(estimate(145, "before"), estimate(145)).loc[145]
    assert gain.speedup_low < 1 < gain.speedup_high
