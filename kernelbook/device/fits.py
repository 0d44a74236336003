"""A backend's fit to the published rates, as `make refit` stores it in `data/backends/`."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from kernelbook.device.common import FOLDER, common
from kernelbook.device.device import Chip, Generation
from kernelbook.structured import read_toml

Slower = dict[str, float]  # how many times as long each parameter's work takes. One that is left out has 1
Knowledge = Literal["measured", "datasheet", "unknown"]


class BackendFit(NamedTuple):
    shares: Mapping[str, float] = {}  # by parameter, in the newest build
    generations: Mapping[str, Slower] = {}  # by their builds: "-7000" is before that one, and "7000-" from it on
    architectures: Mapping[str, Slower] = {}
    chips: Mapping[str, Slower] = {}
    covers: Mapping[str, list[str]] = {}  # by each chip that has published rates, as `Fit.covers`
    measured_architectures: Sequence[str] = ()
    errors: Mapping[str, dict[str, float]] = {}  # by what is known of a chip, as `Fit.errors`

    def periods(self) -> tuple[Generation, ...]:
        found = []
        for builds, slower in self.generations.items():
            since, before = (int(build) if build else None for build in builds.split("-"))
            found.append(Generation(since=since, before=before, slower=slower))
        return tuple(found)

    def slower(self, parameter: str, chip: Chip) -> float:
        """Than the backend's other chips."""
        of_its_kind = self.architectures.get(fitted_as(chip), {}).get(parameter, 1)
        return of_its_kind * self.chips.get(chip.id, {}).get(parameter, 1)

    def knowledge(self, chip: Chip) -> Knowledge:
        """Whether this chip has published rates, or only others of its architecture, or none."""
        if chip.id in self.covers:
            return "measured"
        return "datasheet" if fitted_as(chip) in self.measured_architectures else "unknown"


def fitted_as(chip: Chip) -> str:
    architecture = common().architectures.get(chip.architecture)
    return architecture.fitted_as if architecture else ""


def path_of(backend: str) -> Path:
    return FOLDER / f"{backend}.toml"


@cache
def shipped(backend: str) -> BackendFit:
    return BackendFit(**read_toml(path_of(backend)))
