"""What each published rate spends on each of a backend's parameters."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.device.builds import REWORKED, in_build
from kernelbook.device.device import Device
from kernelbook.models.published import Published
from kernelbook.models.rates import PHASES
from kernelbook.models.setup import Setup, covers
from kernelbook.models.sources import load_model


@dataclass(frozen=True)
class Work:
    """A row for each rate."""

    table: pd.DataFrame  # what it is of, with its `published` and `roofline` seconds
    parameters: tuple[str, ...]
    guessed: np.ndarray  # (rates, parameters): the seconds at each parameter's guess
    fixed: np.ndarray  # the seconds that no parameter moves


def setup_of(rate: Published, device: Device) -> Setup:
    """No published build has the RDNA pull request, which is in a fork."""
    is_after = rate.backend == "hexagon" and rate.build >= REWORKED
    model = load_model(rate.model, rate.quant, rate.size)
    variant = "after" if is_after else "before"
    return Setup(model, in_build(device, rate.build), variant=variant, options=rate.options)


def shape_of(model: str) -> str:
    """Qwen3.6 has the shapes of Qwen3.5, so they are left out together."""
    return model.replace("qwen3.6", "qwen3.5")


def about(rate: Published) -> dict[str, Any]:
    """The columns that every table of rates has."""
    row = {name: getattr(rate, name) for name in ("device", "backend", "model", "quant", "tokens", "has_a_build")}
    row |= {"test": rate.kind, "phase": PHASES[rate.kind], "shape": shape_of(rate.model), "build": rate.build}
    return row | {"depth": rate.depth, "published": rate.tokens / rate.tokens_per_s}


def covered_by(rate: Published) -> frozenset[str]:
    return covers(load_model(rate.model, rate.quant, rate.size), PHASES[rate.kind])
