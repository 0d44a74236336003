import subprocess
import sys

import numpy as np
import pytest
from kernels import SplitK

import kernelbook as kb
from kernelbook.catalogue import load_device
from kernelbook.design.plan import packs_of
from kernelbook.device.backends import backends_of
from kernelbook.device.device_files import bundled_devices, read_device
from kernelbook.shapes import FlashAttn, MulMat, MulMatId
from kernelbook.sim import simulator
from kernelbook.sim.packing import one_step_seconds

CHIPS = [(name, backend) for name, path in bundled_devices().items() for backend in backends_of(read_device(path))]
CARD = """
backend = "cuda"
[figures]
dram_bandwidth = "1010 GB/s"
peak_rate = "82.6 TFLOP/s"
matrix_rate = "330 TFLOP/s"
dram_size = "24 GiB"
"""


def llama(device="rtx-4090", **options):
    return kb.estimate("llama-3-8b", device, "Q4_K_M", **options)


def rates(*arguments, **options):
    return [rate.tokens_per_s for rate in llama(*arguments, **options)]


def width(rate):
    return rate.high / rate.low


def written(tmp_path, text):
    path = tmp_path / "card.toml"
    path.write_text(text)
    return path


def test_no_chip_is_lost():
    assert len({name for name, _ in CHIPS}) == 121


@pytest.mark.parametrize(("name", "backend"), CHIPS)
def test_every_chip_is_estimated_on_each_of_its_backends(name, backend):
    for rate in kb.estimate("llama-3.2-1b", name, "Q4_0", n_gen=1, backend=backend):
        assert (rate.backend, rate.build) == (backend, 12000)
        assert 0 < rate.low < rate.tokens_per_s < rate.high <= rate.roofline_tokens_per_s


@pytest.mark.parametrize(
    ("op", "device", "build", "kernel"),
    [
        (MulMat(4096, 4096, 8, "q4_k"), "rtx-4090", 9000, "vector"),
        (MulMat(4096, 4096, 9, "q4_k"), "rtx-4090", 9000, "tile"),
        (MulMat(4096, 4096, 9, "q4_k"), "rtx-4090", 12000, "few-row"),
        (MulMat(4096, 4096, 512, "q4_k"), "rtx-4090", 2800, "library"),
        (MulMat(4096, 4096, 512, "f16"), "rtx-4090", 12000, "library"),
        (MulMat(4096, 4096, 63, "q4_k"), "v100-32", 12000, "tile"),
        (MulMat(4096, 4096, 64, "q4_k"), "v100-32", 12000, "library"),
        (MulMat(4096, 4096, 512, "q6_k"), "gfx1151", 12000, "library"),
        (MulMat(4096, 4096, 512, "q4_0"), "gfx1151", 12000, "tile"),
        (MulMat(4096, 4096, 512, "q4_0"), "gfx1151", 6000, "library"),
        (MulMat(4096, 4096, 512, "f16"), "m2-ultra-76", 12000, "tile"),
        (MulMatId(2880, 2880, 16, 32, 4, weight_type="mxfp4"), "m2-ultra-76", 12000, "vector"),
        (FlashAttn(32, 8, 1, 4096, 128, 128), "rtx-4090", 12000, "vector attention"),
        (FlashAttn(32, 8, 512, 4096, 128, 128), "rtx-4090", 12000, "tile attention"),
    ],
)
def test_the_backend_picks_its_kernel_by_shape_type_chip_and_build(op, device, build, kernel):
    plan = kb.plan(op, load_device(device).model_copy(update={"build": build}))
    assert (plan.kernel, plan.backend_kernel()) == ("roofline", kernel)
    assert f"picks its {kernel} kernel" in plan.reason


def test_a_matmuls_cost_depends_on_its_type():
    types = ("q4_0", "q8_0", "q6_k", "iq2_xxs")
    seconds = [kb.explain(kb.plan(MulMat(4096, 14336, 512, type), "gfx1151")).seconds for type in types]
    assert len({round(one, 5) for one in seconds}) == len(types)
    assert seconds[0] < seconds[3]


def test_the_closed_form_of_one_step_is_what_the_simulator_gives():
    products = MulMat(4096, 4096, 1, "q4_0"), MulMat(4096, 4096, 6, "q4_0"), MulMat(64, 4096, 512, "f16")
    for op in (*products, FlashAttn(32, 8, 1, 4096, 64, 64)):
        plan = kb.plan(op, "rtx-4090")
        costs = plan.device.costs() * np.exp(np.random.default_rng(0).normal(0, 2, (20, len(plan.device.timed))))
        (packed,) = packs_of(plan)
        assert packed.is_one_step
        np.testing.assert_allclose(one_step_seconds(packed, costs), simulator.seconds_by_figure(packed, costs))


def test_an_estimate_on_a_gpu_does_without_jax():
    code = "import sys, kernelbook as kb; kb.estimate('gpt-oss-20b', 'rtx-4090'); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_intervals_widen_as_less_is_known(tmp_path):
    measured, datasheet, unknown = (
        llama(one, build=12000) for one in ("rtx-4090", "rtx-4080", written(tmp_path, CARD))
    )
    for phase in (0, 1):
        assert width(measured[phase]) < width(datasheet[phase]) < width(unknown[phase])
        assert width(measured[phase]) < width(llama()[phase])
    assert "other chips of its architecture" in datasheet.notes[0]
    assert "chips of other architectures" in unknown.notes[0]
    assert measured.notes == []


