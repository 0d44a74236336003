"""What notebook 05 is about: a dense model on Hexagon's backend of January 2026, and the pull request's rates."""

import os

import pandas as pd

from kernelbook.book.hexagon import case
from kernelbook.catalogue import DeviceLike
from kernelbook.chips.hexagon_rx2.backend import TYPES
from kernelbook.errors import InputError
from kernelbook.fit import studies


class Case(case.Case):
    """The defaults are the pull request's own case, with llama.cpp's usual prompt and micro-batch."""

    DESIGN = "hexagon-rx2"
    TYPES = TYPES

    def __init__(
        self,
        model: str | os.PathLike[str] = "llama-3.2-1b",
        device: DeviceLike = "8gen2",
        *,
        quant: str = "auto",
        tokens: int = studies.RX2_PROMPT,
        ubatch: int = studies.UBATCH,
        seed: int = 0,
        rounds: int = 15,
    ) -> None:
        super().__init__(model, device, quant=quant, tokens=tokens, ubatch=ubatch, seed=seed, rounds=rounds)
        if any(matrix.experts for matrix in self.model.matrices):
            raise InputError(f"{self.name} has experts, and this study is of dense models")

    @property
    def is_published(self) -> bool:
        pr = Case()
        return (self.model, self.device, self.ubatch) == (pr.model, pr.device, pr.ubatch)


def comparison() -> pd.DataFrame:
    """By test: tokens/s before and after and the speedup, as published and with _modelled."""
    cells = studies.hexagon_rx2().cells
    cells = cells.assign(modelled=cells["tokens_per_s"] * cells["published"] / cells["left_out"])
    measured = cells.pivot(index="test", columns="variant", values="tokens_per_s")
    modelled = cells.pivot(index="test", columns="variant", values="modelled")
    table = measured.join(modelled.add_suffix("_modelled"))
    table["speedup"] = measured["after"] / measured["before"]
    table["speedup_modelled"] = modelled["after"] / modelled["before"]
    return table
