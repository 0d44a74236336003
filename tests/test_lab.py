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

import pytest

import kernelbook as kb
from kernelbook import files
from kernelbook.book import explore, plots
from kernelbook.errors import InputError
from kernelbook.reports import lab


def test_copying_out_never_replaces_an_edit(tmp_path):
    assert lab.copy_out(tmp_path) == []
    assert len(list(tmp_path.glob("*.ipynb"))) == 10
    edited, removed = tmp_path / "01_et_gemv.ipynb", tmp_path / "docs" / "api.md"
    edited.write_text("mine")
    removed.unlink()
    assert (lab.copy_out(tmp_path), edited.read_text(), removed.exists()) == ([edited], "mine", True)
    with pytest.raises(InputError, match="cannot copy"):
        lab.copy_out(edited)
    assert lab.copy_out(files.ROOT / "notebooks") == []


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


def test_an_explorer_redraws_and_names_a_refused_value(monkeypatch):
    shown = []
    monkeypatch.setattr("kernelbook.book.explorer.display", lambda *things: shown.extend(things))

    def draw(tokens=9):
        return plots.explained({"op": kb.explain(kb.plan(f"MUL_MAT(m=32,n={tokens},k=2048)", "gfx1151"))})

    explore(draw, tokens=[0, 512])
    (explorer,) = shown
    slider, status, image = explorer.children
    first, slider.value = bytes(image.value), 512
    assert bytes(image.value) != first
    slider.value = 0
    assert ("at least 1" in status.value, image.layout.visibility) == (True, "hidden")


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
    from playwright.sync_api import sync_playwright

    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "install Chromium, or give its path in CHROMIUM"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": 1300, "height": 1000})
        browser.close()


@pytest.mark.browser
def test_in_jupyterlab_a_slider_changes_the_figure(server, page):
    from playwright.sync_api import expect

    address, token = server
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/api/contents")
    page.set_default_timeout(180_000)
    page.goto(f"{address}/lab/tree/07_compare_runs.ipynb?token={token}")
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
    slider, image = page.locator(".widget-slider .noUi-handle").first, page.locator("img.widget-image")
    slider.wait_for()
    image.wait_for()
    first = image.screenshot()
    slider.press("End")
    expect(page.get_by_text("Drawn in")).to_be_visible(timeout=60_000)
    expect(page.locator(".widget-readout").first).to_have_text("10.0")
    assert image.screenshot() != first
    assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0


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
