"""What a config may call its family, and the advice for one that is not read.

The answers are model-labelled, from a reading of llama.cpp f5e6915c2 and transformers 5.27.
"""

import json
from pathlib import Path

import architectures
import pytest

import kernelbook as kb
from kernelbook.models import presets
from kernelbook.models.families import _table, families, known_as, model_types, refusals
from kernelbook.models.sources import load_model

CONFIGS = Path(__file__).parent / "configs"
SMALL = {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 32000}


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return load_model(tmp_path, "Q8_0")

    return saved_and_loaded


def unnamed(preset):
    config = json.loads(presets.paths()[preset].read_text())
    return {key: value for key, value in config.items() if key not in ("model_type", "architectures")}


def test_gemma_4_unified_has_gemma_4s_sizes(load):
    (rate,) = kb.estimate(CONFIGS / "gemma4-unified.json", "rtx-4090", "Q8_0", 0, 128, 8192)
    assert (rate.memory["weights"], rate.memory["cache"]) == (2_197_823_488, 195_035_136)
    config = json.loads((CONFIGS / "gemma4-unified.json").read_text())
    del config["text_config"]["hidden_size_per_layer_input"]  # its class has no such key
    assert load(config).bytes == 2_197_823_488


@pytest.mark.parametrize(
    ("preset", "wrap"),
    [
        ("qwen3-8b", lambda keys: keys | {"architectures": ["Qwen3ForCausalLM"]}),
        ("llama-3-8b", lambda keys: keys | {"model_type": "internlm3"}),
        ("llama-3-8b", lambda keys: {"model_type": "llava", "text_config": keys}),
        ("qwen3-8b", lambda keys: {"model_type": "internvl_chat", "llm_config": keys | {"model_type": "qwen3"}}),
        ("llama-3-8b", lambda keys: {"language_config": keys | {"architectures": ["LlamaForCausalLM"]}}),
        ("qwen3-30b-a3b", lambda keys: {"model_type": "qwen3_omni_moe", "thinker_config": {"text_config": keys}}),
        ("glm-4.7-flash", lambda keys: {"model_type": "kimi_vl", "text_config": keys}),
        ("glm-4.5-air", lambda keys: {"text_config": keys | {"model_type": "glm4v_moe_text"}}),
        ("glm-4.5-air", lambda keys: keys | {"model_type": "solar_open"}),
        ("qwen3.5-9b", lambda keys: {"architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": keys}),
    ],
)
def test_another_name_gives_the_same_model(load, preset, wrap):
    model, usual = load(wrap(unnamed(preset))), load_model(preset, "Q8_0")
    assert (model.layers, model.bytes) == (usual.layers, usual.bytes)


def test_an_unknown_model_type_goes_by_its_class_with_a_note(load):
    model = load(unnamed("qwen3-8b") | {"model_type": "mine", "architectures": ["Qwen3ForCausalLM"]})
    assert "taken as qwen3" in " ".join(model.assumptions)


@pytest.mark.parametrize(
    ("keys", "billions"),
    [
        ({"model_type": "bamba", "hidden_size": 4096, "num_hidden_layers": 32, "attn_layer_indices": [9, 18, 27]}, 9.8),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, 119),
        ({"model_type": "solar_open", "hidden_size": 4096, "num_hidden_layers": 48}, 102),
        ({"model_type": "youtu", "hidden_size": 2048, "num_hidden_layers": 32}, 1.96),
        ({"model_type": "qwen2_5_omni", "thinker_config": {"text_config": {}}}, 7.6),
    ],
)
def test_a_model_types_defaults_give_its_first_models_size(load, keys, billions):
    assert load(keys).parameters / 1e9 == pytest.approx(billions, rel=0.01)


@pytest.mark.parametrize(
    "keys",
    [
        *({"model_type": name} for name in ("deepseek_v4", "deepseek_v32", "glm_moe_dsa", "kimi_linear", "zaya")),
        *({"model_type": name} for name in ("bailing_hybrid", "qwen4_exp_text", "Dream", "gemma3n_text", "rwkv7")),
        {"model_type": "minimax_m3_vl", "text_config": {"model_type": "minimax_m2"}},
        {"model_type": "deepseek_v3", "architectures": ["DeepseekV32ForCausalLM"]},
        {"architectures": ["LLaDAMoEModelLM"]},
    ],
    ids=str,
)
def test_a_family_that_is_refused_from_any_source_gets_no_advice(load, keys):
    with pytest.raises(kb.InputError, match="cannot be modelled from any source") as caught:
        load(SMALL | keys)
    assert "GGUF" not in str(caught.value)
    assert "nearest" not in str(caught.value)


@pytest.mark.parametrize("name", ["falcon_h1", "gpt_neox", "phi", "ernie4_5_moe", "hunyuan_v1_moe", "glm", "step3p5"])
def test_a_family_that_is_read_from_a_file_says_so(load, name):
    with pytest.raises(kb.InputError, match="name a GGUF file of it"):
        load(SMALL | {"model_type": name})


def test_the_advice_follows_what_happens_to_the_recorded_files():
    recorded = {one.architecture for one in architectures.verdicts()}
    assert refusals().keys() & recorded == set(architectures.by_status()["Refused"])
    assert [name for name in recorded if not known_as(name)] == ["k2-horizon"]  # only some of its files are read


def test_each_name_leads_to_one_place():
    assert all(known_as(name) == name for name in model_types())
    assert _table()["other_names"].keys() <= {*model_types(), *families(), *refusals(), *_table()["unchecked"]}


def test_a_folder_is_advised_only_a_file_that_it_has(tmp_path):
    (tmp_path / "mmproj-F16.gguf").touch()
    with pytest.raises(kb.InputError, match="and no GGUF file of a model"):
        load_model(tmp_path)
    (tmp_path / "tiny.gguf").touch()
    with pytest.raises(kb.InputError, match=r"such as tiny\.gguf"):
        load_model(tmp_path)
