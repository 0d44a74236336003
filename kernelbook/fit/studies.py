"""Each pull request's published table as observations, with the naive rules that its cost model must beat."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.catalogue import load_device, plan
from kernelbook.chips.aie.transfers import BF16
from kernelbook.chips.rdna.tall_skinny import ROWS, K
from kernelbook.design.graph import small
from kernelbook.design.plan import VARIANTS
from kernelbook.device.backends import in_build
from kernelbook.device.builds import OF_THE_PULL_REQUESTS
from kernelbook.device.device import Device
from kernelbook.device.device_files import base_figures
from kernelbook.fit import scoring
from kernelbook.fit.fitting import Fitted, fit, joined
from kernelbook.fit.observations import Observation, of_ops, of_rate
from kernelbook.fit.scoring import Validation, cells_of, measurements, study
from kernelbook.models.options import Options
from kernelbook.models.passes import micro_batches, ops_of
from kernelbook.models.pricing import Priced, price
from kernelbook.models.rates import PHASES
from kernelbook.models.setup import Setup, covers
from kernelbook.models.sources import load_model
from kernelbook.shapes import AnyOp, MulMat
from kernelbook.sim.workload import time_of
from kernelbook.spelling import parse_op

UBATCH = 512  # llama-bench's default, where a pull request mentions no other
_Row = Mapping[Hashable, Any]


def _setup(row: _Row, device: Device, quant: str | None, ubatch: int = UBATCH, design: str | None = None) -> Setup:
    model = load_model(row["model"], quant)
    return Setup(model, in_build(device, OF_THE_PULL_REQUESTS), design, row.get("variant", "after"), Options(ubatch))


def _counts(row: _Row) -> tuple[int, int, int]:
    tokens, depth = int(row["tokens"]), int(row["depth"])
    return (tokens, 0, depth) if row["test"] == "pp" else (0, tokens, depth)


def _of_a_side(row: _Row, setup: Setup, counts: tuple[int, int, int], configuration: Hashable) -> Observation:
    """A pull request's rate, before or after its change. The small ops count in its roofline too."""
    ops = price(ops_of(setup.nodes(*counts)), setup.device, setup.design, setup.variant)
    seconds = setup.tokens(*counts[:2]) / row["tokens_per_s"]
    phase = PHASES[row["test"]]
    whole = of_ops(ops, setup.device, seconds, configuration=configuration, side=setup.variant, about=row)
    return replace(whole, kind=phase, covers=covers(setup.model, phase))


def _of_another_model(row: _Row, setup: Setup, prefix: str, configuration: Hashable) -> Observation:
    """A rate that is not the pull request's own. Its errors are kept apart, under `prefix` and its phase."""
    phase = PHASES[row["test"]]
    observation = of_rate(setup, phase, _counts(row), row["tokens_per_s"], configuration=configuration, about=row)
    return replace(observation, kind=f"{prefix} {phase}")


def _against_a_factor_by_phase(name: str, cells: pd.DataFrame) -> pd.DataFrame:
    return study(name, cells, {"the roofline times a factor for each phase": scoring.scaled_roofline(cells, ["test"])})


ET_DECODE_DEPTH = 32
ET_FITTED = (
    "panel_transpose",
    "tile_bandwidth",
    "reread_bandwidth",
    "row_bandwidth",
    "small_op_bandwidth",
    "attention_rate",
)


def et_observations(device: Device) -> list[Observation]:
    """Before and after are left out together, so that a left-out speedup has seen neither of its ends.

    Decode's runs differ only in length, so their median is taken, as a prompt of one token.
    """
    rows = measurements("et-soc-1").query("use == 'fit'")
    rows = rows.assign(tokens=rows["tokens"].where(rows["test"] == "pp", 1))
    medians = rows.groupby(["model", "test", "tokens", "variant"], sort=False)["tokens_per_s"].median()
    observations = []
    for row in medians.reset_index().to_dict("records"):
        counts = row["tokens"], 0, ET_DECODE_DEPTH if row["test"] == "tg" else 0
        observations.append(_of_a_side(row, _setup(row, device, None), counts, configuration=counts))
    return observations


@cache
def et() -> Validation:
    """Llama-3.2-1B in f32. Decode has one measurement a side, so its rule is no change."""
    device = load_device("et-soc-1")
    fitted = fit([device], et_observations(device), only=ET_FITTED)
    cells = cells_of(fitted)
    prefill, decode = cells.query("test == 'pp'"), cells.query("test == 'tg'")
    batches = [len(micro_batches(tokens, UBATCH)) for tokens in prefill["tokens"]]
    lines = {
        "a straight line in tokens": scoring.straight_line(prefill, prefill["tokens"]),
        "a straight line in tokens and micro-batches": scoring.straight_line(prefill, prefill["tokens"], batches),
    }
    studies = [study("et", prefill, lines), study("et-decode", decode, {"no change": scoring.other_side(decode)})]
    return Validation(fitted.devices, fitted.unknowns, pd.concat(studies))


