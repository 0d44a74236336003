"""How Hexagon's builds before and after the pull request differ from it, by Qualcomm's rates.

The devices' own figures stay as the pull request's table fits them. This fit gives factors on their work.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernelbook.device.backends import BackendFit
from kernelbook.device.builds import AFTER_THE_PULL_REQUEST, REWORKED
from kernelbook.device.device import Device
from kernelbook.fit.validation.corpus.hierarchy import Hierarchy, Noise, Term, as_factors
from kernelbook.fit.validation.corpus.work import Work, about, covered_by, setup_of
from kernelbook.models.pricing import roofline_seconds, workload
from kernelbook.models.published import Published, corpus

_EARLY, _LATE = f"-{REWORKED}", f"{AFTER_THE_PULL_REQUEST}-"
_RESOURCES = {
    "memory": ("npu_bandwidth", "dma_request", "dma_row", "dot_tile"),
    "host": ("enqueue", "launch", "wake", "remap_bandwidth"),
    "handover": ("round_trip",),
    "cpu": ("cpu_bandwidth", "cpu_rate"),
    "arithmetic": (
        *("peak_rate", "dequantise_tile", "convert_vector", "store_vector", "load_vector", "attention_op"),
        *("softmax_row", "softmax_vector", "stream_vector", "sigmoid_vector", "gelu_vector", "recurrence_vector"),
    ),
}
_RESOURCE_OF = {name: resource for resource, names in _RESOURCES.items() for name in names}
_OF_A_PARAMETER = 0.2  # how far a period may move one parameter
_OF_A_PERIOD = {"memory": 0.1, "host": 0.3, "handover": 1, "cpu": 0.6, "arithmetic": 0.3}  # and a whole resource
_OF_A_CHIP = {"memory": 0.15, "host": 0.3, "handover": 1, "cpu": 0.25, "arithmetic": 0.12}
_NOISE = Noise(usual={"prefill": 0.12, "decode": 0.12}, outlying={"prefill": 0.1, "decode": 0.1})


def rates() -> list[Published]:
    return [rate for rate in corpus() if rate.backend == "hexagon"]


def _work(devices: Mapping[str, Device]) -> Work:
    rows, guessed, fixed = [], [], []
    for rate in rates():
        device = devices[rate.device].model_copy(update={"generations": ()})
        ops = setup_of(rate, device).ops(*rate.counts)
        owed = dict(zip(device.timed, workload(ops).seconds_by_figure(device), strict=True))
        guessed.append([owed.pop(name) for name in _RESOURCE_OF])
        fixed.append(sum(owed.values()))
        rows.append(about(rate) | {"roofline": roofline_seconds(ops), "covers": covered_by(rate)})
    return Work(pd.DataFrame(rows), tuple(_RESOURCE_OF), np.array(guessed), np.array(fixed))


class _Setting(NamedTuple):
    chip: str
    period: str


def _period_terms(period: str, name: str) -> list[Term]:
    """Each has a part that both periods share, since one harness measured them."""
    resource = _RESOURCE_OF[name]
    spreads = {name: _OF_A_PARAMETER, resource: _OF_A_PERIOD[resource]}
    return [
        Term("generation", "hexagon", of, moves, spread) for of in ("", period) for moves, spread in spreads.items()
    ]


def _chip_term(chip: str, name: str) -> Term:
    resource = _RESOURCE_OF[name]
    return Term("chip", "hexagon", chip, resource, _OF_A_CHIP[resource])


def _terms(setting: _Setting, name: str) -> Iterator[Term]:
    yield from _period_terms(setting.period, name)
    yield _chip_term(setting.chip, name)


def hierarchy(devices: Mapping[str, Device]) -> Hierarchy:
    work = _work(devices)
    settings = [_Setting(rate.device, _EARLY if rate.build < REWORKED else _LATE) for rate in rates()]
    return Hierarchy(work, settings, _terms, _NOISE)


def fit_of(fitted: Hierarchy, unknowns: np.ndarray) -> BackendFit:
    values = fitted.values(unknowns)
    generations = {}
    for period in (_EARLY, _LATE):
        terms = {name: _period_terms(period, name) for name in _RESOURCE_OF}
        generations[period] = as_factors({name: sum(values[term] for term in own) for name, own in terms.items()})
    by_chip = {str(chip): own for chip, own in fitted.work.table.groupby("device")}
    return BackendFit(
        generations=generations,
        chips={chip: as_factors({name: values[_chip_term(chip, name)] for name in _RESOURCE_OF}) for chip in by_chip},
        covers={chip: sorted(frozenset().union(*own["covers"])) for chip, own in by_chip.items()},
    )


def with_the_fit_of(others: list[Device], device: Device) -> Device:
    """With the fitted figures of the device that has its chip, or else those that all the devices share."""
    same = next((other for other in others if other.chip == device.chip), None)
    names = same.fit.figures if same else device.fit.figures
    return device.with_figures({name: (same or others[0]).figures[name] for name in names})
