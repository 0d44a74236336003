import html
import json
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import combinations
from pathlib import Path

import hypothesis
import nbformat
import papermill
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from papermill.engines import papermill_engines

import kernelbook as kb
from kernelbook.reports import folder, pages, records
from kernelbook.reports.notebooks import find, read_parameters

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


@pytest.fixture(scope="module")
def kernel():
    manager = KernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        client_class="jupyter_client.asynchronous.AsyncKernelClient",
    )
    manager.start_kernel()
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.fixture
def warm_kernel(kernel, monkeypatch):
    """Reports run in one kernel, which forgets its variables but keeps its imports, fits and compiled functions."""
    execute = papermill_engines.execute_notebook_with_engine

    def in_that_kernel(engine, node, **options):
        start = f"%reset -f\n__import__('os').chdir({str(Path.cwd())!r})"
        node.cells.insert(0, new_code_cell(start, metadata={"tags": [], "papermill": {}}))
        return execute(engine, node, km=kernel, **options)

    monkeypatch.setattr(papermill_engines, "execute_notebook_with_engine", in_that_kernel)


def whole_notebook(test):
    """Such a test takes as long as a report. One process runs them all, so that they share its warm kernel."""
    return pytest.mark.slow(pytest.mark.xdist_group("warm kernel")(test))


def assert_untouched(out):
    assert [path.read_text() == EARLIER[path.suffix] for path in out.iterdir()] == [True] * 4


def assert_only_the_index_changed(out, cause):
    assert cause in html.unescape((out / "index.html").read_text().split("<body>")[1])
    assert [path.name for path in out.iterdir() if path.read_text() != EARLIER[path.suffix]] == ["index.html"]
    assert len(list(out.iterdir())) == 4


def listed(out):
    """The names of the index's reports, and of its failures."""
    page = (out / "index.html").read_text()
    return re.findall(r'<h2><a href="(\w+)\.html"', page), re.findall(r"<h2>Failed: (\w+)", page)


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
        ("import kernelbook; raise type('CutOff', (kernelbook.InputError,), {})('too short')", 2, "too short"),
    ],
)
def test_a_failure_names_its_cell_and_leaves_the_earlier_report(command, notebook, out, then, exit_code, cause):
    code, _, err = command("report", notebook, "--out", out, "-p", "then", then)
    assert code == exit_code
    assert cause in err
    assert 'toy at code cell 3 under "Risky part" (`exec(then)`)' in err
    assert_only_the_index_changed(out, cause)
    assert '<a href="toy.html">The report of an earlier run</a>' in (out / "index.html").read_text()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_so_does_an_interruption(notebook, out, how):
    then = f"import os, time; os.kill(os.getppid(), {int(how)}); time.sleep(600)"
    # A shell's background job inherits an ignored Ctrl-C.
    start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import kernelbook.__main__"
    arguments = [sys.executable, "-c", start, "report", notebook, "--out", out, "-p", "then", then]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert done.returncode == 130
    assert "interrupted toy at code cell 3" in done.stderr
    assert "Traceback" not in done.stderr
    assert_untouched(out)


def test_a_command_keeps_what_another_wrote_meanwhile_until_a_failure_is_mended(command, notebook, tmp_path):
    """The second command runs from within the first one's notebook, so the two are sure to overlap."""
    out = tmp_path / "out"
    nbformat.write(new_notebook(cells=[new_markdown_cell("# Good")]), tmp_path / "good.ipynb")
    nbformat.write(new_notebook(cells=[new_code_cell("1 / 0")]), tmp_path / "bad.ipynb")
    assert command("report", tmp_path / "bad.ipynb", "--out", out)[0] == 1
    assert (listed(out), [path.name for path in out.iterdir()]) == (([], ["bad"]), ["index.html"])
    (tmp_path / "bad.ipynb").rename(tmp_path / "worse.ipynb")
    (tmp_path / "good.ipynb").rename(tmp_path / "bad.ipynb")
    second = [sys.executable, "-m", "kernelbook", "report", "bad.ipynb", "worse.ipynb", "--out", "out"]
    then = f"import subprocess; subprocess.run({second}, cwd={str(tmp_path)!r})"
    assert command("report", notebook, "--out", out, "-p", "then", then)[0] == 0
    assert listed(out) == (["bad", "toy"], ["worse"])
    assert len(list(out.iterdir())) == 7


