"""The Hexagon cost model against the pull request's whole-model rates, and a few published op timings."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any

import pandas as pd

from kernelbook.catalogue import load_device
from kernelbook.design.plan import VARIANTS
from kernelbook.device.builds import OF_THE_PULL_REQUESTS, in_build
from kernelbook.device.device import Device
from kernelbook.device.device_files import base_figures
from kernelbook.device.roofline import Roofline
from kernelbook.fit import fitting
from kernelbook.fit.validation.scoring import KINDS, Validation, best_rule, measurements, scaled_roofline
from kernelbook.models.layers.block import row_wise
from kernelbook.models.model import Model
from kernelbook.models.options import Options
from kernelbook.models.passes import ops_of
from kernelbook.models.pricing import price, workload
from kernelbook.models.setup import Setup, covers
from kernelbook.models.sources import load_model
from kernelbook.shapes import Op
from kernelbook.sim.workload import Workload
from kernelbook.spelling import parse_op

FAMILY = "hexagon"
DEVICES = ("ventuno-q", "s24u", "s25+", "s26+", "x2-elite", "8gen2")
UBATCH = 1024  # the pull request does not say; this takes each prompt in one pass
PAIR = ["device", "model"]
# The profile's small ops are means over 34 passes of one token and one of 35.
_PROFILED = {1: 34 / 35, 35: 1 / 35}
_SMALL_OPS: dict[str, Callable[[int], Op]] = {
    "RMS_NORM": lambda tokens: row_wise(tokens, 2048, 1, False),
    "SWIGLU": lambda tokens: row_wise(tokens, 8192, 2, True),
}


def setup_of(model: Model, device: Device) -> Setup:
    return Setup(model, in_build(device, OF_THE_PULL_REQUESTS), options=Options(UBATCH))


def _calls(row: Mapping[Hashable, Any]) -> Counter[Op]:
    setup = setup_of(load_model(row["model"]), load_device(row["device"]))
    n_prompt, n_gen = (row["tokens"], 0) if row["test"] == "pp" else (0, row["tokens"])
    return ops_of(setup.nodes(n_prompt, n_gen, int(row["depth"])))


def _profiled(name: str) -> dict[Op, float]:
    """The calls that one line of the published profile stands for."""
    if name in _SMALL_OPS:
        return {_SMALL_OPS[name](tokens): share for tokens, share in _PROFILED.items()}
    return {parse_op(name): 1}


@cache
def cells() -> pd.DataFrame:
    """Every fitted row, with its ops (`calls`) and its `published` seconds."""
    rates = measurements(FAMILY).query("use == 'fit'").astype({"tokens": int})
    rates["calls"] = [_calls(row) for row in rates.to_dict("records")]
    rates["published"] = rates["tokens"] / rates["tokens_per_s"]
    ops = measurements(f"{FAMILY}-ops").query("use == 'fit'").rename(columns={"op": "model"})
    ops = ops.assign(test="op", calls=ops["model"].map(_profiled), published=ops["us"] / 1e6)
    return pd.concat([rates, ops], ignore_index=True)


def _workload(calls: dict[Op, float], device: Device, variant: str) -> Workload:
    """A build that may be on either side of the pull request counts as half of each."""
    sides = [variant] if variant in VARIANTS else VARIANTS
    halves = {op: count / len(sides) for op, count in calls.items()}
    return workload(one for side in sides for one in price(halves, device, variant=side))


def observations(devices: list[Device]) -> list[fitting.Observation]:
    """All the rows of a device and model are left out together: both phases, before and after."""
    found = []
    for row in cells().to_dict("records"):
        number = DEVICES.index(row["device"])
        kind = KINDS.get(row["test"], "op")
        observation = fitting.Observation(
            _workload(row["calls"], devices[number], row["variant"]),
            row["published"],
            configuration=(row["device"], row["model"]),
            kind=kind,
            device=number,
            covers=frozenset() if kind == "op" else covers(load_model(row["model"]), kind),
            side=row["variant"],
        )
        found.append(observation)
    return found


def rooflines() -> list[float]:
    return [
        Roofline.of(load_device(device)).total_seconds(calls)
        for device, calls in zip(cells()["device"], cells()["calls"], strict=True)
    ]


def _with_naive(after: pd.DataFrame) -> pd.DataFrame:
    """The best of three rules that know nothing of the kernels. Each treats prefill and decode apart."""
    rules = {}
    for by in (["test"], ["model"], PAIR):
        phases = [scaled_roofline(phase, by, PAIR) for _, phase in after.groupby("test")]
        rules[f"the roofline times a factor for each {' and '.join(by)}"] = pd.concat(phases)
    best = best_rule(after["published"], rules)
    return after.assign(study="hexagon-vtcm", naive=rules[best], naive_rule=best)


def _speedups(rates: pd.DataFrame) -> pd.DataFrame:
    before, after = (rates[rates["variant"] == side].set_index([*PAIR, "test"]) for side in VARIANTS)
    times = ["published", "left_out", "roofline"]
    speedups = (before[times] / after[times].loc[before.index]).reset_index()
    return speedups.assign(study="hexagon-vtcm-speedup", naive=1.0, naive_rule="no change")


@cache
def validate() -> Validation:
    """One fit of all the devices is scored three ways: on the rates after the change, the speedups, and the ops."""
    devices = [load_device(name) for name in DEVICES]
    fitted = fitting.fit(devices, observations(devices), shared=base_figures(FAMILY))
    table = cells().assign(left_out=fitted.left_out, inside=fitted.inside, roofline=rooflines())
    rates = table[table["test"] != "op"]
    after = rates[rates["variant"] == "after"]
    ops = table[table["test"] == "op"]
    ops = ops.assign(
        study="hexagon-ops", naive=scaled_roofline(ops, ["test"], PAIR), naive_rule="the roofline times a factor"
    )
    scored = pd.concat([_with_naive(after), _speedups(rates), ops], ignore_index=True)
    return Validation(fitted.devices, fitted.unknowns, scored)
