"""A user's kernel is timed as all its steps would be, for the work that it does, and never under the roofline."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import Flash, SplitK, multiply, tile

import kernelbook as kb
from kernelbook.design import Buffer, Engine, FlashAttn, Kernel, MulMat, MulMatId, ceil_div
from kernelbook.design.ops.attention import causal_mask
from kernelbook.design.ops.routing import typical_ids
from kernelbook.design.plan import packed_for, seconds_of
from kernelbook.design.preparing import waves_of
from kernelbook.sim import sampling
from kernelbook.sim.workload import Workload

GPU = "rtx-4090"


def whole_seconds(plan):
    return Workload([(packed_for(plan.pipeline(whole=True), plan.device), 1)]).seconds(plan.device)


def moved(plan, parameter):
    pipeline = plan.pipeline()
    if pipeline.pipes:
        return pipeline.pipes.load[parameter]
    return sum(n * step.traffic.get(parameter, 0) for step, n in zip(pipeline.steps, pipeline.counts(), strict=True))


@pytest.fixture
def short_of_room(monkeypatch):
    """Loops and waves are skipped on a small op as they would be on a large one."""
    monkeypatch.setattr(sampling, "LONG_WAVE", 100)
    monkeypatch.setattr(sampling, "FEW_STEPS", 100)


class Rings(Kernel):
    w_copies: int = 2
    x_copies: int = 2
    looks_back: int | None = None
    heavy_every: int = 1000
    heavy_from: int = 1000

    def blocks(self):
        return ceil_div(self.op.rows, 16)

    def layout(self):
        tiles = [Buffer("w", (16, 64), copies=self.w_copies), Buffer("x", (2, 64), copies=self.x_copies)]
        return [*tiles, Buffer("sums", (2, 16))]

    def body(self, block, w, x, y):
        dma, core, sums = Engine(block, "DMA"), Engine(block, "core"), block.buffer("sums")
        w_ring, x_ring, rows = block.ring("w"), block.ring("x"), tile(block.index, 16)
        core.fill(sums, 0)
        for turn in block.rounds(self.op.k // 64, self.looks_back):
            w_tile, x_tile = w_ring.next(), x_ring.next()
            dma.wait(w_ring.released, x_ring.released)
            dma.copy(w[rows, tile(turn, 64)], into=w_tile)
            core.wait(dma.copy(x[:, tile(turn, 64)], into=x_tile))
            is_heavy = (turn + 1) % self.heavy_every == 0 or turn >= self.heavy_from
            done = core.compute(multiply, sums, w_tile, x_tile, into=sums, flops=1e6 if is_heavy else None)
            w_ring.release(done)
            x_ring.release(done)
        core.copy(sums, into=y[:, rows])


@pytest.mark.parametrize(
    ("choices", "is_cut"),
    [
        ({"w_copies": 3, "x_copies": 2}, True),
        ({"w_copies": 4, "x_copies": 4, "looks_back": 1}, True),
        ({"looks_back": 0}, True),
        ({"heavy_every": 7}, True),
        ({"heavy_from": 399}, True),
        ({"heavy_from": 200}, False),
    ],
)
@pytest.mark.usefixtures("short_of_room")
def test_a_loop_that_is_cut_short_takes_as_long_as_the_whole(choices, is_cut):
    plan = kb.plan(MulMat(1024, 64 * 400, 2), GPU, Rings, **choices)
    assert bool(plan.pipeline().repeats) == is_cut
    assert seconds_of(plan) == pytest.approx(whole_seconds(plan), rel=1e-9)


def test_a_loop_of_an_ordinary_length_is_not_cut_at_all():
    plan = kb.plan(MulMat(1024, 64 * 400, 2), GPU, Rings, heavy_every=150, looks_back=1)
    assert plan.pipeline().repeats == []


@pytest.mark.usefixtures("short_of_room")
def test_loops_within_a_loop():
    class Persistent(Kernel):
        def layout(self):
            return [Buffer("w", (8,), copies=3), Buffer("sum", ())]

        def body(self, block, w, x, y):
            dma, core, ring, total = Engine(block, "DMA"), Engine(block, "core"), block.ring("w"), block.buffer("sum")
            for row in block.rounds(self.op.rows):
                core.fill(total, 0)
                for turn in block.rounds(self.op.k // 8):
                    staged = ring.next()
                    dma.wait(ring.released)
                    core.wait(dma.copy(w[row, tile(turn, 8)], into=staged))
                    ring.release(
                        core.compute(lambda s, w, x: s + w @ x, total, staged, x[0, tile(turn, 8)], into=total)
                    )
                core.copy(total, into=y[0, row])

    plan = kb.plan(MulMat(12, 8 * 90, 1), GPU, Persistent)
    assert max(plan.pipeline().counts()) > 30
    assert seconds_of(plan) == pytest.approx(whole_seconds(plan), rel=1e-9)


@pytest.mark.parametrize("picked_by", ["ids", "arithmetic", "an if"])
@pytest.mark.usefixtures("short_of_room")
def test_a_loop_is_not_cut_short_where_its_first_rounds_say_nothing_of_the_rest(picked_by):
    class ByExpert(Kernel):
        op: MulMatId

        def body(self, block, w, x, ids, y):
            core = Engine(block, "core")
            taken = range(100, 150) if picked_by == "arithmetic" else ids.known[0] % 50 + 100
            for expert in block.rounds(self.op.experts):
                if picked_by != "an if":
                    core.compute(
                        jnp.dot, w[expert].where(expert in taken), x[0, 0], into=y[0, 0].where(expert in taken)
                    )
                    continue
                for _ in range(80 if expert in taken else 40):
                    core.step("work", {"launch": 1})

    plan = kb.plan(MulMatId(8, 8, 1, experts=256, used=4), GPU, ByExpert)
    assert plan.pipeline().repeats == []


@pytest.mark.parametrize(("skips", "is_sampled"), [("", True), ("where", False), ("loop", False)])
@pytest.mark.usefixtures("short_of_room")
def test_waves_are_left_out_only_as_far_as_they_are_alike(skips, is_sampled):
    plan = kb.plan(FlashAttn(6, 2, 256, 256, 64, 64), "s25+", Flash, skips=skips)
    assert bool(plan.pipeline().repeats) == is_sampled
    assert seconds_of(plan) == pytest.approx(whole_seconds(plan), rel=0.002)


@pytest.mark.usefixtures("short_of_room")
def test_unlike_waves_are_all_but_kept_or_else_refused(monkeypatch):
    monkeypatch.setattr(sampling, "_LONG_SAMPLE", 400)
    op = FlashAttn(4, 2, 1024, 1024, 64, 64, sequences=2)
    plan = kb.plan(op, "s25+", Flash, skips="loop")
    assert seconds_of(plan) == pytest.approx(whole_seconds(plan), rel=0.01)
    monkeypatch.setattr(sampling, "_MOST_SAMPLED", 800)
    with pytest.raises(kb.InputError, match="waves differ, and are too many to time"):
        seconds_of(kb.plan(op, "s25+", Flash, skips="loop"))


@pytest.mark.usefixtures("short_of_room")
def test_a_short_last_wave_stands_for_no_other(monkeypatch):
    monkeypatch.setattr(sampling, "_LONG_SAMPLE", 1)
    full_wave = waves_of(kb.plan(FlashAttn(5000, 1, 16, 256, 64, 64), GPU, Flash).made_by)[0]
    plan = kb.plan(FlashAttn(30 * full_wave + 1, 1, 16, 256, 64, 64), GPU, Flash)
    assert (waves_of(plan.made_by)[-1], bool(plan.pipeline().repeats)) == (1, True)
    assert seconds_of(plan) == pytest.approx(whole_seconds(plan), rel=0.002)


@pytest.mark.parametrize("choices", [{"skips": "where"}, {"skips": "where", "stages": True}, {"skips": "loop"}])
def test_skipping_the_hidden_half_of_attention_halves_its_time(choices):
    op = FlashAttn(6, 2, 512, 512, 64, 64)
    skipping, plain = (kb.plan(op, "s25+", Flash, **own) for own in (choices, choices | {"skips": ""}))
    share_seen = 4.5 / 8  # of the tiles of keys
    assert seconds_of(skipping) / seconds_of(plain) == pytest.approx(share_seen, abs=0.06)


def test_and_so_it_does_if_short_and_long_blocks_share_a_wave():
    class Alone(Flash):
        def blocks(self):
            return self.op.sequences, self.op.heads, self.op.tokens // self.tile_tokens

        def resident(self):
            return self.chip.workers

        def body(self, block, *operands):
            sequence, head, group = block.index
            block.index = sequence, group, head
            super().body(block, *operands)

    op = FlashAttn(16, 2, 1024, 1024, 64, 64)
    skipping, plain = (seconds_of(kb.plan(op, GPU, Alone, skips=skips)) for skips in ("where", ""))
    share_seen, waves = 8.5 / 16, 8
    assert skipping / plain == pytest.approx((share_seen * (waves - 1) + 1) / waves, abs=0.03)


def test_a_block_that_skips_only_the_mask_still_pays_for_the_rest():
    class Attention(Kernel):
        op: FlashAttn
        reads_mask: bool = True

        def body(self, block, q, k, v, mask, sinks, y):
            windows = q[0, 0], k[0, 0], v[0, 0], mask[0, 0].where(self.reads_mask)
            Engine(block, "core").compute(lambda q, k, v, mask: (q @ k.T + mask) @ v, *windows, into=y[0, :, 0])

    plans = [kb.plan(FlashAttn(1, 1, 8, 64, 64, 64), GPU, Attention, reads_mask=one) for one in (1, 0)]
    steps = [plan.pipeline().steps[-1] for plan in plans]
    assert (steps[0].work, steps[0].use.alone) == (steps[1].work, steps[1].use.alone)
    assert moved(plans[0], "copy_bandwidth") - moved(plans[1], "copy_bandwidth") == 8 * 64 * 2


def test_what_is_out_of_range_is_not_moved():
    op = MulMat(17, 65, 1)
    assert moved(kb.plan(op, "npu2", SplitK), "dram_bandwidth") == op.bytes + 65 * 4  # two blocks read x, with no cache


@pytest.mark.parametrize("has_mask", [True, False])
def test_a_mask_comes_from_dram_once_for_all_heads(has_mask):
    op = FlashAttn(8, 8, 64, 256, 64, 64, sequences=2, mask=has_mask)
    assert moved(kb.plan(op, GPU, Flash), "copy_bandwidth") == pytest.approx(op.bytes + has_mask * 2 * 64 * 256 * 2)


@given(st.integers(1, 40), st.integers(1, 40))
def test_the_typical_mask_is_causal(tokens, kv):
    expected = np.where(np.tri(tokens, kv, max(kv - tokens, 0)), 0, -np.inf)
    np.testing.assert_array_equal(causal_mask(FlashAttn(2, 1, tokens, kv, 8, 8)), [[expected] * 2])


@given(st.integers(1, 600), st.sampled_from([(8, 2), (32, 4), (128, 8), (4, 4)]))
@settings(max_examples=40)
def test_the_typical_ids_touch_the_experts_of_the_roofline(tokens, counts):
    op = MulMatId(8, 8, tokens, *counts)
    ids = typical_ids(op)
    assert (ids.shape, len(np.unique(ids))) == ((tokens, op.used), op.touched)
    assert (np.diff(np.sort(ids), axis=1) > 0).all()


class Experts(Kernel):
    op: MulMatId

    def blocks(self):
        return self.op.tokens, self.op.used, self.op.rows // 16

    def body(self, block, w, x, ids, y):
        token, slot, strip = block.index
        rows = tile(strip, 16)
        Engine(block, "core").compute(
            jnp.dot, w[ids.known[token, slot], rows], x[token, slot], into=y[token, slot, rows]
        )


class Free(Kernel):
    def body(self, block, w, x, y):
        Engine(block, "core").step("all", does=lambda w, x: x @ w.T, reads=[w, x], writes=[y])


def test_each_expert_that_is_taken_comes_from_dram_once():
    op = MulMatId(768, 2048, 8, experts=128, used=8, weight_type="q4_0")
    assert moved(kb.plan(op, GPU, Experts), "copy_bandwidth") == pytest.approx(op.bytes)


@pytest.mark.parametrize("device", [GPU, "gfx1151", "s25+", "npu2", "et-soc-1"])
def test_a_step_with_no_cost_still_waits_for_the_dram(device):
    result = kb.explain(kb.plan(MulMat(4096, 4096, 1), device, Free))
    assert result.roofline_seconds <= result.low <= result.seconds
    assert result.timeline.end.max() == pytest.approx(result.seconds)


def test_a_plan_that_is_too_long_to_draw_or_run_is_refused_before_it_is_built():
    plan = kb.plan(MulMat(16384, 1024, 1024), "s25+", SplitK)
    with pytest.raises(kb.InputError, match=r"takes [\d,]+ steps, too many to run or draw"):
        kb.explain(plan).timeline  # noqa: B018
    with pytest.raises(kb.InputError, match="too many to run or draw"):
        kb.run(plan, np.zeros((16384, 1024), np.float32), np.zeros((1024, 1024), np.float32))


def test_a_plain_loop_is_refused_at_the_limit_of_one_wave(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_IN_A_WAVE", 100)
    calls = []

    class Endless(Kernel):
        def body(self, block, w, x, y):
            for _ in range(10**9):
                calls.append(Engine(block, "core").step("idle"))

    # On a GPU, the trace that counts its registers comes first.
    for device, most in {"s25+": 100, GPU: 100 + sampling.LONG_WAVE}.items():
        calls.clear()
        with pytest.raises(kb.InputError, match=r"too many steps: .* block\.rounds"):
            kb.explain(kb.plan(MulMat(8, 8, 1), device, Endless))
        assert len(calls) == most
