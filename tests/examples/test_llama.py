"""The example against the logits of llama.cpp f5e6915c2 on the same files."""

import json
import os
import subprocess
import sys

import llamas
import numpy as np
import pytest

import kernelbook as kb
from kernelbook.examples import llama


def assert_as_recorded(name, path):
    """Both round their activations to int8. On the random file that puts llama.cpp 3% from exact, and us 2%."""
    model, tokens = llama.load(path), np.array(llamas.TOKENS[name])
    caches, first = llama.empty_caches(model, 16), 0
    for stop, recorded in enumerate(json.loads(llamas.RECORDED.read_text())[name], llamas.PROMPT):
        logits, caches = llama.forward(model, caches, tokens[first:stop], first)
        first = stop
        theirs = np.array(recorded["logits"])
        error = np.std(logits[np.array(recorded["words"])] - theirs) / np.std(theirs)
        assert error < 0.05
        # Our likeliest word takes one of their first two places. In the random file, several words share each place.
        assert np.argmax(logits) in np.array(recorded["words"])[theirs >= np.unique(theirs)[-2]]
    assert first == len(tokens)
    return model


def test_a_small_q4_k_m_file_of_random_weights(tmp_path):
    model = assert_as_recorded("random", llamas.random(tmp_path))
    assert {w.type for layer in model.layers for w in layer.values() if hasattr(w, "type")} == {"q4_k", "q6_k"}


@pytest.mark.slow
def test_smollm2_which_is_downloaded(tmp_path, usual_compiler):
    # The tests' own process is offline.
    fetch = (
        f"import huggingface_hub as h; h.snapshot_download({llamas.SMOL!r}, allow_patterns=['config.json', 'model.*'])"
    )
    if subprocess.run([sys.executable, "-c", fetch], env=os.environ | {"HF_HUB_OFFLINE": "0"}).returncode:
        pytest.skip("Hugging Face cannot be reached")
    model = assert_as_recorded("smol", llamas.smol(tmp_path))
    assert llama.continued(model, llamas.TOKENS["smol"][:5], 1) == [7042]  # "The capital of France is", " Paris"


def test_another_architecture_is_refused(write_gguf):
    with pytest.raises(kb.InputError, match="not a plain Llama"):
        llama.load(write_gguf(architecture="qwen2")[0])