@hypothesis.settings(max_examples=8)
@given(st.lists(st.text(), min_size=2, max_size=4))
def test_writers_at_the_same_time_lose_nothing_and_leave_no_lock(tmp_path_factory, errors):
    out = tmp_path_factory.mktemp("out")
    failures = {f"n{n}": pages.Failure(error, {"label": error}) for n, error in enumerate(errors)}
    with ThreadPoolExecutor(len(failures)) as pool:
        list(pool.map(partial(folder.add_failure, out), failures, failures.values()))
    assert pages.listed_failures((out / "index.html").read_text()) == failures
    assert [path.name for path in out.iterdir()] == ["index.html"]


def test_what_papermill_and_nbconvert_would_take(command, tmp_path, monkeypatch):
    temporary = tmp_path / ("long" * 30)
    temporary.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    monkeypatch.setenv("SECRET", "hunter2")
    parameters = "%precision 3\nimport os\nn = 4 * 1024\nm = n // 2\nkey = os.environ['SECRET']\nlimit = 1e999"
    pictures = '![a](attachment:my%20a.png) <img src="attachment:b.png"> ![c](attachment:lost.png)'
    cells = [
        new_code_cell(parameters, metadata={"tags": ["parameters"]}),
        new_markdown_cell(pictures, attachments={"my a.png": {"image/png": "AAAA"}, "b.png": {"image/gif": "BBBB"}}),
        new_code_cell("1 / 0", metadata={"tags": ["raises-exception"]}),
        new_code_cell("print('the sum is', n + m)"),
    ]
    nbformat.write(new_notebook(cells=cells), tmp_path / "mine.ipynb")
    out = tmp_path / "out"
    code, _, err = command("report", tmp_path / "mine.ipynb", "--out", out, "-p", "m", "4")
    assert code == 0, err
    page = (out / "mine.html").read_text()
    shown = ['src="data:image/png;base64,AAAA"', 'src="data:image/gif;base64,BBBB"', "missing picture: lost.png"]
    assert [text for text in [*shown, "ZeroDivisionError", "the sum is 4100"] if text not in page] == []
    recorded = json.loads((out / "mine.json").read_text())["parameters"]
    assert recorded == {"n": 4096, "m": 4, "key": "os.environ['SECRET']", "limit": "inf"}
    assert not any("hunter2" in path.read_text() for path in out.iterdir())
    sources = [cell.source for cell in nbformat.read(out / "mine.ipynb", 4).cells]
    assert sources[:1] + sources[2:] == [cell.source for cell in cells]


NUMBERS = st.sampled_from(["3", "1024", "0.5", "k", "2 ** 3", "2 ** -3", "int('7')"])
ARITHMETIC = st.recursive(
    NUMBERS,
    lambda parts: (
        st.builds("({}) {} ({})".format, parts, st.sampled_from("+-*"), parts)
        | st.builds("({}) {} ({})".format, parts, st.sampled_from(["/", "//", "%"]), NUMBERS)
    ),
    max_leaves=5,
)


@given(ARITHMETIC)
def test_a_value_gets_the_type_that_the_kernel_would_give_its_default(expression):
    value = read_parameters(f"k = 2\nn = {expression}")["n"].value("8")
    assert (value, type(value)) == (8, type(eval(expression, {"k": 2})))


