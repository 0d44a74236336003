import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

EARLIER = {
    ".html": '<meta name="generator" content="kernelbook">',
    ".ipynb": '{"metadata": {"kernelbook_report": 1}}',
    ".json": '{"format": 1, "modelled": {}}',
}
PARAMETERS = 'label = "plain"\ncount: int = 1\nflag = True\nthen = "pass"'
RECORD = """
import sys
from IPython.display import display
results = {"label": label, "count": count, "flag": flag, "python": sys.executable}
display({"text/html": ""}, metadata={"kernelbook": {"modelled": results}}, raw=True)
"""


@pytest.fixture
def notebook(tmp_path):
    cells = [new_markdown_cell("# Toy"), new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]})]
    cells += [new_code_cell(RECORD), new_markdown_cell("## Risky part"), new_code_cell("exec(then)")]
    nbformat.write(new_notebook(cells=cells), tmp_path / "toy.ipynb")
    return tmp_path / "toy.ipynb"


@pytest.fixture
def out(tmp_path):
    """A folder that holds an earlier report."""
    (tmp_path / "out").mkdir()
    for name in ("toy.html", "toy.ipynb", "toy.json", "index.html"):
        (tmp_path / "out" / name).write_text(EARLIER[Path(name).suffix])
    return tmp_path / "out"


def assert_untouched(out):
    assert [path.read_text() == EARLIER[path.suffix] for path in out.iterdir()] == [True] * 4


def test_parameters_get_their_types_and_text_stays_text(command, notebook, out, monkeypatch):
    monkeypatch.setenv("PATH", "")
    shutil.copy(Path(__file__).parent / "stored" / "report-format-1.json", out / "older.json")
    (out / "older.html").touch()
    label = '<script>"{x}\\ é'
    code, *_ = command(
        "report", notebook, "--out", out, "-p", "label", label, "-p", "COUNT", "-3", "-p", "flag", "false"
    )
    record = json.loads((out / "toy.json").read_text())
    assert (code, record["format"], record["measured"]) == (0, 1, {})
    assert record["modelled"] == {"label": label, "count": -3, "flag": False, "python": sys.executable}
    assert record["parameters"] == {"label": label, "count": -3, "flag": False, "then": "pass"}
    for page in ("toy.html", "index.html"):
        assert "<script" not in (out / page).read_text()
        assert "&lt;script&gt;" in (out / page).read_text()
    assert re.findall(r'href="(\w+)\.html"', (out / "index.html").read_text()) == ["older", "toy"]
    assert command("report", notebook, "--out", out)[0] == 0


@pytest.mark.parametrize(
    ("then", "exit_code", "cause"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("import os; os._exit(1)", 1, "the kernel died"),
        ("raise SystemExit", 1, "SystemExit"),
        ("import kernelbook; kernelbook.plan('x', 'y')", 2, "'x' is not an op"),
    ],
)
def test_a_failure_names_its_cell_and_leaves_the_earlier_report(command, notebook, out, then, exit_code, cause):
    code, _, err = command("report", notebook, "--out", out, "-p", "then", then)
    assert code == exit_code
    assert cause in err
    assert 'toy at code cell 3 under "Risky part" (`exec(then)`)' in err
    assert_untouched(out)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_so_does_an_interruption(notebook, out, how):
    then = f"import os, time; os.kill(os.getppid(), {int(how)}); time.sleep(600)"
    arguments = [sys.executable, "-m", "kernelbook", "report", notebook, "--out", out, "-p", "then", then]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert done.returncode == 130
    assert "interrupted toy at code cell 3" in done.stderr
    assert "Traceback" not in done.stderr
    assert_untouched(out)


def test_nothing_of_the_users_is_overwritten(command, notebook, tmp_path):
    assert "would overwrite the notebook" in command("report", notebook, "--out", tmp_path)[2]
    assert "cannot make the folder" in command("report", notebook, "--out", notebook)[2]
    for name in ("index.html", "01_et_gemv.ipynb", "01_et_gemv.json"):
        (tmp_path / name).write_text("mine")
        assert f"{name} was not written by a report" in command("report", "01", "--out", tmp_path)[2]
        (tmp_path / name).unlink()
    notebook.write_text(notebook.read_text()[:99])
    assert "not a Jupyter notebook" in command("report", notebook)[2]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("model", "lama-3.2-1b", "Did you mean 'llama-3.2-1b'"), ("rounds", "0", "rounds must be a whole number")],
)
def test_bad_parameters_of_notebook_01(command, out, name, value, cause):
    code, _, err = command("report", "01", "--out", out, "-p", name, value)
    assert code == 2
    assert cause in err
    assert_untouched(out)


