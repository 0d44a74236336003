"""The tools that hold the GPU model to published timings, on the two ladders that its fit leaves out."""

import ast
import csv
import importlib
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from gpu_kernels import halves
from pytest import approx

import kernelbook as kb
from kernelbook import design
from kernelbook.design import verify
from kernelbook.design.plan import seconds_of
from kernelbook.device.gpu import shipped_fit

ROOT = Path(__file__).parents[3]
ROWS = list(csv.DictReader((ROOT / "data/measurements/gpu-ladders.csv").read_text().splitlines()))


def tool(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "tools")
        return importlib.import_module(name)


gpu_timings = tool("gpu_timings")


def choices_of(row):
    return {name: value for name, value in row.items() if name not in ("time_us", "series", "source")}


def test_the_ladders_have_their_published_times_and_steps():
    rungs = {}  # the modelled and the published microseconds
    for row in ROWS:
        plan = gpu_timings.plan_of(choices_of(row))
        assert (plan.kernel, plan.check()) == ("gemm", [])
        rungs[row["series"], row["rung"]] = np.array([seconds_of(plan) * 1e6, float(row["time_us"])])
    assert np.median([abs(modelled / published - 1) for modelled, published in rungs.values()]) < 0.2

    steps = [row for row in ROWS if row["parent"] and row["tile_visible"] == "1"]
    gains = np.array([rungs[row["series"], row["parent"]] / rungs[row["series"], row["rung"]] for row in steps])
    main = gains[abs(np.log(gains[:, 1])) > np.log(1.2)]
    assert len(main) >= 7 and list(main[:, 0] > 1) == list(main[:, 1] > 1)


def test_plan_of_passes_on_how_a_row_was_timed():
    row = choices_of(ROWS[-1]) | {"tokens": "128", "rows": "128", "k": "64", "clock_mhz": "1500", "dram_gb_s": "500"}
    hot, cold, graph = (gpu_timings.plan_of(row | change) for change in ({}, {"cold": "1"}, {"graph": "1"}))
    assert hot.op == halves(128, 64, 128, result_type="f16") and hot.warp_tile == (64, 32)
    assert (hot.device.figures["clock"].base, hot.device.figures["dram_bandwidth"].base) == approx((1.5e9, 500e9))
    assert kb.explain(graph).seconds < kb.explain(hot).seconds < kb.explain(cold).seconds


def test_plan_of_uses_public_names_alone():
    nodes = list(ast.walk(ast.parse((ROOT / "tools/gpu_timings.py").read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name for name in modules if name.startswith("kernelbook")} == {"kernelbook"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("kernelbook"):
            assert node.module == "kernelbook.design" and {alias.name for alias in node.names} <= {*design.__all__}
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            assert getattr(node.value, "id", "") != "kb" or node.attr in kb.__all__


@pytest.mark.parametrize(
    "choices",
    [
        {"load": "sync", "stages": 1, "x_tile": "transposed"},
        {"load": "sync", "stages": 2, "w_tile": "direct"},
        {"load": "async", "stages": 3},
        {"load": "prefetch", "stages": 1},
        {"load": "prefetch", "stages": 2},
    ],
    ids=lambda choices: "{load}-{stages}".format_map(choices),
)
def test_the_gemm_verifies_in_each_way_to_load(choices):
    trials = verify(gpu_timings.Gemm, "rtx-4090", [halves(70, 100, 40)], orders=1, tile_rows=64, **choices)
    assert trials.failures == [] and len(trials) == 1


def test_the_gemm_runs_on_a_device_without_warps():
    plan = kb.plan(halves(70, 100, 40), "npu2", gpu_timings.Gemm, tile_tokens=32, tile_rows=32)
    assert (plan.kernel, plan.check()) == ("gemm", [])


def test_the_fit_recovers_the_constants_that_made_its_rows():
    """Each row has the time that `kb.explain` gives it, and the fit starts far from the constants behind that."""
    gpu_fit, shipped = tool("gpu_fit"), shipped_fit().constants
    base = ROWS[-3] | {"gpu": "h100-sxm", "clock_mhz": "", "tokens": "2048", "rows": "2048", "rung": ""}
    changes = [
        {"k": str(8 * depth), "tile_k": str(depth), "x_vector": width, "w_vector": width, "w_type": type}
        for depth in (32, 128)
        for type in ("f16", "int8")
        for width in ("2", "16")
    ]
    rows = [base | change for change in changes]
    table = pd.DataFrame([row | {"time_us": kb.explain(gpu_timings.plan_of(row)).seconds * 1e6} for row in rows])
    truth = np.log(shipped)
    moved = shipped._replace(address_slots=3 * shipped.address_slots, convert_slots=shipped.convert_slots / 3)
    with jax.enable_x64(True), pytest.MonkeyPatch.context() as patch:
        problem = gpu_fit.Problem(table, [gpu_fit.traced(row) for row in rows])
        assert problem.predicted(truth)[0] == approx(problem.measured, abs=0.01)
        assert abs(problem.predicted(np.log(moved))[0] - problem.measured).max() > 0.1
        patch.setattr(gpu_fit, "GUESS", moved)
        found = problem.solved(np.ones(len(rows), bool), np.log(moved))
        assert problem.predicted(found)[0] == approx(problem.measured, abs=0.02)
    found = type(shipped)(*np.exp(found))
    assert (found.address_slots, found.convert_slots) == approx((shipped.address_slots, shipped.convert_slots), rel=0.3)
