import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import nbformat
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbformat.v4 import new_code_cell, new_notebook, new_output
from playwright.sync_api import expect, sync_playwright

import kernelbook as kb
from kernelbook import files
from kernelbook.book import explore, plots
from kernelbook.errors import InputError
from kernelbook.reports import lab


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_notebook(path, source=None):
    notebook = nbformat.read(path, 4)
    next(cell for cell in notebook.cells if cell.get("outputs")).outputs = []
    notebook.cells += [new_code_cell(source)] if source else []
    nbformat.write(notebook, path)


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A copy of what is bundled, to change as a later release would."""
    for name in ("notebooks", "docs"):
        shutil.copytree(files.ROOT / name, tmp_path / "release" / name)
    monkeypatch.setattr(files, "ROOT", tmp_path / "release")
    return files.ROOT


def test_a_current_copy_is_left_alone_however_it_was_edited(tmp_path):
    assert lab.copy_out(tmp_path) == {}
    first, second, *others = sorted(tmp_path.glob("*.ipynb"))
    assert len(others) == 8
    edit_notebook(first, "mine")
    shutil.copy(files.ROOT / "notebooks" / second.name, second)
    (tmp_path / "docs" / "ops.md").write_text("mine")
    before = contents(tmp_path)
    (tmp_path / "docs" / "api.md").unlink()
    assert (lab.copy_out(tmp_path), contents(tmp_path)) == ({}, before)
    with pytest.raises(InputError, match="cannot copy"):
        lab.copy_out(first)
    assert lab.copy_out(files.ROOT / "notebooks") == {}


def test_each_release_that_changes_a_notebook_or_the_docs_adds_one_copy(tmp_path, release):
    book = tmp_path / "book"
    lab.copy_out(book)
    edit_notebook(book / "01_et_gemv.ipynb", "mine")
    edit_notebook(release / "notebooks" / "03_rdna_tallskinny.ipynb")  # only its outputs
    for old, new in (("", "_v2"), ("_v2", "_v3")):
        before = contents(book)
        edit_notebook(release / "notebooks" / "01_et_gemv.ipynb", "theirs")
        (release / "docs" / "api.md").write_text(f"# Edition {new}")
        offers = {book / name.format(old): book / name.format(new) for name in ("01_et_gemv{}.ipynb", "docs{}")}
        assert lab.copy_out(book) == offers
        after = contents(book)
        assert before.items() < after.items()
        assert (lab.copy_out(book), contents(book)) == (offers, after)
        (book / f"01_et_gemv{old}.ipynb").unlink()
        shutil.rmtree(book / f"docs{old}")
        assert lab.copy_out(book) == {}
        assert len(list(book.iterdir())) == 11


def test_the_command_names_the_new_copy_of_one_that_states_no_edition(command, tmp_path, monkeypatch):
    monkeypatch.setattr(lab, "open_lab", lambda *_: 0)
    nbformat.write(new_notebook(cells=[new_code_cell("from kernelbook.book import et")]), tmp_path / "04_aie_bd.ipynb")
    code, _, err = command("lab", tmp_path)
    assert (code, len(err.splitlines())) == (0, 1)
    assert re.search(r"04_aie_bd.ipynb is not from this release.* use 04_aie_bd_v2.ipynb", err)


@pytest.mark.parametrize("has_old_copies", [False, True])
def test_every_link_in_the_copies_leads_to_a_current_file_and_heading(tmp_path, has_old_copies):
    old = [tmp_path / path.name for path in files.bundled("notebooks", ".ipynb").values()] + [tmp_path / "docs"]
    for path in old * has_old_copies:
        path.touch()
    lab.copy_out(tmp_path)
    kinds = set()
    for path, content in contents(tmp_path).items():
        text = re.sub(r"(?ms)^```.*?^```", "", content.decode())
        for name, anchor in re.findall(r"\]\((?=[^)])([\w./-]+\.[a-z]+)?(?:#((?:[^()]|\(.*?\))*))?\)", text):
            target = path.parent / name if name else path
            assert target.stat().st_size, (path.name, name)
            kinds.add((path.suffix, target.suffix))
            if anchor and target.suffix == ".md":
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().replace("`", ""))
                assert anchor in [heading.replace(" ", "-") for heading in headings], (path.name, name)
    assert kinds >= {(".md", ".ipynb"), (".md", ".md"), (".md", ".py"), (".ipynb", ".md"), (".ipynb", ".ipynb")}


FAKE_LAB = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
print("ready", flush=True)
exec(sys.argv[-1])
"""


