"""A device: named figures, each with its unit, status and source. `docs/devices.md` gives the file format."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from math import inf, prod
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationError, field_validator, model_validator

from kernelbook.device import plausibility
from kernelbook.errors import InputError, describe, unknown
from kernelbook.text import Table


class Unit(NamedTuple):
    measures: str
    scale: float  # to bytes, seconds, cycles or operations
    power: int  # time grows as the value to this power; 0 for a figure that shapes the plan
    clocked: bool = False


def _family(measures: str, power: int, scales: Mapping[str, float]) -> dict[str, Unit]:
    return {name: Unit(measures, scale, power, "cycle" in name) for name, scale in scales.items()}


UNITS = {
    **_family("count", 0, {"count": 1}),
    **_family("size", 0, {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "GB": 1e9}),
    **_family("frequency", -1, {"MHz": 1e6, "GHz": 1e9}),
    **_family("time", 1, {"cycles": 1, "ns": 1e-9, "us": 1e-6, "ms": 1e-3}),
    **_family("bandwidth", -1, {"B/cycle": 1, "MB/s": 1e6, "GB/s": 1e9, "TB/s": 1e12}),
    **_family("rate", -1, {"FLOP/cycle": 1, "GFLOP/s": 1e9, "TFLOP/s": 1e12}),
}

Number = Annotated[float, Strict(), Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Build = Annotated[int, Strict(), Field(gt=0)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _name_misspelt_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
        return table


class Figure(_Table):
    value: Positive
    unit: str
    status: Literal["documented", "derived", "measured", "assumed", "fitted"] = "documented"
    range: tuple[Positive, Positive] | None = None
    follows: str | None = None  # the peak of which this is the part that software gets
    source: str = ""

    @model_validator(mode="before")
    @classmethod
    def _read_short_form(cls, figure: Any) -> Any:
        if isinstance(figure, dict | Figure):
            return figure
        if not (found := re.fullmatch(r"\s*(\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)\s*([A-Za-z]\S*)\s*", str(figure))):
            raise ValueError(
                f'must be a number with a decimal point and a unit, such as "89.6 GB/s", not {figure!r:.60}'
            )
        return {"value": float(found[1]), "unit": found[2]}

    @field_validator("unit")
    @classmethod
    def _known_unit(cls, unit: str) -> str:
        if unit not in UNITS:  # letter case matters here: Gb/s is not GB/s
            raise unknown("unit", unit, UNITS)
        return unit

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not 1e-9 <= self.value <= 1e15:
            raise ValueError(f"no hardware has a figure of {self.value:g} {self.unit}")
        if self.range is None and self.status in ("assumed", "fitted"):
            raise ValueError(f"a figure that is {self.status} needs range = [low, high]")
        if self.range and not self.range[0] <= self.value <= self.range[1]:
            raise ValueError(f"the value {self.value:g} is outside its range {list(self.range)}")
        if UNITS[self.unit].power == 0 and (self.base < 1 or (self.unit == "count" and self.value % 1)):
            raise ValueError(f"{self.value:g} {self.unit} is not a whole number")
        return self

    @property
    def base(self) -> float:
        return self.value * UNITS[self.unit].scale

    def scaled(self, factor: float) -> "Figure":
        range = self.range and (self.range[0] * factor, self.range[1] * factor)
        return Figure.model_validate(self.model_dump() | {"value": self.value * factor, "range": range})


class Fit(_Table):
    """What fitting left uncertain: the model's own error, and the covariance of the figures' logarithms."""

    # Root mean squares of the logarithm over left-out cells: by kind of cell, and over "all".
    errors: dict[str, Annotated[Number, Field(ge=0)]] = {}
    speedup_errors: dict[str, Annotated[Number, Field(ge=0)]] = {}
    covers: tuple[str, ...] = ()  # the phases and weight types of the whole-model cells, such as "decode q4_0"
    builds: tuple[Build, ...] | None = None  # of llama.cpp, that the errors hold for
    counts_fusions: bool | None = None  # its `enqueue` is for each launch, and not for each op of the graph
    figures: tuple[str, ...] = ()
    covariance: tuple[tuple[Number, ...], ...] = ()

    @model_validator(mode="after")
    def _square(self) -> Self:
        count = len(self.figures)
        if [len(row) for row in self.covariance] != [count] * count:
            raise ValueError(f"the covariance must be {count} x {count}, one row and column for each figure")
        if count and np.linalg.eigvalsh(self.covariance).min() <= 0:
            raise ValueError("the covariance must be positive definite")
        return self

    def without(self, names: Collection[str]) -> Self:
        """With no word on these figures."""
        kept = [number for number, name in enumerate(self.figures) if name not in names]
        covariance = tuple(tuple(self.covariance[a][b] for b in kept) for a in kept)
        return self.model_copy(update={"figures": tuple(self.figures[n] for n in kept), "covariance": covariance})


class Chip(_Table):
    """What a backend's fit wants to know of a chip, beside its peaks."""

    id: str = ""  # of a bundled chip, whose published rates then count
    architecture: str = ""
    clock_mhz: Positive | None = None
    power_w: Positive | None = None


