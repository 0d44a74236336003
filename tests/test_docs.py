import re
from pathlib import Path

import pytest

import kernelbook as kb
from kernelbook import book
from kernelbook.cost.device import UNITS
from kernelbook.designs import DESIGNS
from kernelbook.reports.notebooks import Notebook
from kernelbook.studies.scorecard import STUDIES, scorecard

ROOT = Path(__file__).parents[1]


def test_the_readmes_example_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert "Speedup" in capsys.readouterr().out


def test_the_accuracy_table_is_what_validate_gives():
    row = "| {study} | {cells} | {fitted} | {mean_error:.1%} | {worst_error:.1%} | "
    row += "{roofline_error:.0%} | {naive_error:.1%} |"
    for score in scorecard():
        assert row.format_map(score) in (ROOT / "docs/accuracy.md").read_text()
        if score["study"] in STUDIES and score["fitted"]:
            assert f"| {score['mean_error']:.1%} | {score['naive_error']:.1%} |" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("api.md", [f"kb.{name}" for name in kb.__all__] + book.__all__),
        *[("api.md", module.__all__) for module in (book.aie, book.et, book.hexagon, book.plots, book.rdna, book.rx2)],
        *[("api.md", Notebook.read(path).defaults) for path in sorted(ROOT.glob("notebooks/*.ipynb"))],
        *[(f"{name.partition('-')[0]}.md", design.overrides.model_fields) for name, design in DESIGNS.items()],
        ("devices.md", UNITS),
    ],
)
def test_every_public_name_is_documented(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if not re.search(f"`{re.escape(name)}[`(]", text)] == []
