"""Kernel choice, layouts and solvers. Expected sizes come from the backend's own sizing functions, or by hand."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.design.ops.routing import typical_routing
from kernelbook.design.plan import launches_of, packs_of
from kernelbook.shapes import FlashAttn, MulMat, MulMatId
from kernelbook.sim import simulator
from kernelbook.sim.packing import pack

VARIANTS = ("before", "after")
MIB = 1 << 20


def q4(rows, k, tokens, **more):
    return MulMat(rows, k, tokens, "q4_0", **more)


@pytest.mark.parametrize(
    ("op", "chunk", "totals"),
    [
        (q4(6144, 2048, 742), (768, 352, 8), (8_274_176, 8_013_824)),
        (q4(2048, 6144, 742), (256, 128, 8), (8_192_256, 7_407_616)),
        (q4(1536, 12288, 741), (160, 64, 1), (8_298_752, 8_103_936)),
    ],
)
def test_the_chunk_solver(phone, op, chunk, totals):
    for variant, total in zip(VARIANTS, totals, strict=True):
        plan = kb.plan(op, phone, variant=variant)
        assert (plan.kernel, plan.chunk, plan.local_bytes) == ("hmx-tiled", chunk, total)


@pytest.mark.parametrize(
    ("group", "tokens", "kv", "before", "after"),
    [
        (8, 741, 768, (164, 256, 8_097_920), (168, 256, 8_347_776)),
        (4, 1024, 16384, (208, 640, 8_187_008), (208, 640, 8_187_008)),
        (8, 1, 1024, (4, 320, 1_271_424), (4, 320, 1_263_232)),
    ],
)
def test_the_block_solver(phone, group, tokens, kv, before, after):
    for variant, expected in zip(VARIANTS, (before, after), strict=True):
        plan = kb.plan(FlashAttn(group, 1, tokens, kv, 256, 256), phone, variant=variant)
        assert (plan.kernel, (plan.block_tokens, plan.block_keys, plan.local_bytes)) == ("hmx-pipe", expected)


@pytest.mark.parametrize(
    ("op", "kernel", "total"),
    [
        (q4(2048, 2048, 1), "hvx-tiled", 36 * 2048 + 8 * 16 * 640 * 64 + 8 * 8192),
        (q4(8190, 2048, 1), "hvx-tiled", 36 * 2048 + 8 * 16 * 640 * 64 + 8 * 4 * 8192),
        (q4(2048, 8192, 1), "hvx-tiled", 36 * 8192 + 8 * 4 * 640 * 256 + 8 * 4 * 8192),
        (MulMat(64, 96, 3, "q4_1"), "hvx-tiled", 3 * 40 * 128 + 8 * 16 * 640 * 3 + 8 * 512),
        (q4(16384, 2048, 1, parts=(8192, 8192)), "hvx-tiled", 36 * 2048 + 2 * 8 * 8 * 640 * 64 + 8 * 8192),
        (MulMatId(2880, 2880, 1, 32, 4, False, "mxfp4"), "hvx-tiled", 4 * 36 * 2944 + 8 * 16 * 640 * 90 + 8 * 11776),
        (MulMat(100, 200, 1, "f16"), "hvx-tiled", 512 + 8 * 16 * 512 + 8 * 512),
        (MulMat(8, 200, 2, "f16", batch=(2, 1)), "hvx-flat", 8 * 16 * 800 + 8 * 16 * 400),
        (FlashAttn(32, 8, 1, 4096, 64, 64), "hvx", 8 * (256 + 2 * 128 * 128 + 16384 + 256)),
        (FlashAttn(1, 1, 9, 99, 80, 40, mask=False), "hvx", 8 * (384 + 128 * 256 + 128 * 128 + 256)),
        # One row block of 32 tokens and two heads; 64 rows; the scales; the f16 weights, two raw ones and the output.
        (MulMat(64, 64, 9, "f16", repeat=(2, 1)), "hmx-tiled", 8192 + 2048 + 3 * 8192 + 8192),
        # For experts, 8 x 4 tokens in one nominal chunk, with no staging.
        (MulMatId(64, 64, 8, 16, 4, True, "q4_0"), "hmx-tiled", 2048 + 4096 + 4096 + 4096 + 8192),
    ],
)
def test_totals_by_hand(phone, op, kernel, total):
    plan = kb.plan(op, phone)
    assert (plan.kernel, plan.local_bytes) == (kernel, total)


def test_the_flat_kernel_takes_what_the_tiled_one_has_no_room_for(phone):
    plan = kb.plan(q4(64, 1024, 200), phone, kernel="hvx-flat")
    assert plan.local_bytes == 200 * (1024 + 128) + 8 * 16 * 640 * 32 + 8 * 4096
    fused = kb.plan(q4(64, 8192, 4, parts=(32, 32)), phone, vtcm_size=6)
    assert (fused.kernel, fused.depth) == ("hvx-flat", 2)
    assert dict(fused.refused)["hvx-tiled"] == "at depth 2 it needs 6,684,672 B, and VTCM holds 6,291,456"


def test_only_the_new_layouts_overlap(phone):
    def overlaps(op, variant):
        pairs = combinations(kb.plan(op, phone, variant=variant).buffers, 2)
        return {(a.name, b.name) for a, b in pairs if a.offset < b.offset + b.size and b.offset < a.offset + a.size}

    product, attention = q4(6144, 2048, 742), FlashAttn(8, 1, 741, 768, 256, 256)
    assert overlaps(product, "before") == overlaps(attention, "before") == set()
    assert {b for _, b in overlaps(product, "after")} == {"staging"}
    assert overlaps(attention, "after") == {("O tiles 0", "raw Q"), ("O tiles 1", "raw Q")}


@pytest.mark.parametrize(
    ("op", "kernel", "cause"),
    [
        (q4(64, 64, 4), "hvx-tiled", "more than 4 tokens"),
        (q4(64, 64, 5), "hmx-tiled", None),
        (q4(32768, 64, 1), "hvx-tiled", "more than 4 tokens"),
        (q4(32769, 64, 1), "cpu", "at most 32,768 rows"),
        (q4(64, 64, 9, repeat=(2, 1)), "cpu", "may not be batched"),
        (MulMat(64, 256, 9, "q4_k"), "cpu", "no kernel for q4_k weights"),
        (MulMat(64, 256, 9, "bf16"), "cpu", "no kernel for bf16"),
        (MulMat(64, 256, 9, "q8_0", "f16"), "cpu", "no kernel for q8_0 x f16"),
        (MulMat(64, 256, 9, "iq4_nl"), "hmx-tiled", None),
        (MulMat(60, 64, 9, "f16"), "hvx-tiled", "multiples of 32"),
        (MulMat(64, 64, 9, "f32", batch=(2, 1)), "hvx-flat", "needs f16 weights"),
        (MulMatId(64, 64, 9, 4, 2, True, "f16"), "cpu", "no kernel for f16 experts"),
        (MulMatId(64, 64, 4, 8, 8, False, "q4_0"), "hvx-tiled", "more than 4 tokens"),
        (MulMatId(64, 65536, 1, 4, 2, True, "q4_0"), "cpu", "no flat kernel"),
        (FlashAttn(8, 2, 4, 512, 128, 128), "hvx", "up to 128"),
        (FlashAttn(8, 2, 5, 512, 128, 128), "hmx-pipe", None),
        (FlashAttn(8, 2, 1, 128, 256, 256), "hmx-seq", "needs 3 blocks"),
        (FlashAttn(8, 2, 99, 512, 96, 96), "hvx", "multiples of 64"),
        (FlashAttn(8, 2, 99, 512, 64, 64, key_type="q8_0"), "cpu", "must be f16"),
    ],
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_kernel_choice_and_its_reasons(phone, op, kernel, cause, variant):
    plan = kb.plan(op, phone, variant=variant)
    assert plan.kernel == kernel
    assert cause in repr(plan.refused) if cause else not plan.refused


@pytest.mark.parametrize("op", [q4(2048, 2048, 99), q4(2048, 2048, 1), FlashAttn(8, 2, 99, 512, 64, 64)])
def test_a_vtcm_too_small_for_any_kernel_falls_back_and_says_why(phone, op):
    result = kb.explain(kb.plan(op, phone, vtcm_size=0.03))
    assert (result.kernel, result.local_bytes) == ("cpu", 0)
    assert "VTCM holds 31,457" in " ".join(repr(result).split())


def sized(step, most):
    return st.integers(1, most).map(lambda n: n * step)


QUANTISED = st.sampled_from(["q4_0", "q4_1", "q8_0", "mxfp4"])
TOKENS = st.integers(1, 6) | st.integers(1, 1100)
PRODUCTS = st.builds(
    MulMat, st.integers(1, 9000) | sized(32, 200), sized(32, 400), TOKENS, QUANTISED | st.sampled_from(["f16", "f32"])
)
BATCHES = st.builds(
    MulMat, sized(32, 99), sized(32, 8), TOKENS, st.just("f16"), repeat=st.tuples(st.integers(1, 8), st.integers(1, 2))
)
EXPERTS = st.builds(
    MulMatId, sized(32, 99), sized(32, 99), TOKENS, st.integers(8, 128), st.integers(1, 8), st.booleans(), QUANTISED
)
ATTENTION = st.builds(
    lambda kv_heads, group, *sizes: FlashAttn(kv_heads * group, kv_heads, *sizes),
    *(st.integers(1, 4), st.integers(1, 9), TOKENS, st.integers(1, 400) | sized(256, 128)),
    *(sized(64, 8) | sized(8, 20), sized(64, 8), st.just(1), st.booleans()),
)
OPS = PRODUCTS | BATCHES | EXPERTS | ATTENTION


@settings(max_examples=300)
@given(OPS, st.sampled_from(VARIANTS), st.sampled_from([0.25, 1, 4, 8, 16]), st.integers(1, 8))
def test_no_solved_layout_overlaps_live_buffers_or_exceeds_vtcm(phone, op, variant, mib, threads):
    plan = kb.plan(op, phone.with_values({"vtcm_size": mib, "threads": threads}), variant=variant)
    assert plan.local_bytes <= mib * MIB
    assert plan.check() == []


@settings(max_examples=60)
@given(OPS.filter(lambda op: op.flops < 3e9), st.sampled_from(VARIANTS))
def test_the_shortened_pipeline_takes_as_long_as_the_whole(phone, op, variant):
    plan = kb.plan(op, phone, variant=variant, vtcm_size=2)
    launches = zip(launches_of(plan), launches_of(plan, whole=True), packs_of(plan), strict=True)
    for short, whole, packed in launches:
        packs = packed, pack(whole.pipeline, phone.timed)
        times = [simulator.seconds_by_figure(one, phone.costs()).sum() for one in packs]
        assert times[0] == pytest.approx(times[1], rel=0.01)
        assert sum(short.pipeline.counts()) == len(whole.pipeline.steps)
    result = kb.explain(plan)
    assert result.seconds > result.roofline_seconds


@settings(max_examples=100)
@given(EXPERTS)
def test_the_typical_routing_could_happen(op):
    counts = typical_routing(op)
    assert (len(counts), sum(counts), sum(map(bool, counts))) == (op.experts, op.tokens * op.used, op.touched)
    assert max(counts) <= op.tokens


def test_an_expert_can_use_more_than_the_hosts_total(phone):
    plan = kb.plan(MulMatId(2880, 2880, 64, 32, 4, False, "q4_0"), phone)
    assert plan.local_bytes < max(b.offset + b.size for b in plan.tiling(20)[1]) <= 8 * MIB
    assert "nominal" in repr(plan)


def test_the_switches_are_all_that_separates_before_from_after(phone):
    def steps(plan):
        return plan.kernel, plan.choices(), plan.buffers, [packed.fingerprint for packed in packs_of(plan)]

    old = dict.fromkeys(["new_layout", "early_fetch", "q_by_dma", "hold_lock", "workers_poll"], False)
    for op in (q4(6144, 2048, 64), q4(6144, 2048, 1), FlashAttn(8, 1, 741, 768, 256, 256)):
        assert (
            steps(kb.plan(op, phone, **old)) == steps(kb.plan(op, phone, variant="before")) != steps(kb.plan(op, phone))
        )
    assert steps(kb.plan(q4(6144, 2048, 1), "s25+")) == steps(kb.plan(q4(6144, 2048, 1), "s25+", variant="before"))


def test_an_unpipelined_product_by_hand(phone):
    """Before: the lock, 32 rows in 16 requests on one thread, and two chunks with nothing overlapped."""
    slow = {"launch": 1, "hmx_lock": 20, "wake": 3, "dma_request": 1, "dma_row": 10, "clock": 1, "peak_rate": 65.536}
    slow |= {"convert_vector": 1000, "dequantise_tile": 500, "store_vector": 250}
    plan = kb.plan(q4(256, 64, 32), phone, variant="before", chunk_rows=128, **slow)
    prepare, fetch, dequantise, multiply, store = 1.02 + 16 * 4, 1.08, 3 + 0.5, 0.008, 3 + 4 * 4 * 0.25
    expected = 1 + 20 + prepare + 2 * (fetch + dequantise + multiply + store)
    assert kb.explain(plan).seconds == pytest.approx(expected * 1e-6)


def test_fetching_earlier_removes_the_stall_on_dma(phone):
    before, after = (kb.explain(kb.plan(q4(6144, 2048, 40), phone, variant=variant)) for variant in VARIANTS)
    assert before.stalls[0][:3] == ("HVX", "fetch weights", "DMA")
    assert before.busy["HVX"] + sum(stall.share for stall in before.stalls) == pytest.approx(1, abs=0.03)
    assert after.stalls[0].share * after.seconds < 0.5 * before.stalls[0].share * before.seconds


def test_a_chunk_that_does_not_fit_is_found(phone):
    plan = kb.plan(q4(6144, 2048, 742), phone, chunk_tokens=768, chunk_rows=416)
    assert {finding.rule for finding in plan.check()} == {"out-of-bounds"}
    assert kb.plan(q4(6144, 2048, 742), phone, chunk_rows=416).chunk == (672, 416, 8)


@pytest.mark.parametrize(
    ("op", "overrides", "cause"),
    [
        (q4(64, 64, 9), {"chunk_rows": 40}, "multiple of 32"),
        (q4(64, 64, 9), {"prep_threads": 9}, "more than the 8 HVX threads"),
        (q4(64, 64, 9), {"kernel": "hvx"}, "not a kernel for this op"),
        (q4(64, 64, 9), {"place": "output"}, "BUFFER@OFFSET"),
        (q4(64, 64, 9), {"place": "outptu 0@0"}, "Did you mean 'output 0'"),
        (q4(64, 64, 9), {"place": "output 0@3"}, "whole vector"),
        (q4(64, 64, 9), {"design": "et"}, "cannot take the design et"),
        (q4(64, 64, 9, parts=(32, 32)), {}, "fuses only"),
        (MulMat(64, 256, 9, "q4_k"), {"kernel": "hmx-tiled"}, "cannot take this op: it has no kernel for q4_k"),
    ],
)
def test_bad_overrides(phone, op, overrides, cause):
    with pytest.raises(kb.InputError, match=cause):
        kb.plan(op, phone, **overrides)


def test_a_vtcm_given_in_bytes_is_not_taken_for_terabytes(phone):
    with pytest.raises(kb.InputError, match="4,194,304 MiB, which no NPU has"):
        kb.plan(MulMat(64, 64, 64, "q4_0"), phone, vtcm_size=4 * MIB)


def test_the_hazard_of_alibi_is_named_where_it_applies(phone):
    plans = [kb.plan(FlashAttn(6, 2, tokens, 256, 64, 64, max_bias=8), phone) for tokens in (7, 3)]
    assert ["distant ones are lost" in " ".join(str(plan).split()) for plan in plans] == [True, False]


@pytest.mark.parametrize(
    ("op", "line"), [(q4(6144, 2048, 64), "npu.dequantise(i)"), (FlashAttn(8, 1, 741, 768, 256, 256), "npu.tile_k(j)")]
)
def test_a_finding_names_a_line_of_the_pipeline(phone, op, line):
    for variant in VARIANTS:
        findings = kb.plan(op, phone, variant=variant, wait_dma=False).check()
        assert any(f"pipelined_{variant}" in finding.message and line in finding.message for finding in findings)
