"""Finding a notebook, and giving its parameters their types."""

import ast
import json
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from pydantic import TypeAdapter, ValidationError

from kernelbook import files
from kernelbook.errors import InputError
from kernelbook.structured import read_json

LARGEST = 256 * files.MIB  # with its outputs
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", list: "a list in JSON", dict: "JSON"}


def find(name: str) -> Path:
    """A bundled notebook by its number or name, or a path."""
    known = files.bundled("notebooks", ".ipynb")
    for full, path in known.items():
        number, _, short = full.partition("_")
        spellings = number, number.lstrip("0"), short, f"{full}.ipynb"
        if name.lower() in spellings and not os.path.isfile(name):
            return path
    return files.locate("notebook", name, known, ".ipynb")


@dataclass(frozen=True)
class Notebook:
    path: Path
    node: nbformat.NotebookNode
    defaults: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        try:
            content = read_json(path, LARGEST)
        except InputError as error:
            raise InputError(f"not a Jupyter notebook that can be run: {error}") from None
        try:
            node = nbformat.reads(json.dumps(content), as_version=4)
            cells = [cell for cell in node.cells if "parameters" in cell.metadata.get("tags", [])]
        except (ValueError, AttributeError, TypeError, nbformat.ValidationError):
            raise InputError(f"{path} is not a Jupyter notebook, or is cut off") from None
        try:
            return cls(path, node, _assignments(cells[0].source) if cells else {})
        except (SyntaxError, ValueError):
            raise InputError(f"the parameters cell of {path} must only give names plain values") from None

    def typed(self, parameters: Mapping[str, str]) -> dict[str, Any]:
        """Those of `parameters` that this notebook has, each with the type of its default."""
        given = {name.lower(): text for name, text in parameters.items()}
        return {name: self._value(name, given[name.lower()]) for name in self.defaults if name.lower() in given}

    def _value(self, name: str, text: str) -> Any:
        kind = type(self.defaults[name])
        if kind not in _KINDS:
            return text
        adapter: TypeAdapter[Any] = TypeAdapter(kind, config={"allow_inf_nan": False})
        try:
            return adapter.validate_json(text) if kind in (list, dict) else adapter.validate_python(text)
        except ValidationError:
            raise InputError(f"the parameter {name} must be {_KINDS[kind]}, not {reprlib.repr(text)}") from None


def _assignments(source: str) -> dict[str, Any]:
    values = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                values[name] = ast.literal_eval(value)
    return values
