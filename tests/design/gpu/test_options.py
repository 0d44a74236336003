"""What a GPU kernel may say, what it is told if that is wrong, and kernels that use the same names otherwise."""

import pytest
from gpu_kernels import Tiled, halves, is_right, kernel_of, product, profile, rules, seconds, write_gpu
from kernels import SplitK
from pytest import approx

import kernelbook as kb
from kernelbook.design import Buffer, Memory, MulMat

SQUARE = MulMat(32, 32, 32)
GEMM = halves(rows=128, k=256, tokens=128)
SMALL = MulMat(32, 128, 4)


def computing(**options):
    return kernel_of(lambda warps, w, x, y: warps.compute(product, x, w, into=y, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "wmma"}, "unknown unit 'wmma'"),
        ({"warp_tile": (16, 0)}, "warp_tile has a whole number for each axis"),
        ({"thread_tile": (2, 2, 2)}, "thread_tile has a whole number for each axis"),
        ({"thread_tile": "8x8"}, "thread_tile has a whole number for each axis"),
        ({"lanes": "rows"}, "lanes is an axis"),
        ({"vector": 12}, "vector is the bytes"),
        ({"vector": (4, 0)}, "vector is the bytes"),
        ({"unit": "mma", "lanes": 0}, "takes no thread_tile or lanes"),
        ({"rate": "tensor_rate"}, "tensor_rate"),
    ],
)
@pytest.mark.parametrize("is_a_gpu", [True, False])
def test_a_bad_option_of_a_compute_names_its_line(gpu, options, message, is_a_gpu):
    with pytest.raises(kb.InputError, match=f"warps.compute.*{message}"):
        seconds(SQUARE, gpu if is_a_gpu else "s25+", computing(**options))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"vector": 3}, "vector is the bytes"), ({"vector": True}, "vector is"), ({"asynchronous": "yes"}, "True or")],
)
def test_a_bad_option_of_a_copy_names_its_line(gpu, options, message):
    with pytest.raises(kb.InputError, match=f"warps.copy.*{message}"):
        seconds(SQUARE, gpu, kernel_of(lambda warps, w, x, y: warps.copy(x, into=y, **options)))


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (Buffer("a", (8, 8), banks="swizled"), "Did you mean 'swizzled'"),
        (Buffer("a", (8, 8), memory="register"), "Did you mean 'registers'"),
        (Buffer("a", (8,), transposed=True), "two axes or more"),
        (Buffer("a", (32, 32), "q4_0", transposed=True), "not quantised"),
    ],
)
def test_a_bad_buffer_is_named(gpu, buffer, message):
    with pytest.raises(kb.InputError, match=f"the buffer 'a'.*{message}"):
        kb.plan(SQUARE, gpu, kernel_of(lambda *_: None, buffer))


@pytest.mark.parametrize(
    ("device", "op", "choices", "message"),
    [
        ("rtx-4090", GEMM, {"unit": "wgmma"}, "rtx-4090 has no wgmma: its units are fma, mma"),
        ("p100-16", GEMM, {"unit": "mma"}, "p100-16 has no mma"),
        ("t4", SQUARE, {"unit": "mma"}, "take no f32"),
        ("h100-sxm", GEMM, {"unit": "wgmma", "warps": 2}, "groups of 4, and the block has 2"),
    ],
)
def test_a_unit_that_the_chip_cannot_use_is_an_error(device, op, choices, message):
    with pytest.raises(kb.InputError, match=message):
        seconds(op, device, Tiled, **choices)


@pytest.mark.parametrize("threads", [0, -32, 64.0, True, (16, 0)])
def test_threads_are_a_whole_number(gpu, threads):
    with pytest.raises(kb.InputError, match="the number of a block's threads"):
        kb.plan(SQUARE, gpu, kernel_of(lambda *_: None, threads=threads))


def test_too_many_threads_are_refused_on_a_gpu_alone(gpu):
    assert kb.plan(GEMM, gpu, Tiled, warps=32).kernel == kb.plan(GEMM, "s25+", Tiled, warps=33).kernel == "tiled"
    assert kb.plan(GEMM, gpu, Tiled, warps=33).refused[0] == ("tiled", "a block may have 1,024 threads, not 1,056")


def test_a_static_method_states_the_threads_too(gpu):
    class Static(Tiled):
        @staticmethod
        def block_threads():
            return 64

    assert profile(GEMM, gpu, Static).threads == 64