@cache
def et_fallback() -> Validation:
    """There is one model, so a weight type and length is left out at a time. The kernels' own fit is kept."""
    (device,) = et().devices
    observations = []
    for row in measurements("et-soc-1").query("use == 'fallback'").to_dict("records"):
        setup = _setup(row | {"variant": "after"}, device, row["weight_type"])
        observations.append(_of_another_model(row, setup, "fallback", (row["weight_type"], row["tokens"])))
    fitted = fit([device], observations, only=["fallback_rate", "float_rate", "unpack_bandwidth"])
    with_both_fits = [one.model_copy(update={"fit": joined(device.fit, one.fit)}) for one in fitted.devices]
    return Validation(with_both_fits, fitted.unknowns, _against_a_factor_by_phase("et-fallback", cells_of(fitted)))


HEXAGONS = ("ventuno-q", "s24u", "s25+", "s26+", "x2-elite", "8gen2")
HEXAGON_UBATCH = 1024  # the pull request does not say; this takes each prompt in one pass
# The profile's small ops are means over 34 passes of one token and one of 35.
_PROFILED = {1: 34 / 35, 35: 1 / 35}
_SMALL_OPS: dict[str, Callable[[int], AnyOp]] = {
    "RMS_NORM": lambda tokens: small("rms_norm", tokens, 2048).op,
    "SWIGLU": lambda tokens: small("glu", tokens, 8192).op,
}


def _profiled(name: str, device: Device, variant: str) -> list[Priced]:
    """One line of a published profile. A build that may be on either side of the change counts as half of each."""
    if name in _SMALL_OPS:
        calls = {_SMALL_OPS[name](tokens): share for tokens, share in _PROFILED.items()}
    else:
        calls = {parse_op(name): 1}
    sides = [variant] if variant in VARIANTS else VARIANTS
    halves = {op: count / len(sides) for op, count in calls.items()}
    return [one for side in sides for one in price(halves, device, variant=side)]


@cache
def hexagon_observations() -> list[Observation]:
    """All the rates of a device and model are left out together: both phases, before and after."""
    observations = []
    for row in measurements("hexagon").query("use == 'fit'").to_dict("records"):
        setup = _setup(row, load_device(row["device"]), None, HEXAGON_UBATCH)
        observations.append(_of_a_side(row, setup, _counts(row), configuration=(row["device"], row["model"])))
    for row in measurements("hexagon-ops").query("use == 'fit'").assign(test="op").to_dict("records"):
        device = load_device(row["device"])
        ops = _profiled(row["op"], device, row["variant"])
        observations.append(of_ops(ops, device, row["us"] / 1e6, configuration=(row["device"], row["op"]), about=row))
    return observations


def fit_hexagons(observations: list[Observation]) -> Fitted:
    return fit([load_device(name) for name in HEXAGONS], observations, shared=base_figures("hexagon"))


@cache
def hexagon() -> Validation:
    """One fit of all the devices is scored three ways: on the rates after the change, the speedups, and the ops."""
    fitted = fit_hexagons(hexagon_observations())
    cells = cells_of(fitted)
    before, after = (cells[cells["side"] == side] for side in VARIANTS)
    factors = {
        f"the roofline times a factor for each {' and '.join(by)}": scoring.scaled_roofline(after, by)
        for by in (["test"], ["model"], ["device", "model"])
    }
    old, new = (
        side.set_index(["device", "model", "test"])[["published", "left_out", "roofline"]] for side in (before, after)
    )
    ops = cells.query("test == 'op'")
    studies = [
        study("hexagon-vtcm", after, factors),
        study("hexagon-vtcm-speedup", (old / new.loc[old.index]).reset_index(), {"no change": 1.0}),
        study("hexagon-ops", ops, {"the roofline times a factor": scoring.scaled_roofline(ops, ["test"])}),
    ]
    return Validation(fitted.devices, fitted.unknowns, pd.concat(studies, ignore_index=True), before)


@cache
def hexagons_by_model() -> Fitted:
    """A model is left out on every device at once."""
    return fit_hexagons([replace(one, configuration=one.about.get("model", "ops")) for one in hexagon_observations()])


def _with_unseen_errors(device: Device, unseen: pd.Series) -> Device:
    """A user's model is unseen too, so these errors, by phase, set its intervals wherever they are the larger."""
    errors = dict(device.fit.errors)
    for phase, error in unseen.items():
        larger = max(error, errors[phase])
        errors[f"unseen {phase}"] = float(f"{larger:.4g}")
    return device.model_copy(update={"fit": device.fit.model_copy(update={"errors": errors})})


