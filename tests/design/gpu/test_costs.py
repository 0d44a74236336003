"""What a kernel's steps ask of a GPU's pipes, counted by hand. A GEMM, a GEMV and attention share each mechanism."""

import jax.numpy as jnp
import pytest
from gpu_kernels import (
    Attention,
    Gemv,
    Pipelined,
    Prefetching,
    Specialised,
    Tiled,
    busy,
    halves,
    kernel_of,
    load,
    product,
    profile,
    seconds,
    write_gpu,
)
from pytest import approx

import kernelbook as kb
from kernelbook.design import Buffer, MulMat

# Each has four blocks, one for each SM, and its tiles have rows of 128 B.
GEMM = halves(rows=128, k=256, tokens=128)
GEMV = halves(rows=128, k=256, tokens=1)
ATTENTION = "FLASH_ATTN_EXT(hsk=64,nh=4,kv=256,nb=64)"
ALL_THREE = pytest.mark.parametrize(
    ("op", "kernel", "choices"),
    [
        (GEMM, Tiled, {"tile_k": 64}),
        (GEMV, Gemv, {"tile_k": 64, "staged": True, "lanes": 0}),
        (ATTENTION, Attention, {}),
    ],
    ids=["gemm", "gemv", "attention"],
)


def test_the_pipes_of_a_gemm(gpu):
    pipes = busy(GEMM, gpu, Tiled, tile_k=64)
    strips, result = 2 * 64 * 256 * 2, 64 * 64 * 4  # bytes, of one block
    fragments = 4 * (32 + 32) * 256 * 2  # each of four warps reads the edges of a tile of 32 x 32
    assert pipes["matrix units"] == approx(GEMM.flops / 8192)
    assert pipes["load/store"] == approx((2 * strips + fragments + result) / 128)
    assert pipes["link to L2"] == approx((strips + result) / 100)
    assert pipes["L2"] == approx(4 * (strips + result) / 400)
    assert pipes["DRAM"] == approx(GEMM.bytes / 100)


def test_the_pipes_of_a_gemv(gpu):
    pipes = busy(GEMV, gpu, Gemv)
    strip, x, result = 32 * 256 * 2, 256 * 2, 32 * 4
    assert pipes["matrix units"] == 0
    assert pipes["FMA"] == approx(GEMV.flops / 1024, rel=0.02)
    assert pipes["link to L2"] == approx((strip + x + result) / 100)
    assert pipes["DRAM"] == approx(GEMV.bytes / 100)


@pytest.mark.parametrize("split", [False, True])
def test_both_products_of_attention_run_on_the_matrix_units(gpu, split):
    assert busy(ATTENTION, gpu, Attention, split=split)["matrix units"] == approx(2 * 2 * 4 * 64 * 256 * 64 / 8192)


@ALL_THREE
def test_plain_banks_conflict_and_padding_mends_them(gpu, op, kernel, choices):
    plain, padded, swizzled = (
        busy(op, gpu, kernel, banks=banks, **choices)["load/store"] for banks in ("plain", "padded", "swizzled")
    )
    assert plain > 1.5 * padded and padded == approx(swizzled)


@ALL_THREE
def test_narrow_loads_take_more_issue_slots(gpu, op, kernel, choices):
    narrow, middling, wide = (busy(op, gpu, kernel, vector=width, **choices)["issue slots"] for width in (2, 4, 16))
    assert narrow > middling > wide


@ALL_THREE
def test_a_hot_operand_spares_dram_its_bytes(gpu, op, kernel, choices):
    hot, size = ("k", 4 * 256 * 64 * 2) if kernel is Attention else ("w", 128 * 256 * 2)
    cold = busy(op, gpu, kernel, **choices)["DRAM"]
    assert busy(op, gpu, kernel, hot=hot, **choices)["DRAM"] == approx(cold - size / 100)
    assert busy(op, gpu, kernel, hot=True, **choices)["DRAM"] == 0


@ALL_THREE
def test_a_graph_changes_the_launch_alone(gpu, op, kernel, choices):
    launch = kb.plan(op, gpu, kernel, graph=True, **choices).device.cost("launch")
    assert launch < 2e-6
    assert seconds(op, gpu, kernel, **choices) - seconds(op, gpu, kernel, graph=True, **choices) == approx(
        4e-6 - launch
    )


@ALL_THREE
def test_too_few_registers_spill(gpu, op, kernel, choices):
    needed = profile(op, gpu, kernel, **choices).registers
    spilling = kb.explain(kb.plan(op, gpu, kernel, thread_registers=20, **choices))
    assert (spilling.profile.registers, spilling.profile.spilled_registers) == (20, needed - 20)
    assert spilling.seconds > seconds(op, gpu, kernel, **choices) and "spill" in spilling.profile.doubt


