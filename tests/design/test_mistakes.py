"""An author's mistake gives a message that points at their line."""

import jax.numpy as jnp
import numpy as np
import pytest
from kernels import SplitK

import kernelbook as kb
from kernelbook.design import Buffer, Design, Engine, FlashAttn, Kernel, Memory, MulMat, bundled, choice

OP = MulMat(32, 64, 4)


def kernel_with(mistake):
    class Mine(Kernel):
        def blocks(self):
            return 4

        def layout(self):
            return [Buffer("sums", (32,)), Buffer("w", (8, 64), copies=2)]

        def body(self, block, w, x, y):
            mistake(block, Engine(block, "core"), w, x, y)

    return Mine


MISTAKES = {
    "equal shapes": lambda block, core, w, x, y: core.copy(x[0], into=block.buffer("sums")),
    r"gives the shape \(4,\)": lambda block, core, w, x, y: core.compute(lambda x: x.sum(1), x, into=y[0]),
    "Did you mean 'sums'": lambda block, core, w, x, y: block.buffer("sum"),
    r"block.ring\('w'\)": lambda block, core, w, x, y: block.buffer("w"),
    "not Ring": lambda block, core, w, x, y: core.copy(w[:8], into=block.ring("w")),
    "`if` cannot test": lambda block, core, w, x, y: 1 if block.index == 0 else 2,
    "same length": lambda block, core, w, x, y: core.copy(w[: block.index + 1], into=block.ring("w").next()),
    "x is an input": lambda block, core, w, x, y: core.fill(x[0]),
    "y cannot be read": lambda block, core, w, x, y: core.copy(y[0], into=block.buffer("sums")),
    "waits for what": lambda block, core, w, x, y: core.wait(block.buffer("sums")),
    "unknown parameter 'wmma'": lambda block, core, w, x, y: core.compute(jnp.dot, w, x[0], into=y[0], rate="wmma"),
    "not within axis 0": lambda block, core, w, x, y: block.buffer("sums")[16:48],
    "are lists": lambda block, core, w, x, y: core.step("dot", reads=w),
    "w is an operand, not a list": lambda block, core, w, x, y: list(w),
    "only a buffer can be updated": lambda block, core, w, x, y: core.step("add", updates=[y]),
    "amounts by parameter": lambda block, core, w, x, y: core.step("dot", 3),
    "the amount of launch": lambda block, core, w, x, y: core.step("dot", {"launch": block.index}),
    "flops must be": lambda block, core, w, x, y: core.compute(jnp.dot, w, x[0], into=y[0], flops=-1),
    "launch is in us": lambda block, core, w, x, y: core.compute(jnp.dot, w, x[0], into=y[0], rate="launch"),
    "this one has 32": lambda block, core, w, x, y: core.compute(jnp.sin, np.ones(32), into=y[0]),
    "use jax.numpy": lambda block, core, w, x, y: core.compute(np.dot, w, x[0], into=y[0]),
    r"the shape \(32,\) here": lambda block, core, w, x, y: core.fill(y[0, np.arange(32)]),
    r"the shape \(3, 2\) here": lambda block, core, w, x, y: core.fill(y[0, np.zeros((3, 2), int)]),
    "for each block": lambda block, core, w, x, y: y.where(np.arange(32) < 9),
    "rounds takes a whole": lambda block, core, w, x, y: block.rounds(block.index + 1),
    "looks_back must be": lambda block, core, w, x, y: block.rounds(4, looks_back=-1),
    "not one number": lambda block, core, w, x, y: range(block.index),
    "a buffer is indexed with whole": lambda block, core, w, x, y: block.buffer("sums")[: 16 / 3],
    "from the block and a name": lambda block, core, w, x, y: Engine("DMA", block),
    "unknown parameter 'lanch'": lambda block, core, w, x, y: block.launched_with({"lanch": 1}),
    "launch must be one number": lambda block, core, w, x, y: block.launched_with({"launch": -5}),
    "work and traffic are": lambda block, core, w, x, y: block.in_the_background(1e6),
    "NameError": lambda block, core, w, x, y: tile_k,  # noqa: F821
    "TypeError: dot_general": lambda block, core, w, x, y: core.compute(jnp.dot, w, x, into=y),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_in_the_body(cause):
    line = MISTAKES[cause].__code__.co_firstlineno
    with pytest.raises(kb.InputError, match=rf"line {line}: `.*`: .*{cause}"):
        kb.explain(kb.plan(OP, "gfx1151", kernel_with(MISTAKES[cause])))


def test_a_mistake_is_not_hidden_by_a_fallback():
    class Broken(SplitK):
        def solve(self):
            self.tile_k = 1 // 0

    with pytest.raises(kb.InputError, match=r"Broken.solve, line \d+: .*ZeroDivisionError"):
        kb.estimate("gpt-oss-20b", "gfx1151", design=Broken)


def test_a_finding_names_both_lines():
    message = kb.plan(MulMat(32, 640, 4), "gfx1151", SplitK, waits_for_release=False).check()[0].message
    assert "`dma.copy(w[rows, k], into=w_tile)`" in message
    assert "core.compute(multiply" in message


def test_a_mistake_that_only_running_shows():
    def mistake(block, core, w, x, y):
        core.step("dot", does=lambda w: w.sum(axis=0), reads=[w], writes=[y[block.index]])

    with pytest.raises(kb.InputError, match=r"mistake, line \d+: `core.step.*does not fit"):
        kb.run(kb.plan(OP, "gfx1151", kernel_with(mistake)), np.ones((32, 64)), np.ones((4, 64)))


@pytest.mark.parametrize(
    ("does", "cause"),
    [(lambda w: w.transposed, "`.*w.transposed.*`: AttributeError"), (lambda w: None, "`core.step.*gives 0 value")],
)
def test_a_mistake_in_an_engines_arithmetic(does, cause):
    def mistake(block, core, w, x, y):
        core.step("dot", does=does, reads=[w], writes=[block.buffer("sums")])

    with pytest.raises(kb.InputError, match=cause):
        kb.run(kb.plan(OP, "gfx1151", kernel_with(mistake)), np.ones((32, 64)), np.ones((4, 64)))


def test_a_cut_within_a_block_of_a_format_is_found_without_running():
    def mistake(block, core, w, x, y):
        core.compute(jnp.dot, w[:, 128:384], x[block.index, 128:384], into=y[block.index])

    with pytest.raises(kb.InputError, match=r"`core.compute.*cut at multiples of 256"):
        kb.plan(MulMat(32, 512, 4, "q4_k"), "gfx1151", kernel_with(mistake)).check()


def test_clearing_the_result_before_a_reduction_names_both_lines():
    def mistake(block, core, w, x, y):
        core.fill(y[block.index])
        core.reduce(x[block.index, :32], into=y[block.index])

    (finding,) = (one for one in kb.plan(OP, "gfx1151", kernel_with(mistake)).check() if one.rule == "two-writers")
    assert "core.fill" in finding.message
    assert "core.reduce" in finding.message


def test_a_shared_memory_cannot_hold_each_blocks_own_values():
    def mistake(block, core, w, x, y):
        core.copy(x[block.index, :32], into=block.buffer("sums"))

    class Shared(kernel_with(mistake)):
        def memories(self):
            return [Memory("local memory", 2**16, count=1)]

    with pytest.raises(kb.InputError, match=r"`core.copy.*sums cannot hold values that differ by block"):
        kb.run(kb.plan(OP, "gfx1151", Shared), np.ones((32, 64)), np.ones((4, 64)))


def test_running_a_refused_op_says_why_it_was_refused(tmp_path):
    plan = kb.plan(OP, datasheet(tmp_path), SplitK, tile_k=1024)
    with pytest.raises(kb.InputError, match="split-k was refused: it needs 164,096 B"):
        kb.run(plan, np.ones((32, 64)), np.ones((4, 64)))


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"layout": lambda self: [Buffer("w", 64)]}, "Mine.layout must give buffers"),
        ({"layout": lambda self: [Buffer("w", (4, 0))]}, "the buffer 'w': each size"),
        ({"layout": lambda self: [Buffer("w", (4, 40), "q4_0")]}, "the buffer 'w': q4_0 comes in blocks"),
        ({"layout": lambda self: [Buffer("w", (4,), "float32")]}, "unknown type 'float32'"),
        ({"blocks": lambda self: self.op.rows / 16}, "Mine.blocks: .* not 2.0"),
        ({"body": lambda self, block, w, x, y: None}, "adds no step"),
        ({"body": lambda self, block, w, x, y: setattr(self, "count", 1)}, "frozen"),
        ({"defaults": {"wmma_rate": "fast"}}, "the default of mine for wmma_rate"),
        ({"__annotations__": {"device": int}, "device": 1}, "cannot be a choice"),
        ({"body": lambda self, block, w, x: None}, r"line \d+: .*`def body\(self, block, w, x, y\)`"),
        ({"__annotations__": {"op": MulMat | FlashAttn}, "blocks": 4}, r"Mine.blocks: .*`def blocks\(self\)`"),
        ({"layout": lambda self: None}, "Mine.layout must give buffers in a list"),
        ({"layout": lambda self: [Buffer("w", (4,)), Buffer("w", (8,))]}, "'w': another has the same name"),
        ({"layout": lambda self: [Buffer("w", (4,), offset=8 / 2)]}, "'w': its offset must be a whole number"),
        ({"memories": lambda self: []}, "Mine.memories must give a list"),
        ({"resident": lambda self: 0}, "Mine.resident: .* not 0"),
        ({"resident": lambda self: 1 // 0}, r"line \d+: .*ZeroDivisionError"),
        ({"refusal": lambda self: True}, r"line \d+: .*a reason .* not True"),
        ({"solve": lambda self: 64}, r"line \d+: .*a reason .* not 64"),
        ({"check": lambda self, tile: []}, r"line \d+: .*`def check\(self\)`"),
        ({"check": lambda self: ["wrong"]}, r"line \d+: .*a list of pairs"),
        ({"remarks": lambda self: ("Registers", 12)}, r"line \d+: .*a list of pairs"),
        ({"remarks": lambda self: 1 // 0}, r"line \d+: .*ZeroDivisionError"),
        ({"compulsory_bytes": lambda self: None}, r"line \d+: .*a number of bytes"),
        ({"compulsory_bytes": lambda self, size: 0}, r"`def compulsory_bytes\(self\)`"),
        ({"__annotations__": {"pipeline": int}, "pipeline": 1}, "every plan already has a pipeline"),
        ({"buffers": lambda self: []}, "already has its own `buffers`"),
        ({"__init__": lambda self: None}, r"Use solve\(\)"),
        ({"name": "roofline"}, "cannot have the name 'roofline'"),
        ({"defaults": ["wmma_rate"]}, "Mine.defaults is a dict"),
        ({"op": FlashAttn}, "as in `op: FlashAttn`"),
        ({"__annotations__": {"op": int}}, "Mine.op is MulMat"),
        ({"__annotations__": {"op": "Attn"}}, "an annotation in Mine: name 'Attn'"),
        ({"unroll": choice(4)}, "Mine.unroll: a choice needs an annotation"),
        ({"tile_k": 0}, "the default of Mine.tile_k: must be greater"),
        ({"__annotations__": {"sizes": list}, "sizes": [1]}, "Mine.sizes: .* use a tuple"),
        ({"__annotations__": {"workers": int}, "workers": 1}, "the name of a parameter"),
    ],
)
def test_a_mistake_in_the_class(members, cause, tmp_path):
    with pytest.raises(kb.InputError, match=cause):
        device = "s25+" if "workers" not in members else datasheet(tmp_path)
        repr(kb.explain(kb.plan(OP, device, type("Mine", (SplitK,), {"__module__": __name__} | members))))


def test_a_setting_with_an_annotation_is_no_choice():
    class Mine(SplitK):
        name: str = "tiles"
        batched: bool = False

    plan = kb.plan(OP, "gfx1151", Mine)
    assert (plan.kernel, plan.choices()) == ("tiles", kb.plan(OP, "gfx1151", SplitK).choices())


def test_a_kernel_is_not_called():
    with pytest.raises(kb.InputError, match=r"kb.plan\(op, device, SplitK\)"):
        SplitK(tile_k=128)


def datasheet(folder):
    path = folder / "gpu.toml"
    path.write_text('[figures]\npeak_rate = "1 TFLOP/s"\ndram_bandwidth = "100 GB/s"\ndram_size = "8 GiB"\n')
    return path


def test_a_kernel_of_another_chip_is_refused():
    class Mine(bundled("hexagon-vtcm", "hmx-tiled")):
        pass

    with pytest.raises(kb.InputError, match="gfx1151 has no parameter 'arch'"):
        kb.plan(MulMat(32, 64, 64), "gfx1151", Mine)


@pytest.mark.parametrize("design", [3, int, [SplitK]])
def test_what_is_no_design(design):
    with pytest.raises(kb.InputError, match="a design is"):
        kb.plan(OP, "gfx1151", design)
    with pytest.raises(kb.InputError, match="a design is"):
        Design([design])
