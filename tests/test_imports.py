"""The layers of docs/development.md, checked by reading the source.

Imports inside functions count too, and so does text that names a module, since `import_module` may be given it.
"""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import kernelbook as kb

PACKAGE = Path(kb.__file__).parent
# From the lowest layer to the highest.
LAYERS = [
    {"errors", "files", "formats", "machine", "shapes", "spelling", "structured", "text"},
    {"ops"},
    {"descriptors"},
    {"device"},
    {"sim"},
    {"design"},
    {"formulas"},
    {"chips"},
    {"catalogue"},
    {"models"},
    {"logs"},
    {"fit"},
    {"examples"},
    {"bench"},
    {"book"},
    {"__main__", "cli", "reports"},
]
HEIGHTS = {name: height for height, layer in enumerate(LAYERS) for name in layer}


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in sorted(PACKAGE.rglob("*.py"))}


# These only forward names from the layers below them.
FACADES = {"kernelbook": "fit", "kernelbook.design": "catalogue"}


def named_by(text):
    """The module that text names. If it is only the start of a name, as in an f-string, any that starts so."""
    if text in MODULES and "." in text:
        return {text}
    return {name for name in MODULES if text.startswith("kernelbook.") and text.endswith(".") and name.startswith(text)}


def imports_in(source):
    found = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                found.update(alias.name for alias in node.names)
            case ast.ImportFrom():
                assert node.level == 0, "imports are absolute"
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                found.update(name if name in MODULES else node.module for name in submodules)
            case ast.Constant(value=str(text)):
                found |= named_by(text)
    return found & MODULES.keys()


@pytest.fixture(scope="module")
def imports():
    return {name: imports_in(path.read_text(encoding="utf-8")) - {name} for name, path in MODULES.items()}


def layer(module):
    return FACADES.get(module) or module.split(".")[1]


def height(module):
    return HEIGHTS[layer(module)]


def test_no_module_imports_from_a_higher_layer(imports):
    assert set(map(layer, imports)) <= HEIGHTS.keys(), "give the new package a layer"
    wrong = [(module, used) for module in imports for used in imports[module] if height(used) > height(module)]
    assert wrong == []


def test_no_files_import_each_other(imports):
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


@pytest.mark.parametrize(
    ("source", "module"),
    [
        ("import kernelbook.book.page", "kernelbook.book.page"),
        ("from kernelbook.book import page", "kernelbook.book.page"),
        ("from kernelbook.book import say", "kernelbook.book"),
        ("def late():\n    from kernelbook.book.page import say", "kernelbook.book.page"),
        ("import kernelbook as kb", "kernelbook"),
        ("from kernelbook.design import verify", "kernelbook.design"),
        ("import_module('kernelbook.book.page')", "kernelbook.book.page"),
    ],
)
def test_every_way_to_import_is_seen(source, module):
    assert imports_in(source) == {module}


def test_a_name_that_is_put_together_may_be_any_module():
    assert imports_in("import_module(f'kernelbook.chips.{name}.design')") >= {"kernelbook.chips.et.design"}
