"""An input that an estimate cannot honour is named."""

import json
from pathlib import Path

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.models import presets
from kernelbook.models.sources import load_model

SMALL = Path(__file__).parent / "configs" / "llama-135m.json"
CONTEXT = json.loads(SMALL.read_text())["max_position_embeddings"]


def has_note(estimate, words):
    return any(words in note for note in estimate.notes)


@given(st.integers(1, 8), st.integers(1, 8), st.integers(CONTEXT - 10, CONTEXT + 1))
def test_just_the_tests_that_end_past_the_context_are_named(n_prompt, n_gen, depth):
    estimate = kb.estimate(SMALL, "gfx1151", "Q4_0", n_prompt, n_gen, depth)
    for rate in estimate:
        assert has_note(estimate, rate.test) == (depth + rate.n_prompt + rate.n_gen > CONTEXT)


def test_every_source_gives_the_context(write_gguf, monkeypatch):
    assert load_model("llama-3.2-1b", "Q4_0").context == 131_072
    assert load_model(SMALL).context == CONTEXT
    assert all(load_model(name).context for name in presets.paths())
    assert load_model(write_gguf()[0]).context is None
    monkeypatch.setattr(gguf.GGUFWriter, "add_token_list", lambda writer, _: writer.add_context_length(4096))
    assert load_model(write_gguf("with-context.gguf")[0]).context == 4096


@pytest.mark.parametrize(
    ("device", "quant", "is_idle"), [("gfx1151", "F32", True), ("et-soc-1", "Q4_0", True), ("et-soc-1", "F32", False)]
)
def test_a_variant_that_changes_nothing_is_named(device, quant, is_idle):
    before, after = (kb.estimate(SMALL, device, quant, 0, 4, variant=variant) for variant in ("before", "after"))
    assert (before[0].tokens_per_s == after[0].tokens_per_s) == is_idle
    assert has_note(before, "variant has no effect") == is_idle
    assert has_note(before.what_if(dram_size="2x"), "variant has no effect") == is_idle
    assert not has_note(after, "variant")


def test_so_is_a_design_or_an_override_that_no_op_runs_on():
    quantised, plain = (kb.estimate(SMALL, "et-soc-1", quant, 32, 0, design="et") for quant in ("Q4_0", "F32"))
    changes = {"dram_bandwidth": "2x", "prefetch": False}
    assert has_note(quantised, "design et has no kernel")
    assert has_note(quantised.what_if(**changes), "prefetch has no effect")
    assert not has_note(plain, "no kernel")
    assert not has_note(plain.what_if(**changes), "no kernel")


def test_and_a_micro_batch_that_the_batch_cuts():
    assert has_note(kb.estimate(SMALL, "gfx1151", "Q4_0", 4096, 0, ubatch=4096), "ubatch=4096 is cut to 2,048")
    assert not has_note(kb.estimate(SMALL, "gfx1151", "Q4_0", 2048, 0, ubatch=4096), "ubatch")


@pytest.mark.parametrize(("device", "is_noted"), [("s26+", True), ("rtx-4090", False)])
def test_an_early_delta_net_is_called_slower_than_modelled_only_where_its_small_ops_are_not_costed(device, is_noted):
    notes = kb.estimate("qwen3.5-2b", device, n_prompt=0, n_gen=1, build=8000).notes
    assert any("many small ops" in note for note in notes) == is_noted
