"""A user's kernel on the generic engines: its result, its findings and its cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import SplitK, tile

import kernelbook as kb
from kernelbook.design import Buffer, Engine, Kernel, MulMat
from kernelbook.design.counting import count_operations
from kernelbook.design.preparing import waves_of
from kernelbook.ops import reference

RAGGED = MulMat(rows=37, k=300, tokens=7)


@pytest.fixture
def gpu(tmp_path):
    """Round numbers, so that times can be worked out by hand."""
    figures = {
        "peak_rate": "2 TFLOP/s",
        "dram_bandwidth": "200 GB/s",
        "dram_size": "8 GiB",
        "launch": "1 us",
        "workers": "4 count",
        "blocks_per_worker": "1 count",
        "cache_size": "1 MiB",
        "copy_bandwidth": "100 GB/s",
        "cache_bandwidth": "1000 GB/s",
        "worker_bandwidth": "1000 GB/s",
        "local_bandwidth": "1000 TB/s",
        "compute_rate": "1 TFLOP/s",
        "copy_latency": "1 us",
        "step_time": "0.001 ns",
    }
    path = tmp_path / "gpu.toml"
    path.write_text("[figures]\n" + "".join(f'{name} = "{value}"\n' for name, value in figures.items()))
    return path


def error(plan):
    random = np.random.default_rng(0)
    w = kb.quantize(random.standard_normal((plan.op.rows, plan.op.k)), plan.op.weight_type)
    x = random.standard_normal((plan.op.tokens, plan.op.k), np.float32)
    return reference.relative_error(kb.run(plan, w, x), reference.mul_mat(kb.dequantize(w), x))


def rules(plan):
    return {finding.rule for finding in plan.check()}


@pytest.mark.parametrize("device", ["gfx1151", "s25+", "npu2", "et-soc-1"])
@pytest.mark.parametrize("type", ["f16", "q4_0"])
def test_one_kernel_runs_on_every_chip(device, type):
    plan = kb.plan(MulMat(37, 352, 7, type), device, SplitK, splits=2)
    assert (plan.kernel, plan.check()) == ("split-k", [])
    assert error(plan) < 1e-5
    explained = kb.explain(plan)
    assert explained.seconds > explained.roofline_seconds


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        ({"waits_for_release": False}, "race"),
        ({"waits_for_load": False}, "race"),
        ({"splits": 2, "reduces": False}, "two-writers"),
        ({"masks": False}, "out-of-range"),
        ({"rounds_up": False}, "unwritten-output"),
    ],
)
def test_a_fault_is_found_and_spoils_the_result(gpu, fault, rule):
    plan = kb.plan(RAGGED, gpu, SplitK, **fault)
    assert rule in rules(plan)
    assert error(plan) > 0.01


@pytest.mark.parametrize(
    ("device", "rows", "choices", "is_shared"),
    [
        ("et-soc-1", 48, {"tile_rows": 16}, False),
        ("et-soc-1", 48, {"tile_rows": 8}, True),
        ("et-soc-1", 40, {"tile_rows": 16}, True),  # a token's row of the result starts within a line
        ("et-soc-1", 40, {"tile_rows": 8, "uncached": True}, False),
        ("gfx1151", 40, {"tile_rows": 8}, False),
    ],
)
def test_a_shared_line_comes_from_the_addresses(device, rows, choices, is_shared):
    plan = kb.plan(MulMat(rows, 64, 8), device, SplitK, **choices)
    assert rules(plan) == ({"shared-line"} if is_shared else set())
    assert (error(plan) > 0.01) == is_shared


class Strided(Kernel):
    """Each block loops over rows, a few at a time, at any strides."""

    grid: int = 1
    turns: int = 1
    height: int = 1
    block_stride: int = 1
    turn_stride: int = 1
    bend: int = 0

    def blocks(self):
        return self.grid

    def body(self, block, w, x, y):
        core = Engine(block, "core")
        for turn in block.rounds(self.turns):
            first = block.index * self.block_stride + turn * self.turn_stride + self.bend * (turn // 7)
            rows = slice(first, first + self.height)
            core.compute(jnp.dot, w[rows].masked(), x[0], into=y[0, rows].masked())


@settings(max_examples=150)
@given(st.data())
def test_the_writers_against_a_count_of_every_value(data):
    grid, turns, height = (data.draw(st.integers(1, most)) for most in (9, 20, 2))
    strides = st.sampled_from([0, height, height * grid, height * turns, height * turns + 1])
    choices = {"grid": grid, "turns": turns, "height": height, "bend": data.draw(st.sampled_from([0, 0, 1]))}
    choices |= {"block_stride": data.draw(strides), "turn_stride": data.draw(strides)}
    rows = max(grid * turns * height - data.draw(st.integers(0, 2)), 1)
    writers = [set() for _ in range(rows)]
    for block, turn, row in np.ndindex(grid, turns, height):
        place = block * choices["block_stride"] + turn * choices["turn_stride"] + choices["bend"] * (turn // 7) + row
        if place < rows:
            writers[place].add(block)
    counts = set(map(len, writers))
    holds = {"unwritten-output": 0 in counts, "unread-input": 0 in counts, "two-writers": max(counts) > 1}
    expected = set(filter(holds.get, holds))
    assert rules(kb.plan(MulMat(rows, 8, 1), "s25+", Strided, **choices)) == expected


def test_a_buffer_that_a_long_loop_fills_is_not_taken_for_unwritten(gpu):
    class Staged(Kernel):
        def layout(self):
            return [Buffer("x", (self.op.k,))]

        def body(self, block, w, x, y):
            core, staged = Engine(block, "core"), block.buffer("x")
            for turn in block.rounds(self.op.k // 8):
                core.copy(x[0, tile(turn, 8)], into=staged[tile(turn, 8)])
            core.compute(jnp.dot, w, staged, into=y[0])

    plan = kb.plan(MulMat(5, 256, 1), gpu, Staged)
    assert (plan.check(), error(plan) < 1e-5) == ([], True)


@pytest.mark.parametrize(("staged_turns", "expected"), [(16, set()), (15, {"unwritten", "unread-input"})])
def test_a_staged_buffer_in_an_op_too_large_to_follow_whole(gpu, staged_turns, expected):
    class Staged(Kernel):
        def blocks(self):
            return self.op.tokens

        def layout(self):
            return [Buffer("x", (self.op.k,))]

        def body(self, block, w, x, y):
            core, staged = Engine(block, "core"), block.buffer("x")
            for turn in block.rounds(staged_turns):
                core.copy(x[block.index, tile(turn, 8)], into=staged[tile(turn, 8)])
            core.compute(jnp.dot, w, staged, into=y[block.index])

    assert rules(kb.plan(MulMat(5, 128, 8000), gpu, Staged)) == expected


@pytest.mark.parametrize(("copies", "turns", "has_race"), [(4, 40, True), (16, 20_000, True), (40, 40, False)])
def test_a_race_that_begins_after_the_loop_looks_steady(gpu, copies, turns, has_race):
    class OwnRing(Kernel):
        def layout(self):
            return [Buffer("tiles", (copies, 8))]

        def body(self, block, w, x, y):
            dma, core = Engine(block, "DMA"), Engine(block, "core")
            for turn in block.rounds(turns):
                row = block.buffer("tiles")[turn % copies]
                core.wait(dma.copy(w[turn], into=row))
                core.compute(jnp.dot, row, x[0], into=y[0, turn])

    assert rules(kb.plan(MulMat(turns, 8, 1), gpu, OwnRing)) == ({"race"} if has_race else set())


@pytest.mark.parametrize("has_barrier", [True, False])
def test_a_barrier_orders_all_engines(gpu, has_barrier):
    class Halves(Kernel):
        def layout(self):
            return [Buffer("w", (self.op.rows, self.op.k))]

        def body(self, block, w, x, y):
            staged = block.buffer("w")
            for half in range(2):  # their columns are interleaved in memory, and do not race
                Engine(block, f"DMA {half}").copy(w[:, tile(half, 8)], into=staged[:, tile(half, 8)])
            if has_barrier:
                block.barrier()
            Engine(block, "core").compute(lambda w, x: x @ w.T, staged, x, into=y)

    plan = kb.plan(MulMat(5, 16, 2), gpu, Halves)
    assert rules(plan) == (set() if has_barrier else {"race"})
    assert (error(plan) < 1e-5) == has_barrier


def test_a_function_sees_the_values_that_it_held_when_it_was_given(gpu):
    class Scaled(Kernel):
        def body(self, block, w, x, y):
            core = Engine(block, "core")
            for row in range(self.op.rows):
                core.compute(lambda w, x: w[row] @ x, w, x[0], into=y[0, row])  # noqa: B023

    assert error(kb.plan(MulMat(3, 8, 1), gpu, Scaled)) < 1e-5


@pytest.mark.parametrize("shape", [(-1, 5), ((2, 5),), (2, -1)])
def test_numpys_habits(gpu, shape):
    """A shape as a tuple or with -1, a number as a truth value, and one of JAX's numbers as an argument."""

    class Habits(Kernel):
        def blocks(self):
            return 3

        def body(self, block, w, x, y):
            token = block.index - 1
            result = y.reshape(*shape)[token].where(block.index)
            arguments = w, x[token].masked(), jnp.sqrt(4.0)
            Engine(block, "core").compute(lambda w, x, two: w @ x * two / 2, *arguments, into=result)

    plan = kb.plan(MulMat(5, 8, 2), gpu, Habits)
    assert (plan.check(), error(plan) < 1e-5) == ([], True)


