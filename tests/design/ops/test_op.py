"""What an `Op` reads from its function, and what it says of a mistake."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernelbook as kb
from kernelbook.design import Design, Engine, Kernel, Op

GPU = "rtx-4090"
IDS = np.array([5, 2, 5, 9])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def product(w, x):
    return x @ w.T


def double(x):
    return 2 * x


def gather(table, ids):
    return table[ids]


def store(cache, x, rows):
    return cache.at[rows].set(x)


def results_of(op):
    return [(one.name, one.shape, one.type) for one in op.tensors.values() if one.is_result]


class Whole(Kernel):
    """One block calls the op's own function."""

    def body(self, block, *arrays):
        operands = [one for one in arrays if not one.tensor.is_result]

        def function(*values):
            given = self.op.call(*values)
            return tuple(given.values()) if isinstance(given, dict) else given

        results = arrays[len(operands) :]
        Engine(block, "warps").compute(function, *operands, into=results if len(results) > 1 else results[0])


@pytest.mark.parametrize(("type", "block"), [("f32", 128), ("f16", 64), ("q8_0", 34), ("q4_0", 18)])
def test_a_product_has_the_flops_and_bytes_of_its_shapes(type, block):
    op = Op(product, w=((48, 64), type), x=(3, 64))
    assert op.flops == 2 * 48 * 64 * 3
    assert op.bytes == 48 * 2 * block + 3 * 64 * 4 + 3 * 48 * 4


def test_each_value_given_or_summed_is_one_operation_and_a_move_is_none():
    assert Op(lambda x: (x * x).sum(axis=1), x=(4, 10)).flops == 80
    assert Op(lambda x: x.T.reshape(-1)[::-1], x=(4, 10)).flops == 0


def test_a_scan_counts_every_round():
    op = Op(lambda x: jax.lax.scan(lambda total, row: (total + row, None), x[0], x)[0], x=(7, 10))
    assert (op.flops, op.bytes) == (70, 80 * 4)


def test_operands_come_in_the_functions_order_whatever_the_keywords():
    op = Op(product, x=(3, 64), w=(48, 64))
    assert str(op) == "product(w 48x64 f32, x 3x64 f32; y 3x48 f32)"


class Moments(NamedTuple):
    mean: jax.Array
    largest: jax.Array


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: (x.mean(1), x.argmax()), ["y0", "y1"]),
        (lambda x: {"mean": x.mean(1), "largest": x.argmax()}, ["mean", "largest"]),
        (lambda x: Moments(x.mean(1), x.argmax()), ["mean", "largest"]),
    ],
)
def test_several_results_keep_their_order_and_a_number_has_one_axis(function, names):
    assert results_of(Op(function, x=(4, 10))) == [(names[0], (4,), "f32"), (names[1], (1,), "i32")]


def test_several_results_are_run_as_a_tuple():
    op = Op(lambda x: {"sums": x.sum(1), "best": x.argmax(1), "halves": x.astype(jnp.float16)}, x=(4, 10))
    x = normal(4, 10)
    sums, best, halves = kb.run(kb.plan(op, GPU, Whole), x=x)
    np.testing.assert_allclose(sums, x.sum(1), rtol=1e-5)
    assert (best.dtype, best.tolist()) == (np.int32, x.argmax(1).tolist())
    assert (halves.dtype, halves.tolist()) == (np.float32, x.astype(np.float16).tolist())


def test_a_quantised_result_counts_its_own_bytes_and_is_rounded_as_kb_quantize_does():
    op, x = Op(double, x=(2, 64), results="q8_1"), normal(2, 64)
    assert op.bytes == 128 * 4 + 4 * 36
    np.testing.assert_array_equal(kb.run(kb.plan(op, GPU, Whole), x), kb.dequantize(kb.quantize(2 * x, "q8_1")))


def test_only_the_part_that_is_sliced_counts():
    assert Op(lambda x: 2 * x[:3], x=(100, 8)).bytes == 2 * 3 * 8 * 4


def test_a_gather_reads_each_distinct_row_once():
    assert Op(gather, table=((100, 64), "q8_0"), ids=IDS).bytes == 3 * 68 + 4 * 4 + 4 * 64 * 4


class Gather(Kernel):
    op = Op(gather, table=(12, 8), ids=IDS)

    def blocks(self):
        return self.op.ids.shape[0]

    def body(self, block, table, ids, y):
        Engine(block, "warps").copy(table[ids.known[block.index]], into=y[block.index])


