"""A folder of reports gives away no folder and no secret, and loses no edit."""

import html
import json
import shutil
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from kernelbook.book.page import literal
from kernelbook.reports import folder, pages
from kernelbook.reports.redaction import Redaction
from kernelbook.text import Table, in_markdown

TOKEN = "hf_" + "Zq" * 17
UNSEALED = Path(__file__).parent / "unsealed-report.ipynb"  # as 4b9b009 wrote it
SHOW = """
import os, sys, warnings
from IPython.display import Markdown, display
print(path, os.path.realpath(path), url, api_key, os.environ["HF_ENDPOINT"], os.environ["HF_TOKEN"], default)
warnings.warn_explicit("careful", UserWarning, "/opt/" + "private".upper() + "/code.py", 1)
display(Markdown(f"> It is {path}"), metadata={"kernelbook": {"modelled": {"sizes": {path: 1}, "many": many}}})
print("size", os.path.getsize(path))
"""


def write(path, parameters, *sources):
    cells = [new_markdown_cell("# Toy"), new_code_cell(parameters, metadata={"tags": ["parameters"]})]
    stale = [new_output("stream", text="PRIVATE output of an earlier run")]
    cells += [new_code_cell(source, outputs=stale, metadata={"tags": ["finding"]}) for source in sources]
    nbformat.write(new_notebook(cells=cells), path)
    return path


def test_nothing_private_is_in_a_grids_reports_or_its_failure(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://me:PRIVATE-1@127.0.0.1:1")
    monkeypatch.setenv("HF_TOKEN", "PRIVATE-2")
    home = tmp_path / "PRIVATE é_"
    home.mkdir()
    (home / "log.md").write_text("12345")
    parameters = 'path = url = api_key = ""\nmany = []\ndefault = "/home/PRIVATE/mine.gguf"'
    write(home / "toy.ipynb", parameters, SHOW)
    url = "https://me:PRIVATE-3@example.com/a.gguf?t=PRIVATE-4"
    (home / "grid.yaml").write_text(f"notebooks: toy.ipynb\npath: [log.md, {home}/gone.md]\nurl: {url}\n", "utf-8")
    given = ["-p", "api_key", "PRIVATE-5", "-p", "many", '["~/PRIVATE/b.toml"]']
    out = tmp_path / "out"
    code, _, err = command("report", "--grid", home / "grid.yaml", "--out", out, *given)
    assert (code, f"{home}/gone.md" in err) == (1, True)
    assert len(list(out.iterdir())) == 4
    for path in out.iterdir():
        text = html.unescape(path.read_text("utf-8"))
        assert ("PRIVATE" in text, tmp_path.name in text) == (False, False), path
    record = json.loads((out / "toy--log.md.json").read_text())
    shown = {"path": "log.md", "url": "https://example.com/a.gguf", "api_key": "***", "many": ["b.toml"]}
    assert record["parameters"] == shown | {"default": "mine.gguf"}
    assert (record["modelled"], record["finding"]) == ({"sizes": {"log.md": 1}, "many": ["b.toml"]}, "It is log.md")
    assert "size 5" in (out / "toy--log.md.html").read_text()
    assert "No such file or directory: 'gone.md'" in html.unescape((out / "index.html").read_text())
    assert not folder.is_edited(out / "toy--log.md.ipynb")


def test_nor_in_the_name_of_a_report_or_an_error(command, tmp_path):
    write(tmp_path / "toy.ipynb", 'model = ""', "import pathlib; pathlib.Path(model).stat()")
    models = ["https://me:PIN@hf.co/a/b/c.gguf?t=PRIVATE", "/PRIVATE/qwen/config.json"]
    (tmp_path / "grid.yaml").write_text(f"notebooks: toy.ipynb\nmodel: {models}")
    _, _, err = command("report", "--grid", tmp_path / "grid.yaml", "--out", tmp_path / "out")
    index = (tmp_path / "out" / "index.html").read_text()
    assert ("/hf.co/a/b/c.gguf'" in err, "PIN" in err + index) == (True, False)
    assert (sorted(pages.listed_failures(index)), "PRIVATE" in index) == (["toy--c.gguf", "toy--qwen"], False)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("/home/al ice/a_b's $é/m.gguf", "m.gguf"),
        ("~/work/qwen/", "qwen/"),
        ("../client/m.gguf", "m.gguf"),
        ("models/my-modle", "my-modle"),
        ("Models/my-modle", "my-modle"),
        ("private/dir/my-modle", "my-modle"),
        ("./private/my-modle", "my-modle"),
        *[(same, same) for same in ("2026/12/31", "pp t/s and tg t/s")],
        ("gone/client/m.gguf", "m.gguf"),
        ("/a/b/x.toml,/c/d/y.toml", "x.toml,y.toml"),
        ("--model=/srv/client/m.gguf -p 5", "--model=m.gguf -p 5"),
        ("C:\\Users\\alice\\m.gguf", "m.gguf"),
        ("file:///home/alice/m.gguf", "file://m.gguf"),
        ("https://abc@example.com/m.gguf?X-Amz-Signature=a_b&e=1#f", "https://example.com/m.gguf"),
        (f"with {TOKEN}", "with ***"),
        *[(same, same) for same in ("owner/Qwen3.5-2B:Q4_0", "hf://a/b@v1/c.gguf", "t/s", "1 / 2", "/", ".", "")],
        ("hf.co/a/b/resolve/main/c.gguf?t=x", "hf.co/a/b/resolve/main/c.gguf"),
    ],
)
def test_what_is_left_of_a_value(tmp_path, monkeypatch, value, shown):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    redaction = Redaction({"value": value})
    assert redaction.parameters({"value": value}) == {"value": shown}
    for escaped in (literal, in_markdown, html.escape, json.dumps, lambda text: Table(["a"], [[text]]).html()):
        if TOKEN not in value:
            assert redaction.text(escaped(value)) == escaped(shown)


