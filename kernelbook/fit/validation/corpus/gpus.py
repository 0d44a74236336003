"""The fit of all the GPU backends at once."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from math import exp
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernelbook.catalogue import HARDWARE
from kernelbook.design.plan import Cost
from kernelbook.device.backends import GPU_BACKENDS, PARAMETERS, BackendFit, Slower, common, fitted_as, unit_of, whole
from kernelbook.device.builds import GENERATIONS
from kernelbook.device.device import UNITS, Device
from kernelbook.device.device_files import device_file, read_device
from kernelbook.device.resolving import resolve
from kernelbook.fit.validation.corpus.hierarchy import Hierarchy, Noise, Term, as_factors
from kernelbook.fit.validation.corpus.work import Work, about, covered_by, setup_of
from kernelbook.models.pricing import Priced, roofline_seconds, workload
from kernelbook.models.published import Published, corpus

# How far each kind of term may stray, as a share of the doubt about its parameter's guess.
_OF_A_PARAMETER = {"all": 1.0, "backend": 0.7, "generation": 0.4, "architecture": 0.15, "chip": 0.07}
# These move all the parameters of a resource together, in every backend. Memory's may stray half as far.
_OF_A_RESOURCE = {"architecture": 0.15, "chip": 0.06}
_NOISE = Noise(usual={"prefill": 0.09, "decode": 0.06}, outlying={"prefill": 0.12, "decode": 0.05})
_GUESSES = BackendFit(shares={name: parameter.guess for name, parameter in PARAMETERS.items()})


def rates() -> list[Published]:
    return [rate for rate in corpus() if rate.backend in GPU_BACKENDS]


def device_for(name: str, backend: str, fit: BackendFit) -> Device:
    return resolve(read_device(device_file(name)), HARDWARE, backend, fit)


@lru_cache(maxsize=256)
def _guessed_costs(device: Device) -> dict[str, float]:
    """Seconds for each unit of work, without the rounding of a device's figures."""
    costs = {}
    for name, parameter in PARAMETERS.items():
        unit = UNITS[unit_of(name)]
        costs[name] = (parameter.guess * whole(name, device) * unit.scale) ** unit.power
    return costs


def _by_parameter(ops: list[Priced], device: Device) -> list[float]:
    """The seconds of the stock kernels' ops, with each parameter at its guess."""
    work: defaultdict[str, float] = defaultdict(float)
    for one in ops:
        assert isinstance(one.plan.made_by, Cost)
        for name, amount in one.plan.made_by.work.items():
            work[name] += one.whole_calls * amount
    return [work[name] * cost for name, cost in _guessed_costs(device).items()]


def _work() -> Work:
    devices = cache(lambda name, backend: device_for(name, backend, _GUESSES))
    rows, guessed, fixed = [], [], []
    for rate in rates():
        device = devices(rate.device, rate.backend)
        assert device.chip
        ops = setup_of(rate, device).ops(*rate.counts)
        guessed.append(_by_parameter([one for one in ops if one.plan.is_fallback()], device))
        fixed.append(workload(one for one in ops if not one.plan.is_fallback()).seconds(device))
        row = about(rate) | {"architecture": fitted_as(device.chip), "covers": covered_by(rate)}
        rows.append(row | {"roofline": roofline_seconds(ops)})
    return Work(pd.DataFrame(rows), tuple(PARAMETERS), np.array(guessed), np.array(fixed))


class _Setting(NamedTuple):
    backend: str
    architecture: str
    chip: str
    generations: tuple[int, ...]  # that its build comes before


def _term(level: str, backend: str, of: str, name: str) -> Term:
    return Term(level, backend, of, name, _OF_A_PARAMETER[level] * PARAMETERS[name].doubt)


def _own_terms(level: str, backend: str, of: str, name: str) -> list[Term]:
    """Those of an architecture or a chip."""
    resource = PARAMETERS[name].resource
    spread = _OF_A_RESOURCE[level] / (2 if resource == "memory" else 1)
    return [_term(level, backend, of, name), Term(level, "", of, resource, spread)]


def _shared_terms(backend: str, name: str) -> list[Term]:
    return [_term("all", "", "", name), _term("backend", backend, "", name)]


def _terms(setting: _Setting, name: str) -> Iterator[Term]:
    yield from _shared_terms(setting.backend, name)
    yield from _own_terms("architecture", setting.backend, setting.architecture, name)
    yield from _own_terms("chip", setting.backend, setting.chip, name)
    for build in setting.generations:
        yield _term("generation", setting.backend, str(build), name)


@cache
def hierarchy() -> Hierarchy:
    work = _work()
    settings = []
    for backend, architecture, chip, build in work.table[["backend", "architecture", "device", "build"]].to_numpy():
        later = tuple(first for first in GENERATIONS[backend] if build < first)
        settings.append(_Setting(backend, architecture, chip, later))
    return Hierarchy(work, settings, _terms, _NOISE)


def fit_of(backend: str, unknowns: np.ndarray, used: np.ndarray) -> BackendFit:
    """Without its errors, which the studies give."""
    values = hierarchy().values(unknowns)

    def slower(level: str, of: str) -> Slower:
        terms = {name: _own_terms(level, backend, of, name) for name in PARAMETERS}
        return as_factors({name: sum(values[term] for term in own) for name, own in terms.items()})

    def before(build: int) -> Slower:
        return as_factors({name: values[_term("generation", backend, str(build), name)] for name in PARAMETERS})

    shares = {}
    for name, parameter in PARAMETERS.items():
        cost = exp(sum(values[term] for term in _shared_terms(backend, name)))
        shares[name] = float(f"{parameter.guess / cost if parameter.peak else parameter.guess * cost:.4g}")

    seen = hierarchy().work.table[used]
    own = seen[seen["backend"] == backend]
    able = seen[[backend in common().architectures[name].backends for name in seen["architecture"]]]
    return BackendFit(
        shares=shares,
        generations={f"-{build}": before(build) for build in GENERATIONS[backend]},
        architectures={name: slower("architecture", name) for name in sorted(set(able["architecture"]))},
        chips={name: slower("chip", name) for name in sorted(set(able["device"]))},
        covers={str(name): sorted(frozenset().union(*rates["covers"])) for name, rates in own.groupby("device")},
        measured_architectures=sorted(set(own["architecture"])),
    )
