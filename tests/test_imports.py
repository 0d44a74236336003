"""The layers of docs/development.md, checked by reading the source. Imports inside functions count too."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import kernelbook as kb

PACKAGE = Path(kb.__file__).parent
# From the lowest layer to the highest.
LAYERS = [
    {"display", "errors", "files", "formats", "machine", "shapes", "spelling", "structured", "text"},
    {"ops"},
    {"descriptors"},
    {"device"},
    {"sim"},
    {"design"},
    {"chips", "formulas"},
    {"models"},
    {"logs"},
    {"fit"},
    {"examples"},
    {"bench"},
    {"plots"},
    {"book"},
    {"__main__", "cli", "lab", "reports"},
]
HEIGHTS = {name: height for height, layer in enumerate(LAYERS) for name in layer}


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in sorted(PACKAGE.rglob("*.py"))}


def home(module, name):
    """The module that `from module import name` needs."""
    if f"{module}.{name}" in MODULES:
        return f"{module}.{name}"
    if module == "kernelbook" and name in kb._HOMES:
        return f"kernelbook.{kb._HOMES[name]}"
    return module


def imports_in(source):
    found = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                found.update(alias.name for alias in node.names)
            case ast.ImportFrom():
                assert node.level == 0, "imports are absolute"
                found.update(home(node.module, alias.name) for alias in node.names)
            case ast.Attribute(value=ast.Name(id="kb")):
                found.add(home("kernelbook", node.attr))
    # The root only forwards names on first use, and `home` has followed those.
    return found & (MODULES.keys() - {"kernelbook"})


@pytest.fixture(scope="module")
def imports():
    return {name: imports_in(path.read_text(encoding="utf-8")) for name, path in MODULES.items() if "." in name}


def height(module):
    return HEIGHTS[module.split(".")[1]]


def test_no_module_imports_from_a_higher_layer(imports):
    assert {module.split(".")[1] for module in imports} <= HEIGHTS.keys(), "give the new package a layer"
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
        ("import kernelbook.book.case", "kernelbook.book.case"),
        ("from kernelbook.book import case", "kernelbook.book.case"),
        ("from kernelbook.book import say", "kernelbook.book"),
        ("def late():\n    from kernelbook.book.case import rates", "kernelbook.book.case"),
        ("import kernelbook as kb\nkb.calibrate()", "kernelbook.fit.calibration.fit"),
    ],
)
def test_every_way_to_import_is_seen(source, module):
    assert imports_in(source) == {module}
