"""What `explain` shows of a kernel on a GPU: blocks on an SM, registers, waves and pipes."""

import json

import pytest
from gpu_kernels import Attention, Gemv, Prefetching, Tiled, halves, kernel_of, product, profile, seconds
from pytest import approx

import kernelbook as kb
from kernelbook.design import Buffer, Memory, MulMat

GEMM = halves(rows=128, k=256, tokens=128)
SPARE = 20  # registers


def copies_out(warps, w, x, y, *buffers):
    warps.fill(y, 0)


@pytest.mark.parametrize(
    ("threads", "buffers", "blocks", "limit"),
    [
        (512, [], 2048 // 512, "threads"),
        (500, [], 2048 // 512, "threads"),
        (32, [], 16, "the most blocks that an SM takes"),
        (128, [Buffer("a", (30, 256))], 96 // 30, "shared memory"),
        (128, [Buffer("a", (128, 128 - SPARE), memory="registers")], 65536 // (128 * 128), "registers"),
        (1024, [Buffer("a", (48, 256))], 2, "threads and shared memory"),
    ],
)
def test_what_limits_the_blocks_on_an_sm(gpu, threads, buffers, blocks, limit):
    found = profile(MulMat(8, 8, 8), gpu, kernel_of(copies_out, *buffers, threads=threads))
    assert (found.threads, found.blocks_per_sm, found.limited_by) == (threads, blocks, limit)


def test_a_thread_holds_its_sums_its_fragments_and_its_prefetch(gpu):
    sums, fragments = 64 * 64 // 128, (32 + 32) * 16 * 2 // (4 * 32)
    assert profile(GEMM, gpu, Tiled).registers == SPARE + sums + fragments
    assert profile(GEMM, gpu, Prefetching).registers == SPARE + sums + fragments + 2 * 64 * 32 * 2 // (4 * 128)


@pytest.mark.parametrize(("threads", "allowed"), [(128, 255), (1024, 65536 // 1024)])
def test_what_does_not_fit_is_spilled(gpu, threads, allowed):
    kernel = kernel_of(copies_out, Buffer("a", (threads, 300), memory="registers"), threads=threads)
    found = profile(MulMat(8, 8, 8), gpu, kernel)
    assert (found.registers, found.spilled_registers) == (allowed, SPARE + 300 - allowed)


def test_registers_take_shared_memory_only_where_there_are_none(gpu):
    tiles = 2 * 64 * 32 * 2
    assert kb.plan(GEMM, gpu, Tiled).local_bytes == tiles
    assert kb.plan(GEMM, "s25+", Tiled).local_bytes == tiles + 64 * 64 * 4
    assert kb.plan(GEMM, gpu, Tiled, tile_k=64, banks="padded").local_bytes == 2 * 64 * (128 + 16)


def test_unstated_threads_are_256_and_explain_says_so(gpu):
    explained = kb.explain(kb.plan(MulMat(8, 8, 8), gpu, kernel_of(copies_out, threads=None)))
    assert (explained.profile.threads, explained.profile.states_threads) == (256, False)
    assert "assumed: it has no method" in " ".join(str(explained).split())


def test_sums_in_registers_count_once_if_the_threads_are_unstated(gpu):
    class Unstated(Tiled):
        block_threads = None

    assert profile(GEMM, gpu, Unstated).registers == profile(GEMM, gpu, Tiled, warps=8).registers


def test_running_sums_that_a_compiler_keeps_in_registers_leave_shared_memory_free(gpu):
    class Unplaced(Tiled):
        block_threads = None

        def layout(self):
            return [*super().layout()[:2], Buffer("sums", (self.tile_tokens, self.tile_rows))]

    large = {"tile_tokens": 128, "tile_rows": 128}
    stated = profile(GEMM, gpu, Tiled, warps=8, **large)
    assert profile(GEMM, gpu, Unplaced, **large).blocks_per_sm == stated.blocks_per_sm == 2


def test_a_kernel_that_lists_its_memories_keeps_its_registers(gpu):
    class Listing(Tiled):
        def memories(self):
            return [Memory("shared memory", 48 << 10)]

        def layout(self):
            x, w, sums = super().layout()
            return [x._replace(memory="shared memory"), w._replace(memory="shared memory"), sums]

    assert profile(GEMM, gpu, Listing).registers == profile(GEMM, gpu, Tiled).registers


@pytest.mark.parametrize(("loop", "before"), [("rounds", 1), ("range", 250)])
def test_a_late_step_counts_for_the_registers(gpu, loop, before):
    def kernel(before):
        def steps(warps, w, x, y, held):
            for turn in (warps.block.rounds if loop == "rounds" else range)(before + 1):
                warps.fill(held, 0)
                if turn == before:
                    warps.compute(product, x, w, into=y, thread_tile=(16, 16))

        return kernel_of(steps, Buffer("held", (32,), memory="registers"))

    op = MulMat(256, 64, 128)
    early, late = profile(op, gpu, kernel(0)), profile(op, gpu, kernel(before))
    assert late.spilled_registers == early.spilled_registers > 0


def test_waves_are_the_grid_over_the_blocks_that_the_gpu_holds(gpu):
    found = profile(halves(64 * 20, 64, 64), gpu, Tiled, blocks_per_worker=2)
    assert (found.blocks, found.blocks_per_sm, found.waves) == (20, 2, 20 / 8)
    assert found.occupancy == 2 * 128 / 2048


def test_a_last_wave_of_one_block_costs_nearly_as_much_as_a_full_one(gpu):
    four, five, eight = (
        seconds(halves(64 * blocks, 256, 64), gpu, Tiled, blocks_per_worker=1, hot=True) for blocks in (4, 5, 8)
    )
    assert 0.9 * (eight - four) < five - four <= eight - four


@pytest.mark.parametrize(
    ("op", "kernel", "overrides", "pipe"),
    [
        (GEMM, Tiled, {"hot": True, "mma_rate": 0.5}, "matrix units"),
        (GEMM, Tiled, {"tile_k": 64, "banks": "plain"}, "load/store"),
        (halves(128, 256, 1), Gemv, {"copy_bandwidth": 5}, "DRAM"),
        ("FLASH_ATTN_EXT(hsk=64,nh=4,kv=256,nb=64)", Attention, {"banks": "plain"}, "load/store"),
    ],
)
def test_explain_uses_the_words_of_a_profiler(gpu, op, kernel, overrides, pipe):
    explained = kb.explain(kb.plan(op, gpu, kernel, **overrides))
    found, text = explained.profile, " ".join(str(explained).split())
    assert found.busiest_pipe == pipe and f"Busiest pipe {pipe} {found.pipes[pipe]:.0%} of the time" in text
    assert f"room for {found.blocks_per_sm} block(s) on an SM, limited by {found.limited_by}" in text
    assert f"Registers about {found.registers} for each thread, and no spills Waves {found.waves:.2f}" in text


@pytest.mark.parametrize(
    ("op", "overrides"),
    [(halves(128, 256, 128), {"hot": True, "dram_bandwidth": 5}), (MulMat(128, 256, 128), {"unit": "mma"})],
    ids=["hot", "tf32"],
)
def test_a_plan_that_beats_the_plain_roofline_says_how(gpu, op, overrides):
    explained = kb.explain(kb.plan(op, gpu, Tiled, graph=True, peak_rate=0.128, **overrides))
    assert explained.seconds < explained.roofline_seconds
    assert "It is for cold operands, f32 on the vector units" in " ".join(str(explained).split())


def test_the_command_gives_the_profile_and_a_trace_that_spans_the_time(gpu, command, tmp_path):
    settings = "--set", "hot=w,x", "--set", "graph=true"
    trace = tmp_path / "trace.json"
    code, out, _ = command(
        "explain", GEMM, "--device", gpu, "--design", "gpu_kernels:Tiled", *settings, "--json", "--trace", trace
    )
    found = json.loads(out)
    assert code == 0 and found["seconds"] == approx(seconds(GEMM, gpu, Tiled, hot=["w", "x"], graph=True))
    assert found["profile"]["pipes"]["DRAM"] * found["seconds"] == approx(128 * 128 * 4 / 100e9)
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert max(event["ts"] + event["dur"] for event in events) == approx(found["seconds"] * 1e6, rel=1e-3)
