"""What fits a card. The answers are model-labelled, from a reading of llama.cpp f5e6915c2."""

import json

import pytest

import kernelbook as kb
from kernelbook.catalogue import load_device
from kernelbook.models import memory
from kernelbook.models.options import CacheTypes, Options
from kernelbook.models.sources import load_model
from kernelbook.shapes import row_bytes

CONTEXT = 32_768
LONG_LLAMA = {
    "model_type": "llama",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 12,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 32_000,
    "max_position_embeddings": 524_288,
}


def needs(model, device, backend=None, cache="f16", **options):
    options = Options(cache=CacheTypes(cache, cache), **options)
    return memory.needs(load_model(model, "Q8_0"), load_device(device, backend=backend), CONTEXT, options)


@pytest.mark.parametrize(
    ("device", "backend", "is_a_card"),
    [
        ("rtx-3070", None, True),
        ("rx-7900-xtx", "rocm", True),
        ("rx-7900-xtx", "vulkan", True),
        ("et-soc-1", None, True),
        ("dgx-spark", None, False),
        ("radeon-780m", "vulkan", False),
        ("gfx1151", None, False),
        ("m3-max-40", None, False),
        ("s26+", None, False),
    ],
)
def test_the_input_embedding_takes_none_of_a_card(device, backend, is_a_card):
    embedding = 128_256 * row_bytes("q8_0", 4096)
    whole = load_model("llama-3-8b", "Q8_0").bytes
    assert needs("llama-3-8b", device, backend)["weights"] == whole - embedding * is_a_card


def test_a_tied_embedding_is_on_the_card_as_the_head():
    assert needs("llama-3.2-1b", "rtx-3070")["weights"] == load_model("llama-3.2-1b", "Q8_0").bytes


def test_a_file_larger_than_the_card_fits_if_the_excess_is_embeddings():
    (rate,) = kb.estimate("gemma-4-e2b", "rtx-4060-ti-8", "BF16", 8, 0)
    per_layer_embeddings = 262_144 * 35 * 256 * 2
    assert rate.memory["host"] == per_layer_embeddings
    assert rate.memory["weights"] + rate.memory["host"] > rate.memory["present"]
    assert (rate.fits, rate.largest_context) == (True, 131_072)


@pytest.mark.parametrize(
    ("device", "backend", "copied"),
    [
        ("rtx-3070", "cuda", ["f32", "bf16", "q8_0", "q4_0"]),
        ("rx-7900-xtx", "rocm", ["f32", "bf16", "q8_0", "q4_0"]),
        ("rx-7900-xtx", "vulkan", ["f32", "f16", "bf16", "q8_0"]),
        ("gfx1151", "vulkan", ["f32", "f16", "bf16", "q8_0"]),
        ("rx-9070", "vulkan", ["f32", "q8_0"]),
        ("m3-max-40", "metal", ["f32", "f16", "bf16", "q8_0", "q4_0"]),
        ("s26+", None, ["f32"]),
    ],
)
def test_attention_copies_one_layers_cache(device, backend, copied):
    logits_and_mask = 512 * (128_256 * 4 + CONTEXT * 2)
    one_layer = CONTEXT * 8 * (128 + 128) * 2
    for cache in ("f32", "f16", "bf16", "q8_0", "q4_0"):
        assert needs("llama-3-8b", device, backend, cache)["compute"] == logits_and_mask + one_layer * (cache in copied)


@pytest.mark.parametrize(
    ("model", "options", "copy"),
    [
        ("llama-3-8b", {"parallel": 3}, 3 * CONTEXT * 8 * 256 * 2),
        ("llama-3-8b", {"ubatch": 1}, 0),  # the vector kernel reads the blocks themselves
        ("gpt-oss-20b", {}, CONTEXT * 8 * 128 * 2),  # of a layer with no window
        ("glm-4.7-flash", {}, CONTEXT * 576 * 2),  # latent: its values are a part of its keys
    ],
)
def test_the_copy_is_of_the_largest_layer(model, options, copy):
    quantised, plain = (needs(model, "rtx-3070", cache=cache, **options)["compute"] for cache in ("q8_0", "f16"))
    assert quantised - plain == copy


def test_the_copy_decides_what_fits(tmp_path):
    path = tmp_path / "long.json"
    path.write_text(json.dumps(LONG_LLAMA))
    (rate,) = kb.estimate(path, "rtx-3070", "Q8_0", 512, 0, 249_088, kv_type="q8_0")
    copy = 249_600 * 8 * 256 * 2
    assert rate.memory["needed"] - copy < rate.memory["present"]
    assert not rate.fits
    assert rate.largest_context < 249_600
