"""Block formats as operands, as the workspace and as codes."""

import jax.numpy as jnp
import numpy as np
import pytest

import kernelbook as kb
from kernelbook.design import Buffer, Engine, Kernel, MulMat, Op, Pass
from kernelbook.ops.reference import nmse
from kernelbook.ops.weights import TYPES
from kernelbook.shapes import is_quantised

GPU = "rtx-4090"
X = np.random.default_rng(0).standard_normal((2, 512), np.float32) + np.float32(0.5)
FORMATS = [type for type in TYPES if is_quantised(type)]


class Copy(Kernel):
    op = Op(lambda x: x + 0, x=(X.shape, "kind"), kind="f32")

    def blocks(self):
        return 2

    def body(self, block, x, y):
        Engine(block, "warps").copy(x[block.index], into=y[block.index])


class Detour(Kernel):
    op = Copy.op
    kind: str = "q8_1"

    def workspace(self):
        return [Buffer("kept", X.shape, self.kind)]

    def passes(self):
        return [
            Pass(lambda block, x, kept: Engine(block, "warps").copy(x[block.index], into=kept[block.index]), blocks=2),
            Pass(lambda block, kept, y: Engine(block, "warps").copy(kept, into=y)),
        ]


@pytest.mark.parametrize("type", TYPES)
def test_every_type_is_run_as_an_operand(type):
    x = kb.quantize(X, type)
    np.testing.assert_allclose(kb.run(kb.plan(Copy.op.resized(kind=type), GPU, Copy), x), kb.dequantize(x), atol=1e-6)


@pytest.mark.parametrize("type", TYPES)
def test_a_copy_into_any_type_rounds_as_kb_quantize_does(type):
    result = kb.run(kb.plan(Copy.op, GPU, Detour, kind=type), X)
    np.testing.assert_allclose(result, kb.dequantize(kb.quantize(X, type)), atol=1e-6)


def test_a_nan_survives_quantising_and_spoils_only_its_block():
    x = X.copy()
    x[1, 40] = np.nan
    is_spoilt = np.isnan(kb.run(kb.plan(Copy.op, GPU, Detour), x))
    assert np.argwhere(is_spoilt).tolist() == [[1, column] for column in range(32, 64)]


@pytest.mark.parametrize("type", FORMATS)
def test_a_value_is_its_scale_times_its_code_plus_its_minimum(type):
    group = 16 if type in ("q2_k", "q3_k", "q6_k") else 32

    class Fields(Kernel):
        op = Op(lambda x: (x.reshape(2, -1, group), x[:, ::group], x[:, 1::group]), x=(X.shape, type))

        def body(self, block, x, y0, y1, y2):
            def fields(x):
                assert (x.codes.dtype, x.scales.dtype, x.minimums.dtype) == (jnp.int8, jnp.float32, jnp.float32)
                return x.codes.astype(jnp.float32), x.scales, x.minimums

            Engine(block, "warps").compute(fields, x.coded(), into=(y0, y1, y2))

    x = kb.quantize(X, type)
    codes, scales, minimums = map(np.asarray, kb.run(kb.plan(Fields.op, GPU, Fields), x))
    values = scales[..., None] * codes + minimums[..., None]
    np.testing.assert_allclose(values.reshape(X.shape), kb.dequantize(x), atol=1e-6)
    assert minimums.any() == (type in ("q4_1", "q5_1", "q2_k", "q4_k", "q5_k"))


class OfCodes(Kernel):
    def body(self, block, w, x, y):
        def product(w, x):
            dots = jnp.einsum("tgi,rgi->trg", x.codes, w.codes, preferred_element_type=jnp.int32)
            return (dots * x.scales[:, None] * w.scales).sum(axis=-1)

        Engine(block, "warps").compute(product, w.coded(), x.coded(), into=y)


@pytest.mark.parametrize("is_given_quantised", [False, True])
def test_quantised_activations_reach_the_kernel_as_such(is_given_quantised):
    plan = kb.plan("MUL_MAT(type_a=q4_0,type_b=q8_1,m=2,n=2,k=512)", GPU, OfCodes)
    w, x = kb.quantize(X[::-1], "q4_0"), kb.quantize(X, "q8_1")
    weights, rounded = (np.asarray(kb.dequantize(one), np.float64) for one in (w, x))
    result = kb.run(plan, w, x if is_given_quantised else X)
    assert nmse(result, rounded @ weights.T) < 1e-12 < 1e-9 < nmse(result, X @ weights.T)


def test_floats_have_no_codes():
    with pytest.raises(kb.InputError, match=r"OfCodes.body, line \d+.*x is f32, which has no codes"):
        kb.plan(MulMat(2, 512, 2, "q4_0"), GPU, OfCodes).check()


def test_an_operand_is_never_quantised_again_to_another_format():
    with pytest.raises(kb.InputError, match="the plan is for q4_0, and x is q8_0"):
        kb.run(kb.plan(Copy.op.resized(kind="q4_0"), GPU, Copy), kb.quantize(X, "q8_0"))


def test_a_window_may_not_cut_a_block():
    class Halves(Copy):
        def body(self, block, x, y):
            Engine(block, "warps").copy(x[block.index, 16:48], into=y[block.index, 16:48])

    with pytest.raises(kb.InputError, match=r"Halves.body, line \d+.*cut at multiples of 32"):
        kb.plan(Copy.op.resized(kind="q4_0"), GPU, Halves).check()


def test_a_gemv_on_codes_asks_less_of_an_sm_than_one_that_decodes():
    def of_codes(x, w):
        sums = jnp.einsum("tgi,rgi->trg", x.codes, w.codes, preferred_element_type=jnp.int32)
        return (sums * x.scales[:, None] * w.scales).sum(axis=-1)

    class Gemv(Kernel):
        on_codes: bool = True

        def blocks(self):
            return self.op.rows

        def body(self, block, w, x, y):
            row = slice(block.index, block.index + 1)
            function, *tiles = (of_codes, x.coded(), w[row].coded()) if self.on_codes else (jnp.inner, x, w[row])
            Engine(block, "warps").compute(function, *tiles, into=y[:, row], lanes="k")

    op = "MUL_MAT(type_a=q4_0,type_b=q8_1,m=4096,n=1,k=4096)"
    codes, values = (kb.explain(kb.plan(op, "rtx-3090", Gemv, on_codes=on)) for on in (True, False))
    assert codes.seconds < values.seconds
    assert codes.profile.pipes["issue slots"] < 0.7 * values.profile.pipes["issue slots"]
