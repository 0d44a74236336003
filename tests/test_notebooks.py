"""What every notebook owes its reader. nbval runs them."""

import ast
import re

import nbformat
import pytest

import kernelbook as kb
from kernelbook import book, files

NOTEBOOKS = {name[:2]: nbformat.read(path, 4).cells for name, path in files.bundled("notebooks", ".ipynb").items()}
DESIGNS = ["01", "02", "03", "04", "05"]


def code_of(number):
    return [cell for cell in NOTEBOOKS[number] if cell.cell_type == "code"]


def lines_of_code(cell):
    """Without blank lines, and without the prose in `say`."""
    calls = (node for node in ast.walk(ast.parse(cell.source)) if isinstance(node, ast.Call))
    prose = {n for call in calls if ast.unparse(call.func) == "say" for n in range(call.lineno, call.end_lineno + 1)}
    return sum(bool(line.strip()) for n, line in enumerate(cell.source.splitlines(), 1) if n not in prose)


def shown_share(number):
    shown = [cell for cell in code_of(number) if "hide-input" not in cell.metadata.get("tags", [])]
    return sum(map(lines_of_code, shown)) / sum(map(lines_of_code, code_of(number)))


@pytest.mark.parametrize("number", DESIGNS)
def test_most_of_the_code_is_shown(number):
    assert shown_share(number) >= 0.6


@pytest.mark.parametrize("name", book.plots.__all__)
def test_no_plot_serves_one_notebook_alone(name):
    assert sum(any(f"plots.{name}(" in cell.source for cell in code_of(number)) for number in NOTEBOOKS) > 1


@pytest.mark.parametrize("number", DESIGNS)
def test_the_tiles_are_drawn_before_a_kernel_is_listed(number):
    code = "\n".join(cell.source for cell in code_of(number))
    listings = re.finditer(r'cite\("\w+ (?!dispatch)', code)
    assert re.search(r"plots\.(tiling|grids)\(", code).start() < next(listings).start()


@pytest.mark.parametrize("number", [*DESIGNS, "06", "07"])
@pytest.mark.parametrize("seed", ["-1", "0.5", "'a'"])
def test_a_bad_seed_is_refused_before_any_work(number, seed):
    given, setup, *_ = (cell.source for cell in code_of(number) if "paste" not in cell.metadata.get("tags", []))
    with pytest.raises(kb.InputError, match="seed must be a whole number of at least 0"):
        exec(f"{given}\nseed = {seed}\n{setup}", {})


@pytest.mark.parametrize("number", ["02", "05"])
def test_a_type_that_the_layers_cannot_have_is_refused(number):
    """llama-quantize's MXFP4 would leave a dense model in Q8_0."""
    given, setup, *rest = (cell.source for cell in code_of(number))
    choosing = next(source for source in rest if "weighted = " in source)
    with pytest.raises(kb.InputError, match="layers can have, such as q4_0, not mxfp4"):
        exec("\n".join([given, "model, quant = 'llama-3.2-1b', 'mxfp4'", setup, choosing]), {})