@cache
def hexagon_models() -> Validation:
    """The pull request's rates after the change, each predicted by a fit that has not seen its model."""
    cells = cells_of(hexagons_by_model()).query("side == 'after'")
    squares = np.log(cells["left_out"] / cells["published"]) ** 2
    unseen = squares.groupby(cells["test"].map(PHASES)).mean() ** 0.5
    shipped = [_with_unseen_errors(device, unseen) for device in hexagon().devices]
    return Validation(shipped, hexagon().unknowns, _against_a_factor_by_phase("hexagon-models", cells))


@cache
def hexagon_lfm2() -> Validation:
    """No fit uses these rates, though the Hexagon fit does use timings of this model's ops."""
    devices = {device.name: device for device in hexagon_models().devices}
    rows = []
    for row in measurements("hexagon-lfm2").to_dict("records"):
        device = devices[row["device"]]
        one = _of_another_model(row, _setup(row, device, row["quant"], HEXAGON_UBATCH), "unseen", row["quant"])
        time = time_of(one.workload, device, one.kind)
        rows.append(one.row() | {"left_out": time.value, "inside": time.low <= one.seconds <= time.high})
    return Validation([], hexagon().unknowns, _against_a_factor_by_phase("hexagon-lfm2", pd.DataFrame(rows)))


RX2_PROMPT = 512  # llama.cpp's usual one, since the pull request gives no length. Decode is taken to follow it


@cache
def hexagon_rx2() -> Validation:
    """Nothing is fitted to these four rates, and they are too few to validate the model, or its intervals."""
    rows = []
    for row in measurements("hexagon-rx2").to_dict("records"):
        setup = _setup(row, load_device(row["device"]), "Q4_0", design="hexagon-rx2")
        counts = (RX2_PROMPT, 0, 0) if row["test"] == "pp" else (1, 0, RX2_PROMPT)
        one = _of_a_side(row, setup, counts, configuration=counts)
        rows.append(one.row() | {"left_out": one.workload.seconds(one.device)})
    cells = pd.DataFrame(rows)
    return Validation([], 0, study("hexagon-rx2", cells, {"no change": scoring.other_side(cells)}))


RDNA_KERNELS = {"before": "hipblas", "after": "tall-skinny"}  # the table forces each, even at 8 tokens
_RDNA_FITTED = ("instruction", "l2_bandwidth", "dram_latency", "launch", "library_setup", "library_rate")
_RDNA_FULL_RATE = 238 * 2**30  # bytes per second that the table calls 100%


@cache
def rdna() -> Validation:
    """The table gives percentages only. We take its bytes to be both operands and the result, once."""
    device = load_device("gfx1151")
    observations = []
    for row in measurements("gfx1151-ops").to_dict("records"):
        op = MulMat(ROWS, K, row["tokens"])
        ops = [Priced(plan(op, device, kernel=RDNA_KERNELS[row["variant"]]), calls=1)]
        seconds = op.bytes / _RDNA_FULL_RATE / (row["percent"] / 100)
        observations.append(of_ops(ops, device, seconds, configuration=op, side=row["variant"], about=row | {"op": op}))
    fitted = fit([device], observations, only=_RDNA_FITTED)
    cells = cells_of(fitted)
    rules = {"a straight line in tokens": scoring.straight_line(cells, cells["tokens"])}
    return Validation(fitted.devices, fitted.unknowns, study("rdna", cells, rules))


def _of_a_gemv(row: _Row, device: Device) -> Observation:
    """The published rates are in GB/s, of the matrix, the vector and the result."""
    op = MulMat(row["rows"], row["k"], 1, "bf16", "bf16", (row["batches"], 1))
    tiles = {choice: row[choice] for choice in ("columns", "tile_in", "tile_out")}
    made = plan(op, device, "aie", **tiles)
    size = BF16 * row["batches"] * (op.rows * op.k + op.k + op.rows)
    about = {**row, "bytes": size, "flops": op.flops}
    return of_ops([Priced(made, calls=1)], device, size / row["median"] / 1e9, configuration=made, about=about)


@cache
def aie() -> Validation:
    """The rates in IRON's CI. Each device is fitted to its own medians, leaving out one at a time."""
    devices, studies = [], []
    for name, device in {"aie": load_device("npu2"), "aie-npu1": load_device("npu1")}.items():
        rows = measurements("aie").query(f"device == '{device.name}'").to_dict("records")
        fitted = fit([device], [_of_a_gemv(row, device) for row in rows])
        cells = cells_of(fitted)
        line = scoring.straight_line(cells, cells["bytes"] / cells["columns"])
        devices += fitted.devices
        studies.append(study(name, cells, {"a straight line in a column's bytes": line}))
    return Validation(devices, fitted.unknowns, pd.concat(studies, ignore_index=True))
