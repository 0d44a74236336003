"""A log's settings, in `calibrate` and in `compare` against a device: each is used, or named as ignored."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.models.setup import KV_TYPES
from kernelbook.shapes import row_bytes

# As llama-bench's JSON gives them.
USUAL = {"backends": "ROCm", "n_batch": 2048, "n_ubatch": 512, "n_threads": 16, "cpu_mask": "0x0", "cpu_strict": False}
USUAL |= {"poll": 50, "type_k": "f16", "type_v": "f16", "n_gpu_layers": -1, "n_cpu_moe": 0, "split_mode": "layer"}
USUAL |= {"main_gpu": 0, "no_kv_offload": False, "flash_attn": -1, "devices": "auto", "tensor_split": "0.00"}
USUAL |= {"tensor_buft_overrides": "none", "load_mode": "auto", "lazy_mode": "auto", "embeddings": False}
USUAL |= {"no_op_offload": 0, "no_host": False, "fit_target": 0, "fit_min_ctx": 0}
NOT_MODELLED = {"n_gpu_layers": 10, "n_cpu_moe": 12, "no_kv_offload": 1, "tensor_split": "3.00/1.00", "embeddings": 1}
NOT_MODELLED |= {"tensor_buft_overrides": "exps=CPU", "split_mode": "row", "devices": "ROCm0/ROCm1", "flash_attn": 0}
NOT_MODELLED |= {"fit_target": 1024, "type_k": "q6_0", "type_v": "q8_kv", "n_ubatch": "many", "next_years": 3}


def log(**settings):
    return json.dumps(USUAL | {"n_prompt": 0, "n_gen": 1, "n_depth": 4095, "avg_ts": 20.0} | settings) + "\n"


def compared(before, after=None, model="gpt-oss-20b"):
    return kb.compare(before, after or before, "gfx1151", model)


def ignored(result):
    return [note for note in result.notes if "is ignored" in note]


@given(st.sets(st.sampled_from(sorted(NOT_MODELLED))))
def test_just_the_settings_that_are_not_modelled_are_named(names):
    notes = ignored(compared(log(**{name: NOT_MODELLED[name] for name in names})))
    expected = {f"The log's {name}={NOT_MODELLED[name]} is ignored, in line(s) 1" for name in names}
    assert {note.partition(":")[0] for note in notes} == expected


@pytest.mark.parametrize(
    ("settings", "is_named"),
    [
        ({"n_gpu_layers": 17}, False),
        ({"n_gpu_layers": 16}, True),  # the output counts as a layer
        ({"n_gpu_layers": 0}, True),
        ({"n_gpu_layers": 0, "backends": "CPU"}, False),
        ({"n_cpu_moe": 8}, False),  # this model has no experts
        ({"tensor_split": "0.00/1.00"}, False),
        ({"type_v": "Q8_0"}, False),
    ],
)
def test_a_setting_is_named_only_if_it_changes_this_models_work(settings, is_named):
    assert bool(ignored(compared(log(**settings), model="llama-3.2-1b"))) == is_named


@given(st.sampled_from(KV_TYPES), st.sampled_from(KV_TYPES))
def test_keys_and_values_each_have_their_own_type(key, value):
    def moved(**types):
        return compared(log(**types), model="llama-3.2-1b")[0].roofline["bytes"]

    growth_of_a_row = row_bytes(key, 64) + row_bytes(value, 64) - 2 * row_bytes("f16", 64)
    assert moved(type_k=key, type_v=value) - moved() == 16 * 8 * 4096 * growth_of_a_row
