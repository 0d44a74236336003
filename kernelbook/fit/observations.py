"""A measured time with the ops that it stands for, and how such times are left out of a fit."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kernelbook.device.device import Device
from kernelbook.logs.rows import Row
from kernelbook.models import pricing
from kernelbook.models.pricing import Priced, roofline_seconds
from kernelbook.models.rates import regime
from kernelbook.models.setup import Setup, covers
from kernelbook.sim.workload import Workload


@dataclass(frozen=True, eq=False)
class Observation:
    """One test of a user's log, or one row of a published table."""

    ops: list[Priced]
    device: Device
    seconds: float
    roofline: float  # the seconds that the plain roofline gives
    kind: str = "op"  # or a phase: the model may be better at one kind than at another
    configuration: Hashable = None  # observations that share one, such as a before and an after, are left out together
    side: str = ""  # two sides of one configuration and kind make a speedup
    covers: frozenset[str] = frozenset()  # as `Fit.covers`
    tokens: int = 0  # of all the sequences of a whole model's test
    about: Mapping[Any, Any] = field(default_factory=dict)  # what its source says of it, by column
    repeats: Sequence[Row] = ()  # the rows of a log that it is the mean of

    @cached_property
    def workload(self) -> Workload:
        return pricing.workload(self.ops)

    def row(self) -> dict[str, Any]:
        """Its row in a table of observations, which is what gets scored."""
        own = {name: getattr(self, name) for name in ("roofline", "configuration", "side", "covers")}
        return {**self.about, **own, "published": self.seconds}


def of_ops(ops: list[Priced], device: Device, seconds: float, **fields: Any) -> Observation:
    """The time of some ops, all of which count in its roofline."""
    roofline = sum(one.whole_calls * one.plan.roofline.seconds(one.plan.op) for one in ops)
    return Observation(ops, device, seconds, roofline, **fields)


def of_rate(setup: Setup, phase: str, counts: tuple[int, int, int], tokens_per_s: float, **fields: Any) -> Observation:
    """A whole model's rate, with the roofline of its estimate. `counts` are n_prompt, n_gen and depth."""
    ops = setup.ops(*counts)
    tokens = setup.tokens(*counts[:2])
    fields |= {"kind": regime(phase, setup.options.parallel), "covers": covers(setup.model, phase), "tokens": tokens}
    return Observation(ops, setup.device, tokens / tokens_per_s, roofline_seconds(ops), **fields)


def folds(groups: Iterable[Hashable]) -> dict[Hashable, np.ndarray]:
    """`groups` names the group of each observation. For each group, this marks its observations."""
    numbers: dict[Hashable, int] = {}
    number_of = np.array([numbers.setdefault(group, len(numbers)) for group in groups])
    return {group: number_of == number for group, number in numbers.items()}


def left_out(
    groups: Collection[Hashable], predict: Callable[[Any, np.ndarray], ArrayLike], never: Collection[Hashable] = ()
) -> np.ndarray:
    """A prediction of each observation that has seen nothing of its group. Those of the groups in `never` get NaN.

    `predict` is given a group and the marks of its observations, and predicts these from the others.
    """
    predicted = np.full(len(groups), np.nan)
    for group, out in folds(groups).items():
        if group not in never:
            predicted[out] = predict(group, out)
    return predicted