@ALL_THREE
def test_no_pipe_is_busier_than_the_time_and_more_of_one_is_never_slower(gpu, op, kernel, choices):
    explained = kb.explain(kb.plan(op, gpu, kernel, **choices))
    assert max(explained.profile.pipes.values()) < 1 and explained.seconds > explained.roofline_seconds
    assert sum(explained.shares.values()) == approx(1)
    for name in ("local_bandwidth", "load_bandwidth", "worker_bandwidth", "cache_bandwidth"):
        assert seconds(op, gpu, kernel, **choices, **{name: 800}) < explained.seconds


def test_conflicts_follow_the_real_pitch(gpu):
    swizzled = busy(GEMM, gpu, Tiled, tile_k=64)["load/store"]
    fragments = 4 * (32 + 32) * 256 * 2 / 128
    for padding, ways in ((0, 8), (16, 2), (8, 1)):
        pipes = busy(GEMM, gpu, Tiled, tile_k=64, banks="plain", padding=padding)
        assert pipes["load/store"] == approx(swizzled + (ways - 1) * fragments)


def test_a_warp_reads_the_edges_of_its_own_tile(gpu):
    unsaid, square, oblong = (
        busy(GEMM, gpu, Tiled, tile_k=64, warp_tile=tile)["load/store"] for tile in (None, (32, 32), (64, 16))
    )
    assert unsaid == approx(square)
    assert oblong - square == approx(4 * ((64 + 16) - (32 + 32)) * 256 * 2 / 128)


def test_a_tile_is_rounded_up_on_the_matrix_units(gpu):
    thin = halves(rows=256, k=256, tokens=8)
    assert busy(thin, gpu, Tiled, tile_tokens=8, unit="mma")["matrix units"] == approx(2 * thin.flops / 8192)


def test_f32_takes_the_lanes_unless_it_is_sent_to_the_matrix_units(gpu):
    op = MulMat(128, 256, 128)
    unasked = busy(op, gpu, Tiled)
    assert (unasked["matrix units"], unasked["FMA"]) == (0, approx(op.flops / 1024, rel=0.01))
    assert busy(op, gpu, Tiled, unit="mma")["matrix units"] == approx(2 * op.flops / 8192)


def test_a_block_of_two_warps_has_half_an_sm(gpu):
    assert busy(GEMM, gpu, Tiled, warps=2)["matrix units"] == approx(2 * GEMM.flops / 8192)


def test_a_larger_tile_for_each_thread_reads_less(gpu):
    op = MulMat(128, 256, 128)
    one, column, square = (busy(op, gpu, Tiled, thread_tile=tile)["load/store"] for tile in ((1, 1), (8, 1), (8, 4)))
    assert one > column > square


def test_lanes_along_k_coalesce_the_loads_of_a_gemv(gpu):
    by_rows, along_k, unsaid = (busy(GEMV, gpu, Gemv, lanes=lanes)["load/store"] for lanes in (0, "k", None))
    assert by_rows > 2 * along_k and unsaid == approx(along_k)


def test_rows_that_are_not_aligned_cut_the_vector(gpu):
    odd = halves(rows=128, k=255, tokens=128)
    assert seconds(odd, gpu, Tiled, vector=16) == approx(seconds(odd, gpu, Tiled, vector=2))
    assert seconds(odd, gpu, Tiled, vector=16) > seconds(GEMM, gpu, Tiled, vector=16)
    assert seconds(GEMM, gpu, Tiled, vector=64) == approx(seconds(GEMM, gpu, Tiled, vector=16))


def test_l2_sends_whole_sectors(gpu):
    strips, result = 2 * 64 * 256 * 2, 64 * 64 * 4
    narrow = busy(GEMM, gpu, Tiled, tile_k=16, line_size=64)["link to L2"]  # rows of half a sector
    assert narrow >= (2 * strips + result) / 100 > busy(GEMM, gpu, Tiled, tile_k=32, line_size=64)["link to L2"]


def test_a_copy_between_the_two_orders_stores_a_value_at_a_time(gpu):
    both = halves(rows=128, k=256, tokens=128, transposed=("w", "x"))
    alike = busy(GEMM, gpu, Tiled, tile_k=64)["load/store"]
    assert busy(both, gpu, Tiled, tile_k=64, transposed=True)["load/store"] == approx(alike)
    strips = 2 * 64 * 256 * 2 / 128
    for op, transposed in ((GEMM, True), (both, False)):  # each pass stores 64 B
        assert busy(op, gpu, Tiled, tile_k=64, transposed=transposed)["load/store"] == approx(alike + strips)


