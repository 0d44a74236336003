"""What the corpus of published rates is fitted to: all the GPU backends at once, CPUs, and Hexagon's other builds."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from math import exp
from typing import ClassVar

import numpy as np
import pandas as pd

from kernelbook.design.plan import Cost
from kernelbook.device.backends import (
    CPU_PARAMETERS,
    PARAMETERS,
    BackendFit,
    Parameter,
    Slower,
    common,
    parameters_of,
    unit_of,
    whole,
)
from kernelbook.device.builds import (
    AFTER_THE_PULL_REQUEST,
    GENERATIONS,
    OF_THE_PULL_REQUESTS,
    REWORKED,
    WIDENED,
)
from kernelbook.device.device import UNITS, Device
from kernelbook.fit.hierarchy import Hierarchy, Place, Split, Term
from kernelbook.fit.observations import Observation
from kernelbook.models.pricing import workload


def _covers(rates: pd.DataFrame) -> dict[str, list[str]]:
    return {str(chip): sorted(frozenset().union(*own["covers"])) for chip, own in rates.groupby("device")}


def _builds(rates: pd.DataFrame) -> list[int]:
    return sorted(set(rates["build"][rates["has_a_build"]].tolist()))


def _span(backend: str, build: int) -> str:
    """The builds between the two steps of the backend's rates that this one lies between."""
    steps = ["", *map(str, GENERATIONS[backend]), ""]
    place = bisect(GENERATIONS[backend], build)
    return f"{steps[place]}-{steps[place + 1]}"


@lru_cache(maxsize=256)
def _guessed_costs(device: Device) -> dict[str, float]:
    """Seconds for each unit of work, without the rounding of a device's figures."""
    costs = {}
    for name, parameter in parameters_of(device.backend).items():
        unit = UNITS[unit_of(name)]
        costs[name] = (parameter.guess * whole(name, device) * unit.scale) ** unit.power
    return costs


class Stock(Hierarchy):
    """The parameters of llama.cpp's own kernels.

    A chip has an adjustment for all builds, and a larger one for each `run` of builds that it was measured in. One
    person's machine, or a fault of one build, then says little of that chip in another build.
    """

    parameters: ClassVar[Mapping[str, Parameter]]
    noise: ClassVar = {"prefill": 0.06, "decode": 0.06}
    outlying: ClassVar = {"prefill": 0.15, "decode": 0.06}
    # How far each kind of term may stray, as a share of the doubt about its parameter's guess.
    of_a_parameter: ClassVar[Mapping[str, float]]
    # These move all the parameters of a resource together. Memory's may stray half as far.
    of_a_resource: ClassVar[Mapping[str, float]]

    def _of_its_kind(self, backend: str, architecture: str) -> list[Place]:
        """Vulkan's shaders are compiled by each maker's own driver, and x86 and Arm have kernels of their own."""
        driver = Place("driver", backend, common().architectures[architecture].maker)
        return [Place("architecture", backend, architecture), *[driver] * (backend in ("vulkan", "cpu"))]

    def places(self, observation: Observation) -> tuple[Place, ...]:
        about = observation.about
        backend = about["backend"]
        return (
            Place("backend", backend),
            *self._of_its_kind(backend, about["architecture"]),
            Place("chip", backend, about["device"]),
            Place("run", backend, f"{about['device']} {_span(backend, about['build'])}"),
            *(Place("generation", backend, f"-{later}") for later in GENERATIONS[backend] if about["build"] < later),
        )

    def terms(self, place: Place, name: str) -> list[Term]:
        parameter = self.parameters[name]
        places = [Place("all", ""), place] if place.level == "backend" else [place]
        own = [one for one in places if one.level in self.of_a_parameter]
        terms = [Term(one, name, self.of_a_parameter[one.level] * parameter.doubt) for one in own]
        if place.level in self.of_a_resource:
            spread = self.of_a_resource[place.level] / (2 if parameter.resource == "memory" else 1)
            in_any_backend = place if place.level == "run" else place._replace(backend="")
            terms.append(Term(in_any_backend, parameter.resource, spread))
        return terms

    def split(self, observation: Observation) -> Split:
        guessed = _guessed_costs(observation.device)

        def seconds(work: Mapping[str, float]) -> np.ndarray:
            return np.array([work.get(name, 0) * cost for name, cost in guessed.items()])

        summed = seconds({})
        rivals = []
        for one in (one for one in observation.ops if one.plan.is_fallback()):
            cost = one.plan.made_by
            assert isinstance(cost, Cost)
            traffic = [{name: amount} for name, amount in cost.traffic.items() if name in guessed]
            if not traffic:  # a GPU's launches are counted as its gaps
                summed += one.whole_calls * seconds(cost.work)
                continue
            summed += one.whole_calls * (seconds(cost.launch) + seconds(cost.setup))
            first, second, *_ = *traffic, {}
            rivals.append(one.whole_calls * np.array([seconds(cost.work), seconds(first), seconds(second)]))
        of_designs = workload(one for one in observation.ops if not one.plan.is_fallback())
        fixed = of_designs.seconds(observation.device) if of_designs.calls else 0
        return Split(summed, fixed, rivals)

    def _by_resource(self, unknowns: np.ndarray, place: Place) -> Slower:
        """As `factors`, but shorter where a place moves only whole resources."""
        factors = self.factors(unknowns, place)
        if place.level in self.of_a_parameter:
            return factors
        return {self.parameters[name].resource: factor for name, factor in factors.items()}

    def fit_of(self, backend: str, unknowns: np.ndarray, seen: pd.DataFrame) -> BackendFit:
        """Without its errors. `seen` has the rates that gave the unknowns."""
        shares = {}
        for name, adjustment in self.adjustments(unknowns, Place("backend", backend)).items():
            parameter, cost = self.parameters[name], exp(adjustment)
            shares[name] = float(f"{parameter.guess / cost if parameter.peak else parameter.guess * cost:.4g}")
        own = seen[seen["backend"] == backend]
        kinds = sorted({one.fitted_as for one in common().architectures.values() if backend in one.backends})
        chips = sorted(set(seen["device"][seen["architecture"].isin(kinds)]))
        runs: defaultdict[str, dict[str, Slower]] = defaultdict(dict)
        for chip, build in sorted(set(zip(own["device"], own["build"], strict=True))):
            span = _span(backend, build)
            runs[chip][span] = self._by_resource(unknowns, Place("run", backend, f"{chip} {span}"))
        spans = [f"-{build}" for build in GENERATIONS[backend]]
        return BackendFit(
            shares=shares,
            generations={span: self.factors(unknowns, Place("generation", backend, span)) for span in spans},
            architectures={kind: self.factors(unknowns, *self._of_its_kind(backend, kind)) for kind in kinds},
            chips={chip: self._by_resource(unknowns, Place("chip", backend, chip)) for chip in chips},
            runs=dict(runs),
            covers=_covers(own),
            measured_architectures=sorted(set(own["architecture"])),
            builds=_builds(own),
        )