def microseconds(gpu, op, **choices):
    return kb.explain(kb.plan(op, gpu, SplitK, tile_rows=16, tile_tokens=4, tile_k=256, **choices)).seconds * 1e6


def test_times_by_hand(gpu):
    """Four blocks read their own 16 rows, and the same 4 tokens, in 10 turns."""
    op = MulMat(rows=64, k=2560, tokens=4)
    load = (4 * 16 + 4) * 256 * 4 / 100e3
    multiply = 4 * (2 * 16 * 4 * 256 + 16 * 4) / 1e6
    store = 4 * 64 * 4 / 100e3
    assert microseconds(gpu, op, depth=1) == pytest.approx(1 + 10 * (1 + load + multiply) + store, rel=1e-3)
    assert microseconds(gpu, op, depth=3) == pytest.approx(1 + 1 + 10 * load + multiply + store, rel=1e-3)


def test_blocks_that_find_no_room_run_in_waves(gpu):
    one, five = (microseconds(gpu, MulMat(64 * waves, 2560, 4), depth=1, cache_size=1e-3) - 1 for waves in (1, 5))
    assert five == pytest.approx(5 * one, rel=2e-3)
    assert waves_of(kb.plan(MulMat(64 * 5 + 1, 2560, 4), gpu, SplitK).made_by) == [4] * 5 + [1]