def test_quantised_values_cost_their_decoding(gpu):
    op = MulMat(128, 256, 1, "q4_0")
    three, six = (busy(op, gpu, Gemv, unpack_ops=count)["issue slots"] for count in (3, 6))
    assert six - three == approx(3 * 32 * 256 / 32 / 4)  # for a block's values, over a warp's lanes and 4 schedulers


@pytest.mark.parametrize("kernel", [Pipelined, Specialised, Prefetching])
def test_loading_ahead_hides_the_latency(gpu, kernel):
    def latency_paid(kernel):
        near, far = (seconds(GEMM, gpu, kernel, hot=True, cache_latency=cycles) for cycles in (10, 110))
        return far - near

    assert latency_paid(Tiled) == approx(256 / 32 * 100e-9, rel=0.25)
    assert latency_paid(kernel) < 0.5 * latency_paid(Tiled)


def test_an_asynchronous_copy_costs_as_any_other_where_it_cannot_be_one(gpu, tmp_path):
    def latency_paid(device, **choices):
        near, far = (seconds(GEMM, device, Pipelined, hot=True, cache_latency=one, **choices) for one in (10, 110))
        return far - near

    volta = write_gpu(tmp_path, "volta")
    assert latency_paid(gpu) < 0.5 * latency_paid(gpu, asynchronous=False)
    for device, choices in ((volta, {}), (gpu, {"vector": 2})):
        blocking = latency_paid(device, asynchronous=False, **choices)
        assert latency_paid(device, **choices) == approx(blocking, rel=0.25)


def test_a_rate_of_the_authors_replaces_that_of_the_lanes(gpu):
    """As in a kernel that was written before the frame knew of matrix units."""

    def steps(warps, w, x, y, *tiles):
        for operand, own in zip((x, w), tiles, strict=True):
            warps.copy(operand, into=own)
        warps.compute(product, *tiles, into=y, rate="wmma_rate")

    op = MulMat(128, 64, 128)
    kernel = kernel_of(steps, Buffer("x", (128, 64)), Buffer("w", (128, 64)), threads=None)
    kernel.defaults = {"wmma_rate": "8.192 TFLOP/s"}
    work = load(op, gpu, kernel)
    assert work["wmma_rate"] == approx(4 * op.flops)  # one SM of four
    assert work["instruction"] < op.flops / 2 / 32 / 4  # the multiply-adds of a scheduler, if lanes did them


def test_more_blocks_on_an_sm_hide_its_stalls(gpu):
    op = halves(rows=256, k=256, tokens=256)
    one, two, four = (seconds(op, gpu, Tiled, blocks_per_worker=count) for count in (1, 2, 4))
    assert one > two > four


def test_the_busiest_sm_sets_the_load(gpu):
    four, five, eight = (busy(halves(64 * blocks, 256, 64), gpu, Tiled)["matrix units"] for blocks in (4, 5, 8))
    assert five == approx(2 * four) == eight


@pytest.mark.parametrize(("share", "lost"), [(1, 0), (1.25, 0.5), (1.5, 1)])
def test_hot_operands_are_lost_as_the_op_outgrows_the_cache(tmp_path, share, lost):
    op = halves(rows=512, k=256, tokens=64)
    device = write_gpu(tmp_path, cache_size=f"{round(op.bytes / share)} B")
    assert busy(op, device, Tiled, hot=True)["DRAM"] == approx(lost * op.bytes / 100, abs=1)


@pytest.mark.parametrize(
    "function",
    [lambda x, w: jnp.einsum("tk,rk->tr", x, w), lambda x, w: (x[:, None] * w[None]).sum(axis=2)],
    ids=["einsum", "broadcast"],
)
def test_a_product_costs_the_same_however_it_is_spelt(gpu, function):
    def timed(function):
        return seconds(MulMat(32, 32, 32), gpu, kernel_of(lambda warps, w, x, y: warps.compute(function, x, w, into=y)))

    assert timed(function) == approx(timed(product))


def test_an_empty_product_costs_nothing(gpu):
    def timed(function):
        return seconds(MulMat(32, 32, 32), gpu, kernel_of(lambda warps, w, x, y: warps.compute(function, x, w, into=y)))

    assert timed(lambda x, w: jnp.concatenate([x @ w.T, x[:0] @ w.T])) == approx(timed(product), rel=0.05)
