"""Which devices have warps, where their figures come from, and how far their times are to be trusted."""

import math

import pytest
import tomlkit
from gpu_kernels import Tiled, busy, halves, load, profile, seconds, write_gpu
from pytest import approx

import kernelbook as kb
from kernelbook import files
from kernelbook.catalogue import load_device
from kernelbook.design import MulMat
from kernelbook.device.device_files import device_file

GEMM = halves(rows=128, k=128, tokens=128)
PEAKS = '[figures]\npeak_rate = "80 TFLOP/s"\ndram_bandwidth = "1000 GB/s"\ndram_size = "24 GiB"\n'
MATRIX_PEAK = 'matrix_rate = "320 TFLOP/s"\n'


def written(folder, text):
    path = folder / "mine.toml"
    path.write_text(text)
    return path


def width(*arguments, **overrides):
    explained = kb.explain(kb.plan(*arguments, **overrides))
    return math.log(explained.high / explained.seconds)


@pytest.mark.parametrize(
    ("device", "warp", "shared_kib", "unit"),
    [
        ("p100-16", 32, 48, "compute_rate"),
        ("t4", 32, 64, "mma_rate"),
        ("a100-sxm-80", 32, 164, "mma_rate"),
        ("rtx-4090", 32, 100, "mma_rate"),
        ("h100-sxm", 32, 228, "wgmma_rate"),
        ("b200", 32, 228, "tcgen05_rate"),
        ("mi50", 64, 64, "compute_rate"),
        ("mi300x", 64, 64, "mma_rate"),
        ("gfx1151", 32, 64, "mma_rate"),
    ],
)
def test_a_bundled_gpu_has_the_figures_and_the_newest_unit_of_its_architecture(device, warp, shared_kib, unit):
    plan = kb.plan(GEMM, device, Tiled)
    assert (plan.device.size("warp_size"), plan.places[0].size) == (warp, shared_kib << 10)
    work = load(GEMM, device, Tiled)
    assert max((name for name in work if name.endswith("_rate")), key=work.get) == unit


def test_gfx1151_has_the_same_sm_on_either_backend():
    rocm, vulkan = (seconds(GEMM, load_device("gfx1151", backend=one), Tiled, launch=1) for one in ("rocm", "vulkan"))
    assert vulkan == approx(rocm, rel=0.05)


def test_geforce_cards_sum_in_f32_at_half_their_peak():
    def slowdown(device):
        return busy(GEMM, device, Tiled)["matrix units"] / busy(GEMM, device, Tiled, sums="f16")["matrix units"]

    assert (slowdown("rtx-4090"), slowdown("rtx-6000-ada")) == (approx(2, rel=1e-4), approx(1))


@pytest.mark.parametrize(
    ("heading", "shared_kib"), [('backend = "cuda"\n', 64), ('[chip]\narchitecture = "ada"\n', 100)]
)
def test_a_backend_or_an_architecture_gives_a_file_warps(tmp_path, heading, shared_kib):
    plan = kb.plan(GEMM, written(tmp_path, heading + PEAKS + MATRIX_PEAK), Tiled)
    assert plan.device.size("local_size") == shared_kib << 10
    lanes = 2 * 128 * plan.device.size("workers") * plan.device.figures["clock"].base
    assert lanes == approx(80e12, rel=0.01)
    assert ("unknown architecture" in kb.explain(plan).profile.doubt) == (shared_kib == 64)


def test_the_three_peaks_alone_give_it_none(tmp_path):
    assert load(GEMM, written(tmp_path, PEAKS), Tiled, kernel="tiled") is None


def test_stated_workers_set_the_clock(tmp_path):
    path = written(tmp_path, f'backend = "cuda"\n{PEAKS}{MATRIX_PEAK}workers = "125 count"\n')
    assert kb.plan(GEMM, path, Tiled).device.figures["clock"].base == approx(80e12 / (2 * 128 * 125))


def test_a_file_and_an_override_replace_a_figure_alike(gpu, tmp_path):
    halved = seconds(GEMM, write_gpu(tmp_path, local_bandwidth="64 GB/s"), Tiled)
    assert halved == approx(seconds(GEMM, gpu, Tiled, local_bandwidth=64)) and halved > seconds(GEMM, gpu, Tiled)


def test_a_clock_moves_the_sm_and_the_peaks_but_not_dram():
    usual, halved = busy(GEMM, "rtx-4090", Tiled), busy(GEMM, "rtx-4090", Tiled, clock=2.52 / 2)
    assert halved == approx({pipe: time * (1 if pipe == "DRAM" else 2) for pipe, time in usual.items()}, rel=1e-4)


def test_a_clock_moves_the_stock_plan_too():
    op = halves(4096, 4096, 4096)
    usual, halved = (kb.explain(kb.plan(op, "rtx-4090", Tiled, clock=clock).stock) for clock in (2.52, 1.26))
    assert halved.seconds == approx(2 * usual.seconds, rel=0.02)


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [("gb100", "no timing in the fit covers tcgen05"), ("apple", "no timing in the fit covers apple")],
)
def test_the_interval_is_wider_where_nothing_was_measured(tmp_path, architecture, reason):
    measured, other = (write_gpu(tmp_path, one, one) for one in ("hopper", architecture))
    assert (profile(GEMM, measured, Tiled).doubt, profile(GEMM, other, Tiled).doubt) == ("", reason)
    assert width(GEMM, other, Tiled) == approx(2 * width(GEMM, measured, Tiled), rel=0.25)
    assert f"wider than usual, since {reason}" in str(kb.explain(kb.plan(GEMM, other, Tiled)))


GONE = {
    "l1_bandwidth": "4.776 TB/s",
    "l2_size": "2 MiB",
    "infinity_bandwidth": "950 GB/s",
    "infinity_latency": "180 ns",
    "infinity_overflow": "48 MiB",
}
SKINNY = MulMat(32, 512, 16)


@pytest.mark.parametrize("name", GONE)
def test_a_gfx1151_file_loses_a_parameter_that_is_gone(tmp_path, name):
    path = written(tmp_path, f'base = "gfx1151"\n[figures]\n{name} = "{GONE[name]}"\n')
    figures = load_device(path).figures
    assert name not in figures and figures == load_device("gfx1151").figures


def test_a_whole_file_of_the_last_release_keeps_the_rest_of_its_fit(tmp_path):
    table = tomlkit.parse(device_file("gfx1151").read_text()).unwrap()
    del table["figures"]["load_bandwidth"]
    table["figures"] |= GONE | {"l1_bandwidth": {"value": 4.8, "unit": "TB/s", "status": "fitted", "range": [2, 6]}}
    table["fit"] = {"figures": ["l1_bandwidth", "launch"], "covariance": [[0.03, 0.01], [0.01, 0.02]]}
    path = written(tmp_path, tomlkit.dumps(table))
    device = load_device(path)
    assert not GONE.keys() & device.figures.keys()
    assert "l1_bandwidth" not in device.fit.figures
    assert (device.fit.figures[0], device.fit.covariance[0][0]) == ("launch", 0.02)
    assert seconds(SKINNY, path) == approx(seconds(SKINNY, "gfx1151"))


@pytest.mark.parametrize("release", ["074e93e", "4b9b009"])
def test_a_released_gfx1151_file_keeps_its_times_of_the_tall_skinny_kernel(release):
    path = files.ROOT / "tests" / "stored" / release / "calibrated" / "rdna.toml"
    released = {512: 21e-6, 1024: 40e-6, 4096: 119.5e-6}
    assert {tokens: seconds(MulMat(32, 2048, tokens), path) for tokens in released} == approx(released, rel=0.1)
