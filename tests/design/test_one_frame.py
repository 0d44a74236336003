"""Whose kernel it is makes no difference, and a loop's promise is checked."""

import shutil
import sys
from importlib import import_module
from pathlib import Path

import jax
import numpy as np
import pins
import pytest
from kernels import multiply, tile

import kernelbook as kb
from kernelbook.catalogue import HARDWARE, chain_of
from kernelbook.design import Buffer, Engine, Kernel, MulMat, bundled, checking
from kernelbook.design.plan import packed_for, seconds_of
from kernelbook.sim import sampling
from kernelbook.sim.workload import Workload

KERNELS = [link for name in HARDWARE for link in chain_of(name).all_links if isinstance(link, type)]


@pytest.fixture(scope="module")
def pasted(tmp_path_factory):
    """Gives a bundled kernel's twin, from a copy of its text outside the package."""
    folder = tmp_path_factory.mktemp("pasted")
    shutil.copytree(Path(kb.__file__).parent / "chips", folder / "pasted_chips")
    for path in folder.rglob("*.py"):
        path.write_text(path.read_text(encoding="utf-8").replace("kernelbook.chips", "pasted_chips"), encoding="utf-8")
    sys.path.append(str(folder))
    jax.clear_caches()  # an earlier test may have compiled an original with other options, which round otherwise
    yield lambda cls: getattr(import_module(cls.__module__.replace("kernelbook.chips", "pasted_chips")), cls.__name__)
    sys.path.remove(str(folder))


@pytest.fixture(scope="module")
def pinned_plans():
    return [(pin, kb.plan(**pin["request"])) for pin in pins.read() if pin["answer"].get("unused") == []]


def name_of(cls):
    return f"{cls.__module__.split('.')[2]}.{cls.__name__}"


