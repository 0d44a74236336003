import os
import re
import shlex
from pathlib import Path

import pytest

import kernelbook as kb
from kernelbook import book, descriptors, design
from kernelbook.catalogue import HARDWARE, chain_of
from kernelbook.device.backends import CPU_PARAMETERS, PARAMETERS
from kernelbook.device.device import UNITS
from kernelbook.device.hardware import FALLBACK_RATES, GENERIC
from kernelbook.fit.scorecard import markdown, scorecard
from kernelbook.reports import batch
from kernelbook.reports.grids import read_grid
from kernelbook.reports.notebooks import Notebook

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


@pytest.mark.parametrize("code", [code for page in PAGES for code in blocks(page, "python")], ids=lambda code: "")
def test_the_python_examples_run(code):
    exec(code, {})


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_run(command, page, tmp_path, monkeypatch):
    """Apart from those that take minutes, or that name a file of the reader's own."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(ROOT / "data")
    for line in (line for block in blocks(page, "sh") for line in block.splitlines()):
        program, *words = shlex.split(line, comments=True) or [""]
        if (
            program == "kernelbook"
            and words[0] not in ("report", "bench", "lab")
            and not re.search(r"my-|\.mlir", line)
        ):
            arguments, target = (words[:-2], words[-1]) if ">" in words else (words, os.devnull)
            code, out, err = command(*arguments)
            assert code in ((0, 1) if words[0] == "bd" else (0,)), (line, err)
            Path(target).write_text(out)


EXAMPLE = re.compile(r"```sh\n(kernelbook [^\n]*)\n```\n\n```text\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search((ROOT / page).read_text())])
def test_the_output_that_is_shown_is_real(command, page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for line, shown in EXAMPLE.findall((ROOT / page).read_text()):
        printed = {row.rstrip() for row in command(*shlex.split(line, comments=True)[1:])[1].splitlines()}
        assert [row for row in shown.splitlines() if row.rstrip() not in printed | {"…"}] == []


def test_the_device_files_and_the_grid_are_valid(tmp_path):
    for text in blocks("docs/devices.md", "toml")[:4]:
        (tmp_path / "mine.toml").write_text(text)
        assert kb.estimate("llama-3.2-1b", tmp_path / "mine.toml", "Q4_0", 0, 1)[0].tokens_per_s > 1
    (tmp_path / "grid.yaml").write_text(blocks("docs/reports.md", "yaml")[0])
    assert "06_your_model--s25+--gemma-4-e2b" in batch._jobs(*read_grid(str(tmp_path / "grid.yaml")))


@pytest.mark.xdist_group("fits")
def test_the_accuracy_table_is_what_validate_gives():
    assert markdown() in (ROOT / "docs/accuracy.md").read_text(), "run `make refit`"
    known = {f"| {score['mean_error']:.1%} | {score['naive_error']:.1%} |" for score in scorecard()}
    quoted = re.findall(r"\| [\d.]+% \| [\d.]+% \|", (ROOT / "README.md").read_text())
    assert quoted
    assert set(quoted) <= known


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("api.md", [f"kb.{name}" for name in kb.__all__] + book.__all__ + book.plots.__all__),
        ("chips.md", descriptors.__all__),
        *[("reports.md", Notebook.read(path).defaults) for path in sorted(ROOT.glob("notebooks/*.ipynb"))],
        *[("chips.md", chain_of(name).override_names) for name in HARDWARE if name != "roofline"],
        ("accuracy.md", [*FALLBACK_RATES, "matrix_rate", "library_call", "attention_tile"]),
        ("designs.md", [*design.__all__, *GENERIC, "incoherent_line"]),
        ("devices.md", UNITS),
        ("devices.md", PARAMETERS | CPU_PARAMETERS),
    ],
)
def test_every_public_name_is_documented(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if not re.search(f"`{re.escape(name)}[`(]", text)] == []


def test_the_manual_stays_short():
    pages = [path.read_text() for path in ROOT.glob("docs/*.md")]
    assert len(pages) <= 10
    assert sum(len(page.split()) for page in pages) <= 18_000


def test_every_page_that_is_named_exists():
    texts = [path.read_text() for folder in ("kernelbook", "tools") for path in (ROOT / folder).rglob("*.py")]
    texts += [path.read_text() for path in ROOT.glob("notebooks/*.ipynb")]
    named = set(re.findall(r"docs/[\w/-]+\.(?:md|py)", "".join(texts)))
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