def test_intervals_widen_with_the_distance_from_a_measured_build():
    log = "| test | t/s |\n| tg32 | 150 |\n| tg32 @ d4096 | 135 |\n\nbuild: 0000000 (8000)\n"
    calibrated = kb.calibrate(log, "llama-3-8b", "rtx-4090", "Q4_K_M").device
    for device, builds in (("rtx-4090", [11000, 11500, 12000]), (calibrated, [None, 9000, 12000])):
        near, far, furthest = (width(llama(device, build=build)[1]) for build in builds)
        assert near < far < furthest


def test_an_older_build_is_slower_and_is_named():
    assert all(np.less(rates(build=2824), rates()))
    assert "build 2824 on its cuda backend" in str(llama(build=2824))


def test_a_result_shows_the_nearest_published_rate_with_a_working_address():
    result = llama(build=2824, flash_attn=False)
    nearest = result[0].nearest
    assert [nearest[key] for key in ("device", "model", "quant", "test")] == [
        "rtx-4090",
        "llama-3-8b",
        "Q4_K_M",
        "pp512",
    ]
    assert nearest["source"].startswith("https://")
    assert nearest["source"] in str(result)
    assert llama("rtx-4080")[0].nearest["device"] == "rtx-4080-super"


def test_the_datasheets_that_their_first_source_has_wrong():
    caches = {name: load_device(name).size("cache_size") >> 20 for name in ("l40s", "dgx-spark", "mi210")}
    assert caches == {"l40s": 96, "dgx-spark": 24, "mi210": 8}
    assert (load_device("l40s").chip.power_w, load_device("v100-32").chip.power_w) == (350, 300)


def test_a_users_card_is_its_datasheet_and_a_backends_name(tmp_path):
    for own, bundled in zip(llama(written(tmp_path, CARD)), rates(), strict=True):
        assert own.low < bundled < own.high
    fuller = CARD + 'workers = "128 count"\ncache_size = "72 MiB"\n[chip]\narchitecture = "ada"\npower_w = 450'
    assert rates(written(tmp_path, fuller)) == pytest.approx(rates(), rel=0.1)
    bare = written(tmp_path, CARD.replace('backend = "cuda"', ""))
    assert any("names no backend" in note for note in llama(bare).notes)
    assert rates(bare)[0] < rates(bare, backend="cuda")[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CARD.replace('matrix_rate = "330 TFLOP/s"', ""), "needs the figure matrix_rate, the dense peak"),
        (CARD.replace('"cuda"', '"opencl"'), "unknown backend 'opencl'"),
        (CARD + '[chip]\narchitecture = "adda"', "unknown architecture 'adda'"),
        (CARD + '[chip]\narchitecture = "rdna4"', "has no cuda backend: it has rocm and vulkan"),
    ],
)
def test_a_card_that_cannot_take_its_backend_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(kb.InputError, match=message):
        llama(written(tmp_path, text))


def test_a_printed_datasheet_and_a_base_give_the_bundled_chips_rates(tmp_path, command):
    _, text, _ = command("devices", "rx-7900-xtx")
    assert rates(written(tmp_path, text)) == rates("rx-7900-xtx")
    on_vulkan = written(tmp_path, 'base = "rx-7900-xtx"\nbackend = "vulkan"')
    assert rates(on_vulkan) == rates("rx-7900-xtx", backend="vulkan") != rates("rx-7900-xtx")


def test_several_devices_make_one_table():
    result = kb.estimate("llama-3-70b", "rtx-4090, m2-ultra-76", "Q4_K_M")
    assert [(row["device"], row["backend"], row["fits"]) for row in result.as_json()[::2]] == [
        ("rtx-4090", "cuda", False),
        ("m2-ultra-76", "metal", True),
    ]
    assert result.notes[0].startswith("rtx-4090: The model does not fit")
    assert list(result.sweep("dram_bandwidth", [500]))[-1] == "m2-ultra-76 tg128"
    assert {row["device"][:2] for row in llama("all", backend="metal").as_json()} == {"m1", "m2", "m3", "m4", "m5"}


def test_a_calibration_follows_the_logs_backend_and_keeps_its_rates_in_a_file(tmp_path):
    log = "| backend | fa | test | t/s |\n| Vulkan | 1 | pp512 | 2500 |\n| Vulkan | 1 | tg128 | 110 |\n"
    log += "\nbuild: abcdef1 (7000)"
    result = kb.calibrate(log, "llama-3-8b", "rx-7900-xtx", "Q4_K_M")
    assert "The backend is taken as vulkan, as the log says." in result.notes
    result.save(tmp_path / "mine.toml")
    again = llama(tmp_path / "mine.toml")
    assert [(rate.backend, rate.build) for rate in again] == [("vulkan", 7000)] * 2
    assert [rate.tokens_per_s for rate in again] == pytest.approx([2500, 110], rel=0.01)
    with pytest.raises(kb.InputError, match="was not found for the rocm backend"):
        llama(tmp_path / "mine.toml", backend="rocm")
    with pytest.raises(kb.InputError, match="the log's backend is vulkan, and rx-7900-xtx is taken on rocm"):
        kb.calibrate(log, "llama-3-8b", "rx-7900-xtx", "Q4_K_M", backend="rocm")


@pytest.mark.parametrize(("device", "backend"), [("rtx-4090", "cuda"), ("gfx1151", "vulkan"), ("m1-ultra", "metal")])
def test_a_users_kernel_overlays_any_backend(device, backend):
    prefill, _ = kb.estimate("qwen3.6-35b-a3b", device, backend=backend, design=SplitK)
    stock, _ = kb.estimate("qwen3.6-35b-a3b", device, backend=backend)
    assert "split-k" in {op["kernel"] for op in prefill.ops}
    assert prefill.speedup.value == pytest.approx(prefill.tokens_per_s / stock.tokens_per_s)