@pytest.mark.parametrize(
    ("source", "text", "value"),
    [
        ("n = 'a' + name()", "007", "007"),
        ("n = f'{k}'", "1", "1"),
        ("n = [2**i for i in range(3)]", "[1]", [1]),
        ("n = k > 1", "no", False),
        ("n: float = size()", "2", 2.0),
        ("k, n = 1, 2 * 2", "2", 2),
        ("k = n = 1", "2", 2),
        *[("n = exit()", str(value), value) for value in (2, 2.5, True, [1], "a.txt", "nan")],
    ],
)
def test_other_expressions_are_typed_and_never_run(source, text, value):
    assert repr(read_parameters(source)["n"].value(text)) == repr(value)


@pytest.mark.parametrize(
    ("source", "cause"),
    [("n = 4 * 1024", "n must be a whole number, not 'many'"), ("k = 1\nn = = 2", "is not Python, in line 2")],
)
def test_a_bad_value_or_cell_is_refused_before_any_work(command, tmp_path, source, cause):
    cell = new_code_cell(source, metadata={"tags": ["parameters"]})
    nbformat.write(new_notebook(cells=[cell]), tmp_path / "mine.ipynb")
    code, _, err = command("report", tmp_path / "mine.ipynb", "--out", tmp_path / "out", "-p", "n", "many")
    assert (code, cause in err, (tmp_path / "out").exists()) == (2, True, False)


def test_a_report_that_is_run_again_keeps_and_lists_its_parameters(command, notebook, tmp_path):
    assert command("report", notebook, "--out", tmp_path / "a", "-p", "count", 8)[0] == 0
    assert command("report", tmp_path / "a" / "toy.ipynb", "--out", tmp_path / "b", "-p", "label", "new")[0] == 0
    record = json.loads((tmp_path / "b" / "toy.json").read_text())
    for values in (record["parameters"], record["modelled"]):
        assert (values["count"], values["label"]) == (8, "new")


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
@pytest.mark.xdist_group("warm kernel")
@pytest.mark.usefixtures("warm_kernel")
def test_bad_parameters_of_notebook_01(command, out, name, value, cause):
    code, _, err = command("report", "01", "--out", out, "-p", name, value)
    assert code == 2
    assert cause in err
    assert_only_the_index_changed(out, cause)


@pytest.mark.parametrize(("kind", "width", "tokens"), [("Q8_0", 64, 20), ("F16", 72, 1)])
@whole_notebook
@pytest.mark.usefixtures("warm_kernel")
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
    assert "Every matrix is costed as f32" in page
    assert "We know of no measurement of another model" in page
    assert not re.search(
        r'<i>|<u>|output_stderr"|src="http|<script|<link|\bnan\b', re.sub('"data:image[^"]*', "", page)
    )


@whole_notebook
@pytest.mark.usefixtures("warm_kernel")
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
    assert "The weights are taken as Q8_0" in page
    assert "speedup here is a prediction" in page
    assert not re.search(r'<i>|output_stderr"|src="http|<script|<link|\bnan\b', page)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("03_rdna_tallskinny", {"model": "llama-3.2-1b", "tokens": 5, "ubatch": 256}, "0 calls of a 5-token prompt"),
        ("04_aie_bd", {"device": "npu1", "rows": 1024, "k": 1024, "batches": 3, "columns": 2}, "stays unrolled"),
        (
            "05_hexagon_flash_attn",
            {"model": "qwen3.5-2b", "device": "s25+", "quant": "q8_0", "tokens": 33, "ubatch": 128},
            "with 33 tokens",
        ),
    ],
)
@whole_notebook
@pytest.mark.usefixtures("warm_kernel")
def test_the_other_notebooks_away_from_their_defaults(command, tmp_path, name, settings, expected):
    settings |= {"rounds": 1, "seed": 3}
    code, _, err = command("report", name, "--out", tmp_path, *(x for pair in settings.items() for x in ("-p", *pair)))
    assert code == 0, err
    page = " ".join(re.sub('"data:image[^"]*', "", (tmp_path / f"{name}.html").read_text()).split())
    assert expected in page
    assert json.loads((tmp_path / f"{name}.json").read_text())["parameters"].items() >= settings.items()
    assert not re.search(r'output_stderr"|src="http|<script|<link', page)