def test_a_run_takes_the_sample_values_unless_it_is_given_others():
    plan, table = kb.plan(Gather.op, GPU, Gather), normal(12, 8)
    assert plan.check() == []
    np.testing.assert_array_equal(kb.run(plan, table), table[IDS])
    np.testing.assert_array_equal(kb.run(plan, table, ids=[0, 11, 3, 3]), table[[0, 11, 3, 3]])


class Store(Kernel):
    op = Op(store, cache=((12, 8), "f16"), x=(3, 8), rows=np.array([7, 0, 4]))

    def blocks(self):
        return 3

    def body(self, block, cache, x, rows):
        Engine(block, "warps").copy(x[block.index], into=cache[rows.known[block.index]])


def test_an_update_is_in_place_and_counts_only_its_rows():
    assert results_of(Store.op) == [("cache", (12, 8), "f16")]
    assert Store.op.bytes == 3 * 8 * 2 + 3 * 8 * 4 + 3 * 4


def test_an_update_keeps_the_other_rows_and_leaves_the_callers_array_alone():
    cache, x = normal(12, 8).astype(np.float16), normal(3, 8)
    wanted = cache.copy()
    wanted[[7, 0, 4]] = x
    np.testing.assert_array_equal(kb.run(kb.plan(Store.op, GPU, Store), cache, x), wanted)
    np.testing.assert_array_equal(cache, normal(12, 8).astype(np.float16))


def test_an_operand_that_is_updated_twice_is_still_in_place():
    def store_both(cache, k, v, rows):
        return cache.at[0, rows].set(k).at[1, rows].set(v)

    op = Op(store_both, cache=(2, 1000, 8), k=(4, 8), v=(4, 8), rows=np.arange(4))
    assert results_of(op) == [("cache", (2, 1000, 8), "f32")]
    assert op.bytes == 4 * (4 * 8 * 4) + 4 * 4


def test_a_cache_that_is_updated_and_then_read_counts_whole():
    def store_and_sum(cache, x, rows):
        cache = cache.at[rows].set(x)
        return {"cache": cache, "total": cache.sum(axis=0)}

    op = Op(store_and_sum, cache=(1000, 8), x=(1, 8), rows=np.array([3]))
    assert op.bytes == pytest.approx(1000 * 8 * 4, rel=0.01)


def test_settings_name_sizes_and_types_and_reach_the_function():
    op = Op(lambda x, by: by * x, x=(("tokens", 64), "kind"), tokens=4, kind="f16", by=3.0)
    other = op.resized(tokens=2, kind="q8_0", by=0.5)
    assert (op.x.shape, op.x.type, op.tokens, op.call(2.0)) == ((4, 64), "f16", 4, 6)
    assert (other.x.shape, other.x.type, other.y.shape, other.call(2.0)) == ((2, 64), "q8_0", (2, 64), 1)
    assert other != op == other.resized(tokens=4, kind="f16", by=3.0)


def test_ops_that_differ_only_in_their_samples_are_not_equal():
    assert Op(gather, table=(12, 8), ids=IDS) == Gather.op != Op(gather, table=(12, 8), ids=IDS[::-1])


def test_an_array_of_samples_is_cut_and_a_function_grows():
    def shifted(x, positions):
        return x + positions[:, None]

    fixed = Op(shifted, x=("tokens", 8), positions=np.arange(10, 16), tokens=6)
    growing = Op(shifted, x=("tokens", 8), positions=(("tokens",), "i32", lambda tokens: np.arange(tokens)), tokens=6)
    assert kb.run(kb.plan(fixed.resized(tokens=2), GPU, Whole), np.zeros((2, 8)))[:, 0].tolist() == [10, 11]
    assert kb.run(kb.plan(growing.resized(tokens=9), GPU, Whole), np.zeros((9, 8)))[:, 0].tolist() == [*range(9)]
    with pytest.raises(kb.InputError, match="To let it grow"):
        fixed.resized(tokens=9)


def test_ids_that_are_masked_into_range_are_no_mistake():
    assert Op(lambda ring, positions: ring[positions & 7], ring=(8, 4), positions=np.array([9, 20])).y.shape == (2, 4)


def test_an_op_that_replaces_nothing_has_its_roofline_and_no_speedup():
    op = Op(double, x=(4096, 4096))
    stock = kb.explain(kb.plan(op, GPU))
    assert stock.seconds == pytest.approx(2 * 4096**2 * 4 / 1008e9 + 3e-6, rel=0.01)
    assert kb.explain(kb.plan(Gather.op, GPU, Gather)).speedup is None


