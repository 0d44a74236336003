"""The launches that each backend makes of a layer, and device files that were calibrated before those were counted."""

from pathlib import Path

import pytest

import kernelbook as kb
from kernelbook.catalogue import load_device
from kernelbook.device.backends import in_build
from kernelbook.device.device_files import text_of
from kernelbook.models.setup import Setup
from kernelbook.models.sources import load_model

HERE = Path(__file__).parent
DEVICES = {"cuda": "rtx-4090", "rocm": "rx-7900-xtx", "vulkan": "rtx-4090", "metal": "m1-ultra"}


def launches(model, backend, build, quant="Q8_0", prompt=0):
    """For each layer. What is left over is the embedding, the head, and the last layer of a prompt."""
    loaded = load_model(model, quant)
    device = in_build(load_device(DEVICES[backend], None, backend), build)
    nodes = Setup(loaded, device).nodes(prompt, int(not prompt), 0)
    return sum(count for node, count in nodes.items() if node.names != ("host",)) // len(loaded.layers)


# A layer has 19 ops. Each pair is the build of a fusion in docs/devices.md, and the launches that are left.
OF_A_LLAMA = {
    "cuda": [(5972, 17), (6851, 13), (7045, 12)],
    "rocm": [(5972, 17), (6851, 13), (7045, 12)],
    "vulkan": [(5780, 17), (6880, 16), (6920, 14)],
    "metal": [(5930, 17)],
}


@pytest.mark.parametrize("backend", OF_A_LLAMA)
def test_each_fusion_spares_a_llama_its_launches_from_its_build_on(backend):
    before = 19
    for build, after in OF_A_LLAMA[backend]:
        assert [launches("llama-3-8b", backend, one) for one in (build - 1, build)] == [before, after]
        before = after
    assert launches("llama-3-8b", backend, None) == before


@pytest.mark.parametrize(
    ("backend", "build", "wanted"),
    [
        ("cuda", 5000, 19 + 4 + 1 + 3 + 1 + 7),  # the heads' norms, the router, its steps, the weighting and the sums
        ("cuda", 5972, 31),
        ("cuda", 6316, 24),  # seven sums join the residual's
        ("cuda", 6585, 22),
        ("cuda", 6851, 19),
        ("cuda", 7045, 18),
        ("cuda", 11300, 16),
        ("vulkan", 11300, 18),
        ("metal", 10949, 24),
        ("metal", 10950, 22),
    ],
)
def test_a_layer_with_experts_has_these_launches(backend, build, wanted):
    assert launches("qwen3-30b-a3b", backend, build) == wanted


@pytest.mark.parametrize(
    ("quant", "tokens", "build", "wanted"),
    [("Q8_0", 64, 11299, 16), ("Q8_0", 64, 11300, 14), ("Q8_0", 8, 11300, 16), ("Q4_0", 64, 11300, 16)],
)
def test_a_prompt_fuses_gate_and_up_only_in_tiles_of_some_types(quant, tokens, build, wanted):
    assert launches("llama-3-8b", "cuda", build, quant, tokens) == wanted


def test_a_fusion_spares_the_bytes_that_passed_between_its_ops():
    def moved(build):
        (rate,) = kb.estimate("llama-3-8b", "m1-ultra", "Q8_0", n_prompt=0, n_gen=1, build=build)
        return next(row["bytes"] for row in rate.ops if row["op"] == "small ops")

    assert moved(5929) - moved(5930) == 65 * 2 * 4096 * 4


# Of pp512 and tg128, and then of both at a depth of 4096, as the code that wrote each file gave them.
OLD_RATES = [
    ("dense", "llama-3-8b", "Q4_0", None, [4987.6, 130.0, 4066.2, 117.1]),
    ("dense", "llama-3-8b", "Q4_0", 5000, [4447.7, 125.9, 3701.7, 114.0]),
    ("experts", "qwen3-30b-a3b", "Q4_K_M", None, [3650.9, 142.0, 2942.7, 127.0]),
    ("experts", "qwen3-30b-a3b", "Q4_K_M", 5000, [3295.1, 135.5, 2708.6, 122.2]),
]


def rates(model, device, quant, build=None):
    return [rate.tokens_per_s for rate in kb.estimate(model, device, quant, depth=[0, 4096], build=build)]


@pytest.mark.parametrize(("name", "model", "quant", "build", "old"), OLD_RATES)
def test_a_file_that_was_calibrated_earlier_keeps_its_rates(name, model, quant, build, old):
    assert rates(model, HERE / f"calibrated-{name}.toml", quant, build) == pytest.approx(old, rel=0.03)


def test_a_migrated_file_that_is_written_out_is_not_migrated_again(tmp_path):
    old, again = HERE / "calibrated-dense.toml", tmp_path / "again.toml"
    again.write_text(text_of(load_device(old)))
    assert rates("llama-3-8b", again, "Q4_0") == pytest.approx(rates("llama-3-8b", old, "Q4_0"))


@pytest.mark.parametrize("device", ["rtx-3090", HERE / "calibrated-dense.toml"], ids=["bundled", "migrated"])
def test_a_new_calibration_gives_its_log_back_once_it_is_saved(device, tmp_path):
    log = tmp_path / "log.md"
    table = "| model | backend | fa | test | t/s |\n| --- | --- | --: | --: | --: |\n"
    log.write_text(f"{table}| llama 8B Q4_0 | CUDA | 1 | tg128 | 120.00 ± 0.10 |\n\nbuild: abcdef12 (9600)\n")
    kb.calibrate(log, "llama-3-8b", device, "Q4_0").save(tmp_path / "mine.toml")
    (rate,) = kb.estimate("llama-3-8b", tmp_path / "mine.toml", "Q4_0", n_prompt=0)
    assert rate.tokens_per_s == pytest.approx(120, rel=0.015)
