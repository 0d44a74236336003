"""Builds, flash attention, sequences, lists of quants, and what fits."""

import json

import pytest

import kernelbook as kb

GIB = 2**30


def one_rate(model="llama-3.2-1b", device="gfx1151", quant="Q8_0", test=(0, 8, 0), **options):
    (rate,) = kb.estimate(model, device, quant, *test, **options)
    return rate


def test_the_build_is_named_and_used():
    old, new = (kb.estimate("gemma-4-e2b", "gfx1151", n_gen=0, build=build) for build in (9222, None))
    assert new[0].tokens_per_s > 2 * old[0].tokens_per_s
    assert ("build 9222" in str(old), old[0].build, new[0].build) == (True, 9222, 12_000)


def test_a_build_that_may_lie_on_either_side_of_a_change_says_so():
    assert "is taken to come before that" in str(kb.estimate("gemma-4-e2b", "gfx1151", n_gen=0, build=11_200))
    assert "is taken to come" not in str(kb.estimate("qwen3-0.6b", "gfx1151", n_gen=0, build=11_200))
    assert "the newest that is modelled" in str(kb.estimate("qwen3-0.6b", "gfx1151", n_gen=0, build=99_999))


def test_without_flash_attention_the_scores_take_memory():
    fused, unfused = (one_rate(test=(512, 0, 16_384), flash_attn=one) for one in (True, False))
    scores = 512 * 32 * (16_384 + 512) * 4
    assert fused.memory["compute"] < scores < unfused.memory["compute"]
    assert (fused.flash_attn, unfused.flash_attn) == (True, False)


def test_sequences_share_the_weights_and_not_the_cache():
    one, four = (one_rate(test=(0, 8, 1016), parallel=count) for count in (1, 4))
    assert four.memory["cache"] == 4 * one.memory["cache"]
    assert 2 < four.tokens_per_s / one.tokens_per_s < 4


def test_a_list_of_quants_is_one_table():
    estimate = kb.estimate("qwen3-0.6b", "gfx1151", "Q4_0, q8_0,Q4_0", 64, 8)
    assert [(rate.quant, rate.test) for rate in estimate] == [(q, t) for q in ("Q4_0", "Q8_0") for t in ("pp64", "tg8")]
    assert estimate[3].tokens_per_s == one_rate("qwen3-0.6b").tokens_per_s
    assert list(estimate.sweep("dram_bandwidth", [100])) == ["Q4_0 pp64", "Q4_0 tg8", "Q8_0 pp64", "Q8_0 tg8"]
    assert all(rate.speedup.value > 1 for rate in estimate.what_if(dram_bandwidth="2x"))


def test_the_largest_context_is_the_last_that_fits():
    largest = one_rate("qwen3-8b", "s26+", "Q4_0").largest_context
    assert 0 < largest < 40_960
    fits = [one_rate("qwen3-8b", "s26+", "Q4_0", (0, 8, context - 8)).fits for context in (largest, largest + 256)]
    assert fits == [True, False]
    assert "131,072 tokens, the model's own limit" in str(kb.estimate("llama-3.2-1b", "gfx1151", "Q4_0", 0, 1))


def test_shared_memory_leaves_a_stated_reserve():
    estimate = kb.estimate("qwen3-8b", "s26+", "Q4_0", 0, 8)
    assert estimate[0].memory["reserve"] >= 2 * GIB
    assert "is left to the system" in str(estimate)
    assert estimate.what_if(system_reserve=1)[0].largest_context > estimate[0].largest_context
    assert one_rate(device="et-soc-1").memory["reserve"] == 0


def test_a_model_that_does_not_fit_says_so_first():
    estimate = kb.estimate("llama-3-70b", "s26+", "Q4_0", 0, 1)
    assert str(estimate).startswith("llama-3-70b Q4_0 does not fit")
    assert (estimate.notes[0] in str(estimate), estimate[0].fits, estimate[0].largest_context) == (True, False, 0)


def test_a_sweep_over_a_choice_is_its_what_ifs():
    stock = kb.estimate("gemma-4-e2b", "s26+", None, 741, 0, ubatch=1024, build=9900)
    expected = [stock.what_if(prep_threads=count)[0].tokens_per_s for count in (1, 8)]
    assert expected[0] < expected[1]
    assert stock.sweep("prep_threads", [1, 8]).iloc[:, 0].tolist() == pytest.approx(expected)


def test_the_flags(command):
    flags = ["-fa", "off", "-np", "2", "--build", "9000", "--size", "700 MiB", "-p", "0", "-n", "4", "--json"]
    code, out, _ = command("estimate", "qwen3-0.6b", "--device", "gfx1151", *flags)
    (row,) = json.loads(out)
    assert (code, row["flash_attn"], row["parallel"], row["build"]) == (0, False, 2, 9000)
    assert row["memory"]["weights"] == pytest.approx(700 * 2**20, rel=0.01)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"parallel": 0}, "parallel must be a whole number"),
        ({"parallel": 300}, "parallel may be at most 256"),
        ({"build": "new"}, "build must be a whole number"),
        ({"flash_attn": "off"}, "flash_attn is True or False"),
        ({"flash_attn": False, "kv_type": "q8_0"}, "needs flash attention for a q8_0 cache"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(kb.InputError, match=cause):
        one_rate(**options)


@pytest.mark.parametrize(("line", "is_old"), [("build: 0123abcd (9222)\n", True), ("", False)])
def test_a_logs_rows_use_its_build(line, is_old):
    log = f"| model | test | t/s |\n| gemma4 E2B Q4_0 | pp512 | 3000.00 |\n\n{line}"
    result = kb.calibrate(log, "gemma-4-e2b", "gfx1151")
    old, new = (one_rate("gemma-4-e2b", result.device, "Q4_0", (512, 0, 0), build=one) for one in (9222, 12_000))
    assert (abs(old.tokens_per_s - 3000) < abs(new.tokens_per_s - 3000)) == is_old
    assert one_rate("gemma-4-e2b", result.device, "Q4_0", (512, 0, 0)) == (old if is_old else new)
    assert ("The log names no build" in str(result)) != is_old