class Gpus(Stock):
    parameters = PARAMETERS
    of_a_parameter: ClassVar = {"all": 1.0, "backend": 0.7, "driver": 0.9, "generation": 0.4, "architecture": 0.1}
    of_a_resource: ClassVar = {"architecture": 0.06, "chip": 0.06, "run": 0.11}


class Cpus(Stock):
    parameters = CPU_PARAMETERS
    of_a_parameter: ClassVar = {"all": 1.0, "driver": 0.4, "architecture": 0.3, "chip": 0.4}
    of_a_resource: ClassVar = {"chip": 0.1, "run": 0.06}


_EARLY, _LATE, _LATEST = f"-{REWORKED}", f"{AFTER_THE_PULL_REQUEST}-", f"{WIDENED}-"
_RESOURCES = {
    "memory": ("npu_bandwidth", "dma_request", "dma_row", "dot_tile"),
    "host": ("enqueue", "launch", "wake", "remap_bandwidth"),
    "handover": ("round_trip",),
    "chunks": ("chunk_vector",),
    "cpu": ("cpu_bandwidth", "cpu_rate"),
    "arithmetic": (
        *("peak_rate", "dequantise_tile", "convert_vector", "store_vector", "load_vector", "attention_op"),
        *("softmax_row", "softmax_vector", "stream_vector", "sigmoid_vector", "gelu_vector", "recurrence_vector"),
    ),
}
_RESOURCE_OF = {name: resource for resource, names in _RESOURCES.items() for name in names}
_OF_A_PERIODS_PARAMETER = 0.2  # how far a period may move one parameter
# And a whole resource.
_OF_A_PERIOD = {"memory": 0.1, "host": 0.3, "handover": 1, "chunks": 1, "cpu": 0.6, "arithmetic": 0.3}
_OF_A_CHIP = {"memory": 0.15, "host": 0.3, "handover": 1, "chunks": 0.12, "cpu": 0.25, "arithmetic": 0.12}


class HexagonBuilds(Hierarchy):
    """How the builds before and after the pull request differ from it, by Qualcomm's rates.

    The devices' own figures stay as the pull request's table fits them. This fit gives factors on their work.
    """

    parameters = _RESOURCE_OF
    noise: ClassVar = {"prefill": 0.12, "decode": 0.12}
    outlying: ClassVar = {"prefill": 0.1, "decode": 0.1}

    def places(self, observation: Observation) -> tuple[Place, ...]:
        build = observation.about["build"]
        periods = [_EARLY] if build < REWORKED else [_LATE] if build < WIDENED else [_LATE, _LATEST]
        chip = Place("chip", "hexagon", observation.about["device"])
        return *(Place("generation", "hexagon", period) for period in periods), chip

    def terms(self, place: Place, name: str) -> list[Term]:
        resource = _RESOURCE_OF[name]
        if place.level == "chip":
            return [Term(place, resource, _OF_A_CHIP[resource])]
        if place.of == _LATEST:  # its four rates are of one model's prefill, and say nothing of single parameters
            return [Term(place, resource, _OF_A_PERIOD[resource])]
        both_periods = place._replace(of="")  # they share a part, since one harness measured them
        spreads = {name: _OF_A_PERIODS_PARAMETER, resource: _OF_A_PERIOD[resource]}
        return [Term(one, moves, spread) for one in (both_periods, place) for moves, spread in spreads.items()]

    def split(self, observation: Observation) -> Split:
        device = observation.device
        owed = dict(zip(device.timed, observation.workload.seconds_by_figure(device), strict=True))
        guessed = [owed.pop(name) for name in self.parameters]
        return Split(np.array(guessed), sum(owed.values()))

    def fit_of(self) -> BackendFit:
        """Fitted to every rate, without its errors."""
        periods = [Place("generation", "hexagon", period) for period in (_EARLY, _LATE, _LATEST)]
        chips = {
            chip: self.factors(self.whole, Place("chip", "hexagon", chip)) for chip in self.table["device"].unique()
        }
        return BackendFit(
            generations={place.of: self.factors(self.whole, place) for place in periods},
            runs={chip: {_EARLY: slower, _LATE: slower} for chip, slower in chips.items()},  # not the pull request's
            covers=_covers(self.table),
            builds=sorted({OF_THE_PULL_REQUESTS, *_builds(self.table.query("group != 'fitted'"))}),
        )
