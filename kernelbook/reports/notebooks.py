"""Finding a notebook, and reading its parameters and their types without running it."""

import ast
import json
import os
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
from IPython.core.inputtransformer2 import TransformerManager
from pydantic import TypeAdapter, ValidationError

from kernelbook import files
from kernelbook.errors import InputError
from kernelbook.reports.redaction import Redaction
from kernelbook.structured import read_json, too_deep

LARGEST = 256 * files.MIB  # with its outputs
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", list: "a list in JSON", dict: "JSON"}
_NAMED_KINDS = {kind.__name__: kind for kind in (*_KINDS, str)}


class Parameter(NamedTuple):
    name: str
    default: Any  # its value, or the source of an expression that only the kernel may evaluate
    kind: type | None  # None if the source does not show it
    is_computed: bool = False

    def value(self, text: str) -> Any:
        """`text` as this parameter's type."""
        if self.kind is None:
            return _as_it_looks(text)
        if self.kind not in _KINDS:
            return text
        try:
            return _converted(text, self.kind)
        except ValidationError:
            wanted = _KINDS[self.kind]
            raise InputError(f"the parameter {self.name} must be {wanted}, not {reprlib.repr(text)}") from None


def _converted(text: str, kind: type) -> Any:
    adapter: TypeAdapter[Any] = TypeAdapter(kind, config={"allow_inf_nan": False})
    return adapter.validate_json(text) if kind in (list, dict) else adapter.validate_python(text)


def _as_it_looks(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float, list, dict):
        try:
            return _converted(text, kind)
        except ValidationError:
            continue
    return text


def read_parameters(source: str) -> dict[str, Parameter]:
    """Those that a cell assigns. It may have IPython's magics too."""
    code = TransformerManager().transform_cell(source)
    found: dict[str, Parameter] = {}
    for statement in ast.parse(code).body:
        annotation = statement.annotation if isinstance(statement, ast.AnnAssign) else None
        for name, expression in _assignments(statement):
            try:
                value = ast.literal_eval(expression)
                takes_any_type = isinstance(annotation, ast.Name) and annotation.id == "object"
                found[name] = Parameter(name, value, None if takes_any_type else type(value))
            except (ValueError, TypeError):
                kind = _named_kind(annotation) or _kind(expression, found)
                found[name] = Parameter(name, ast.get_source_segment(code, expression), kind, is_computed=True)
    return found


def _assignments(statement: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    match statement:
        case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
            yield name, value
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            for target, value in zip(targets, values, strict=True):
                yield from _assignments(ast.Assign([target], value))
        case ast.Assign(targets, value):
            yield from ((target.id, value) for target in targets if isinstance(target, ast.Name))


def _named_kind(node: ast.expr | None) -> type | None:
    """The type that `int` or `list[int]` names."""
    if isinstance(node, ast.Subscript):
        node = node.value
    return _NAMED_KINDS.get(node.id) if isinstance(node, ast.Name) else None


def _kind(expression: ast.expr, earlier: Mapping[str, Parameter]) -> type | None:
    """The type of its value, where the form of the expression shows it."""
    match expression:
        case ast.Constant(value):
            return type(value)
        case ast.Name(name) if name in earlier:
            return earlier[name].kind
        case ast.JoinedStr():
            return str
        case ast.List() | ast.ListComp():
            return list
        case ast.Dict() | ast.DictComp():
            return dict
        case ast.Compare() | ast.UnaryOp(ast.Not()):
            return bool
        case ast.UnaryOp(_, operand):
            return _kind(operand, earlier)
        case ast.Call(function):
            return _named_kind(function)
        case ast.BinOp(left, operator, right):
            kinds = {_kind(left, earlier), _kind(right, earlier)}
            if not kinds <= {int, float}:
                return next((kind for kind in (str, list) if kind in kinds), None)
            has_negative_power = isinstance(operator, ast.Pow) and isinstance(right, ast.UnaryOp)
            return float if float in kinds or isinstance(operator, ast.Div) or has_negative_power else int
    return None


def find(name: str) -> Path:
    """A bundled notebook by its number or name, or a path."""
    known = files.bundled("notebooks", ".ipynb")
    for full, path in known.items():
        number, _, short = full.partition("_")
        spellings = number, number.lstrip("0"), short, f"{full}.ipynb"
        if name.lower() in spellings and not os.path.isfile(name):
            return path
    return files.locate("notebook", name, known, ".ipynb")


def tagged(cells: list[Any], tag: str) -> list[Any]:
    """The cells may be plain JSON."""
    return [cell for cell in cells if tag in cell["metadata"].get("tags", [])]


def _keep_injected(node: nbformat.NotebookNode) -> None:
    """The values that papermill gave an earlier run become defaults, so that the report lists what it runs with."""
    for injected in tagged(node.cells, "injected-parameters"):
        defaults = tagged(node.cells, "parameters")
        if defaults:
            defaults[0].source += f"\n{injected.source}"
            node.cells.remove(injected)
        else:
            injected.metadata.tags = ["parameters"]


@dataclass(frozen=True)
class Notebook:
    path: Path
    node: nbformat.NotebookNode
    parameters: dict[str, Parameter]

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        try:
            content = read_json(path, LARGEST)
        except InputError as error:
            raise InputError(f"not a Jupyter notebook that can be run: {error}") from None
        try:
            node = nbformat.reads(json.dumps(content), as_version=4)
            _keep_injected(node)
            cells = tagged(node.cells, "parameters")
        except (ValueError, AttributeError, KeyError, TypeError, nbformat.ValidationError):
            raise InputError(f"{path} is not a Jupyter notebook, or is cut off") from None
        try:
            return cls(path, node, read_parameters(cells[0].source) if cells else {})
        except SyntaxError as error:
            raise InputError(
                f"the parameters cell of {path} is not Python, in line {error.lineno}: {error.msg}"
            ) from None
        except (RecursionError, MemoryError):  # the parser's two ways of saying it
            raise too_deep(path) from None

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: parameter.default for name, parameter in self.parameters.items()}

    def redaction(self, given: Mapping[str, Any]) -> Redaction:
        """The source of an expression goes without its name, since it is not itself a secret."""
        defaults = [one.default if one.is_computed else {one.name: one.default} for one in self.parameters.values()]
        return Redaction(given, defaults)

    def typed(self, texts: Mapping[str, str]) -> dict[str, Any]:
        """Those of the given parameters that this notebook has, each with the type of its default."""
        given = {name.lower(): text for name, text in texts.items()}
        own = [parameter for parameter in self.parameters.values() if parameter.name.lower() in given]
        return {parameter.name: parameter.value(given[parameter.name.lower()]) for parameter in own}
