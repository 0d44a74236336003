from itertools import product

import numpy as np
import pytest
from kernels import SplitK

import kernelbook as kb
from kernelbook.design import MulMat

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
    close = kb.tune(MulMat(32, 2880, 32), "gfx1151", SplitK, tile_rows=32, tile_k=128, depth=6, tile_tokens=[2, 4])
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
