"""What the corpus of published rates is fitted to: all the GPU backends at once, and Hexagon's other builds."""

from collections import defaultdict
from functools import lru_cache
from math import exp
from typing import ClassVar

import numpy as np
import pandas as pd

from kernelbook.design.plan import Cost
from kernelbook.device.backends import PARAMETERS, BackendFit, common, unit_of, whole
from kernelbook.device.builds import AFTER_THE_PULL_REQUEST, GENERATIONS, REWORKED
from kernelbook.device.device import UNITS, Device
from kernelbook.fit.hierarchy import Hierarchy, Place, Term
from kernelbook.fit.observations import Observation
from kernelbook.models.pricing import workload

# How far each kind of term may stray, as a share of the doubt about its parameter's guess.
_OF_A_PARAMETER = {"all": 1.0, "backend": 0.7, "generation": 0.4, "architecture": 0.15, "chip": 0.07}
# These move all the parameters of a resource together, in every backend. Memory's may stray half as far.
_OF_A_RESOURCE = {"architecture": 0.15, "chip": 0.06}


def _covers(rates: pd.DataFrame) -> dict[str, list[str]]:
    return {str(chip): sorted(frozenset().union(*own["covers"])) for chip, own in rates.groupby("device")}


@lru_cache(maxsize=256)
def _guessed_costs(device: Device) -> dict[str, float]:
    """Seconds for each unit of work, without the rounding of a device's figures."""
    costs = {}
    for name, parameter in PARAMETERS.items():
        unit = UNITS[unit_of(name)]
        costs[name] = (parameter.guess * whole(name, device) * unit.scale) ** unit.power
    return costs


class Gpus(Hierarchy):
    """The parameters of llama.cpp's stock kernels."""

    parameters = PARAMETERS
    noise: ClassVar = {"prefill": 0.09, "decode": 0.06}
    outlying: ClassVar = {"prefill": 0.12, "decode": 0.05}

    def places(self, observation: Observation) -> tuple[Place, ...]:
        about = observation.about
        backend = about["backend"]
        return (
            Place("backend", backend),
            Place("architecture", backend, about["architecture"]),
            Place("chip", backend, about["device"]),
            *(Place("generation", backend, f"-{later}") for later in GENERATIONS[backend] if about["build"] < later),
        )

    def terms(self, place: Place, name: str) -> list[Term]:
        parameter = PARAMETERS[name]
        places = [Place("all", ""), place] if place.level == "backend" else [place]
        terms = [Term(one, name, _OF_A_PARAMETER[one.level] * parameter.doubt) for one in places]
        if place.level in _OF_A_RESOURCE:
            spread = _OF_A_RESOURCE[place.level] / (2 if parameter.resource == "memory" else 1)
            terms.append(Term(place._replace(backend=""), parameter.resource, spread))
        return terms

    def split(self, observation: Observation) -> tuple[list[float], float]:
        work: defaultdict[str, float] = defaultdict(float)
        for one in observation.ops:
            if one.plan.is_fallback():
                assert isinstance(one.plan.made_by, Cost)
                for name, amount in one.plan.made_by.work.items():
                    work[name] += one.whole_calls * amount
        guessed = [work[name] * cost for name, cost in _guessed_costs(observation.device).items()]
        of_designs = workload(one for one in observation.ops if not one.plan.is_fallback())
        return guessed, of_designs.seconds(observation.device)

    def fit_of(self, backend: str, unknowns: np.ndarray, seen: pd.DataFrame) -> BackendFit:
        """Without its errors. `seen` has the rates that gave the unknowns."""
        shares = {}
        for name, adjustment in self.adjustments(unknowns, Place("backend", backend)).items():
            parameter, cost = PARAMETERS[name], exp(adjustment)
            shares[name] = float(f"{parameter.guess / cost if parameter.peak else parameter.guess * cost:.4g}")
        own = seen[seen["backend"] == backend]
        able = seen[[backend in common().architectures[name].backends for name in seen["architecture"]]]
        return BackendFit(
            shares=shares,
            generations=self.factors(unknowns, "generation", backend, [f"-{build}" for build in GENERATIONS[backend]]),
            architectures=self.factors(unknowns, "architecture", backend, sorted(set(able["architecture"]))),
            chips=self.factors(unknowns, "chip", backend, sorted(set(able["device"]))),
            covers=_covers(own),
            measured_architectures=sorted(set(own["architecture"])),
        )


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
_OF_A_PERIODS_PARAMETER = 0.2  # how far a period may move one parameter
_OF_A_PERIOD = {"memory": 0.1, "host": 0.3, "handover": 1, "cpu": 0.6, "arithmetic": 0.3}  # and a whole resource
_OF_A_CHIP = {"memory": 0.15, "host": 0.3, "handover": 1, "cpu": 0.25, "arithmetic": 0.12}


class HexagonBuilds(Hierarchy):
    """How the builds before and after the pull request differ from it, by Qualcomm's rates.

    The devices' own figures stay as the pull request's table fits them. This fit gives factors on their work.
    """

    parameters = _RESOURCE_OF
    noise: ClassVar = {"prefill": 0.12, "decode": 0.12}
    outlying: ClassVar = {"prefill": 0.1, "decode": 0.1}

    def places(self, observation: Observation) -> tuple[Place, ...]:
        period = _EARLY if observation.about["build"] < REWORKED else _LATE
        return Place("generation", "hexagon", period), Place("chip", "hexagon", observation.about["device"])

    def terms(self, place: Place, name: str) -> list[Term]:
        resource = _RESOURCE_OF[name]
        if place.level == "chip":
            return [Term(place, resource, _OF_A_CHIP[resource])]
        both_periods = place._replace(of="")  # they share a part, since one harness measured them
        spreads = {name: _OF_A_PERIODS_PARAMETER, resource: _OF_A_PERIOD[resource]}
        return [Term(one, moves, spread) for one in (both_periods, place) for moves, spread in spreads.items()]

    def split(self, observation: Observation) -> tuple[list[float], float]:
        device = observation.device
        owed = dict(zip(device.timed, observation.workload.seconds_by_figure(device), strict=True))
        guessed = [owed.pop(name) for name in self.parameters]
        return guessed, sum(owed.values())

    def fit_of(self) -> BackendFit:
        """Fitted to every rate, without its errors."""
        return BackendFit(
            generations=self.factors(self.whole, "generation", "hexagon", [_EARLY, _LATE]),
            chips=self.factors(self.whole, "chip", "hexagon", sorted(set(self.table["device"]))),
            covers=_covers(self.table),
        )