@whole_notebook
@pytest.mark.usefixtures("warm_kernel")
def test_notebook_10_doubts_a_claim_that_the_model_cannot_explain(command, tmp_path):
    rows = "| tg64 @ d512 | 200.0 ± 0.5 | 400.0 ± 0.5 |\n| pp512 | 9000.0 ± 9.0 | 9001.0 ± 9.0 |\n"
    settings = {
        "claim": f"| test | before t/s | after t/s |\n{rows}",
        "models": json.dumps({"": "llama-3.2-1b:Q8_0"}),
        "device": "rtx-3090",
        "model": "qwen3-4b",
        "quant": "Q4_K_M",
        "cards": json.dumps(["rx-7900-xtx"]),
    }
    code, _, err = command("report", "10", "--out", tmp_path, *(x for pair in settings.items() for x in ("-p", *pair)))
    assert code == 0, err
    modelled = json.loads((tmp_path / "10_review_a_pr.json").read_text())["modelled"]
    assert [row["verdict"] for row in modelled["claims"]] == ["above"]
    assert {row["card"] for row in modelled["worth"]} == {"rtx-3090", "rx-7900-xtx"}
    assert "The claim lies outside" in modelled["comment"]
    assert not re.search(r"plausible|spread|\bnan\b", modelled["comment"])


@whole_notebook
@pytest.mark.usefixtures("warm_kernel")
def test_plain_papermill_runs_notebook_06_from_any_folder_away_from_its_defaults(tmp_path):
    (tmp_path / "log.md").write_text("| test | t/s |\n| pp64 | 300.00 |\n| pp256 | 500.00 |\n| tg8 | 20.00 |\n")
    shutil.copy(Path(__file__).parent / "models" / "configs" / "qwen3-4b.json", tmp_path / "config.json")
    settings = {"model": ".", "device": "gfx1151", "quant": "Q8_0", "n_prompt": 96, "n_gen": 7, "depth": 300}
    settings |= {"ubatch": 32, "kv_type": "q8_0", "variant": "before", "log": "log.md", "seed": 2}
    papermill.execute_notebook(find("06"), tmp_path / "out.ipynb", settings, cwd=tmp_path, progress_bar=False)
    modelled = records.collect(nbformat.read(tmp_path / "out.ipynb", 4), {})["modelled"]
    device = kb.calibrate(tmp_path / "log.md", tmp_path, "gfx1151", "Q8_0", variant="before").device
    expected = kb.estimate(tmp_path, device, "Q8_0", 96, 7, 300, 32, None, "before", kv_type="q8_0")
    assert [rate["tokens_per_s"] for rate in modelled["rates"]] == pytest.approx([r.tokens_per_s for r in expected])
    stored = records.collect(nbformat.read(find("06"), 4), {})["modelled"]
    assert [row["test"] for row in modelled["example"]] != [row["test"] for row in stored["example"]]