def test_a_kernel_does_not_take_another_op_than_its_own():
    assert kb.plan(Store.op, GPU, Gather).is_substitute


def test_kernels_from_one_factory_each_get_their_own_op():
    def kernel_for(activation):
        class Activation(Kernel):
            name = activation.__name__
            op = Op(lambda x: activation(x), x=(2, 8))

            def body(self, block, x, y):
                Engine(block, "warps").compute(activation, x, into=y)

        return Activation

    sine, cosine = kernel_for(jnp.sin), kernel_for(jnp.cos)
    plan = kb.plan(cosine.op, GPU, Design([sine, cosine]))
    np.testing.assert_allclose(kb.run(plan, np.zeros((2, 8))), 1)


MISTAKES = {
    "starts with its JAX function": lambda: Op("double", x=(4,)),
    "needs an operand": lambda: Op(lambda: jnp.ones(3)),
    "takes x, so give its shape": lambda: Op(product, w=(4, 8)),
    "parameter of the function.*'z'": lambda: Op(double, x=(4,), z=(4,)),
    "already has a flops": lambda: Op(double, x=(4,), flops=3),
    "the operand x is a shape": lambda: Op(double, x=None),
    "a shape and a type are a pair": lambda: Op(double, x=(4, 32, "q4_0")),
    "names tokens, so give that a value": lambda: Op(double, x=("tokens", 4)),
    "operand x: each size": lambda: Op(double, x=(0, 4)),
    "operand x: unknown type 'q4_9'": lambda: Op(double, x=((4, 32), "q4_9")),
    "operand x: .*32": lambda: Op(double, x=((4, 33), "q4_0")),
    "whole numbers cannot be guessed": lambda: Op(gather, table=(9, 4), ids=((2,), "i32")),
    "sample values are float64": lambda: Op(gather, table=(9, 4), ids=((2,), "i32", [0.5, 1])),
    r"have the shape \(1,\)": lambda: Op(gather, table=(9, 4), ids=((2,), "i32", [0])),
    "setting for its function": lambda: Op(gather, table=(9, 4), ids=((2,), "i32", lambda count: [0, 1])),
    "go up to 9, and table has 9": lambda: Op(gather, table=(9, 4), ids=IDS),
    "contracting dimensions": lambda: Op(lambda w, x: x @ w, w=(4, 8), x=(2, 8)),
    "use jax.numpy": lambda: Op(lambda x: np.exp(x), x=(4,)),
    "returns an array": lambda: Op(lambda x: None, x=(4,)),
    "no result of the function depends on the operand w": lambda: Op(lambda w, x: 2 * x, w=(4,), x=(4,)),
    "cannot be called 'x'": lambda: Op(lambda x: {"x": 2 * x}, x=(4,)),
    "y is bool: cast it": lambda: Op(lambda x: x > 0, x=(4,)),
    "`results` has 2 type": lambda: Op(double, x=(4,), results=("f32", "f16")),
    "while loop cannot be counted": lambda: Op(lambda x: jax.lax.while_loop(lambda x: x[0] < 9, double, x), x=(4,)),
    "Did you mean 'rms_norm'": lambda: Op(double, x=(4,), replaces="rmsnorm"),
    "unknown setting 'tokens'": lambda: Gather.op.resized(tokens=2),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_starts_with_the_users_line(message):
    with pytest.raises(kb.InputError) as error:
        MISTAKES[message]()
    place, said = str(error.value).split(",`: ", 1)  # the line that it quotes has the message too
    assert f"<lambda>, line {MISTAKES[message].__code__.co_firstlineno}: `" in place
    assert re.search(message, said)


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        ((), {}, "gather takes table, ids, and was given 0"),
        ((np.ones((8, 12)),), {}, r"the plan is for a \(12, 8\) table"),
        ((np.ones((12, 8)), np.ones(4) / 2), {}, "takes whole numbers"),
        ((np.ones((12, 8)),), {"id": IDS}, "Did you mean 'ids'"),
    ],
)
def test_a_run_refuses_the_wrong_operands(arrays, named, message):
    with pytest.raises(kb.InputError, match=message):
        kb.run(kb.plan(Gather.op, GPU, Gather), *arrays, **named)


def test_a_body_with_its_operands_in_another_order_is_refused():
    class Swapped(Gather):
        def body(self, block, ids, table, y):
            pass

    with pytest.raises(kb.InputError, match=r"Swapped.body, line \d+.*in the function's order, table, ids, y"):
        kb.plan(Gather.op, GPU, Swapped)
