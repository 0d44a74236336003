"""`kb.speedup` of two sweeps, and the calls of an estimate."""

import pytest

import kernelbook as kb
from kernelbook.book import sample


def on_the_et(variant, prompts=(100, 512), **options):
    return kb.estimate("llama-3.2-1b", "et-soc-1", "F32", prompts, 0, variant=variant, **options)


def tall(tokens, **options):
    return kb.plan(f"MUL_MAT(m=32,n={tokens},k=2048)", "gfx1151", **options)


def test_a_row_of_plans_is_the_speedup_of_its_pair():
    before, after = ({n: tall(n, variant=variant) for n in (16, 128)} for variant in ("before", "after"))
    row = kb.speedup(before, after).loc[128]
    assert (row.speedup, row.speedup_low, row.speedup_high) == kb.speedup(before[128], after[128])
    assert (row.after, row.unit, row.flops) == (kb.explain(after[128]).seconds, "s", 2 * 32 * 128 * 2048)


def test_a_row_of_estimates_is_what_a_what_if_gives():
    stock = kb.estimate("llama-2-7b", "rtx-4090", "Q4_0")
    changed = stock.what_if(dram_bandwidth="2x")
    table = kb.speedup(stock, changed)
    assert table[["speedup", "speedup_low", "speedup_high"]].to_numpy().tolist() == [[*r.speedup] for r in changed]
    assert (table.index.tolist(), table.test.tolist()) == ([512, 128], ["pp512", "tg128"])


@pytest.mark.parametrize("other", [{"parallel": 4}, {"quant": "Q8_0"}, {"device": "t4"}, {"model": "qwen3-4b"}])
def test_the_speedup_is_the_ratio_of_the_rates_whatever_differs(other):
    case = {"model": "llama-2-7b", "device": "rtx-4090", "quant": "Q4_0"}
    table = kb.speedup(kb.estimate(**case), kb.estimate(**case | other))
    assert table.speedup.tolist() == pytest.approx((table.after / table.before).tolist())


def test_a_run_has_one_place_on_the_roofline():
    table = kb.speedup(on_the_et("before"), on_the_et("after"))
    placed = {c.test: c.roofline for c in kb.compare(sample("et-soc-1.md"), device="et-soc-1", model="llama-3.2-1b")}
    for row in table.itertuples():
        assert (row.flops, row.bytes) == (placed[row.test]["flops"], placed[row.test]["bytes"])


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (lambda: {16: tall(16)}, lambda: {32: tall(32)}, r"same keys, not \[16\] and \[32\]"),
        (dict, dict, "a plan for each"),
        (lambda: on_the_et("before", 100), lambda: on_the_et("after"), "same tests, not pp100 and pp100, pp512"),
        (lambda: {16: tall(16)}, lambda: {16: tall(16, wait_staged=False)}, "fails the check"),
        (lambda: on_the_et("before"), lambda: tall(16), "not Estimate"),
    ],
)
def test_sides_that_do_not_pair_are_refused(before, after, message):
    with pytest.raises(kb.InputError, match=message):
        kb.speedup(before(), after())


@pytest.mark.parametrize(("model", "device"), [("gemma-4-e2b", "s26+"), ("gpt-oss-20b", "rtx-4090")])
def test_the_calls_add_up_to_each_test_and_come_slowest_first(model, device):
    estimate = kb.estimate(model, device, n_prompt=100, n_gen=1)
    for rate, (test, calls) in zip(estimate, estimate.calls().groupby("test", sort=False), strict=True):
        assert test == rate.test
        assert calls.seconds.sum() == pytest.approx((rate.n_prompt + rate.n_gen) / rate.tokens_per_s)
        assert calls.seconds.is_monotonic_decreasing
        assert {"matmul", "attention", "small ops"} <= set(calls.kind)
        assert ("experts" in set(calls.kind)) == (model == "gpt-oss-20b")
