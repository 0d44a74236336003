"""Whole-model rates: the fit of the fallback, and how well a model that no fit has seen is predicted."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from kernelbook import files
from kernelbook.cost import fitting
from kernelbook.cost.device import Device
from kernelbook.cost.device_files import base_figures
from kernelbook.cost.workload import time_of
from kernelbook.designs import fallback, load_device
from kernelbook.models import load_model
from kernelbook.models.presets import read_preset
from kernelbook.models.pricing import roofline_seconds, workload
from kernelbook.models.quants import quantised
from kernelbook.models.setup import Setup, covers
from kernelbook.models.shapes import Model
from kernelbook.validation import et, hexagon, rdna
from kernelbook.validation.scoring import KINDS, Validation, measurements, scaled_roofline

_FALLBACK = [*fallback.RATES, "library_call"]
_OF_ET = ["fallback_rate", "float_rate", "unpack_bandwidth"]
# Unsloth's files give some layers more bits than the mix that they start from.
_DYNAMIC = {"UD-Q4_K_XL": ("Q4_K_M", "q6_k"), "UD-Q8_K_XL": ("Q8_0", "bf16")}


def _shapes(name: str) -> Model:
    others = files.bundled("data/measurements/models", ".toml")
    return read_preset(others[name]) if name in others else load_model(name)


@cache
def published_model(name: str, quant: str, gib: float = 0, billions: float = 0) -> Model:
    """Only the size of Unsloth's files is published with their rates, so whole layers are upgraded to reach it.

    Beside quantised experts, all else is taken as Q8_0, and linear attention's two small matrices as F32.
    """
    base, richer = _DYNAMIC.get(quant, (quant, ""))
    model = quantised(_shapes(name), base)
    if not richer:
        return model
    sparse, small = any(matrix.experts for matrix in model.matrices), ("ssm_alpha", "ssm_beta")
    model = model.retyped(
        lambda m: "f32" if m.role in small else "q8_0" if sparse and not m.experts and m.type != "f32" else m.type
    )
    size = gib * 2**30 * model.parameters / (billions * 1e9)  # a file may hold an idle draft head too

    def upgraded(layers: int) -> Model:
        picked = [
            m
            for layer in model.layers[:layers]
            for m in layer.matrices
            if m.type != "f32" and bool(m.experts) == sparse
        ]
        names = {matrix.name for matrix in picked}
        return model.retyped(lambda matrix: richer if matrix.name in names else matrix.type)

    return min(map(upgraded, range(len(model.layers) // 2)), key=lambda one: abs(one.bytes - size))


def _observed(
    table: pd.DataFrame, setups: Sequence[Setup], by: list[str], prefix: str = ""
) -> list[fitting.Observation]:
    """Also gives `table` its published and roofline seconds."""
    found, rooflines = [], []
    for row, setup in zip(table.to_dict("records"), setups, strict=True):
        tokens, phase = row["tokens"], KINDS[row["test"]]
        ops = setup.ops(tokens * (phase == "prefill"), tokens * (phase == "decode"), row["depth"])
        group, seconds = tuple(row[name] for name in by), tokens / row["tokens_per_s"]
        found.append(fitting.Observation(workload(ops), seconds, group, prefix + phase, 0, covers(setup.model, phase)))
        rooflines.append(roofline_seconds(ops))
    table["published"], table["roofline"] = [seen.seconds for seen in found], rooflines
    return found


def _scored(study: str, table: pd.DataFrame, by: list[str], **columns: Any) -> pd.DataFrame:
    naive = pd.concat(scaled_roofline(phase, ["test"], by) for _, phase in table.groupby("test"))
    return table.assign(study=study, naive=naive, naive_rule="the roofline times a factor for each phase", **columns)


def _fit_fallback(
    study: str, device: Device, table: pd.DataFrame, setups: list[Setup], by: list[str], only: list[str]
) -> Validation:
    fitted = fitting.fit([device], _observed(table, setups, by, "fallback "), only=only)
    both = fitted.devices[0].model_copy(update={"fit": fitting.joined(device.fit, fitted.devices[0].fit)})
    return Validation(
        [both], fitted.unknowns, _scored(study, table, by, left_out=fitted.left_out, inside=fitted.inside)
    )


@cache
def on_gfx1151() -> Validation:
    """Every row of a model is left out together, whatever its file, depth or micro-batch."""
    (device,), table = rdna.validate().devices, measurements(rdna.DEVICE)
    models = [published_model(*key) for key in table[["model", "quant", "gib", "billions"]].itertuples(index=False)]
    setups = [
        Setup(model, device, None, "before", ubatch) for model, ubatch in zip(models, table["ubatch"], strict=True)
    ]
    fitted = _fit_fallback("gfx1151-models", device, table, setups, ["model"], _FALLBACK)
    fitted.cells.loc[table["ubatch"] > 512, "study"] = "gfx1151-depths"  # one model's sweep, which is half of the rows
    return fitted


@cache
def on_et() -> Validation:
    """There is one model, so a weight type and length is left out at a time."""
    (device,), table = et.validate().devices, measurements(et.DEVICE).query("use == 'fallback'").reset_index(drop=True)
    setups = [Setup(load_model(et.MODEL, type), device) for type in table["weight_type"]]
    return _fit_fallback("et-fallback", device, table, setups, ["weight_type", "tokens"], _OF_ET)


@cache
def on_hexagon() -> Validation:
    """The pull request's rates after the change, with a model left out on every device at once."""
    devices, table = [load_device(name) for name in hexagon.DEVICES], hexagon.cells().copy()
    seen = [
        one._replace(configuration="ops" if one.kind == "op" else model)
        for one, model in zip(hexagon.observations(devices), table["model"], strict=True)
    ]
    fitted = fitting.fit(devices, seen, shared=base_figures(hexagon.FAMILY))
    table = table.assign(left_out=fitted.left_out, inside=fitted.inside, roofline=hexagon.rooflines())
    table = table.query("test != 'op' and variant == 'after'")
    # A user's model is unseen too, so these errors set its intervals wherever they are the larger.
    squares = np.log(table["left_out"] / table["published"]) ** 2
    unseen = squares.groupby(table["test"].map(KINDS)).mean() ** 0.5
    shipped = []
    for device in hexagon.validate().devices:
        own = device.fit.errors
        errors = own | {f"unseen {phase}": float(f"{max(error, own[phase]):.4g}") for phase, error in unseen.items()}
        shipped.append(device.model_copy(update={"fit": device.fit.model_copy(update={"errors": errors})}))
    return Validation(shipped, fitted.unknowns, _scored("hexagon-models", table, ["model"]))


@cache
def lfm2() -> Validation:
    """Rates that no fit uses, of a model whose op timings one does."""
    table = measurements("hexagon-lfm2")
    device = on_hexagon().devices[hexagon.DEVICES.index(table["device"][0])]
    setups = [
        Setup(published_model(*key), device, ubatch=hexagon.UBATCH)
        for key in zip(table["model"], table["quant"], strict=True)
    ]
    seen = _observed(table, setups, ["quant"], "unseen ")
    times = [time_of(one.workload, device, one.kind) for one in seen]
    inside = [time.low <= one.seconds <= time.high for time, one in zip(times, seen, strict=True)]
    cells = _scored("hexagon-lfm2", table, ["quant"], left_out=np.array(times)[:, 0], inside=inside)
    return Validation([], hexagon.validate().unknowns, cells)
