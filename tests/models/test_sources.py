"""Presets, configs and GGUF files of the same model must give the same ops."""

import json
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.models import load_model
from kernelbook.models.passes import prompt_ops
from kernelbook.shapes import row_bytes
from kernelbook.validation.scoring import measurements
from kernelbook.validation.whole_models import published_model

HERE = Path(__file__).parent
SIZES = json.loads((HERE / "quantize-mib.json").read_text())  # from tools/against_llama_cpp.py
KEYS = {
    "gpt-oss-20b": (
        "gpt-oss",
        {"attention.head_count": 64, "attention.head_count_kv": 8, "attention.sliding_window": 128},
    ),
    "qwen3.6-35b-a3b": (
        "qwen35moe",
        {"attention.head_count": 16, "attention.head_count_kv": 2}
        | {"ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 32},
    ),
    "gemma-4-e2b": (
        "gemma4",
        {"attention.head_count": 8, "attention.head_count_kv": 1, "attention.shared_kv_layers": 20}
        | {"attention.sliding_window": 512, "attention.sliding_window_pattern": ([True] * 4 + [False]) * 7},
    ),
    "gemma-4-26b": (
        "gemma4",
        {"attention.head_count": 16, "attention.head_count_kv": ([8] * 5 + [2]) * 5}
        | {"attention.sliding_window": 1024, "attention.sliding_window_pattern": 6},
    ),
}


def header_only(path, preset, **more):
    """As llama.cpp's converter names things, with none of the weights."""
    model, (architecture, keys) = load_model(preset), KEYS[preset]
    writer, sizes = gguf.GGUFWriter(path, architecture), sorted({layer.dk for layer in model.layers if layer.caches})
    keys = keys | {"block_count": len(model.layers), "embedding_length": model.head.k}
    keys |= {
        f"attention.{part}_length{end}": size
        for part in ("key", "value")
        for end, size in (("", sizes[-1]), ("_swa", sizes[0]))
    }
    for key, value in (keys | {"expert_used_count": max(m.used for m in model.matrices)} | more).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    tensors = {
        m.name: ((m.experts,) * bool(m.experts) + (m.rows, m.k), m.type) for m in (*model.matrices, *model.tables)
    }
    for n, layer in enumerate(model.layers):
        flags = {"attn_sinks.weight": layer.sinks, "attn_q_norm.weight": layer.head_norms}
        flags |= {"post_ffw_norm.weight": layer.post_norms, "attn_output.bias": layer.biases}
        tensors |= {f"blk.{n}.{name}": ((32,), "f32") for name, has in flags.items() if has}
        if architecture == "gemma4" and not layer.caches:  # stored, and never used
            tensors[f"blk.{n}.attn_k.weight"] = (256, model.head.k), "f32"
        if architecture == "qwen35moe":
            tensors |= {
                f"blk.{n}.ffn_{p}_shexp.weight": tensors.pop(f"blk.{n}.ffn_{p}.weight") for p in ("gate", "up", "down")
            }
            tensors |= {
                f"blk.{n}.ffn_gate_inp_shexp.weight": ((model.head.k,), "f32"),
                f"blk.{n}.ssm_conv1d.weight": ((8192, 4), "f32"),
            }
    for name, (shape, type) in tensors.items():
        size, kind = int(np.prod(shape[:-1])) * row_bytes(type, shape[-1]), gguf.GGMLQuantizationType[type.upper()]
        writer.add_tensor_info(name.replace("blk.0.per_layer", "per_layer"), shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("preset", KEYS)
def test_a_header_gives_its_presets_ops(tmp_path, preset):
    model = load_model(header_only(tmp_path / "m.gguf", preset))
    assert prompt_ops(model, 70, depth=3000) == prompt_ops(load_model(preset), 70, depth=3000)
    assert model.bytes == pytest.approx(load_model(preset).bytes, rel=0.02)
    assert [note.split(",")[0] for note in model.assumptions] == ["The file is cut off"]


def test_a_draft_head_is_idle_and_latent_attention_is_refused(tmp_path):
    assert len(load_model(header_only(tmp_path / "a.gguf", "qwen3.6-35b-a3b", nextn_predict_layers=1)).layers) == 39
    for keys, cause in [
        ({"attention.kv_lora_rank": 512}, "latent attention"),
        ({"block_count": 10**6}, "1,000,000 layers"),
    ]:
        with pytest.raises(kb.InputError, match=f"'gpt-oss'.*{cause}"):
            load_model(header_only(tmp_path / "b.gguf", "gpt-oss-20b", **keys))


@pytest.mark.parametrize(
    "header",
    [struct.pack("<QQ", 10**7, 1), struct.pack("<QQQ", 0, 1, 1) + b"k" + struct.pack("<IIQ", 9, 8, 10**8)],
)
def test_absurd_counts_are_refused_however_large_the_file(tmp_path, header):
    with (tmp_path / "big.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<I", 3) + header)
        file.truncate(2**31)
    with pytest.raises(kb.InputError, match="claims"):
        load_model(tmp_path / "big.gguf")


@pytest.mark.parametrize("name", SIZES)
def test_sizes_are_those_of_llama_quantize(name):
    sizes = {quant: load_model(HERE / "configs" / f"{name}.json", quant).bytes / 2**20 for quant in SIZES[name]}
    assert sizes == pytest.approx(SIZES[name], rel=1e-3)


def test_the_shapes_behind_published_rates_give_the_published_sizes():
    for name, quant, gib, billions in (
        measurements("gfx1151")[["model", "quant", "gib", "billions"]].drop_duplicates().to_numpy()
    ):
        model = published_model(name, quant, gib, billions)
        assert 0.97 < model.parameters / 1e9 / billions < 1.001  # some files have a draft head too
        assert model.bytes / model.parameters == pytest.approx(gib * 2**30 / billions / 1e9, rel=0.01)


def test_a_config_in_its_folder_as_editors_save_it(tmp_path):
    text = (HERE / "configs" / "llama-1b.json").read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert load_model(tmp_path, "f32").layers == load_model("llama-3.2-1b").layers


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": None, "vocab_size": None}, "lacks the keys hidden_size, vocab_size"),
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be a whole number from 1 to 1,024"),
        ({"hidden_size": "big"}, "hidden_size must be a whole number"),
        ({"num_key_value_heads": 5}, "not a multiple of num_key_value_heads"),
        ({"model_type": "mixtral"}, "lacks the keys num_local_experts, num_experts_per_tok"),
    ],
)
def test_bad_configs(tmp_path, change, cause):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((HERE / "configs" / "llama-1b.json").read_text()) | change)
    )
    with pytest.raises(kb.InputError, match=cause):
        load_model(tmp_path)


