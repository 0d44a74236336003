from itertools import product

import numpy as np
import pytest
from kernels import Grouped, Persistent, SplitK, multiply, tile

import kernelbook as kb
from kernelbook.design import Buffer, Engine, Kernel, MulMat, MulMatId, ceil_div

OP = MulMat(40, 1024, 16)


def test_the_ranking_is_of_every_plan_that_passes():
    lists = {"tile_k": [64, 256, 4096], "tile_rows": np.array([8, 16]), "rounds_up": [True, False]}
    ranking = kb.tune(OP, "gfx1151", SplitK, **lists, depth=3)
    plans = [
        kb.plan(OP, "gfx1151", SplitK, **dict(zip(lists, own, strict=True)), depth=3)
        for own in product(*lists.values())
    ]
    passing = [plan for plan in plans if plan.kernel == "split-k" and not plan.check()]
    assert (len(ranking), len(ranking.rejected)) == (6, 6)
    assert set(ranking.plans) == set(passing)
    assert list(ranking.seconds) == pytest.approx(sorted(kb.explain(plan).seconds for plan in passing))
    assert ranking.best.choices()["tile_k"] == ranking.tile_k[0]
    assert ranking.speedup[0] == pytest.approx(kb.speedup(kb.plan(OP, "gfx1151"), ranking.best).value)
    assert ranking.verdict in repr(ranking).replace("\\", "")


def test_a_winner_holds_only_if_it_wins_across_the_uncertainty():
    clear = kb.tune(OP, "gfx1151", SplitK, depth=[1, 4])
    assert (clear.holds, list(clear.wins)) == (True, [1, 0])
    close = kb.tune(MulMat(32, 2880, 32), "gfx1151", SplitK, tile_rows=32, tile_k=64, depth=6, tile_tokens=[2, 4])
    assert (close.holds, "does not hold" in close.verdict) == (False, True)
    assert close.wins.min() > 0.1


def test_the_faults_of_a_bundled_kernel_are_left_out():
    ranking = kb.tune(MulMat(64, 512, 1), "et-soc-1", atomic_store=[True, False], wait_staged=[True, False])
    assert [plan.check() for plan in ranking.plans] == [[]]
    assert {reason.partition(",")[0] for _, reason in ranking.rejected} == {"race", "shared-line"}


def test_choices_that_change_nothing_say_so():
    ranking = kb.tune(MulMat(64, 512, 1), "et-soc-1", window=[1, 2, 4])
    assert (len(ranking), "no effect on the striped kernel" in ranking.verdict) == (1, True)


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({}, "give a list of values"),
        ({"tile_kk": [1]}, "Did you mean 'tile_k'"),
        ({"tile_k": []}, "is empty"),
        ({"tile_k": [8192]}, "none of the 1 candidate.*local memory holds"),
        ({"tile_k": range(1, 200), "depth": range(1, 200)}, "39,601 candidates"),
    ],
)
def test_bad_lists(choices, cause):
    with pytest.raises(kb.InputError, match=cause):
        kb.tune(OP, "gfx1151", SplitK, **choices)


class Gemv(Kernel):
    """It reads all of k, and then forgets what comes after the last whole `unroll` of tiles."""

    tile_k: int = 256
    unroll: int = 1

    def blocks(self):
        return self.op.rows // 16

    def layout(self):
        return [Buffer("sums", (1, 16))]

    def body(self, block, w, x, y):
        core, sums, rows = Engine(block, "core"), block.buffer("sums"), tile(block.index, 16)
        kept = self.op.k // (self.tile_k * self.unroll) * self.unroll
        core.fill(sums, 0)
        for turn in block.rounds(ceil_div(self.op.k, self.tile_k)):
            windows = w[rows, tile(turn, self.tile_k)].masked(), x[:, tile(turn, self.tile_k)].masked()
            core.compute(multiply if turn < kept else lambda sums, w, x: sums, sums, *windows, into=sums)
        core.copy(sums, into=y[:, rows])


def test_a_winner_that_runs_wrong_is_passed_over():
    ranking = kb.tune(MulMat(4096, 14336, 1, "f16"), "rtx-4090", Gemv, tile_k=[256, 4096], compute_rate=0.1)
    assert (list(ranking.tile_k), list(ranking.wins)) == ([256], [1])
    ((overrides, reason),) = ranking.rejected
    assert (overrides["tile_k"], "its result is wrong" in reason) == (4096, True)
    assert "It was run on MUL_MAT(type_a=f16,type_b=f32,m=64,n=1,k=14336)" in ranking.verdict


def test_the_small_op_keeps_the_remainder_of_a_long_k():
    with pytest.raises(kb.InputError, match=r"none of the 1 candidate.*k=608\).*its result is wrong"):
        kb.tune(MulMat(16, 32 * (3 * 400 + 1), 1), "rtx-4090", Gemv, tile_k=32, unroll=3)


def test_a_block_takes_several_tiles_in_the_run_if_it_does_in_the_op():
    ranking = kb.tune(MulMat(14336, 1024, 1), "rtx-4090", Persistent, fault=["keeps its sums", ""])
    assert (list(ranking.fault), "its result is wrong" in ranking.rejected[0][1]) == ([""], True)


@pytest.mark.parametrize(("fault", "tile_tokens"), [("keeps its sums", 16), ("takes one tile", 64)])
def test_an_expert_gets_several_tiles_of_tokens_in_the_run(fault, tile_tokens):
    op = MulMatId(768, 256, 512, experts=128, used=8, weight_type="f16")
    ranking = kb.tune(op, "rtx-4090", Grouped, tile_tokens=tile_tokens, fault=[fault, ""])
    assert (list(ranking.fault), "n_mats=16" in ranking.verdict) == ([""], True)


def test_a_winner_that_cannot_be_run_says_so():
    assert "not run, since iq2_xxs" in kb.tune(MulMat(64, 512, 1, "iq2_xxs"), "rtx-4090", Gemv, tile_k=[256]).verdict
    assert "not run, since no design" in kb.tune(MulMat(64, 512, 1), "rtx-4090", launch=[1, 2]).verdict


def test_a_switch_that_is_wrong_for_only_some_sizes():
    op = "MUL_MAT(type_a=f16,m=128,n=32,k=1024,nr=[4,1])"
    ranking = kb.tune(op, "s25+", second_chunk_bug=True, chunk_rows=[128, 64])
    assert list(ranking.chunk_rows) == [128]
