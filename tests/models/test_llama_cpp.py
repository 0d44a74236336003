"""The ops, caches and file sizes are those that llama.cpp was recorded to have."""

import csv
import json
from pathlib import Path

import architectures
import oracle
import pytest
from architectures import Errors, verdict

from kernelbook.catalogue import load_device
from kernelbook.device.backends import in_build
from kernelbook.models.families import families, model_types
from kernelbook.models.mixes import MIXES
from kernelbook.models.options import Options
from kernelbook.models.passes import prompt_ops
from kernelbook.models.sources import load_model
from kernelbook.shapes import MulMat

# They share their verdicts, which take a while.
pytestmark = pytest.mark.xdist_group("llama.cpp")

# The newest converter joins these. A config gives them apart, as most published files have them.
JOINED = {"ffn_gate_up_exps", "attn_qkv_gate"}
# Other names for the text models of checked families. transformers cannot build these alone.
ALIASES = {"kimi_k2", "ministral", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"}
# These have no record, and differ from one that has only in their defaults.
ALIASES |= {"bamba", "gemma4_unified", "glm4v_moe", "glm_ocr", "mistral4", "qwen2_5_omni", "qwen3_omni_moe"}
ALIASES |= {"solar_open", "youtu"}
# As llama-bench printed them, in the logs behind the published rates.
PARAMETERS = dict(list(csv.reader((Path(__file__).parent / "parameters.csv").read_text().splitlines()))[1:])


@pytest.mark.parametrize("name", oracle.records("tiny"))
def test_a_tiny_model_agrees_or_is_refused_or_warned_of(name):
    found = verdict("tiny", name)
    if found.architecture in families() and not found.refusal:
        assert oracle.records("tiny")[name]["runs"]
        assert (found.errors.are_small, found.is_warned) == (True, False), found.errors
    else:
        assert found.is_warned or repr(found.architecture) in found.refusal


@pytest.mark.parametrize("name", oracle.configs())
def test_a_real_sized_model_agrees_from_its_header_and_from_its_config(name, tmp_path):
    record = oracle.records("real")[name]
    assert {"two micro-batches", "deep", "unfused"} <= record["runs"].keys()
    assert record["sizes"].keys() >= MIXES.keys() - {"Q1_0"}  # llama-quantize refuses that one for some widths
    found = verdict("real", name)
    assert (found.refusal, found.is_warned, found.errors.are_small) == ("", False, True), found.errors

    path = tmp_path / "config.json"
    path.write_text(json.dumps(oracle.configs()[name]))
    model = architectures.as_its_converter_read_it(path)
    errors = architectures.errors_of(model, record)
    from_header = architectures.read(record)
    if JOINED.isdisjoint(matrix.role for matrix in from_header.matrices):
        assert errors.are_small, errors
        assert prompt_ops(model.as_type("f16"), 70) == prompt_ops(from_header.as_type("f16"), 70)
    else:
        assert Errors(flops=errors.flops, attention=errors.attention, cache=errors.cache).are_small, errors
        assert model.parameters == pytest.approx(from_header.parameters, rel=1e-4)


def test_every_family_and_model_type_is_checked():
    assert {one.architecture for one in architectures.verdicts() if not one.refusal} >= families().keys()
    checked = {config["model_type"].removesuffix("_text") for config in oracle.configs().values()}
    assert {name.removesuffix("_text") for name in model_types()} - checked == ALIASES


def test_the_comparison_sees_each_kind_of_error():
    other = architectures.errors_of(load_model("qwen3-4b"), oracle.records("real")["llama-3.2-3b"])
    assert min(other) > 0.1
    assert not any(Errors(**{kind: 0.011}).are_small for kind in Errors._fields)


def test_the_manual_has_the_table():
    assert architectures.markdown() in architectures.PAGE.read_text(), "run `python tests/architectures.py`"


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_preset_has_the_published_parameters(name):
    assert load_model(name).parameters == pytest.approx(int(PARAMETERS[name]), rel=0.005)


def test_gemma_4_drops_tokens_before_its_shared_layers_in_new_builds():
    devices = (in_build(load_device("et-soc-1"), build) for build in (9222, 12_000))
    old, new = (prompt_ops(load_model("gemma-4-e2b"), 512, Options().on(device)) for device in devices)
    in_llama_cpps_graph = 594_901_204_992
    assert sum(op.flops * calls for op, calls in new.items() if isinstance(op, MulMat)) == in_llama_cpps_graph
    assert sum(op.flops * calls for op, calls in old.items()) == pytest.approx(1954e9, rel=0.005)


@pytest.mark.parametrize(("quant", "mib"), [("Q4_0", 3189), ("Q4_K_M", 3254)])
def test_gemma_4s_second_embedding_is_quantised_as_the_first(quant, mib):
    assert load_model("gemma-4-e2b", quant).bytes / 2**20 == pytest.approx(mib, rel=0.005)
