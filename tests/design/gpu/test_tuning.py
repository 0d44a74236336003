"""A search on a GPU counts the model's own error, and names the plans that are worth timing."""

from gpu_kernels import Pipelined, Tiled, halves, seconds, write_gpu
from pytest import approx

import kernelbook as kb
from kernelbook.design import Buffer, Engine

GEMM = halves(rows=64, k=128, tokens=64)


def test_plans_within_the_error_are_too_close_to_call(gpu):
    ranking = kb.tune(GEMM, gpu, Tiled, reads=[4, 8, 16], launch=100)
    assert 1 < ranking["seconds"].max() / ranking["seconds"].min() < 1.03
    assert not ranking.holds and ranking["wins"].max() < 0.8 and "too close to call" in ranking.verdict
    assert ranking.short_list[0] is ranking.best and len(ranking.short_list) > 1
    assert all(f"reads={plan.reads}" in ranking.verdict for plan in ranking.short_list)


def test_a_winner_that_is_far_ahead_holds(gpu):
    ranking = kb.tune(GEMM, gpu, Tiled, unit=["fma", "mma"], compute_rate=0.05)
    assert (ranking.best.unit, ranking.holds, ranking.short_list) == ("mma", True, [ranking.best])
    assert "too close" not in ranking.verdict and "matches the reference" in ranking.verdict


def test_one_design_has_one_error(gpu):
    ranking = kb.tune(GEMM, gpu, Tiled, graph=[False, True])
    assert list(ranking["graph"]) == [True, False] and list(ranking["wins"]) == [1, 0]


def test_a_large_search_rejects_races_and_checks_its_short_list_in_full(gpu):
    tiles = {"tile_tokens": [32, 64], "tile_rows": [32, 64], "tile_k": [16, 32, 64]}
    sifted = kb.tune(GEMM, gpu, Tiled, **tiles, omits=["", "first barrier", "second barrier"], hot=True)
    assert len(sifted) == 12 and set(sifted["omits"]) == {""}
    assert len(sifted.rejected) == 24 and all(reason.startswith("race") for _, reason in sifted.rejected)
    assert list(sifted["seconds"]) == sorted(sifted["seconds"])
    for row in (0, -1):
        assert sifted["seconds"].iloc[row] == approx(kb.explain(sifted.plans[row]).seconds, rel=0.03)
    checked = [plan for plan, is_checked in zip(sifted.plans, sifted["checked"], strict=True) if is_checked]
    assert {*sifted.short_list} <= {*checked} and len(sifted.short_list) <= 5 and len(checked) < len(sifted)


def test_a_fault_that_the_sift_cannot_see_does_not_win(gpu):
    class Lazy(Tiled):
        skips: bool = False

        def layout(self):
            return [Buffer("sums", (64, 64), memory="registers")]

        def body(self, block, w, x, y):
            warps, sums = Engine(block, "warps"), block.buffer("sums")
            k = slice(0, 64 if self.skips else 128)
            warps.fill(sums, 0)
            self.accumulate(warps, sums, (x[:, k], w[:, k]))
            warps.copy(sums, into=y)

    ranking = kb.tune(GEMM, gpu, Lazy, skips=[True, False], padding=range(17))
    assert not ranking["skips"].any() and len(ranking.rejected) == 17


def test_the_order_of_the_lists_changes_nothing(gpu):
    forward, backward = (kb.tune(GEMM, gpu, Pipelined, stages=stages) for stages in ([2, 3], [3, 2]))
    assert forward.to_dict("records") == backward.to_dict("records")


def test_a_card_with_less_shared_memory_loses_the_deep_pipelines(tmp_path):
    small = write_gpu(tmp_path, local_size="20 KiB")
    ranking = kb.tune(GEMM, small, Pipelined, stages=[2, 3])
    assert [overrides for overrides, _ in ranking.rejected] == [{"stages": 3}]
    assert ranking["seconds"][0] == approx(seconds(GEMM, small, Pipelined, stages=2))
