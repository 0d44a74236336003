"""Fitting and intervals, on a made-up device whose true figures are known."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from kernelbook.device.device import Device
from kernelbook.fit.fitting import fit
from kernelbook.fit.observations import Observation
from kernelbook.fit.scoring import straight_line
from kernelbook.sim.packing import pack
from kernelbook.sim.steps import Pipeline
from kernelbook.sim.workload import Workload, speedup, time_of


def device(bus=10.0, step=100.0, status="fitted", name="toy", **fields):
    figures = {
        "clock": {"value": 1.0, "unit": "GHz"},
        "bus": {"value": bus, "unit": "GB/s", "status": status, "range": (1.0, 100.0)},
        "step": {"value": step, "unit": "cycles", "status": status, "range": (10.0, 1000.0)},
    }
    return Device(name=name, design="toy", figures=figures, **fields)


def work(size, steps):
    """A transfer beside a computation, so that which of them matters depends on the figures."""
    pipeline = Pipeline()
    pipeline.add("load", "dma", {"bus": size})
    pipeline.add("compute", "core", {"step": steps})
    return Workload([(pack(pipeline, device().timed), 1)])


def observed(true):
    works = [work(size, 10) for size in (1e3, 1e4, 3e4, 3e5, 1e6, 3e6)]
    ops = [SimpleNamespace(packs=[w.calls[0][0]], whole_calls=1, faster=1) for w in works]
    return [Observation([ops[i]], true, w.seconds(true), roofline=0, configuration=i) for i, w in enumerate(works)]


def test_units_and_shares():
    assert work(1e9, 1).seconds(device()) == pytest.approx(0.1)
    assert work(1, 1e6).seconds(device()) == pytest.approx(0.1)
    assert work(1e9, 1).shares(device()) == {"bus": 1}


def test_fitting_finds_the_true_figures_whatever_the_file_held():
    fits = [fit([start], observed(device(40, 300))) for start in (device(), device(99, 11))]
    assert fits[0].devices == fits[1].devices
    assert fits[0].devices[0].figures["bus"].value == pytest.approx(40, rel=0.01)
    assert fits[0].devices[0].figures["step"].value == pytest.approx(300, rel=0.01)


def test_a_left_out_cell_has_no_say_in_its_own_prediction():
    seen = observed(device(40, 300))
    spoilt = [replace(seen[0], seconds=seen[0].seconds * 3), *seen[1:]]
    honest, misled = fit([device()], seen), fit([device()], spoilt)
    assert misled.left_out[0] == honest.left_out[0]
    assert misled.left_out[1] > 1.2 * honest.left_out[1]
    assert misled.devices[0].fit.errors["all"] > 0.3 > honest.devices[0].fit.errors["all"]


def test_figures_stay_in_their_ranges():
    seen = [replace(o, seconds=o.seconds / 1000) for o in observed(device())]
    figures = fit([device()], seen).devices[0].figures
    assert (figures["bus"].value, figures["step"].value) == pytest.approx((100, 10))


def test_the_interval_is_the_middle_80_percent_of_an_assumed_range():
    assert time_of(work(1e9, 1), device(status="assumed")) == pytest.approx((0.1, 10**-1.8, 10**-0.2), rel=0.02)


def test_the_interval_includes_the_models_own_error():
    exact = device(fit={"errors": {"all": 0.1, "decode": 0.3}}).with_values({"bus": 10, "step": 100})
    for kind, error in (("prefill", 0.1), ("decode", 0.3)):
        expected = 0.1 * np.exp(np.array([0, -1.2816, 1.2816]) * error)
        assert time_of(work(1e9, 1), exact, kind) == pytest.approx(expected, rel=0.01)


def test_a_speedup_is_free_of_the_doubt_that_both_sides_share():
    assert speedup(work(2e9, 1), work(1e9, 1), device(status="assumed")) == pytest.approx((2, 2, 2))
    doubtful = device(status="assumed", fit={"speedup_errors": {"all": 0.2}})
    assert speedup(work(1e9, 1), work(1e9, 1), doubtful) == pytest.approx((1, 1, 1))
    assert speedup(work(2e9, 1), work(1e9, 1), doubtful).low < 1.8


def test_a_shared_figure_carries_over_to_a_device_that_never_showed_it():
    computing, loading = observed(device(40, 300))[:2], observed(device(5, 300))[3:]
    seen = computing + [replace(one, device=device(name="other")) for one in loading]
    together, apart = (fit([device(), device(name="other")], seen, shared) for shared in (["step"], []))
    assert (together.unknowns, apart.unknowns) == (3, 4)
    assert [together.devices[1].figures[name].value for name in ("bus", "step")] == pytest.approx([5, 300], rel=0.01)
    assert apart.devices[1].figures["step"].value == pytest.approx(100)


def test_the_naive_line_leaves_each_row_out():
    cells = pd.DataFrame({"published": [3, 5, 7, 100.0], "configuration": [1, 2, 3, 4], "side": ""})
    assert straight_line(cells, cells["configuration"])[3] == pytest.approx(9)