def test_other_text_stays_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    redaction = Redaction({"log": "docs/log.md", "model": "/tmp/m.gguf", "tokens": "abcdefg", "hf_token": "12"})
    text = "docs/et.md, https://example.com/tmp/a?v=1, abcdefg, 512 t/s"
    assert redaction.text(text) == text
    assert redaction.parameters({"hf_token": "12"}) == {"hf_token": "***"}


def test_a_grid_numbers_files_of_one_name(command, tmp_path):
    write(tmp_path / "toy.ipynb", 'device = ""')
    (tmp_path / "grid.yaml").write_text("notebooks: toy.ipynb\ndevice: [/PRIVATE/a/card.toml, /PRIVATE/b/card.toml]")
    assert command("report", "--grid", tmp_path / "grid.yaml", "--out", tmp_path / "out")[0] == 0
    index = (tmp_path / "out" / "index.html").read_text()
    assert ("<b>toy--card.toml-1</b>" in index, "<b>toy--card.toml-2</b>" in index) == (True, True)
    assert "PRIVATE" not in index


def test_files_of_one_name_keep_their_own_results():
    sizes = {"/a/b/log.md": 1, "/a/c/log.md": 2}
    assert Redaction({"logs": list(sizes)}).value(sizes) == {"log.md": 1, "log.md_": 2}


def test_the_index_does_not_repeat_the_paths_of_an_earlier_release(tmp_path):
    record = {"format": 1, "modelled": {}, "parameters": {"log": "/home/PRIVATE/a.md"}, "finding": "/home/PRIVATE/a.md"}
    (tmp_path / "old.json").write_text(json.dumps(record))
    (tmp_path / "old.html").touch()
    folder.add_failure(tmp_path, "new", pages.Failure("failed", {}))
    index = (tmp_path / "index.html").read_text()
    assert (index.count("a.md"), "PRIVATE" in index) == (2, False)


def run_and_saved(notebook):
    notebook.metadata["kernelspec"] = {"name": "other", "display_name": "Other"}
    notebook.cells[-1].update(outputs=[], execution_count=9)
    notebook.cells.append(new_code_cell(""))


EDITS = {
    "a new cell": lambda notebook: notebook.cells.append(new_markdown_cell("My notes")),
    "a changed cell": lambda notebook: notebook.cells[-1].update(source="print(1)"),
    "a changed parameter": lambda notebook: notebook.cells[2].update(source='# Parameters\nlabel = "mine"\n'),
    "a deleted cell": lambda notebook: notebook.cells.pop(0),
}


@pytest.mark.parametrize("is_sealed", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_notebook_is_kept(command, tmp_path, edit, is_sealed):
    source, path = write(tmp_path / "toy.ipynb", "label = ''"), tmp_path / "out" / "toy.ipynb"
    notebook = nbformat.read(UNSEALED, 4)
    if is_sealed:
        del notebook.metadata["papermill"]
        folder.seal(notebook)
    EDITS[edit](notebook)
    path.parent.mkdir()
    nbformat.write(notebook, path)
    code, _, err = command("report", source, "--out", path.parent)
    assert (code, "toy.ipynb has been edited" in err, nbformat.read(path, 4)) == (2, True, notebook)


def test_one_that_was_only_run_is_replaced_and_one_edited_meanwhile_is_kept(command, tmp_path):
    source, path = write(tmp_path / "toy.ipynb", "then = ''", "exec(then)"), tmp_path / "out" / "toy.ipynb"
    path.parent.mkdir()
    shutil.copy(UNSEALED, path)
    for code, then in enumerate(["pass", f"open({str(path)!r}, 'a').write('mine')"]):
        notebook = nbformat.read(path, 4)
        run_and_saved(notebook)
        nbformat.write(notebook, path)
        result = command("report", source, "--out", path.parent, "-p", "then", then)
        assert (result[0], "[1/1]" in result[2]) == (2 * code, True)
    assert path.read_text().endswith("mine")


@pytest.mark.parametrize("name", ["index.html", "toy.ipynb"])
def test_a_report_takes_the_place_of_no_link(command, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).symlink_to("nowhere")
    code, _, err = command("report", write(tmp_path / "toy.ipynb", "n = 1"), "--out", tmp_path / "out")
    assert (code, f"{name}: it is a link" in err) == (2, True)
