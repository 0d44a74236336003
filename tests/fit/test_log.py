"""What `calibrate` makes of measurements that disagree, and of inputs that it cannot use."""

import math
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.book import sample
from kernelbook.catalogue import load_device

MODEL = sample("smollm2.json")
XEON = load_device(sample("xeon.toml"))
OP = "MUL_MAT(type_a=q8_0,type_b=f32,m=2048,n=1,k=2048)"
PROFILE = Path(__file__).parents[1] / "logs" / "cases" / "07-hexagon-profile.log"


def table(*rows, header="test"):
    return f"| {header} | t/s |\n" + "".join(f"| {row} |\n" for row in rows)


def op_log(*times):
    return "".join(f"  {OP}: 9 runs - {us:.2f} us/run - 8.39 MFLOP/run\n" for us in times)


def calibrated(log, **options):
    return kb.calibrate(log, MODEL, XEON, "Q8_0", **options)


def has_note(result, words):
    return any(words in note for note in result.notes)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            table("pp512 | 590.00", "tg32 | 70.00", "pp512 | 59.00"),
            "runs of pp512 disagree: 590 t/s in line 2, 59 t/s in line 4.*Delete the lines",
        ),
        (table(*["pp512 | 590.00"] * 9, "pp512 | 59.00"), "590 t/s in line .*, 59 t/s in line 11, and 4 more"),
        (table("pp512 | 590.00 ± 400.00"), "repetitions of pp512 disagree: 590 ± 400 t/s in line 2"),
        (op_log(200, 2000), "runs of MUL_MAT.* disagree: 200 us in line 1, 2000 us in line 2"),
    ],
)
def test_measurements_that_are_far_apart_are_refused(log, cause):
    with pytest.raises(kb.InputError, match=cause):
        calibrated(log)


def test_the_advice_picks_a_run():
    log = table("pp512 | 590.00") + "\n" + table("pp512 | 59.00")
    with pytest.raises(kb.InputError, match="--where table=1"):
        calibrated(log)
    assert calibrated(log, where={"table": 1}).rows[0]["measured"] == pytest.approx(590)


@settings(max_examples=8)
@given(st.floats(1, 2))
@example(2)
def test_the_interval_holds_both_of_two_runs_that_disagree(ratio):
    slow = round(400 / ratio, 2)
    result = calibrated(table("pp512 | 400.00", f"pp512 | {slow:.2f}", "tg32 | 70.00"))
    (rate,) = kb.estimate(MODEL, result.device, "Q8_0", 512, 0)
    assert rate.low < slow <= 400 < rate.high
    assert has_note(result, "runs of pp512 disagree") == (math.log(400 / slow) / math.sqrt(2) > 0.05)
    assert result.device.fit.errors["decode"] == 0.1


def test_a_rows_own_spread_and_an_ops_repeats_widen_the_intervals_too():
    result = calibrated(table("pp512 | 400.00 ± 120.00"))
    assert result.device.fit.errors["prefill"] == pytest.approx(math.hypot(0.1, 0.3), abs=1e-4)
    assert has_note(result, "400 ± 120 t/s in line 2")
    errors = kb.calibrate(op_log(30, 55), None, "gfx1151").device.fit.errors
    assert min(errors["op"], errors["unseen decode"]) > 0.42


def test_an_odd_call_in_a_profile_counts_by_its_effect_on_the_mean():
    call = next(line for line in PROFILE.read_text().splitlines(keepends=True) if "usec 55 " in line)
    odd = call.replace("usec 55 ", "usec 550 ")
    with pytest.raises(kb.InputError, match="55 us in line 1, 550 us in line 2"):
        kb.calibrate(call + odd, None, "s26+")
    assert not has_note(kb.calibrate(call * 500 + odd, None, "s26+"), "disagree")


def test_decode_after_two_prompts_is_two_tests():
    lines = "prompt eval time = {} ms / {} tokens (1 ms per token, {} tokens per second)\n"
    lines += "eval time = {} ms / 32 runs (1 ms per token, {} tokens per second)\n"
    result = calibrated(lines.format(160, 64, 400, 500, 64) + lines.format(6400, 2048, 320, 4000, 8))
    assert [row["test"] for row in result.rows] == ["pp64", "tg32 @ d64", "pp2048", "tg32 @ d2048"]


def test_an_unknown_setting_is_named_in_the_notes_and_in_the_file(tmp_path):
    result = calibrated(table("10 | tg32 @ d8192 | 5.00", header="novel | test"), variant="before")
    for words in ("novel=10 is ignored", "only for such runs", "context of 8,192", "variant has no effect"):
        assert has_note(result, words)
    result.save(tmp_path / "mine.toml")
    assert "novel=10 is ignored" in (tmp_path / "mine.toml").read_text()


def test_the_type_of_the_values_is_fitted_as_it_is():
    result = calibrated(table("f16 | tg32 @ d4096 | 9.00", "q4_0 | tg32 @ d4096 | 10.00", header="type_v | test"))
    plain, quantised = (row["uncalibrated"] for row in result.rows)
    assert plain < quantised < kb.estimate(MODEL, XEON, "Q8_0", 0, 32, 4096, kv_type="q4_0")[0].tokens_per_s


def test_a_log_of_ops_has_no_use_for_a_model_or_a_quant():
    assert has_note(calibrated(op_log(300)), "the model and its quant are ignored")
    assert has_note(kb.calibrate(op_log(300), None, XEON, "Q4_0"), "the model and its quant are ignored")
    assert not has_note(kb.calibrate(op_log(300), None, XEON), "ignored")
