import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.book import study
from kernelbook.chips.rdna import gpu
from kernelbook.models.sources import load_model
from kernelbook.ops import reference
from kernelbook.shapes import MulMat


def plan(tokens, rows=32, k=2048, **overrides):
    return kb.plan(MulMat(rows, k, tokens), "gfx1151", **overrides)


def error(made):
    w, x = (
        np.random.default_rng(n).standard_normal((n, made.op.k), np.float32) for n in (made.op.rows, made.op.tokens + 1)
    )
    return reference.relative_error(kb.run(made, w, x[1:]), reference.mul_mat(w, x[1:]))


@pytest.mark.parametrize(
    ("shape", "before", "after"),
    [
        ((8, 32, 2048), "mmvf", "mmvf"),
        ((9, 32, 2048), "hipblas", "tall-skinny"),
        ((9, 64, 2048), "hipblas", "hipblas"),
        ((9, 32, 4096), "hipblas", "hipblas"),
        ((600, 1, 2048), "mmvf-swapped", "mmvf-swapped"),
        ((1, 32, 333), "hipblas", "hipblas"),
    ],
)
def test_the_dispatch_chain_and_each_kernels_result(shape, before, after):
    assert [plan(*shape, variant=variant).kernel for variant in ("before", "after")] == [before, after]
    assert error(plan(*shape)) < 1e-5


def test_the_reasons_come_in_ggmls_order():
    assert [kernel for kernel, _ in plan(9, 64).refused] == ["mmvf", "mmvf-swapped", "tall-skinny", "mmf"]
    assert kb.plan(MulMat(32, 2048, 64, "q8_0"), "gfx1151").kernel == "roofline"


def test_the_four_launches():
    plans = [kb.plan(MulMat(32, 2048, tokens), "gfx1151") for tokens in (128, 129, 256, 257, 1024, 1025)]
    assert [[one.tile_tokens, one.depth, one.grid, one.local_bytes, one.room] for one in plans] == [
        [2, 2, 64, 32768, 4], *[[4, 1, 128, 32768, 4]] * 2, *[[4, 1, 64, 32768, 4]] * 2, [4, 1, 40, 65536, 2],
    ]  # fmt: skip


@pytest.mark.parametrize("tokens", [8, 64, 128, 512, 2048, 4096, 9, 127, 131, 259, 1027])
def test_the_pull_requests_sizes_and_ragged_ones(tokens):
    made = kb.plan(MulMat(32, 2048, tokens), "gfx1151", kernel="tall-skinny")
    w, x = (np.random.default_rng(rows).standard_normal((rows, 2048), np.float32) for rows in (32, tokens))
    assert reference.relative_error(kb.run(made, w, x), reference.mul_mat(w, x)) < 1e-5
    assert made.check() == []


@settings(max_examples=10)
@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 4), st.integers(0, 5), st.integers(1, 5), st.booleans())
def test_any_shape_and_launch(tokens, rows, turns, depth, grid, double):
    made = plan(tokens, rows, 128 * turns, kernel="tall-skinny", depth=depth, grid=grid, double_buffered=double)
    assert (made.check(), error(made) < 1e-5) == ([], True)


def test_the_tree_adds_in_the_order_8_4_2_1_16():
    lanes = np.random.default_rng(0).standard_normal((200, 32), np.float32)
    rows = lanes.reshape(-1, 2, 16)
    for half in (8, 4, 2, 1):
        rows = rows[..., :half] + rows[..., half : 2 * half]
    tree, butterfly = (np.asarray(gpu.reduce_lanes(lanes, stages)) for stages in (gpu.DPP_TREE, gpu.BUTTERFLY))
    np.testing.assert_array_equal(tree[:, [0, 16]], np.tile(rows[:, 0] + rows[:, 1], 2))
    assert (tree[:, 0] != butterfly[:, 0]).any()


@pytest.mark.parametrize("barrier", ["wait_staged", "wait_consumed"])
def test_a_missing_barrier_fails_the_check_and_gives_a_wrong_answer(barrier):
    made = plan(300, **{barrier: False})
    assert "race" in {finding.rule for finding in made.check()}
    assert error(made) > 0.1


def test_only_hot_activations_beat_the_dram_roofline():
    hot, cold = (kb.explain(plan(2048, hot_activations=hot)) for hot in (True, False))
    assert hot.seconds < hot.roofline_seconds < cold.seconds
    assert kb.explain(plan(16, hot_weights=True)).speedup.value > 1


def test_what_cannot_launch_is_refused_or_passed_on():
    with pytest.raises(kb.InputError, match="131,072 B of LDS, and may have 65,536"):
        plan(4096, tile_tokens=8)
    assert plan(64, k=2000, any_shape=True).refused[2] == ("tall-skinny", "k must be a multiple of 128")


def test_the_calls_arise_from_the_architecture():
    calls = kb.estimate("qwen3.6-35b-a3b", "gfx1151", n_prompt=[1, 128, 4096], n_gen=0).calls()
    assert calls.query("kernel == 'tall-skinny'").groupby("test").calls.sum().to_dict() == {"pp128": 60, "pp4096": 480}
    assert sum(m.values for m in load_model("qwen3.6-35b-a3b").matrices) == pytest.approx(35e9, rel=0.03)


def test_the_left_out_error():
    score = study("rdna").scores.iloc[0]
    assert (score.cells, score.fitted) == (14, 6)
    assert score.mean_error <= 0.10
    assert study("rdna").before_and_after("tokens").after[128] == pytest.approx(7.6e-6, rel=0.01)


def test_a_ragged_last_group_of_rows_keeps_the_loops_promise():
    assert kb.plan(MulMat(99, 128, 1), "gfx1151", kernel="tall-skinny").check() == []
