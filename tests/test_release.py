"""What worked in a release works now. Each folder of `stored` is one release."""

import json
import re
import runpy
from collections import defaultdict
from pathlib import Path

import interface
import pandas as pd
import pytest

import kernelbook as kb
from kernelbook import book, files

STORED = Path(__file__).parent / "stored"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def stored(pattern):
    paths = sorted(STORED.glob(f"*/{pattern}"))
    assert paths
    return [pytest.param(path, id=path.relative_to(STORED).as_posix()) for path in paths]


def lost(released, present):
    assert released
    return sorted(set(released) - present)


@pytest.mark.parametrize("path", stored("declared.json"))
def test_names_signatures_and_flags(path):
    assert lost(read(path), interface.declared_facts()) == []


def probes():
    """A call that several releases made is made once."""
    facts = defaultdict(list)
    for path in sorted(STORED.glob("*/results.json")):
        for call, own in read(path).items():
            facts[call] += own
    return facts.items()


@pytest.mark.parametrize(
    ("call", "facts"),
    [
        pytest.param(call, facts, id=call, marks=[pytest.mark.xdist_group("fits")] if "validate" in call else [])
        for call, facts in probes()
    ],
)
def test_attributes_columns_and_json_fields(call, facts, tmp_path):
    present = interface.call_facts(call.replace("{scratch}", tmp_path.as_posix()), interface.attributes_in(facts))
    assert lost(facts, present) == []


@pytest.mark.slow
@pytest.mark.xdist_group("fits")
@pytest.mark.parametrize("path", stored("notebooks/*.py"))
@pytest.mark.usefixtures("usual_compiler")  # they share their programs with the notebooks under nbval
def test_the_code_of_a_notebook_runs_and_gets_its_columns(path):
    facts = read(path.with_suffix(".json"))
    assert lost(facts, interface.notebook_facts(path, interface.attributes_in(facts))) == []


@pytest.mark.parametrize("path", stored("notebooks/*.json"))
def test_todays_notebook_still_reports_every_field(path):
    assert lost([fact for fact in read(path) if fact.startswith("report")], interface.report_facts(path.stem)) == []


def test_the_plots_take_the_tables_of_rates_that_they_took():
    tokens = pd.Index([1, 100], name="tokens")
    rates = pd.DataFrame({"flops": [2e9, 2e11], "bytes": 4e9, "before": [3, 200], "after": [6, 180]}, tokens)
    rates["speedup"] = rates["after"] / rates["before"]
    published = rates.join(rates.add_suffix("_left_out"))
    drawn = book.plots.roofline((1e13, 8e10), rates, published).figure.axes[0].lines
    assert [line.get_xydata().tolist() for line in drawn[-2:]] == [[[0.5, 6], [50, 400]], [[0.5, 12], [50, 360]]]
    ratios = book.plots.speedup(rates, published, of="mine").figure.axes[1]
    assert ratios.lines[0].get_xydata().tolist() == [[1, 2], [100, 0.9]]


@pytest.mark.slow
@pytest.mark.parametrize("path", stored("guide/*.py"))
def test_a_kernel_of_the_guide_passes_its_own_assertions(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    runpy.run_path(path.name, run_name="__main__")


@pytest.mark.parametrize("path", stored("calibrated/*.toml"))
def test_a_calibrated_device_gives_the_rates_that_it_was_calibrated_to(path, monkeypatch):
    monkeypatch.chdir(files.ROOT)
    case = read(path.with_suffix(".json"))
    for test, rate in case["tokens_per_s"].items():
        phase, tokens, depth = re.fullmatch(r"(pp|tg)(\d+)(?: @ d(\d+))?", test).groups("0")
        n_prompt, n_gen = (tokens, 0) if phase == "pp" else (0, tokens)
        (now,) = kb.estimate(case["model"], path, case["quant"], n_prompt, n_gen, depth, variant=case["variant"])
        assert now.tokens_per_s == pytest.approx(rate, rel=0.05), test


def renamed(w, activation, *, implementation="auto"): ...
def reordered(x, w, *, implementation="auto"): ...
def with_another_default(w, x, *, implementation="xla"): ...
def with_more_required(w, x, *, layout, implementation="auto"): ...
def with_more_allowed(w, x, layout=None, *, implementation="auto"): ...


@pytest.mark.parametrize(
    ("module", "name", "changed", "is_a_break"),
    [
        (kb, "__all__", kb.__all__[:-1], True),
        (book.plots, "__all__", book.plots.__all__[1:], True),
        (kb, "mul_mat", renamed, True),
        (kb, "mul_mat", reordered, True),
        (kb, "mul_mat", with_another_default, True),
        (kb, "mul_mat", with_more_required, True),
        (kb, "mul_mat", with_more_allowed, False),
    ],
)
def test_the_guard_sees_a_break_and_allows_an_addition(module, name, changed, is_a_break, monkeypatch):
    released = set(interface.name_facts())
    monkeypatch.setattr(module, name, changed)
    assert bool(lost(released, set(interface.name_facts()))) == is_a_break