def test_the_options_cost_nothing_on_a_device_without_warps():
    said = {"warps": 8, "unit": "wgmma", "warp_tile": (16, 64), "vector": 2, "banks": "plain", "transposed": True}
    assert seconds(GEMM, "s25+", Tiled, **said) == approx(seconds(GEMM, "s25+", Tiled))


def test_the_spellings_of_hot(gpu):
    def timed(hot):
        return seconds(GEMM, gpu, Tiled, hot=hot)

    assert timed("w,x") == timed(["x", "w"]) == timed("w, x")
    assert timed(True) == timed("true") == timed("w,x,y") < timed("w,x") < timed("w") < timed(False) == timed(None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"hot": "q"}, "unknown operand 'q'. Known: w, x, y"), ({"hot": 3}, "hot names"), ({"graph": "maybe"}, "graph")],
)
def test_a_bad_override_exits_2(gpu, command, overrides, message):
    with pytest.raises(kb.InputError, match=message):
        kb.plan(GEMM, gpu, Tiled, **overrides)
    ((name, value),) = overrides.items()
    code, out, error = command("explain", GEMM, "--device", gpu, "--set", f"{name}={value}")
    assert (code, out, error.count("\n")) == (2, "", 1)


def test_a_tile_can_be_set_from_the_command_line(gpu, command):
    arguments = "--device", gpu, "--design", "gpu_kernels:Tiled", "--set", "warp_tile=64,16"
    assert command("explain", GEMM, *arguments)[0] == 0


@pytest.mark.parametrize("name", ["threads", "hot", "graph", "warp_size", "clock", "spill"])
def test_a_choice_hides_whatever_has_its_name(name):
    kernel = type("Named", (SplitK,), {"__annotations__": {name: int}, name: 2})
    plan = kb.plan(SMALL, "rtx-4090", kernel, **{name: 3})
    assert getattr(plan, name) == 3 and plan.check() == []
    assert kb.explain(plan).seconds == seconds(SMALL, "rtx-4090", SplitK)


def test_a_choice_called_block_threads_counts_for_the_costs_and_needs_no_barriers():
    kernel = type("Named", (SplitK,), {"__annotations__": {"block_threads": int}, "block_threads": 256})
    plan = kb.plan(SMALL, "rtx-4090", kernel, block_threads=64)
    found = kb.explain(plan).profile
    assert (plan.check(), found.threads, found.states_threads) == ([], 64, False)


@pytest.mark.parametrize("name", ["_hot", "_occupancy", "_sm"])
def test_a_kernel_may_name_its_private_helpers_as_it_likes(gpu, name):
    kernel = type("Helped", (SplitK,), {name: lambda self, rows: rows})
    assert seconds(SMALL, gpu, kernel) == seconds(SMALL, gpu, SplitK)


def test_a_helper_called_block_threads_is_left_alone_without_warps():
    class Helped(SplitK):
        def block_threads(self):
            return [0, 1, 2]

    assert seconds(SMALL, "s25+", Helped) == seconds(SMALL, "s25+", SplitK)


def test_a_memory_of_its_own_called_registers_still_needs_waits(gpu):
    class Own(SplitK):
        def memories(self):
            return [Memory("local memory", 1 << 16), Memory("registers", 1 << 16)]

        def layout(self):
            return [buffer._replace(memory="registers") for buffer in super().layout()]

    sound, racy = (kb.plan(SMALL, gpu, Own, waits_for_load=waits) for waits in (True, False))
    assert (rules(sound), is_right(sound)) == (set(), True)
    assert (rules(racy), is_right(racy)) == ({"race"}, False)


@pytest.mark.parametrize(
    ("device", "defaults"), [("s25+", {"warp_size": "32 count"}), ("rtx-4090", {"spill": "100 GB/s"})]
)
def test_a_default_may_have_the_name_of_a_parameter_of_gpus(device, defaults):
    kernel = type("Assuming", (SplitK,), {"defaults": defaults})
    assert seconds(SMALL, device, kernel) == approx(seconds(SMALL, device, SplitK))


def test_a_default_that_means_something_else_to_a_gpu_is_refused():
    kernel = type("Assuming", (SplitK,), {"defaults": {"block_start": "100 GB/s"}})
    assert kb.plan(SMALL, "s25+", kernel).check() == []
    with pytest.raises(kb.InputError, match="a GPU has its own block_start"):
        kb.plan(SMALL, "rtx-4090", kernel)


def test_a_unit_that_a_file_gives_a_rate_can_be_used(tmp_path):
    device = write_gpu(tmp_path, architecture=None, wgmma_rate="8.192 TFLOP/s")
    assert profile(GEMM, device, Tiled, unit="wgmma").pipes["matrix units"] > 0