def test_what_is_read_again_comes_from_the_cache_if_it_fits(gpu):
    def from_dram(cache_size):
        explained = kb.explain(kb.plan(op, gpu, SplitK, tile_k=256, cache_size=cache_size, copy_bandwidth=1))
        return explained.shares["copy_bandwidth"] * explained.seconds * 1e9

    op = MulMat(rows=64, k=2560, tokens=40)  # each of ten waves reads the whole weight
    assert from_dram(1) == pytest.approx(op.bytes)
    assert from_dram(op.weight_bytes / 2 / 2**20) == pytest.approx(op.bytes + 9 * op.weight_bytes / 2)


@pytest.mark.parametrize(
    ("function", "operations"),
    [
        (lambda a, b: a @ b.T, 2 * 3 * 5 * 8),
        (lambda a, b: jnp.einsum("ik,jk->ij", a, b) * 2, 2 * 3 * 5 * 8 + 15),
        (lambda a, b: (a[:, None] * b).sum(-1), 2 * 3 * 5 * 8),
        (lambda a, b: jax.lax.fori_loop(0, 4, lambda _, a: a + 1, a), 4 * (24 + 1)),
    ],
)
def test_operations_are_counted_from_the_function(function, operations):
    assert count_operations(jax.make_jaxpr(function)(np.ones((3, 8)), np.ones((5, 8))).jaxpr) == operations
