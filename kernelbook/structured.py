"""Reading a user's TOML and JSON, without the nesting and the integers that break Python further on."""

import json
import re
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelbook import files
from kernelbook.errors import InputError

_DEEPEST = 100
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"\.(?:{_KEY_PART}\.){{{_DEEPEST}}}")


def too_deep(path: Path | str) -> InputError:
    return InputError(f"{path} is nested more than {_DEEPEST} levels deep")


def read_toml(path: Path) -> dict[str, Any]:
    text = files.read_text(path)
    if _DEEP_KEY.search(text):  # tomllib's time and memory grow as the square of a dotted key's length
        raise too_deep(path)
    table = _parse(path, text, "TOML", tomllib.loads)
    _require_64_bits(path, table, "")
    return table


def read_json(path: Path, largest: int) -> Any:
    return parse_json(files.read_text(path, largest), path)


def parse_json(text: str, name: Path | str) -> Any:
    return _parse(name, text, "JSON", json.loads)


def _parse(path: Path | str, text: str, language: str, loads: Callable[[str], Any]) -> Any:
    try:
        value = loads(text)
    except RecursionError:
        raise too_deep(path) from None
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} is not valid {language}: {error}") from None
    except ValueError:  # Python's own limit, since such digits take quadratic time to convert
        raise InputError(f"{path} has an integer of more than {sys.get_int_max_str_digits():,} digits") from None
    if _is_deeper(value, _DEEPEST):
        raise too_deep(path)
    return value


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)


def _require_64_bits(path: Path, value: Any, key: str) -> None:
    """TOML's own rule, which tomllib does not enforce."""
    if isinstance(value, dict):
        for name, item in value.items():
            _require_64_bits(path, item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            _require_64_bits(path, item, key)
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise InputError(f"{path}: {key} is an integer of more than 64 bits")
