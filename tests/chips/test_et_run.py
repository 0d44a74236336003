"""Plans run on arrays: right ones are right in any legal order, and wrong ones are found out twice."""

from functools import reduce
from operator import add

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from orders import run_as_written, run_shuffled

import kernelbook as kb
from kernelbook.ops import reference
from kernelbook.shapes import MulMat

SMALL_CHIP = {"shires": 2, "minions_per_shire": 4}  # so that small ops take several rounds


def operands(op):
    random = np.random.default_rng(op.rows)
    return random.standard_normal((op.rows, op.k), np.float32), random.standard_normal((op.tokens, op.k), np.float32)


def error(plan):
    w, x = operands(plan.op)
    return reference.relative_error(kb.run(plan, w, x), reference.mul_mat(w, x))


def assert_right_in_any_order(plan):
    assert plan.check() == []
    assert error(plan) < 1e-5
    w, x = operands(plan.op)
    np.testing.assert_array_equal(run_shuffled(plan, w, x, seed=1), kb.run(plan, w, x))


@pytest.mark.parametrize("variant", ["before", "after"])
@pytest.mark.parametrize(
    "shape", [(2048, 2048, 1), (512, 2048, 2), (2048, 8192, 36), (8192, 2048, 5), (48, 96, 530), (4099, 77, 5)]
)
def test_on_the_whole_chip(et, variant, shape):
    assert error(kb.plan(MulMat(*shape), et, variant=variant)) < 1e-5


@settings(max_examples=15)
@given(
    op=st.builds(MulMat, st.integers(2, 90), st.integers(1, 900), st.integers(1, 4)),
    kernel=st.sampled_from(["chunked", "striped"]),
    switches=st.fixed_dictionaries({"stage": st.booleans(), "prefetch": st.booleans()}),
)
def test_any_gemv(et, op, kernel, switches):
    assert_right_in_any_order(kb.plan(op, et, kernel=kernel, **switches, **SMALL_CHIP))


@settings(max_examples=30)
@given(
    tiles=st.tuples(st.integers(1, 11), st.integers(1, 12)),
    tokens=st.integers(1, 90),
    kernel=st.sampled_from(["serial", "pipelined", "pipelined"]),
    choices=st.fixed_dictionaries({name: st.integers(1, 4) for name in ("window", "buffer_depth", "reuse")}),
)
def test_any_gemm(et, tiles, tokens, kernel, choices):
    op = MulMat(16 * tiles[0], 16 * tiles[1], tokens)
    assert_right_in_any_order(kb.plan(op, et, kernel=kernel, **choices, **SMALL_CHIP))


def in_turn(values):
    return reduce(add, values)


def row_dot(row):
    whole = len(row) // 32 * 32
    a = in_turn(row[:whole].reshape(-1, 4, 8))
    v = (a[0] + a[1]) + (a[2] + a[3])
    return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])) + in_turn([np.float32(0), *row[whole:]])


@pytest.mark.parametrize(
    ("k", "overrides", "summed"),
    [
        (613, {"kernel": "striped"}, row_dot),
        (608, {"kernel": "chunked"}, lambda row: in_turn(in_turn(b[:8] + b[8:]) for b in row.reshape(-1, 16))),
        (640, {"kernel": "serial", "k_split": 4}, lambda row: in_turn(map(in_turn, row.reshape(4, -1)))),
        (640, {"kernel": "pipelined", "k_split": 4}, lambda row: in_turn(map(in_turn, row.reshape(4, -1)))),
    ],
)
def test_the_order_of_sums_is_the_devices(et, k, overrides, summed):
    """With an activation of ones the products are exact, so only the order of the sums sets the bits."""
    op = MulMat(32, k, 1)
    w, _ = operands(op)
    result = kb.run(kb.plan(op, et, **overrides), w, np.ones((1, k)))[0]
    np.testing.assert_array_equal(result, [summed(row) for row in w])
    assert not np.array_equal(result, [in_turn(row) for row in w])


def test_old_and_new_gemm_agree_bit_for_bit_at_the_same_split(et):
    op = MulMat(64, 2048, 40)
    old, new, other = (
        kb.run(kb.plan(op, et, variant=variant, k_split=split), *operands(op))
        for variant, split in [("before", 2), ("after", 2), ("after", 4)]
    )
    np.testing.assert_array_equal(old, new)
    assert not np.array_equal(old, other)


@pytest.mark.parametrize(
    ("tokens", "overrides", "rule"),
    [
        (40, {"wait_ready": False}, "race"),
        (40, {"wait_consumed": False}, "race"),
        (40, {"window_stride": 8192}, "race"),
        (40, {"window": 48}, "out-of-bounds"),
        (1, {"wait_staged": False}, "race"),
        (1, {"atomic_store": False}, "shared-line"),
        (1, {"l2_scratchpad": 0.004}, "out-of-bounds"),
    ],
)
def test_a_wrong_plan_fails_the_check_and_gives_a_wrong_answer(et, tokens, overrides, rule):
    plan = kb.plan(MulMat(32, 2048, tokens), et, k_split=1, **overrides)
    assert rule in {finding.rule for finding in kb.explain(plan).findings}
    assert error(plan) > 0.01


@given(
    wait=st.sampled_from(["wait_ready", "wait_consumed"]),
    choices=st.fixed_dictionaries({name: st.integers(1, 3) for name in ("window", "buffer_depth", "reuse")}),
    prefetch=st.booleans(),
    rows=st.sampled_from([16, 16 * 9]),
)
def test_the_checker_and_the_run_agree_on_a_missing_wait(et, wait, choices, prefetch, rows):
    plan = kb.plan(MulMat(rows, 64, 20), et, k_split=1, prefetch=prefetch, **{wait: False}, **choices, **SMALL_CHIP)
    assert bool(plan.check()) == (error(plan) > 1e-5)


def test_a_missing_wait_goes_unseen_in_a_lucky_order(et):
    plan = kb.plan(MulMat(32, 2048, 40), et, k_split=1, wait_consumed=False)
    w, x = operands(plan.op)
    assert reference.relative_error(run_as_written(plan, w, x), reference.mul_mat(w, x)) < 1e-5


def test_a_missing_wait_that_only_matters_in_later_rounds_is_found(et):
    plan = kb.plan(MulMat(16 * 80, 64, 32), et, buffer_depth=5, wait_consumed=False, **SMALL_CHIP)
    assert {finding.rule for finding in plan.check()} == {"race"}


def test_bad_arguments(et):
    plan, (w, x) = kb.plan(MulMat(32, 16, 2), et), operands(MulMat(32, 16, 2))
    for arguments, cause in [
        ((plan, x, w), r"the plan is for a \(32, 16\) weight"),
        ((plan, w), "not 1 arrays"),
        (("MUL_MAT", w, x), "result of kb.plan"),
        ((kb.plan(MulMat(32, 16, 2, "f16"), et), w, x), "models f32 only"),
    ]:
        with pytest.raises(kb.InputError, match=cause):
            kb.run(*arguments)