@pytest.fixture
def start_lab(tmp_path):
    """`kernelbook lab`, with a stand-in for JupyterLab that exits 7 on SIGTERM. Gives the process, once that is up."""
    (tmp_path / "jupyterlab.py").write_text(FAKE_LAB)

    def start(then, stdin=subprocess.DEVNULL):
        command = [sys.executable, "-m", "kernelbook", "lab", "book", then]
        process = subprocess.Popen(command, cwd=tmp_path, stdin=stdin, stdout=subprocess.PIPE, text=True)
        with process.stdout:
            assert process.stdout.readline() == "ready\n"
        return process

    return start


@pytest.mark.parametrize(("then", "code"), [("pass", 0), ("sys.exit(3)", 3), ("signal.raise_signal(9)", 137)])
def test_lab_exits_as_jupyterlab_does(start_lab, then, code):
    assert start_lab(then).wait(60) == code


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_jupyterlab_shut_down(start_lab, how):
    process = start_lab("time.sleep(60)")
    process.send_signal(how)
    assert process.wait(60) == 7


def test_in_a_terminal_ctrl_c_is_left_to_jupyterlab(start_lab):
    keyboard, terminal = os.openpty()
    process = start_lab("input(); time.sleep(0.2)", terminal)
    process.send_signal(signal.SIGINT)
    os.write(keyboard, b"n\n")
    assert process.wait(60) == 0
    os.close(keyboard)
    os.close(terminal)


def test_an_explorer_redraws_and_shows_an_error_in_place_of_its_picture(monkeypatch):
    shown = []
    monkeypatch.setattr("kernelbook.book.explorer.display", lambda *things, **_: shown.extend(things))

    def draw(tokens=9):
        assert tokens != 1, "a <fault>"
        return plots.explained({"op": kb.explain(kb.plan(f"MUL_MAT(m=32,n={tokens},k=2048)", "gfx1151"))})

    explore(draw, tokens=[0, 1, 512])
    slider, picture = shown[1].children
    first, slider.value = picture.value, 512
    assert picture.value.startswith("<img")
    assert not picture.value.startswith(first)
    for slider.value, error in [(0, "at least 1"), (1, "AssertionError: a &lt;fault&gt;")]:
        assert (error in picture.value, "<img" in picture.value) == (True, False)


