"""The fit of all the GPU backends at once."""

from collections.abc import Iterator
from functools import cache, lru_cache
from math import exp
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernelbook.catalogue import HARDWARE, plan_with
from kernelbook.design.plan import Cost, seconds_of
from kernelbook.device.backends import GPU_BACKENDS, PARAMETERS, BackendFit, Slower, common, fitted_as, unit_of, whole
from kernelbook.device.device import UNITS, Device
from kernelbook.device.device_files import device_file, read_device
from kernelbook.device.resolving import resolve
from kernelbook.fit.validation.corpus.hierarchy import Hierarchy, Noise, Term, as_factors
from kernelbook.fit.validation.corpus.work import Work, about, covered_by, setup_of
from kernelbook.formulas.rules import RULES
from kernelbook.models.passes import ops_of
from kernelbook.models.published import Published, corpus
from kernelbook.shapes import BIG_OPS, Op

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


@lru_cache(maxsize=1 << 16)
def _seconds(op: Op, device: Device, variant: str) -> np.ndarray:
    """Of one call, by parameter at its guess. Then come the seconds that no parameter moves, and the roofline."""
    plan = plan_with(op, device, None, variant, {})
    roofline = plan.roofline.seconds(op) if isinstance(op, BIG_OPS) else 0
    if not (plan.is_fallback() and isinstance(plan.made_by, Cost)):
        return np.array([0] * len(PARAMETERS) + [seconds_of(plan) - device.cost("launch"), roofline])
    work = plan.made_by.work
    return np.array([*(work.get(name, 0) * cost for name, cost in _guessed_costs(device).items()), 0, roofline])


def _work() -> Work:
    guessed = cache(lambda name, backend: device_for(name, backend, _GUESSES))
    rows, seconds = [], []
    for rate in rates():
        setup = setup_of(rate, guessed(rate.device, rate.backend))
        device = setup.device_in_its_build()
        assert device.chip
        calls = ops_of(setup.nodes(*rate.counts))
        seconds.append(np.sum([count * _seconds(op, device, setup.variant) for op, count in calls.items()], axis=0))
        rows.append(about(rate) | {"architecture": fitted_as(device.chip), "covers": covered_by(rate)})
    matrix = np.array(seconds)
    table = pd.DataFrame(rows).assign(roofline=matrix[:, -1])
    return Work(table, tuple(PARAMETERS), guessed=matrix[:, :-2], fixed=matrix[:, -2])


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
        later = tuple(first for first in RULES[backend].GENERATIONS if build < first)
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
        generations={f"-{build}": before(build) for build in RULES[backend].GENERATIONS},
        architectures={name: slower("architecture", name) for name in sorted(set(able["architecture"]))},
        chips={name: slower("chip", name) for name in sorted(set(able["device"]))},
        covers={str(name): sorted(frozenset().union(*rates["covers"])) for name, rates in own.groupby("device")},
        measured_architectures=sorted(set(own["architecture"])),
    )
