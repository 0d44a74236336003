"""After an edit such as a notebook makes, a new plan gets new answers."""

from typing import ClassVar

import numpy as np
import pytest
from kernels import SplitK, tile

import kernelbook as kb
from kernelbook.design import Buffer, Design, Engine, Kernel, MulMat

OP = MulMat(16, 256, 1)
CELL = """
def scaled(values):
    return SCALE * values + OFFSETS

class Mine(Kernel):
    extra_flops = 0

    def layout(self):
        return [Buffer("x", (self.op.k,))]

    def body(self, block, w, x, y):
        dma, core, staged = Engine(block, "DMA"), Engine(block, "core"), block.buffer("x")
        loaded = dma.copy(x[0], into=staged)
        core.wait(loaded if WAITS else None)
        core.compute(lambda w, x: scaled(w @ x), w, staged, into=y[0], flops=1 + self.extra_flops)
"""


@pytest.fixture
def notebook():
    names = {"__name__": "__main__", "Buffer": Buffer, "Engine": Engine, "Kernel": Kernel}
    names |= {"SCALE": 1, "OFFSETS": np.zeros(16), "WAITS": True}
    exec(CELL, names)
    return names


def first_result(kernel):
    return kb.run(kb.plan(OP, "rtx-4090", kernel), np.ones((16, 256)), np.ones((1, 256)))[0, 0]


def seconds(design):
    return kb.explain(kb.plan(OP, "rtx-4090", design)).seconds


def test_a_global_that_the_arithmetic_reads(notebook):
    assert first_result(notebook["Mine"]) == 256
    notebook["SCALE"] = 2
    assert first_result(notebook["Mine"]) == 512
    notebook["OFFSETS"][0] = 1
    assert first_result(notebook["Mine"]) == 513


def test_a_global_that_the_steps_read(notebook):
    before = kb.explain(kb.plan(OP, "rtx-4090", notebook["Mine"]))
    notebook["WAITS"] = False
    after = kb.explain(kb.plan(OP, "rtx-4090", notebook["Mine"]))
    assert (before.findings, {finding.rule for finding in after.findings}) == ([], {"race"})
    assert after.seconds < before.seconds


def test_a_class_attribute(notebook):
    before = seconds(notebook["Mine"])
    notebook["Mine"].extra_flops = 1e9
    assert seconds(notebook["Mine"]) > 100 * before


def test_a_plan_from_before_an_edit_keeps_its_time_and_its_verdict(notebook):
    before = kb.plan(OP, "rtx-4090", notebook["Mine"])
    notebook["Mine"].extra_flops = 1e9
    after = kb.plan(OP, "rtx-4090", notebook["Mine"])
    notebook["WAITS"] = False
    assert kb.speedup(before, after).value < 0.01


def test_the_default_of_a_choice_reaches_subclasses_too():
    class Base(SplitK):
        pass

    class Mine(Base):
        pass

    assert kb.plan(OP, "rtx-4090", Mine).tile_k == 64
    Base.tile_k = 128
    assert kb.plan(OP, "rtx-4090", Mine).tile_k == 128


def test_the_default_of_a_parameter():
    class Mine(SplitK):
        defaults: ClassVar = {"step_time": "1 ms"}

    design = Design([Mine])
    before = seconds(Mine), seconds(design)
    Mine.defaults["step_time"] = "2 ms"
    assert (seconds(Mine), seconds(design)) == pytest.approx(np.multiply(before, 2), rel=0.01)


def test_an_estimate():
    class Router(SplitK):
        tile_rows = 32

        def refusal(self):
            return None if self.op.weight_type == "f32" else "it is for the router"

    def rate():
        return kb.estimate("gpt-oss-20b", "gfx1151", n_prompt=0, n_gen=1, design=Router)[0].tokens_per_s

    before = rate()
    Router.depth = 1
    assert rate() < before


def test_an_engines_attribute_that_changes_from_step_to_step():
    class Core(Engine):
        is_first = True

        def add(self, sums, w, x):
            return w @ x if self.is_first else sums + w @ x

    class Mine(Kernel):
        def layout(self):
            return [Buffer("sums", (16,))]

        def body(self, block, w, x, y):
            core, sums = Core(block, "core"), block.buffer("sums")
            core.fill(sums, 0)
            for turn in range(4):
                core.compute(core.add, sums, w[:, tile(turn, 64)], x[0, tile(turn, 64)], into=sums)
                core.is_first = False
            core.copy(sums, into=y[0])

    assert first_result(Mine) == 256
    first, second, *_ = (step.work for step in kb.plan(OP, "s25+", Mine).pipeline().steps if step.kind == "add")
    assert second["compute_rate"] / first["compute_rate"] == pytest.approx(1 + 1 / 128)
