"""Plans against what the backend's own host code chooses."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_plans import one_of, sizes

import kernelbook as kb
from kernelbook.ops import reference
from kernelbook.shapes import FlashAttn, MulMat, MulMatId

CASES = json.loads(Path(__file__).with_name("hexagon-layouts.json").read_text())["cases"]
_INPUTS = {"op", "device", "vtcm_size", "before"}


@pytest.mark.parametrize("variant", ["before", "after"])
def test_every_recorded_op(variant):
    for case in CASES:
        # The backend does not ask whether an op fits in the phone's memory.
        memory = {"vtcm_size": case.get("vtcm_size", 8), "dram_size": 1000}
        plan = kb.plan(case["op"], case["device"], variant=variant, **memory)
        ours = {"kernel": plan.kernel, "local_bytes": plan.local_bytes, **plan.choices()}
        if isinstance(plan.op, MulMatId) and plan.kernel == "hmx-tiled":
            ours |= {"chunk_tokens": plan.chunk.tokens, "chunk_rows": plan.chunk.rows}
        theirs = case["before"] if variant == "before" else {name: case[name] for name in case.keys() - _INPUTS}
        assert {name: ours.get(name) for name in theirs} == theirs, case["op"]


def fused(parts, k, tokens, kind="q4_0"):
    return MulMat(sum(parts), k, tokens, kind, parts=tuple(parts))


@given(st.lists(one_of(32, 96, 1024), min_size=2, max_size=3), sizes(12_000, 32), sizes(4), one_of(1, 8))
def test_products_are_fused_only_if_they_are_equal_and_fit(phone, parts, k, tokens, vtcm_size):
    plan = kb.plan(fused(parts, k, tokens), phone, vtcm_size=vtcm_size)
    together = kb.plan(fused(parts, k, tokens), phone, vtcm_size=vtcm_size, kernel="hvx-flat", depth=2)
    fuses = parts[-1] == parts[-2] and together.local_bytes <= vtcm_size * 2**20
    assert (plan.kernel != "not-fused") == fuses
    assert plan.check() == []
    if not fuses:
        apart = [kb.explain(kb.plan(product.op, plan.device)).seconds for product in plan.made_by.parts]
        assert kb.explain(plan).seconds == pytest.approx(sum(apart))
        assert sum(product.op.rows for product in plan.made_by.parts) == sum(parts)


def test_a_fusion_that_does_not_fit_stays_on_the_npu():
    plan = kb.plan(fused([384, 128, 128], 800, 2, "q8_0"), "s26+", vtcm_size=1)
    assert [(product.op.rows, product.kernel) for product in plan.made_by.parts] == [
        (384, "hvx-tiled"),
        (256, "hvx-tiled"),
    ]


@pytest.mark.parametrize("parts", [[64, 40], [64, 64, 32]])
def test_products_that_are_not_fused_run(phone, parts):
    w, x = np.split(np.random.default_rng(0).standard_normal((sum(parts) + 2, 64), np.float32), [sum(parts)])
    plan, w = kb.plan(fused(parts, 64, 2), phone), kb.quantize(w, "q4_0")
    assert plan.kernel == "not-fused"
    assert reference.nmse(kb.run(plan, w, x), reference.mul_mat(kb.dequantize(w), x)) < 5e-4


@given(sizes(64), sizes(4000), one_of(40, 64, 256), st.integers(1, 4))
def test_attention_over_several_sequences_is_left_to_the_cpu(phone, tokens, kv, size, sequences):
    assert (kb.plan(FlashAttn(4, 2, tokens, kv, size, size, sequences), phone).kernel == "cpu") == (sequences > 1)


@settings(max_examples=8)
@given(one_of((1, 1), (2, 1), (1, 2)), one_of((1, 1), (3, 1), (2, 2)), sizes(3))
def test_float_activations_are_staged_unless_the_weight_is_batched(phone, batch, repeat, tokens):
    op = MulMat(20, 64, tokens, "f32", batch=batch, repeat=repeat)
    plan = kb.plan(op, phone)
    assert plan.kernel == ("hvx-tiled" if batch == (1, 1) else "hvx-flat")
    random = np.random.default_rng(0)
    w = random.standard_normal((*batch[::-1], 20, 64), np.float32)
    x = random.standard_normal((batch[1] * repeat[1], batch[0] * repeat[0], tokens, 64), np.float32)
    assert reference.relative_error(kb.run(plan, w, x), reference.mul_mat(w, x)) < 1e-5


@pytest.mark.parametrize("kernel", ["hmx-pipe", "hmx-seq", "hvx"])
def test_a_kernel_that_is_asked_for_takes_them(phone, kernel):
    plan = kb.plan(FlashAttn(4, 2, 8, 256, 64, 64, sequences=5), phone, kernel=kernel)
    result = kb.explain(plan)
    assert (result.kernel, result.findings) == (kernel, [])
    assert result.seconds == pytest.approx(result.timeline.end.max())


def test_upstreams_two_faults_fail_ggmls_limit_and_only_they():
    random = np.random.default_rng(0)
    w = kb.quantize(random.standard_normal((1, 128, 16384), np.float32), "f16")
    x = random.standard_normal((4, 32, 16384), np.float32)
    q, k, v = random.standard_normal((3, 8, 64, 64), np.float32)
    distance = np.subtract.outer(np.arange(64), np.arange(64))
    mask = np.where(distance < 0, -np.inf, -distance).astype(np.float32)

    def grouped(**overrides):
        made = kb.plan("MUL_MAT(type_a=f16,m=128,n=32,k=16384,nr=[4,1])", "s26+", **overrides)
        return reference.nmse(kb.run(made, w, x), reference.mul_mat(kb.dequantize(w), x))

    def alibi(**overrides):
        made = kb.plan("FLASH_ATTN_EXT(hsk=64,nh=8,kv=64,nb=64,max_bias=8)", "s26+", **overrides)
        return reference.nmse(kb.run(made, q, k, v, mask), reference.flash_attn_ext(q, k, v, mask, max_bias=8))

    assert min(grouped(second_chunk_bug=True), alibi()) > 100 * 5e-4
    assert max(grouped(), alibi(kernel="hvx")) < 5e-4