@pytest.mark.parametrize(("kind", "width", "tokens"), [("Q8_0", 64, 20), ("F16", 72, 1)])
def test_notebook_01_on_a_gguf_file(command, write_gguf, tmp_path, kind, width, tokens):
    """The second model's shapes are of no use to the matrix engine."""
    path, _ = write_gguf("my <i>_$1$*.gguf", kind, width, architecture="<u>new")
    settings = {"model": path, "tokens": tokens, "ubatch": 64, "gemv_max_tokens": 4, "rounds": 1, "seed": 5}
    code, _, err = command("report", "01", "--out", tmp_path, *(x for pair in settings.items() for x in ("-p", *pair)))
    assert code == 0, err
    record, page = (json.loads((tmp_path / "01_et_gemv.json").read_text()), (tmp_path / "01_et_gemv.html").read_text())
    assert (record["measured"]["rows"], record["measured"]["k"]) == (160, width)
    assert {row["tokens"] for row in record["measured"]["timings"]} == {1, 2, tokens}
    assert record["modelled"]["rates"][-1]["tokens"] == 128
    assert f"{kind}: every matrix is dequantised to f32" in page
    assert "We know of no published rates" in page
    assert not re.search(
        r'<i>|<u>|output_stderr"|src="http|<script|<link|\bnan\b', re.sub('"data:image[^"]*', "", page)
    )


def test_notebook_02_on_a_gguf_file_and_another_phone(command, write_gguf, tmp_path):
    path, _ = write_gguf("my <i>_$1$*.gguf", "Q5_0", 256)
    settings = {"model": path, "device": "S24U", "quant": "q8_0", "tokens": 40, "ubatch": 64, "acceptance": 0.5}
    settings |= {"rounds": 1, "seed": 5}
    code, _, err = command("report", "02", "--out", tmp_path, *(x for pair in settings.items() for x in ("-p", *pair)))
    assert code == 0, err
    record = json.loads((tmp_path / "02_hexagon_vtcm.json").read_text())
    page = re.sub('"data:image[^"]*', "", (tmp_path / "02_hexagon_vtcm.html").read_text())
    assert {row["tokens"] for row in record["measured"]["errors"]} == {1, 40}
    assert {row["tokens"] for row in record["modelled"]["contexts"]} == {1, 64}
    assert record["modelled"]["speculation"][1]["kept"] == 1.5
    assert "Its Q5_0 matrices are taken as Q8_0" in page
    assert "No measurement tests those" in page
    assert not re.search(r'<i>|output_stderr"|src="http|<script|<link|\bnan\b', page)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("03_rdna_tallskinny", {"model": "llama-3.2-1b", "tokens": 5, "ubatch": 256}, "0 calls of a 5-token prompt"),
        ("04_aie_bd", {"device": "npu1", "rows": 1024, "k": 1024, "batches": 3, "columns": 2}, "stays unrolled"),
        (
            "05_hexagon_flash_attn",
            {"model": "qwen3.5-2b", "device": "s25+", "quant": "q8_0", "tokens": 33, "ubatch": 128},
            "of 33 tokens",
        ),
    ],
)
def test_the_other_notebooks_away_from_their_defaults(command, tmp_path, name, settings, expected):
    settings |= {"rounds": 1, "seed": 3}
    code, _, err = command("report", name, "--out", tmp_path, *(x for pair in settings.items() for x in ("-p", *pair)))
    assert code == 0, err
    page = " ".join(re.sub('"data:image[^"]*', "", (tmp_path / f"{name}.html").read_text()).split())
    assert expected in page
    assert json.loads((tmp_path / f"{name}.json").read_text())["parameters"].items() >= settings.items()
    assert not re.search(r'output_stderr"|src="http|<script|<link', page)