@pytest.mark.xdist_group("pasted")
@pytest.mark.parametrize("original", KERNELS, ids=name_of)
def test_a_pasted_kernel_has_the_time_findings_and_result_of_the_original(original, pasted, pinned_plans):
    own = [(pin, plan) for pin, plan in pinned_plans if type(plan.made_by) is original]
    own.sort(key=lambda pair: pair[1].pipeline().whole_length())
    run = next(pair for pair in own if "sketch" in pair[0])
    faulty = [pair for pair in own if pair[0]["answer"]["findings"]]
    for pin, plan in [run, own[len(own) // 2], *faulty[:2]]:
        twin = kb.plan(**pin["request"] | {"design": pasted(original), "kernel": original.name})
        assert type(twin.made_by) is not original
        assert seconds_of(twin) == pytest.approx(seconds_of(plan), rel=1e-12)
        assert (twin.check(), twin.choices(), twin.buffers) == (plan.check(), plan.choices(), plan.buffers)
        if pin is run[0]:
            arrays, options = pins.arguments(plan.op)
            np.testing.assert_array_equal(kb.run(twin, *arrays, **options), kb.run(plan, *arrays, **options))


def test_a_pasted_kernel_refuses_and_complains_as_the_original_does(pasted):
    twin = pasted(bundled("et", "pipelined"))
    assert "f32 only" in kb.plan(MulMat(64, 64, 64, "q4_0"), "et-soc-1", twin).refused[0][1]
    for design in (None, twin):
        with pytest.raises(kb.InputError, match=r"^k_split=3 must divide"):
            kb.plan(MulMat(64, 64, 64), "et-soc-1", design, k_split=3)


def test_a_finding_names_the_line_that_calls_an_engine():
    (finding, *_) = kb.plan(MulMat(64, 512, 32), "et-soc-1", k_split=1, wait_ready=False).check()
    assert "`hart1.transpose(" in finding.message


def test_a_formula_has_no_class():
    with pytest.raises(kb.InputError, match="hipblas is a formula"):
        bundled("rdna", "hipblas")


class Streaming(Kernel):
    promises: bool = True
    looks_back: int | None = None
    copies: int = 3
    heavy_from: int = 10_000

    def layout(self):
        return [Buffer("w", (16, 64), copies=self.copies), Buffer("sums", (1, 16))]

    def body(self, block, w, x, y):
        dma, core, ring, sums = Engine(block, "DMA"), Engine(block, "core"), block.ring("w"), block.buffer("sums")
        core.fill(sums, 0)
        for turn in (block.steady if self.promises else block.rounds)(self.op.k // 64, self.looks_back):
            staged = ring.next()
            dma.wait(ring.released)
            core.wait(dma.copy(w[:, tile(turn, 64)], into=staged))
            flops = 1e6 if turn >= self.heavy_from else None
            ring.release(core.compute(multiply, sums, staged, x[:, tile(turn, 64)], into=sums, flops=flops))
        core.copy(sums, into=y)


OP = MulMat(16, 64 * 100, 1)


def test_a_promise_that_holds_changes_only_the_number_of_steps():
    promised, watched = (kb.plan(OP, "rtx-4090", Streaming, promises=promises) for promises in (True, False))
    assert promised.check() == []
    assert len(promised.pipeline().steps) < len(watched.pipeline().steps) / 5
    assert seconds_of(promised) == pytest.approx(seconds_of(watched), rel=1e-9)


@pytest.mark.parametrize("choices", [{"heavy_from": 50}, {"looks_back": 0}])
def test_a_broken_promise_fails_the_check(choices):
    plan = kb.plan(OP, "rtx-4090", Streaming, **choices)
    assert [finding.rule for finding in plan.check()] == ["unsteady"]
    assert kb.explain(plan).speedup is None


def test_timing_watches_as_far_back_as_the_waits_are_said_to_reach(monkeypatch):
    monkeypatch.setattr(sampling, "LONG_WAVE", 100)
    plan = kb.plan(MulMat(16, 64 * 700, 1), "gfx1151", Streaming, promises=False, looks_back=100)
    first_skip = plan.pipeline().repeats[0].stop
    assert first_skip > 200 * plan.pipeline().whole_length() / 700
    whole = Workload([(packed_for(plan.pipeline(whole=True), plan.device), 1)])
    assert seconds_of(plan) == pytest.approx(whole.seconds(plan.device), rel=1e-9)


def test_a_promise_is_checked_on_an_op_that_is_too_large_to_follow(monkeypatch):
    monkeypatch.setattr(checking, "LONG_WAVE", 100)
    plan = kb.plan(MulMat(16, 64 * 1000, 1), "rtx-4090", Streaming, heavy_from=900)
    assert [finding.rule for finding in plan.check()] == ["unsteady"]


@pytest.mark.parametrize(("turns_missed", "rules"), [(0, []), (1, ["unwritten", "unread-input"])])
def test_what_the_skipped_rounds_write_counts_as_written(turns_missed, rules):
    class Staging(Kernel):
        def layout(self):
            return [Buffer("x", (1, self.op.k))]

        def body(self, block, w, x, y):
            core, staged = Engine(block, "core"), block.buffer("x")
            for turn in block.steady(self.op.k // 64 - turns_missed):
                core.copy(x[:, tile(turn, 64)], into=staged[:, tile(turn, 64)])
            core.compute(lambda w, x: x @ w.T, w, staged, into=y)

    assert [finding.rule for finding in kb.plan(MulMat(16, 1024, 1), "rtx-4090", Staging).check()] == rules


@pytest.mark.parametrize("uneven", ["outer", "inner"])
def test_and_so_it_is_in_each_of_two_long_loops(uneven):
    class Nested(Kernel):
        def body(self, block, w, x, y):
            core = Engine(block, "core")
            for outer in block.steady(self.op.rows, looks_back=0):
                for inner in block.steady(self.op.k, looks_back=0):
                    core.step("work", {"step_time": 1000 if {"outer": outer, "inner": inner}[uneven] == 900 else 1})
            core.step("all", reads=[w, x], writes=[y])

    assert [finding.rule for finding in kb.plan(MulMat(1000, 1000, 1), "rtx-4090", Nested).check()] == ["unsteady"]
