"""A note is text to a user, and its kind decides where it is shown."""

import copy
import json
import pickle

import pytest

import kernelbook as kb
from kernelbook.text import Kind, Note, listed


def test_a_note_is_text_that_keeps_its_kind():
    note = Note("It does not fit.", Kind.WARNING)
    assert json.dumps([note]) == '["It does not fit."]'
    assert copy.deepcopy(note).kind is pickle.loads(pickle.dumps(note)).kind is Kind.WARNING


def test_only_a_warning_stands_above_an_estimate():
    result = kb.estimate("gemma-4-26b", "rtx-4090", "F16", n_prompt=0, build=99_999).what_if(dram_bandwidth="2x")
    warning, *others = result.notes
    assert "does not fit" in warning
    assert result.parts()[0] == warning
    assert result.parts()[-len(others) :] == others


@pytest.mark.parametrize(
    ("count", "text"), [(1, "0"), (2, "0, 1"), (3, "0, 1 and 1 more"), (1002, "0, 1 and 1,000 more")]
)
def test_a_long_list_ends_in_a_count(count, text):
    assert listed(range(count), 2) == text