def with_types(folder, **keys):
    config = json.loads((HERE / "configs" / "llama-1b.json").read_text())
    del config["torch_dtype"]
    (folder / "config.json").write_text(json.dumps(config | keys))
    return load_model(folder)


@pytest.mark.parametrize(
    ("keys", "stored"),
    [
        ({"torch_dtype": "bfloat16"}, "bf16"),
        ({"torch_dtype": "torch.float16"}, "f16"),
        ({"dtype": "FP32"}, "f32"),
        ({"dtype": "half", "torch_dtype": "float32"}, "f16"),
        ({"dtype": "float32", "text_config": {"dtype": None}}, "f32"),
    ],
)
def test_a_configs_type_is_used_however_it_is_spelt(tmp_path, keys, stored):
    model = with_types(tmp_path, **keys)
    assert ({matrix.type for matrix in model.matrices}, model.assumptions) == ({stored}, ())


@given(st.sampled_from(["dtype", "torch_dtype"]), st.from_regex(r"float8_e[45]m[23]|u?int[48]|float64", fullmatch=True))
def test_any_other_type_is_named_as_ignored(tmp_path, key, name):
    (assumption,) = with_types(tmp_path, **{key: name}).assumptions
    assert assumption.startswith(f"Its {key}, '{name}', is ignored")


def test_an_estimate_says_that_a_missing_type_is_assumed(tmp_path):
    with_types(tmp_path)
    assert any("names no dtype" in note for note in kb.estimate(tmp_path, "gfx1151", n_prompt=0, n_gen=1).notes)