class Generation(_Table):
    """In the builds from `since` to just `before` another, the work of these figures takes so many times as long."""

    since: Build | None = None
    before: Build | None = None
    slower: dict[str, Positive]

    def has(self, build: int) -> bool:
        return (self.since or 0) <= build < (self.before or inf)


class Device(_Table):
    format: Literal[1] = 1
    name: str
    title: str = ""
    design: str = "roofline"
    backend: str | None = None
    calibrated: Annotated[bool, Strict()] = False  # to a user's log
    build: Build | None = None  # of llama.cpp, unless an estimate names another
    threads: Build | None = None  # of a CPU, likewise
    chip: Chip | None = None
    sources: dict[str, str] = {}
    figures: dict[str, Figure]
    fit: Fit = Fit()
    generations: tuple[Generation, ...] | None = None
    extras: tuple[str, ...] | None = None  # the figures that a user's design brought, and the device's own lacks

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self._identity == other._identity

    @cached_property
    def _identity(self) -> str:
        """Devices key every cache, and text compares faster than nested tables."""
        return self.model_dump_json()

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Built anew, since a plain copy would keep what was cached."""
        return self.model_construct(
            **{name: getattr(self, name) for name in type(self).model_fields} | dict(update or {})
        )

    def __repr__(self) -> str:
        return f"Device({self.name!r})"

    def _repr_html_(self) -> str:
        rows = [
            (name, f"{f.value:g} {f.unit}", f.status, "{:g} to {:g}".format(*f.range) if f.range else "", f.source)
            for name, f in self.figures.items()
        ]
        return Table([self.title or self.name, "Value", "Status", "Range", "Source"], rows).html()

    def size(self, name: str) -> int:
        """A count, or a size in bytes."""
        if name not in self.figures:
            raise InputError(f"{self.name} has no parameter {name!r}: is the kernel for another chip?")
        return int(self.figures[name].base)

    @cached_property
    def timed(self) -> tuple[str, ...]:
        """The figures that set times and leave the plan alone. Vectors over figures are in this order."""
        return tuple(sorted(name for name, figure in self.figures.items() if UNITS[figure.unit].power))

    @cached_property
    def columns(self) -> dict[str, int]:
        """The place of each timed figure in such a vector."""
        return {name: number for number, name in enumerate(self.timed)}

    @cached_property
    def slowdowns(self) -> list[float]:
        """For each timed figure, how many times as long its work takes in this device's build."""
        own = [one for one in self.generations or () if self.build and one.has(self.build)]
        return [prod(one.slower.get(name, 1) for one in own) for name in self.timed]

    def headroom(self) -> float:
        """How many times faster it may be, if its peaks were measured while it was busy and no fit has mended that."""
        if self.calibrated or (self.fit.figures and self.backend != "cpu"):
            return 1
        peaks = [figure for figure in self.figures.values() if figure.status == "measured" and not figure.follows]
        factors = [peak.range[1] / peak.value for peak in peaks if peak.range and UNITS[peak.unit].power < 0]
        return max(factors, default=1)

    def unmeasured(self, names: Iterable[str]) -> list[str]:
        """Those of these figures that are only a design's defaults."""
        return [name for name in names if name in (self.extras or ()) and self.figures[name].status == "assumed"]

    def log_values(self) -> np.ndarray:
        return np.log([self.figures[name].base for name in self.timed])

    def exponents(self) -> np.ndarray:
        """The matrix that takes `log_values` to the logarithm of each figure's seconds per unit of work."""
        units = [UNITS[self.figures[name].unit] for name in self.timed]
        matrix = np.diag([float(unit.power) for unit in units])
        if "clock" in self.timed:
            matrix[[unit.clocked for unit in units], self.timed.index("clock")] = -1
        return matrix

    def costs(self) -> np.ndarray:
        return np.array(self._costs)

    @cached_property
    def _costs(self) -> list[float]:
        return np.exp(self.exponents() @ self.log_values()).tolist()

    def cost(self, name: str) -> float:
        """Seconds per byte, operation or occurrence."""
        return self._costs[self.columns[name]]

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with other figures: a number in the figure's own unit is exact, and "2x" doubles it.

        The figures that follow one of them keep their share of it.
        """
        figures = dict(self.figures)
        for name, value in values.items():
            old = self.figures[name]
            try:
                if isinstance(value, str) and value.strip().lower().endswith("x"):
                    figures[name] = old.scaled(float(value.strip()[:-1]))
                else:
                    number = float(value) if isinstance(value, str | np.number) else value
                    figures[name] = Figure(value=number, unit=old.unit, follows=old.follows, source="set by the user")
                for follower in self.followers(name):
                    if follower not in values:
                        figures[follower] = figures[follower].scaled(figures[name].value / old.value)
            except ValidationError as error:
                raise InputError(f"{name}: {describe(error)}") from None
            except ValueError:
                raise InputError(
                    f"{name} must be a number of {old.unit}, or a factor such as 2x, not {value!r}"
                ) from None
            if name in plausibility.EVEN_IN_A_WHAT_IF and not str(value).strip().lower().endswith("x"):
                plausibility.EVEN_IN_A_WHAT_IF[name].require(name, figures[name].base)
        return self.with_figures(figures)

    def followers(self, name: str) -> list[str]:
        """With their own followers. What follows a peak that is given in cycles follows the clock too."""
        clocked = {other for other, figure in self.figures.items() if UNITS[figure.unit].clocked}
        found = [name]
        for leader in found:  # it grows
            for other, figure in self.figures.items():
                by_the_clock = leader == "clock" and figure.follows in clocked and other not in clocked
                if (figure.follows == leader or by_the_clock) and other not in found:
                    found.append(other)
        return found[1:]

    def with_figures(self, figures: Mapping[str, Figure], **fields: Any) -> Self:
        return self.model_copy(update={"figures": {**self.figures, **figures}, **fields})

    def without(self, names: Collection[str]) -> Self:
        if not names:
            return self
        figures = {name: figure for name, figure in self.figures.items() if name not in names}
        extras = tuple(name for name in self.extras or () if name not in names) or None
        return self.model_copy(update={"figures": figures, "extras": extras, "fit": self.fit.without(names)})

    def stated(self) -> dict[str, float]:
        """Its figures in base units, and its chip's numbers. The generic engines' guess at the workers says nothing."""
        values = {
            name: 1 / self.cost(name) if UNITS[figure.unit].power < 0 else figure.base
            for name, figure in self.figures.items()
            if (name, figure.status) != ("workers", "assumed")
        }
        return values | {f"chip.{key}": value for key, value in self.chip or () if isinstance(value, int | float)}

    def require(self, known: Mapping[str, str], required: Collection[str]) -> None:
        """Refuse a missing, stray or absurd figure. `known` has those that it may have, with what each measures."""
        for name in self.figures:
            if name not in known and name not in (self.extras or ()):
                raise unknown("figure", name, [need for need in known if need not in self.figures] or known)
        for name, measures in known.items():
            units = " or ".join(unit for unit in UNITS if UNITS[unit].measures == measures)
            if name not in self.figures:
                if name in required or name in self.fit.figures:
                    raise InputError(f"the figure {name!r} is missing: add [figures.{name}], in {units}")
            elif UNITS[self.figures[name].unit].measures != measures:
                raise InputError(f"figures.{name} must be in {units}, not {self.figures[name].unit}")
            elif UNITS[self.figures[name].unit].clocked and "clock" not in self.figures:
                raise InputError(f"figures.{name} is in {self.figures[name].unit}, so the file needs a clock")
        for name in [*self.fit.figures, *filter(None, (figure.follows for figure in self.figures.values()))]:
            if name not in self.figures:
                raise unknown("figure", name, self.figures)
        plausibility.require_plausible(self.stated(), "cpu" if self.design.lower() == "roofline" else "other")