def test_a_grid_of_notebook_07_with_a_failure_and_a_repeat(command, tmp_path):
    for name, rate in {"old.md": 40, "new.md": 50, "same.md": 50}.items():
        rows = f"| <i>llama | tg8 | {rate}.00 ± 1.00 |\n| <i>llama | pp64 | {9 * rate}.00 |\n"
        (tmp_path / name).write_text(f"| model | test | t/s |\n{rows}")
    grid = "notebooks: 07\nbefore: old.md\nafter:\n\t- new.md\n\t- same.md\n\t- gone.md\ndevice: s25+\n"
    grid += "model: llama-3.2-1b\n"
    (tmp_path / "grid.yaml").write_text(grid + "quant: Q4_0\nrepetitions: 3\nnoise: 1.5\n", encoding="utf-16")
    out = tmp_path / "out"
    code, _, err = command("report", "--grid", tmp_path / "grid.yaml", "--jobs", "2", "--out", out, "-p", "seed", "4")
    assert (code, "[3/3]" in err) == (2, True)
    first, second = (json.loads((out / f"07_compare_runs--{name}.json").read_text()) for name in ("new.md", "same.md"))
    assert first["modelled"] == second["modelled"]
    expected = kb.compare(
        tmp_path / "old.md", tmp_path / "new.md", "s25+", "llama-3.2-1b", quant="Q4_0", repetitions=3, noise=1.5
    )
    assert [row["low"] for row in first["measured"]["changes"]] == pytest.approx([change.low for change in expected])
    assert first["modelled"]["limits"][0]["roofline"] == pytest.approx(expected[0].roofline)
    assert (
        first["modelled"]["equal_runs"] != records.collect(nbformat.read(find("07"), 4), {})["modelled"]["equal_runs"]
    )
    index = (out / "index.html").read_text()
    assert (index.count("<img"), index.count("2 faster")) == (2, 2)
    assert re.search(r"Failed: 07_compare_runs--gone.md.*does not exist", index, re.DOTALL)
    assert "<i>" not in index + (out / "07_compare_runs--new.md.html").read_text()


def test_a_timing_cell_has_the_machine_to_itself(command, tmp_path):
    note = "import time\nstart = time.time(); time.sleep(0.3)\nopen(log, 'a').write(f'{start} {time.time()} %s\\n')"
    cells = [new_code_cell('log = ""\nn = 0', metadata={"tags": ["parameters"]})]
    cells += [new_code_cell(note % alone, metadata={"tags": ["timing"] * alone}) for alone in (0, 1, 0, 0, 1)]
    nbformat.write(new_notebook(cells=cells), tmp_path / "toy.ipynb")
    (tmp_path / "grid.yaml").write_text(f"notebooks: toy.ipynb\nn: [1, 2, 3]\nlog: {tmp_path / 'log'}\n")
    assert command("report", "--grid", tmp_path / "grid.yaml", "--jobs", "3", "--out", tmp_path / "out")[0] == 0
    spans = [[float(word) for word in line.split()] for line in (tmp_path / "log").read_text().splitlines()]
    overlaps = {a[2] + b[2] for a, b in combinations(spans, 2) if a[0] < b[1] and b[0] < a[1]}
    assert (len(spans), overlaps) == (15, {0})


@pytest.mark.parametrize("number", "123456789")
def test_the_bundled_notebooks_are_stored_with_their_outputs(number):
    """nbval passes a cell that was never run, whatever it prints."""
    assert all(cell.execution_count for cell in nbformat.read(find(number), 4).cells if cell.cell_type == "code")


def test_every_timing_of_the_bundled_notebooks_is_tagged():
    for number in "12345":
        cells = [
            cell for cell in nbformat.read(find(number), 4).cells if re.search(r"timed.* = \w+\.\w+\(", cell.source)
        ]
        assert {"timing" in cell.metadata.get("tags", []) for cell in cells} == {True}


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ("", "must have lines such as"),
        ("device: [a, b", "not valid YAML"),
        ("device: a\nDevice: b", "line 2: Device is given twice"),
        ("grid:\n  device: [a]", "line 1: a parameter takes one value"),
        ("devise: a", "Did you mean 'device'"),
        ("seed: [1, x]", "seed must be a whole number"),
        (f"seed: {list(range(40))}\ntokens: {list(range(40))}", "1,600 points"),
    ],
)
def test_bad_grids(command, tmp_path, grid, cause):
    (tmp_path / "grid.yaml").write_text(grid)
    code, _, err = command("report", "01", "--grid", tmp_path / "grid.yaml", "--out", tmp_path / "out")
    assert (code, cause in err, (tmp_path / "out").exists()) == (2, True, False)