@pytest.fixture
def server(tmp_path):
    """`kernelbook lab` in an environment that is not activated. Gives its address, and its token."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    folders = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    options = [
        "--no-browser",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
    ]
    options.append("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate")
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-m", "kernelbook", "lab", tmp_path / "book", *options]
        process = subprocess.Popen(
            command, env=os.environ | folders | {"PATH": os.defpath}, stderr=log, stdin=subprocess.DEVNULL
        )
    try:
        for _ in range(600):
            if token := re.search(r"token=(\w{20,})", (tmp_path / "log").read_text()):
                break
            assert process.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}", token[1]
    finally:
        process.terminate()
        process.wait(60)


@pytest.fixture
def page():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "install Chromium, or give its path in CHROMIUM"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": 1300, "height": 1000})
        browser.close()


def open_in_lab(page, server, name):
    address, token = server
    page.set_default_timeout(120_000)
    expect.set_options(timeout=60_000)
    page.goto(f"{address}/lab/tree/{name}?reset&token={token}")
    if name.endswith(".ipynb"):
        page.get_by_text("| Idle").wait_for()


def choose_from_menu(page, menu, item):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    page.locator(".lm-Menu").get_by_text(item, exact=True).click()


@pytest.mark.browser
def test_in_jupyterlab_an_explorer_has_sliders_or_else_its_still_picture(server, page, tmp_path):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server[0]}/api/contents")
    open_in_lab(page, server, "07_compare_runs.ipynb")
    choose_from_menu(page, "Run", "Run All Cells")
    cell = page.locator(".jp-Cell:has(.kernelbook-choice)").last
    image, still = cell.locator(".kernelbook-sliders img"), cell.locator(".jp-RenderedImage img")
    first = image.get_attribute("src")
    cell.locator(".noUi-handle").first.press("End")
    expect(cell.get_by_text("Drawn in")).to_be_visible()
    expect(cell.locator(".widget-readout").first).to_have_text("10.0")
    assert image.get_attribute("src") != first
    assert (still.count(), still.is_visible()) == (1, False)
    assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0

    with page.expect_response(lambda response: response.request.method == "PUT" and "/contents/" in response.url):
        choose_from_menu(page, "File", "Save Notebook")
    shutil.copy(tmp_path / "book" / "07_compare_runs.ipynb", tmp_path / "book" / "saved.ipynb")
    open_in_lab(page, server, "saved.ipynb")  # so with a new kernel
    error = cell.get_by_text("model not found")
    error.wait_for(state="attached")
    assert (error.is_visible(), still.is_visible()) == (False, True)


@pytest.mark.browser
def test_in_jupyterlab_nothing_below_an_error_passes_for_current(server, page, tmp_path):
    stored = [new_output("display_data", {"text/markdown": "A stored finding"})]
    cells = [
        new_code_cell("from kernelbook.book import say\n1 / 0", metadata={"tags": ["raises-exception"]}),
        new_code_cell("from kernelbook.errors import require_count\nrequire_count('n', int(open('n').read()))"),
        new_code_cell("say('A new finding')", outputs=stored),
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(new_notebook(cells=cells, metadata=kernel), tmp_path / "book" / "toy.ipynb")
    (tmp_path / "book" / "n").write_text("0")
    open_in_lab(page, server, "toy.ipynb")
    finding = page.locator(".jp-OutputArea-child", has_text="finding")
    for error in ("ZeroDivisionError", "InputError: n must"):
        expect(finding).to_have_css("opacity", "1")
        choose_from_menu(page, "Run", "Run Selected Cell")
        page.get_by_text(error).first.wait_for()
        page.get_by_text("| Idle").wait_for()
    expect(finding).to_have_css("opacity", "0.25")

    time.sleep(1)  # as a user takes to mend it
    (tmp_path / "book" / "n").write_text("1")
    choose_from_menu(page, "Run", "Run All Cells")
    expect(finding).to_contain_text("A new finding")
    expect(finding).to_have_css("opacity", "1")


def test_the_rest_of_a_failed_run_does_nothing_though_it_comes_late():
    manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    manager.start_kernel()
    client = manager.blocking_client()

    def is_run(code, **metadata):
        request = client.session.msg("execute_request", {"code": f"{code}; 1 / 0", "silent": False}, metadata=metadata)
        client.shell_channel.send(request)
        reply = client.get_shell_msg(timeout=60)
        time.sleep(0.1)
        return reply["content"]["status"] == "error"

    try:
        client.start_channels()
        client.wait_for_ready(60)
        assert is_run("import kernelbook.book")  # as papermill asks
        assert [is_run("pass", cellId=cell) for cell in "abcdefgh"] == [True] + [False] * 7
        time.sleep(0.6)
        assert is_run("pass", cellId="a")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.browser
def test_a_report_displays_fully_with_no_network(command, tmp_path, page):
    assert command("report", "07", "--out", tmp_path)[0] == 0
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.context.set_offline(True)
    for name in ("index.html", "07_compare_runs.html"):
        page.goto((tmp_path / name).as_uri())
        assert min(page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")) > 500
    assert [url for url in asked if not url.startswith("data:") and not url.endswith(".html")] == []
    assert page.locator("math mfrac").first.bounding_box()["height"] > 25
    page.set_viewport_size({"width": 390, "height": 800})
    page.get_by_role("link", name="Contents").click()
    page.locator("#contents").get_by_text("Two ways to fool yourself").click()
    assert 0 < page.locator("#two-ways-to-fool-yourself").bounding_box()["y"] < 100
    picture = page.locator(".figure img").first
    assert picture.bounding_box()["width"] < 390
    picture.click()
    assert picture.bounding_box()["width"] > 800
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert "\\frac" not in page.inner_text("body")
