"""What the checker must find in a user's kernel, in any round and on an op of any size."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import Flash, Grouped, Persistent, SplitK, multiply, tile

import kernelbook as kb
from kernelbook.design import Buffer, Engine, FlashAttn, Kernel, MulMat, MulMatId, ceil_div, checking
from kernelbook.design.kernel import choices_of
from kernelbook.design.plan import verdicts
from kernelbook.design.preparing import waves_of
from kernelbook.design.resizing import smaller
from kernelbook.sim import sampling

GPU = "rtx-4090"
HUGE = MulMat(16384, 16384, 16384)


def rules(op, design, device=GPU, **choices):
    plan = kb.plan(op, device, design, **choices)
    assert not plan.is_substitute
    return {finding.rule for finding in plan.check()}


class Gemm(Kernel):
    tile_k: int = 64
    fault: str = ""

    def blocks(self):
        strips = ceil_div(self.op.rows, 128)
        strips = {"half": strips // 2, "floor": self.op.rows // 128, "cap": min(strips, 64)}.get(self.fault, strips)
        return strips, ceil_div(self.op.tokens, 16)

    def layout(self):
        return [Buffer("sums", (16, 128))]

    def body(self, block, w, x, y):
        strip, group = block.index
        strip = {"wraps": strip % 64, "groups": strip ^ 7}.get(self.fault, strip)  # the second is right for some sizes
        rows, tokens = tile(strip, 128), tile(group, 16)
        core, sums = Engine(block, "core"), block.buffer("sums")
        core.fill(sums, 0)
        for turn in block.rounds(
            self.op.k // self.tile_k if self.fault == "tail" else ceil_div(self.op.k, self.tile_k)
        ):
            k = tile(turn, self.tile_k)
            core.compute(multiply, sums, w[rows, k].masked(), x[tokens, k].masked(), into=sums)
        core.copy(sums, into=y[tokens, rows].masked())


def test_a_dropped_tail_of_k():
    op = MulMat(4096, 14336, 1, "f16")
    assert rules(op, Gemm, fault="tail", tile_k=2048) == set()
    of_w, of_x = kb.plan(op, GPU, Gemm, fault="tail", tile_k=4096).check()
    assert of_w == ("unread-input", "no block reads 8,388,608 values of w that the op needs, such as w[0, 12288]")
    assert "2,048 values of x" in of_x.message


@pytest.fixture
def less_room(monkeypatch):
    """A quick op is then too large to follow."""
    monkeypatch.setattr(checking, "_MOST_WINDOWS", 500_000)
    monkeypatch.setattr(sampling, "FEW_STEPS", 0)


def test_half_of_a_huge_result():
    assert "unwritten-output" in rules(HUGE, Gemm, fault="half", tile_k=256)


@pytest.mark.parametrize(
    ("rows", "k", "fault", "expected"),
    [
        (16384, 4096, "", set()),
        (16384, 4096, "cap", {"unwritten-output"}),
        (16384, 4096, "wraps", {"unwritten-output", "two-writers"}),
        (16384, 4096, "groups", set()),
        (16385, 4096, "floor", {"unwritten-output"}),
        (16384, 4097, "tail", {"unread-input"}),
    ],
)
@pytest.mark.usefixtures("less_room")
def test_a_large_op(rows, k, fault, expected):
    assert rules(MulMat(rows, k, 4096), Gemm, fault=fault) == expected


def test_all_the_blocks_of_many_waves_are_followed_on_the_op_itself():
    plan = kb.plan(MulMat(4096, 1024, 4096), "s25+", Gemm)
    assert (plan.check(), verdicts(plan)[0].op, len(waves_of(plan.made_by)) > 100) == ([], plan.op, True)


@pytest.mark.parametrize(("fault", "expected"), [("", set()), ("keeps its rows", {"unread-input"})])
def test_a_block_of_the_smaller_op_still_takes_several_tiles(fault, expected):
    plan = kb.plan(MulMat(16 * 128 * 700, 64 * 30, 1, "f16"), "h100-sxm", Persistent, fault=fault)
    assert {finding.rule for finding in plan.check()} == expected
    assert (verdicts(plan)[0].op == plan.op) == bool(fault)  # only a fault on the smaller op leads to the op itself


def test_the_smaller_op_is_named():
    plan = kb.plan(HUGE, GPU, Gemm)
    assert verdicts(plan)[0].op.flops < HUGE.flops / 100
    assert f"whole as {verdicts(plan)[0].op}" in " ".join(repr(kb.explain(plan)).split())


@pytest.mark.usefixtures("less_room")
def test_a_plan_that_cannot_be_checked_is_not_clean():
    class OneSize(Gemm):
        def refusal(self):
            return None if (self.op.rows, self.op.k, self.op.tokens) == (16384, 4096, 4096) else "it is for one op"

    assert rules(MulMat(16384, 4096, 4096), OneSize) == {"unchecked"}


def test_a_kernel_that_is_written_for_one_size_is_followed_on_that_size(monkeypatch):
    monkeypatch.setattr(checking, "LONG_WAVE", 100)

    class Fixed(Kernel):
        def body(self, block, w, x, y):
            core = Engine(block, "core")
            for row in block.rounds(500):
                core.compute(jnp.dot, w[row], x[0], into=y[0, row])

    assert rules(MulMat(500, 8, 1), Fixed) == set()


@given(st.integers(2000, 4000), st.integers(2000, 8000), st.sampled_from([48, 64, 100]), st.integers(1, 4))
@settings(max_examples=10)
def test_a_smaller_op_keeps_its_remainders(rows, k, tile_k, splits):
    plan = kb.plan(MulMat(rows, k, 1), GPU, SplitK, tile_rows=24, tile_k=tile_k, splits=splits, depth=1)
    small = next(smaller(plan.made_by, lambda kernel: False))
    assert choices_of(small) == plan.choices()
    assert (small.op.rows % 24, small.op.k % (splits * tile_k)) == (rows % 24, k % (splits * tile_k))
    assert small.op.rows < rows


def test_a_large_op_on_a_bundled_kernel():
    op = "MUL_MAT(m=128000,n=512,k=16)"
    assert rules(op, None, "et-soc-1", kernel="striped", atomic_store=False) == {"shared-line"}
    assert rules(op, None, "et-soc-1", kernel="striped") == set()


class Rounds(Kernel):
    forgets: int = 0  # the round that does not wait

    def layout(self):
        return [Buffer("w", (8,), copies=2)]

    def body(self, block, w, x, y):
        dma, core, ring = Engine(block, "DMA"), Engine(block, "core"), block.ring("w")
        for row in block.rounds(self.op.rows):
            staged = ring.next()
            dma.wait(ring.released)
            loaded = dma.copy(w[row], into=staged)
            core.wait(None if row == self.forgets % self.op.rows else loaded)
            ring.release(core.compute(jnp.dot, staged, x[0], into=y[0, row]))


@pytest.mark.parametrize(("rounds", "forgets"), [(16, -1), (200, 77), (1000, 600), (30_000, -2)])
def test_a_race_in_one_round(rounds, forgets):
    assert rules(MulMat(rounds, 8, 1), Rounds, forgets=forgets) == {"race"}


@pytest.mark.parametrize(
    ("order", "expected"), [("none", {"race"}), ("wait", set()), ("barrier", set()), ("apart", set()), ("add", set())]
)
def test_two_engines_that_write_the_result(order, expected):
    class Twice(Kernel):
        def blocks(self):
            return self.op.tokens

        def layout(self):
            return [Buffer("first", (8,)), Buffer("second", (8,))]

        def body(self, block, w, x, y):
            engines = Engine(block, "one"), Engine(block, "other")
            for number, (engine, name) in enumerate(zip(engines, ("first", "second"), strict=True)):
                sums = block.buffer(name)
                engine.compute(jnp.dot, w, x[block.index], into=sums)
                engine.wait(engines[0].last if order == "wait" else None)
                rows = tile(number, 4) if order == "apart" else slice(3 * number, 8)
                (engine.reduce if order == "add" else engine.copy)(sums[rows], into=y[block.index, rows])
                if order == "barrier":
                    block.barrier()

    assert rules(MulMat(8, 16, 3), Twice) == expected


@settings(max_examples=40)
@given(st.data())
def test_unread_input_against_a_count_of_every_value(data):
    windows = data.draw(st.lists(st.tuples(*[st.integers(-2, 6), st.integers(1, 9)] * 2), min_size=1, max_size=6))
    form = data.draw(st.sampled_from(["boxes", "listed", "reshaped"]))
    is_read = np.zeros((6, 7), bool)

    class Reads(Kernel):
        def body(self, block, w, x, y):
            core = Engine(block, "core")
            for row, height, first, width in windows:
                rows = np.arange(row, row + height)[None] if form == "listed" else slice(row, row + height)
                whole = w.reshape(1, 6, 7)[0] if form == "reshaped" else w
                core.step("read", reads=[whole[rows, first : first + width].masked()])
                is_read[max(row, 0) : max(row + height, 0), max(first, 0) : max(first + width, 0)] = True
            core.step("write", reads=[x], writes=[y])

    messages = [finding.message for finding in kb.plan(MulMat(6, 7, 1), GPU, Reads).check()]
    unread = np.argwhere(~is_read)
    expected = [
        f"no block reads {len(unread)} values of w that the op needs, such as w{one.tolist()}" for one in unread
    ]
    assert messages == expected[:1]


@pytest.mark.parametrize("skips", ["", "where", "loop"])
def test_a_kernel_may_skip_what_the_mask_hides(skips):
    assert rules(FlashAttn(4, 2, 200, 300, 64, 64, sequences=2), Flash, skips=skips) == set()


def test_but_not_what_it_shows():
    class Short(Flash):
        def tiles_seen(self, mask):
            return np.roll(super().tiles_seen(mask), -1, axis=2) & (np.arange(5) < 4)

    assert rules(FlashAttn(4, 2, 200, 300, 64, 64), Short, skips="where") == {"unread-input"}


@pytest.mark.parametrize(
    ("has", "expected"), [({"mask": False}, []), ({}, ["mask"]), ({"sinks": True}, ["sinks", "mask"])]
)
def test_a_mask_and_sinks_must_be_read_if_the_op_has_them(has, expected):
    class Blind(Kernel):
        op: FlashAttn

        def body(self, block, q, k, v, mask, sinks, y):
            Engine(block, "core").step("attend", reads=[q, k, v], writes=[y])

    messages = [finding.message for finding in kb.plan(FlashAttn(2, 2, 5, 70, 64, 64, **has), GPU, Blind).check()]
    assert messages == [f"no step reads {name}, which the op needs" for name in expected]


@pytest.mark.parametrize(("follows_ids", "expected"), [(True, set()), (False, {"unread-input"})])
def test_a_kernel_may_skip_the_experts_that_no_token_takes(follows_ids, expected):
    class Experts(Kernel):
        op: MulMatId

        def blocks(self):
            return self.op.tokens, self.op.used

        def body(self, block, w, x, ids, y):
            token, slot = block.index
            expert = ids.known[token, slot] if follows_ids else slot
            Engine(block, "core").compute(jnp.dot, w[expert], x[token, slot], into=y[token, slot])

    assert rules(MulMatId(64, 64, 3, experts=32, used=4), Experts) == expected


@pytest.mark.parametrize("experts", [32, 128])
def test_a_kernel_that_gathers_tokens_is_checked_on_a_long_prompt(experts):
    assert rules(MulMatId(2880, 2880, 2048, experts, used=4, weight_type="q8_0"), Grouped) == set()
