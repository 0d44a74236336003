"""A log's settings, in `calibrate` and in `compare` against a device: each is used, or named as ignored."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.models.options import KV_TYPES
from kernelbook.shapes import row_bytes

# As llama-bench's JSON gives them.
USUAL = {"backends": "ROCm", "n_batch": 2048, "n_ubatch": 512, "n_threads": 16, "cpu_mask": "0x0", "cpu_strict": False}
USUAL |= {"poll": 50, "type_k": "f16", "type_v": "f16", "n_gpu_layers": -1, "n_cpu_moe": 0, "split_mode": "layer"}
USUAL |= {"main_gpu": 0, "no_kv_offload": False, "flash_attn": -1, "devices": "auto", "tensor_split": "0.00"}
USUAL |= {"tensor_buft_overrides": "none", "load_mode": "auto", "lazy_mode": "auto", "embeddings": False}
USUAL |= {"no_op_offload": 0, "no_host": False, "fit_target": 0, "fit_min_ctx": 0}
NOT_MODELLED = {"n_gpu_layers": 10, "n_cpu_moe": 12, "no_kv_offload": 1, "tensor_split": "3.00/1.00", "embeddings": 1}
NOT_MODELLED |= {"tensor_buft_overrides": "exps=CPU", "split_mode": "row", "devices": "ROCm0/ROCm1", "flash_attn": 7}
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
        """In a build that does not yet rotate a quantised cache."""
        return compared(log(build_commit="0123abcd", build_number=8000, **types), model="llama-3.2-1b")[0].roofline[
            "bytes"
        ]

    growth_of_a_row = row_bytes(key, 64) + row_bytes(value, 64) - 2 * row_bytes("f16", 64)
    assert moved(type_k=key, type_v=value) - moved() == 16 * 8 * 4096 * growth_of_a_row


@pytest.mark.parametrize("before", [{"type_v": "q4_0"}, {"model_type": "llama 1B Q8_0"}])
def test_each_run_is_set_against_its_own_roofline(before):
    usual = {"model_type": "llama 1B Q4_0"}
    old, new = log(**usual | before), log(**usual)
    (change,) = kb.compare(old, new, "gfx1151", "llama-3.2-1b", by="model")
    alone = [compared(text, model="llama-3.2-1b")[0].roofline["after"] for text in (old, new)]
    assert [change.roofline["before"], change.roofline["after"]] == alone
    assert alone[0] != alone[1]


def test_a_run_that_does_not_name_its_model_has_the_others():
    (change,) = compared(log(), log(model_type="llama 1B Q4_0"), "llama-3.2-1b")
    assert change.roofline["before"] == change.roofline["after"]


def test_what_else_is_left_out_is_named():
    op = "MUL_MAT(type_a=f16,type_b=f32,m=64,n=1,k=64,per=[0,2,1,3]): 9 runs - 5.00 us/run - 1 MFLOP/run\n"
    for result, words in [
        (compared(log(n_gpu_layers=10), log()), "n_gpu_layers=10 is ignored"),
        (compared(log(n_depth=131_072)), "context of 131,072 tokens is too short for tg1 @ d131072"),
        (compared(log(model_type="gpt-oss 20B MXFP4+F16")), "F16 and MXFP4 is ignored"),
        (
            kb.compare(*[log(model_type="llama 1B Q8_0")] * 2, "gfx1151", "llama-3.2-1b", quant="q4_0"),
            "Q8_0 is ignored",
        ),
        (compared("[ Prompt: 10.0 t/s | Generation: 2.0 t/s ]\n"), "2 rate(s) get no roofline"),
        (kb.compare(op, op, "gfx1151"), "From line 1, per=[0,2,1,3] is not modelled"),
        (kb.compare(*[op.replace("MUL_MAT", "OUT_PROD")] * 2, "gfx1151"), "1 op(s) get no roofline"),
    ]:
        assert words in " ".join(result.notes)
