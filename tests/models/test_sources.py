"""Configs as they really come, and the names that stand for a model."""

import json
import struct
from pathlib import Path

import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.catalogue import load_device
from kernelbook.models import presets
from kernelbook.models.gguf_header import Header
from kernelbook.models.gguf_model import from_gguf
from kernelbook.models.memory import needs
from kernelbook.models.options import Options
from kernelbook.models.passes import prompt_ops
from kernelbook.models.sources import load_model

HERE = Path(__file__).parent
SIZES = json.loads((HERE / "quantize-mib.json").read_text())  # from llama-quantize, on whole files


def config_of(preset):
    return json.loads(presets.paths()[preset].read_text())


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def header_of(preset, **keys):
    header = oracle.header(oracle.records("real")[preset])
    prefix = header.keys["general.architecture"]
    return Header(header.keys | {f"{prefix}.{key}": value for key, value in keys.items()}, header.tensors)


def test_a_multi_token_head_is_in_the_file_and_takes_no_time_or_memory():
    whole = from_gguf(Path("m"), header_of("qwen3-8b"))
    with_head = from_gguf(Path("m"), header_of("qwen3-8b", nextn_predict_layers=1))
    one_layer = sum(matrix.bytes for matrix in whole.layers[-1].matrices)
    assert (len(with_head.layers), with_head.bytes) == (35, whole.bytes)
    assert needs(with_head, load_device("gfx1151"), 256, Options())["weights"] == whole.bytes - one_layer
    assert load_model("glm-4.5-air").draft
    assert not load_model("qwen3.5-9b").draft


def test_an_absurd_count_of_layers_is_refused():
    with pytest.raises(kb.InputError, match=r"'gpt-oss'.*1,000,000 layers"):
        from_gguf(Path("m"), header_of("gpt-oss-20b", block_count=10**6))


def test_the_first_files_of_qwen3_next_give_the_same_work():
    """They have one matrix where later ones have `attn_qkv` and `attn_gate`."""
    header = header_of("qwen3-next-80b-a3b")
    tensors = dict(header.tensors)
    for name in [name for name in tensors if name.endswith("attn_qkv.weight")]:
        qkv, gate = tensors.pop(name), tensors.pop(name.replace("attn_qkv", "attn_gate"))
        tensors[name.replace("attn_qkv", "ssm_in")] = qkv._replace(shape=(qkv.shape[0] + gate.shape[0], qkv.shape[1]))
    old, new = (from_gguf(Path("m"), one) for one in (Header(header.keys, tensors), header))
    assert "ssm_in" in old.layers[0].mixers[0].by_role
    scenario = oracle.Scenario()
    assert oracle.modelled(old, scenario)["prompt"]["flops"] == oracle.modelled(new, scenario)["prompt"]["flops"]


@pytest.mark.parametrize("preset", ["gemma-3-4b", "gemma-4-26b", "llama-4-scout", "qwen3.5-35b-a3b", "ministral-3-8b"])
def test_a_config_may_be_nested_and_have_nulls(tmp_path, preset):
    text = config_of(preset)
    outer = {"model_type": "anything", "dtype": "bfloat16", "vision_config": {"hidden_size": 8}}
    outer["tie_word_embeddings"] = text.get("tie_word_embeddings", False)
    inner = {"rope_scaling": None, "sliding_window": None} | text | {"tie_word_embeddings": None}
    nested = load_model(saved(tmp_path, outer | {"text_config": inner}), "Q8_0")
    flat = load_model(preset, "Q8_0")
    assert (nested.layers, nested.bytes) == (flat.layers, flat.bytes)


def test_keys_that_are_left_to_the_family_are_listed(tmp_path):
    # Google's own config of Gemma 3 4B says no more than this.
    inner = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    config = {"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": inner | {"sliding_window": 1024}}
    model = load_model(saved(tmp_path, config), "Q8_0")
    assert model.layers == load_model("gemma-3-4b", "Q8_0").layers
    (assumption,) = model.assumptions
    assert "num_attention_heads=8, num_key_value_heads=4, head_dim=256" in assumption


def test_a_preset_takes_a_quant_after_a_colon_and_says_which_it_assumes():
    assert load_model("Qwen3-8B:q8_0") == load_model("qwen3-8b", "Q8_0")
    assert load_model("qwen3-8b").quant == "Q4_K_M"
    assert "taken as Q4_K_M" in load_model("qwen3-8b").assumptions[0]


def test_a_null_turns_a_window_off(tmp_path):
    model = load_model(saved(tmp_path, config_of("gemma-3-4b") | {"sliding_window": None}))
    assert {op.kv for op in prompt_ops(model, 1, depth=5000) if hasattr(op, "kv")} == {5120}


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
        ({"model_type": "mixtral", "num_experts_per_tok": None}, "lacks the key num_experts_per_tok"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok must be a whole number from 1 to 8"),
        ({"model_type": "qwen3_mo"}, "The nearest that is read is qwen3_moe"),
        ({"layer_types": ["mamba"] * 16}, "its family has no layer of the type 'mamba'"),
        ({"layer_types": ["full_attention"]}, "has 16 layers, and gives the types of only 1"),
        ({"layer_types": "full_attention"}, "layer_types must be a list"),
    ],
)
def test_bad_configs(tmp_path, change, cause):
    saved(tmp_path, json.loads((HERE / "configs" / "llama-1b.json").read_text()) | change)
    with pytest.raises(kb.InputError, match=cause):
        load_model(tmp_path)


@given(st.sampled_from(sorted(presets.paths())), st.data())
def test_no_damage_to_a_config_gives_anything_but_a_model_or_a_message(tmp_path, preset, data):
    config = config_of(preset)
    key = data.draw(st.sampled_from(sorted(config)))
    config[key] = data.draw(st.sampled_from([None, 0, -1, 1.5, 3, True, "x", [], [None], {}, 1e400, 10**30]))
    try:
        model = load_model(saved(tmp_path, config), "Q4_K_M")
    except kb.InputError as error:
        assert "config.json" in str(error)
    else:
        assert all(op.bytes > 0 for op in prompt_ops(model, 3))


def with_types(folder, **keys):
    config = json.loads((HERE / "configs" / "llama-1b.json").read_text())
    del config["torch_dtype"]
    return load_model(saved(folder, config | keys))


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
