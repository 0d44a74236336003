"""Once a kernel states its threads, a missing barrier is a race, and the result shows it."""

import pytest
from gpu_kernels import (
    Attention,
    Gemv,
    Pipelined,
    Prefetching,
    Specialised,
    Tiled,
    halves,
    is_attention_right,
    is_right,
    kernel_of,
    product,
    rules,
)

import kernelbook as kb
from kernelbook.design import Buffer, Engine, MulMat, verify

GEMM = halves(rows=70, k=100, tokens=40)
SQUARE = MulMat(32, 32, 32)
SHARED, OTHER, HELD = Buffer("a", (32, 32)), Buffer("b", (32, 32)), Buffer("held", (32, 32), memory="registers")
SOUND, RACY = (set(), True), ({"race"}, False)


def outcome(op, device, kernel, **overrides):
    plan = kb.plan(op, device, kernel, kernel=kernel.name, **overrides)
    return rules(plan), is_right(plan)


@pytest.mark.parametrize("kernel", [Tiled, Pipelined, Specialised, Prefetching])
def test_each_way_to_load_is_sound_with_its_barriers(gpu, kernel):
    assert outcome(GEMM, gpu, kernel) == outcome(GEMM, "t4", kernel) == outcome(GEMM, "s25+", kernel) == SOUND


@pytest.mark.parametrize(
    ("kernel", "omits"),
    [
        (Tiled, "first barrier"),
        (Tiled, "second barrier"),
        (Pipelined, "wait"),
        (Pipelined, "barrier"),
        (Specialised, "wait"),
        (Specialised, "release"),
        (Prefetching, "first barrier"),
        (Prefetching, "second barrier"),
    ],
)
def test_each_barrier_and_wait_is_needed(gpu, kernel, omits):
    assert outcome(GEMM, gpu, kernel, omits=omits) == RACY


def test_a_gemv_and_attention_need_barriers_too(gpu):
    gemv = MulMat(40, 512, 1, "q4_0")
    assert outcome(gemv, gpu, Gemv, staged=True) == SOUND
    assert outcome(gemv, gpu, Gemv, staged=True, omits="first barrier") == RACY
    op = "FLASH_ATTN_EXT(hsk=32,nh=1,kv=128,nb=16)"
    for omits, expected in (("", SOUND), ("first barrier", RACY)):
        plan = kb.plan(op, gpu, Attention, omits=omits)
        assert (rules(plan), is_attention_right(plan)) == expected


def test_a_second_copy_of_each_tile_spares_the_second_barrier(gpu):
    assert outcome(GEMM, gpu, Tiled, omits="second barrier", stages=2) == SOUND


def test_the_finding_names_the_barrier_and_the_lines(gpu):
    plan = kb.plan(GEMM, gpu, Tiled, omits="first barrier")
    message = plan.check()[0].message
    assert "no barrier" in message and "warps.compute(" in message and "warps.copy(" in message
    assert kb.explain(plan).speedup is None
    assert not verify(Tiled, gpu, [GEMM], orders=1, omits="first barrier")


def test_threads_count_only_on_a_gpu_and_only_if_stated(gpu):
    class Unstated(Tiled):
        block_threads = None

    assert outcome(GEMM, "s25+", Tiled, omits="first barrier") == SOUND
    assert outcome(GEMM, gpu, Unstated, omits="first barrier") == SOUND


def loads_then(hold, **how):
    def steps(warps, w, x, y, a):
        hold(warps, warps.copy(x, into=a, **how))
        warps.compute(product, a, w, into=y)

    return steps


@pytest.mark.parametrize(
    ("hold", "asynchronous", "expected"),
    [
        (lambda warps, _: warps.block.barrier(), False, SOUND),
        (lambda warps, _: warps.block.barrier(), True, RACY),
        (Engine.wait, False, SOUND),
        (Engine.wait, True, SOUND),
    ],
)
@pytest.mark.parametrize("has_cp_async", [True, False])
def test_a_barrier_does_not_wait_for_an_asynchronous_copy(gpu, hold, asynchronous, expected, has_cp_async):
    kernel = kernel_of(loads_then(hold, asynchronous=asynchronous), SHARED)
    assert outcome(SQUARE, gpu if has_cp_async else "t4", kernel) == expected


@pytest.mark.parametrize("device", ["rtx-4090", "s25+", "t4"])
def test_an_asynchronous_copy_needs_its_wait_on_every_device(device):
    kernel = kernel_of(loads_then(lambda *_: None, asynchronous=True), SHARED, threads=None)
    assert outcome(SQUARE, device, kernel) == RACY


@pytest.mark.parametrize(("first_is_asynchronous", "expected"), [(False, SOUND), (True, RACY)])
def test_a_wait_covers_only_what_its_step_follows(gpu, first_is_asynchronous, expected):
    def steps(warps, w, x, y, a, b):
        warps.copy(x, into=a, asynchronous=first_is_asynchronous)
        warps.wait(warps.copy(w, into=b))
        warps.compute(product, a, b, into=y)

    assert outcome(SQUARE, gpu, kernel_of(steps, SHARED, OTHER)) == expected


def test_registers_need_no_barrier(gpu):
    assert outcome(SQUARE, gpu, kernel_of(loads_then(lambda *_: None), HELD)) == SOUND


def test_an_engine_waits_for_what_another_loads_into_registers(gpu):
    def steps(warps, w, x, y, held):
        Engine(warps.block, "loader").copy(x, into=held)
        warps.compute(product, held, w, into=y)

    assert outcome(SQUARE, gpu, kernel_of(steps, HELD)) == RACY


def test_sums_in_shared_memory_that_each_thread_keeps_to_itself_need_no_barrier(gpu):
    def steps(warps, w, x, y, sums):
        warps.fill(sums, 0)
        for k in (slice(0, 16), slice(16, 32)):
            warps.compute(lambda sums, x, w: sums + x @ w.T, sums, x[:, k], w[:, k], into=sums)
        warps.copy(sums, into=y)

    assert outcome(SQUARE, gpu, kernel_of(steps, SHARED)) == SOUND


@pytest.mark.parametrize(
    ("writes", "reads"),
    [
        (lambda x, w: w @ x.T, lambda a: a.T),
        (product, lambda a: a - a.max(axis=0) + a.max(axis=0)),
    ],
    ids=["transpose", "reduction"],
)
def test_a_step_that_reads_the_values_of_other_threads_needs_a_barrier(gpu, writes, reads):
    def steps(warps, w, x, y, a):
        warps.compute(writes, x, w, into=a)
        warps.compute(reads, a, into=y)

    assert outcome(SQUARE, gpu, kernel_of(steps, SHARED)) == RACY
