"""Files that llama-quantize's mixes do not describe: one type throughout, and NVFP4 or FP8 from a checkpoint."""

import json
from pathlib import Path

import oracle
import pytest

import kernelbook as kb
from kernelbook.models import presets
from kernelbook.models.gguf_header import Header, Tensor
from kernelbook.models.gguf_model import from_gguf
from kernelbook.models.quants import quantised
from kernelbook.models.sizing import size_in_bytes
from kernelbook.models.sources import load_model
from kernelbook.shapes import row_bytes

CONFIGS = Path(__file__).parent / "configs"
FP4 = {"weights": {"num_bits": 4, "type": "float", "group_size": 16}}
FP8 = {"weights": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
# As llama-bench printed them in public logs.
PUBLISHED = [
    ("qwen3-8b", "Q1_0", "1.07 GiB"),
    ("qwen3-4b", "Q1_0", "540.09 MiB"),
    ("qwen3.6-27b", "Q1_0", "3.53 GiB"),
    ("qwen3.5-2b", "Q2_0", "510.87 MiB"),
    ("qwen3.6-27b", "NVFP4", "17.50 GiB"),
]


def types(model, role=""):
    return {matrix.type for matrix in model.stored if matrix.role.startswith(role)}


@pytest.mark.parametrize(("name", "quant", "size"), PUBLISHED)
def test_a_quant_alone_is_as_it_is_published(name, quant, size):
    assert load_model(name, quant).bytes == pytest.approx(size_in_bytes(size), rel=0.01)
    assert load_model(name, quant, size).head == load_model(name, quant).head


def test_a_one_bit_file_is_known_by_its_size():
    for quant in ("Q1_0", None):
        assert types(load_model(CONFIGS / "one-bit.json", quant, "176MiB")) == {"q1_0"}
    assert kb.estimate(CONFIGS / "one-bit.json", "dgx-spark", "Q1_0", size="176MiB")[1].quant == "Q1_0"


def test_the_advised_size_gives_llama_quantizes_mix():
    size = load_model("qwen3-8b", "Q1_0").assumptions[-1].split("'")[-2]
    assert load_model("qwen3-8b", "Q1_0", size).head.type == "q6_k"


@pytest.mark.parametrize(
    ("quant", "type"),
    [(name, name.lower()) for name in ("Q2_0", "TQ1_0", "TQ2_0", "Q4_0", "IQ4_XS", "MXFP4", "NVFP4")]
    + [("Q4_K_M", "q4_k"), ("IQ1_S", "iq1_s")],
)
def test_any_type_may_be_throughout(quant, type):
    size = load_model("qwen3-8b").parameters // 256 * row_bytes(type, 256)
    model = load_model("qwen3-8b", quant, size)
    assert (types(model), model.quant) == ({type}, quant)


@pytest.mark.parametrize(("quant", "type"), [("NVFP4", "nvfp4"), ("F8_E4M3", "f8_e4m3"), ("fp8", "f8_e4m3")])
def test_a_checkpoints_type_is_for_the_layers(quant, type):
    model = load_model(CONFIGS / "llama-small.json", quant)
    assert (types(model, "attn") | types(model, "ffn"), types(model, "output")) == ({type}, {"bf16"})
    assert all(rate.tokens_per_s > 0 for rate in kb.estimate(CONFIGS / "llama-small.json", "rtx-5090", quant))


def test_a_size_tells_which_matrices_are_in_nvfp4():
    size = load_model("qwen3-8b", "BF16").bytes - 36 * 3 * 12288 * (2 * 4096 - row_bytes("nvfp4", 4096))
    model = load_model("qwen3-8b", "NVFP4", size)
    assert (types(model, "attn"), types(model, "ffn")) == ({"bf16"}, {"nvfp4"})
    assert types(load_model("qwen3.6-35b-a3b", "NVFP4", "21.09 GiB"), "ffn_up_exps") == {"nvfp4"}


@pytest.mark.parametrize(
    ("stated", "attention", "experts", "output"),
    [
        ({"quant_algo": "NVFP4", "ignore": ["lm_head", "model.visual*"]}, "nvfp4", "nvfp4", "bf16"),
        ({"format": "nvfp4-pack-quantized", "ignore": [r"re:.*\.self_attn\..*", "gate$"]}, "bf16", "nvfp4", "bf16"),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.1.self_attn*"]}, "bf16 nvfp4", "nvfp4", "bf16"),
        (
            {"config_groups": {"a": FP8 | {"targets": ["*self_attn*"]}, "b": FP4 | {"targets": ["Linear", "lm_head"]}}},
            "f8_e4m3", "nvfp4", "nvfp4",
        ),
        (
            {"quantized_layers": {f"model.layers.{n}.mlp.experts": {"quant_algo": "W4A16_NVFP4"} for n in range(48)}},
            "bf16", "nvfp4", "bf16",
        ),
        ({"quant_method": "fp8"}, "f8_e4m3", "f8_e4m3", "bf16"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "bf16", "bf16", "bf16"),
        ({"quant_method": "awq", "config_groups": 3, "ignore": "x"}, "bf16", "bf16", "bf16"),
        ("nonsense", "bf16", "bf16", "bf16"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("is_beside", [False, True])
def test_a_quantization_config_gives_the_types(tmp_path, stated, attention, experts, output, is_beside):
    config = json.loads(presets.paths()["qwen3-30b-a3b"].read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | ({} if is_beside else {"quantization_config": stated})))
    if is_beside:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    model = load_model(tmp_path)
    assert (types(model, "attn"), types(model, "ffn_up_exps")) == (set(attention.split()), {experts})
    assert (model.head.type, model.tables[0].type, types(model, "ffn_gate_inp")) == (output, "bf16", {"f32"})
    assert ("left out" in " ".join(model.assumptions)) == (experts == "bf16")
    assert load_model(tmp_path, "Q8_0").layers == load_model("qwen3-30b-a3b", "Q8_0").layers
    if experts == "nvfp4":
        assert load_model(tmp_path, "NVFP4").layers == model.layers


def test_a_files_scales_for_each_tensor_are_only_bytes():
    header = oracle.header(oracle.records("real")["qwen3-30b-a3b"])
    names = [name.removesuffix("weight") for name in header.tensors if name.endswith("_exps.weight")]
    scales = {name + end: Tensor(Path(), (128,), "f32", 0, 512) for name in names for end in ("scale", "input_scale")}
    plain, scaled = (
        quantised(from_gguf(Path("m"), Header(header.keys, header.tensors | more)), "NVFP4") for more in ({}, scales)
    )
    assert (scaled.layers, scaled.bytes, scaled.assumptions) == (plain.layers, plain.bytes + 512 * len(scales), ())


@pytest.mark.parametrize(
    ("quant", "size", "bits"),
    [
        ("Q1_0", "1.07 GiB", 1.125),
        ("TQ1_0 - 1.69 bpw ternary", "1.61 GiB", 1.6875),
        ("NVFP4", "4.29 GiB", 4.5),
        ("NVFP4", "5.96 GiB", 5.445),
        ("F8_E4M3", "8.79 GiB", 8.658),
    ],
)
def test_a_logs_model_is_in_the_form_that_its_size_shows(quant, size, bits):
    log = f"| model | size | test | t/s |\n|-|-|-|-|\n| qwen3 8B {quant} | {size} | tg8 | 50.00 ± 0.10 |\n"
    (change,) = kb.compare(log, log, device="rtx-5090", model="qwen3-8b")
    multiplied = sum(matrix.values for matrix in load_model("qwen3-8b").matrices)
    cache = 36 * 256 * 8 * 256 * 2
    assert change.roofline["bytes"] / 8 - cache == pytest.approx(multiplied * bits / 8, rel=0.02)
