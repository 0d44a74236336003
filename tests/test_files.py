"""What every reader of a user's file has in common: encodings, sizes and nesting."""

import io
import json
import warnings
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook import files
from kernelbook.catalogue import load_device
from kernelbook.logs import source

DEVICE = 'title = "café"\n[figures]\ndram_bandwidth = "89.6 GB/s"\npeak_rate = "1.2 TFLOP/s"\ndram_size = "32 GiB"\n'
HEADER = "| model | test | t/s |\n"
ROW = "| 模型 é | pp512 | 1187.36 ± 14.02 |\n"
POWERSHELL = Path(__file__).parent / "logs" / "cases" / "03-md-powershell-utf16.txt"
WORDS = st.text(st.characters(categories=["L", "N", "Sm", "So"], exclude_characters=">\ufffd"), min_size=1)
READERS = {
    "mine.toml": ["devices"],
    "config.json": ["estimate", "--device", "s26+"],
    "mine.ipynb": ["report"],
    "grid.yaml": ["report", "--grid"],
    "mine.mlir": ["bd"],
    "log.md": ["read"],
}


def as_text(raw):
    return files.read_stream(io.BytesIO(raw), "it", files.MIB)


@given(st.lists(WORDS, max_size=4), st.sampled_from(["utf-8", "utf-16-le", "utf-16-be"]), st.booleans())
def test_a_log_and_any_other_file_give_the_same_text(lines, encoding, marked):
    text = "\n".join(lines)
    mark = "\ufeff" if marked or encoding != "utf-8" else ""
    raw = (mark + text.replace("\n", "\r\n")).encode(encoding)
    with warnings.catch_warnings(action="error"):
        assert as_text(raw) == source.load(raw)[1] == text


@given(st.binary(max_size=4), st.sampled_from([b"\xe2\x96", b"\xff", b"\xb1"]))
def test_a_broken_byte_leaves_the_rest_of_a_log_alone(other, broken):
    raw = b"token " + other + broken + f"\n\n{HEADER}{ROW}".encode()
    with warnings.catch_warnings(action="ignore"):
        (row,) = kb.read(raw)
    assert (row.settings, row.value, row.stddev) == (kb.read(HEADER + ROW)[0].settings, 1187.36, 14.02)


def test_what_powershell_appends_to_utf8_is_read():
    appended = POWERSHELL.read_bytes().removeprefix(b"\xff\xfe")
    with pytest.warns(UserWarning, match="UTF-16 without a byte-order mark"):
        log = kb.read(f"{HEADER}{ROW}\n".encode() + appended)
    expected = [*kb.read(HEADER + ROW), *kb.read(POWERSHELL)]
    assert [(row.value, row.stddev) for row in log] == [(row.value, row.stddev) for row in expected]


def test_utf8_that_is_appended_to_utf16_is_not_lost_in_silence():
    with pytest.raises(kb.InputError, match="starts as UTF-16 and goes on in another encoding"):
        kb.read(POWERSHELL.read_bytes() + (HEADER + ROW).encode())


def test_a_character_that_is_lost_is_named_by_its_line(tmp_path):
    (tmp_path / "mine.toml").write_bytes(f"# mine\n{DEVICE}".encode("cp1252"))
    with pytest.warns(UserWarning, match="mine.toml, line 2: .* Save the file as UTF-8"):
        assert load_device(tmp_path / "mine.toml").figures["dram_bandwidth"].value == 89.6


@pytest.mark.parametrize(
    "raw", [b"\x89PNG\r\n\x1a\n\0\0\0\r", b"value = 7\0\0\0\0" + b"6", "Ноутбук".encode("utf-16-le")]
)
def test_what_is_not_text_is_refused(raw):
    with pytest.raises(kb.InputError, match="not a text file in UTF-8"):
        as_text(raw)


@pytest.mark.parametrize("name", READERS)
def test_a_huge_file_gets_one_message(command, tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(300_000_000)
    code, out, err = command(*READERS[name], tmp_path / name)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert f"{name} is larger than" in err


CONFIG = json.loads((Path(__file__).parent / "models" / "configs" / "llama-1b.json").read_text())
NESTED = [
    ("mine.toml", lambda depth: "title = " + "[" * depth + "]" * depth),
    ("mine.toml", lambda depth: "[figures]\nclock = " + "{a=" * depth + "1" + "}" * depth),
    ("mine.toml", lambda depth: "[figures]\nclock" + ".a" * depth + " = 1"),
    ("mine.toml", lambda depth: "[figures" + ' . "a b"' * depth + "]"),
    ("config.json", lambda depth: '{"model_type": ' + "[" * depth + "]" * depth + "}"),
    (
        "mine.ipynb",
        lambda depth: '{"nbformat": 4, "cells": [], "metadata": ' + '{"a":' * depth + "1" + "}" * (depth + 1),
    ),
    ("grid.yaml", lambda depth: "seed:\n" + "- " * depth + "1"),
]


def refusal(command, folder, name, text):
    """The one line with which the file's reader exits."""
    (folder / name).write_text(text, encoding="utf-8")
    code, out, err = command(*READERS[name], folder / name)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert len(err.replace(str(folder), "")) < 200
    return err


@pytest.mark.parametrize(("name", "nested"), NESTED)
@settings(max_examples=4)
@given(depth=st.integers(101, 1500))
@example(depth=100_000)
def test_deep_nesting_gets_one_message(command, tmp_path, name, nested, depth):
    assert "nested" in refusal(command, tmp_path, name, nested(depth))


@given(
    st.sampled_from([key for key in CONFIG if key.startswith("num_") or key.endswith("_size")]), st.integers(9, 4000)
)
def test_a_huge_size_in_a_config_is_named(command, tmp_path, key, digits):
    text = json.dumps(CONFIG | {key: int("9" * digits)})
    assert f"{key} must be a whole number from 1 to" in refusal(command, tmp_path, "config.json", text)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("config.json", '{"hidden_size": %s}', "an integer of more than 4,300 digits"),
        ("mine.ipynb", '{"nbformat": %s}', "an integer of more than 4,300 digits"),
        ("mine.toml", "format = %s", "an integer of more than 4,300 digits"),
        ("mine.toml", "format = %.400s", "format is an integer of more than 64 bits"),
        ("mine.toml", "[figures.clock]\nrange = [1, 0x%s]", "figures.clock.range is an integer of more than 64 bits"),
        ("grid.yaml", "notebooks: 07\nseed: %s", "seed must be a whole number, not '999"),
    ],
)
def test_a_huge_integer_gets_one_message(command, tmp_path, name, text, cause):
    assert cause in refusal(command, tmp_path, name, text % ("9" * 5000))
