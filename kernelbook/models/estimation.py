"""`kb.estimate`: a whole model's rates on a device, what limits them, and what would raise them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from math import inf
from typing import Any

import numpy as np

from kernelbook.cost.device import UNITS
from kernelbook.cost.workload import swept_seconds
from kernelbook.design.catalogue import DesignLike, DeviceLike, design_of, load_device
from kernelbook.design.dispatch import Overlay
from kernelbook.design.plan import VARIANTS
from kernelbook.display import duration
from kernelbook.errors import InputError, choose, require_count
from kernelbook.models import ModelLike, load_model
from kernelbook.models.layers import CacheTypes
from kernelbook.models.notes import idle_choices, past_context
from kernelbook.models.overlay import about_the_kernels, with_gain
from kernelbook.models.pricing import workload
from kernelbook.models.rates import PHASES, Rate, rate_of
from kernelbook.models.setup import KV_TYPES, Setup, covers
from kernelbook.models.what_if import what_if
from kernelbook.text import Document, Table, plain

_SHOWN = 0.02  # the least share of the time for which an op is listed


def _figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


class Estimate(Document, list[Rate]):
    """A rate for each test."""

    def __init__(
        self, setup: Setup, rates: Iterable[Rate], remarks: Sequence[str] = (), changes: Sequence[str] = ()
    ) -> None:
        """`changes` are the what-ifs that led here, in words."""
        super().__init__(rates)
        self._changes = changes
        self._setup, self.model, self.device = setup, plain(setup.model.name), setup.device.name
        self.figures = setup.device.figures
        self.notes = [*remarks, *setup.model.assumptions]
        if unvalidated := dict.fromkeys(PHASES[rate.kind] for rate in self if not rate.validated):
            types = ", ".join(sorted(kind.split()[1] for kind in covers(setup.model, "any")))
            self.notes.append(
                f"No measurement validates {' or '.join(unvalidated)} with {types} weights on this device and design: "
                "the rate may lie outside its interval. Calibrate to a log of your own."
            )
        if setup.cache != CacheTypes():
            self.notes.append(f"No published measurement validates a {setup.cache.key} cache.")
        self.notes += past_context(setup.model, {rate.test: rate.depth + rate.n_prompt + rate.n_gen for rate in self})
        if setup.ubatch > setup.batch and any(rate.n_prompt > setup.batch for rate in self):
            self.notes.append(f"ubatch={setup.ubatch} is cut to {setup.batch:,}, the size of llama-bench's batch.")
        if over := [rate.test for rate in self if rate.memory["needed"] > rate.memory["present"]]:
            self.notes.append(
                f"The model does not fit in the device's memory in {', '.join(over)}. The rates are as if it did."
            )

    def what_if(self, faster: Mapping[str, Any] | None = None, **changes: Any) -> "Estimate":
        """The rates, each with its `speedup`, if ops were this many times `faster` and after these changes.

        A change is to a device figure (a number in its unit, or a factor such as "2x") or to a choice of the design.
        The result keeps this estimate's own changes, and its speedups are over this estimate.
        """
        outcome = what_if(self._setup, self, faster or {}, changes)
        heading = f"What if: {outcome.change}."
        if self._changes:
            heading += f" That is on top of {'; '.join(self._changes)}, which the speedups do not count."
        return Estimate(outcome.setup, outcome.rates, [heading, *outcome.notes], [*self._changes, outcome.change])

    def sweep(self, figure: str, values: Iterable[float]) -> Any:
        """A table of each test's tokens per second, for each value of a device figure in its own unit."""
        import pandas as pd  # the command does without it

        setup, device = self._setup, self._setup.device
        figure, values = choose("figure", figure, device.figures), list(values)
        if not values or not all(isinstance(value, int | float | np.number) and 0 < value < inf for value in values):
            raise InputError(f"a sweep needs positive values of {figure}, in {device.figures[figure].unit}")
        columns = {}
        for rate in self:
            test = rate.n_prompt, rate.n_gen, rate.depth
            if UNITS[device.figures[figure].unit].power:
                seconds = swept_seconds(workload(setup.ops(*test)), device, figure, np.array(values, float))
            else:  # a size or a count changes the plans
                setups = (replace(setup, device=device.with_values({figure: value})) for value in values)
                seconds = np.array([workload(one.ops(*test)).seconds(one.device) for one in setups])
            columns[rate.test] = (rate.n_prompt + rate.n_gen) / seconds
        return pd.DataFrame(columns, pd.Index(values, name=figure))

    def as_json(self) -> list[dict[str, Any]]:
        about = {"model": self.model, "device": self.device, "provenance": "modelled", "notes": self.notes}
        return [asdict(rate) | {"speedup": rate.speedup and rate.speedup._asdict()} | about for rate in self]

    def parts(self) -> list[str | Table]:
        model, gains = self._setup.model, any(rate.speedup for rate in self)
        header = ["model", "size", "params", "device", "test", "t/s (modelled)", "80% interval", "roofline"]
        first = [self.model, _gib(model.bytes), f"{model.parameters / 1e9:.2f} B", self.device]
        rows = [
            [
                *first,
                r.test,
                _figure(r.tokens_per_s),
                f"{_figure(r.low)} to {_figure(r.high)}",
                _figure(r.roofline_tokens_per_s),
            ]
            + (["{:.2f}x ({:.2f} to {:.2f})".format(*r.speedup)] if r.speedup else [])
            for r in self
        ]
        parts: list[str | Table] = [Table(header + ["speedup"] * gains, rows)]
        for rate in {rate.kind: rate for rate in self}.values():  # the last test of each phase
            seconds = (rate.n_prompt + rate.n_gen) / rate.tokens_per_s
            parts.append(
                f"Where {rate.test} spends its {duration(seconds)}; "
                f"{rate.fallback_share:.0%} is in ops that no design models:"
            )
            rows = [
                [f"{op['share']:.0%}", op["op"], op["type"], f"{op['calls']:,}", op["kernel"], op["bound"]]
                for op in rate.ops
                if op["share"] >= _SHOWN
            ]
            parts.append(Table(["share", "of", "type", "calls", "kernel", "limited by"], rows))
        memory = {
            name: _gib(size) for name, size in max((rate.memory for rate in self), key=lambda m: m["needed"]).items()
        }
        text = "Memory: about {needed} of {present} (weights {weights}, cache {cache}, compute {compute})."
        return [*parts, text.format_map(memory), *self.notes]


def _counts(name: str, given: int | str | Iterable[int]) -> list[int]:
    if isinstance(given, str):
        parts = [part.strip() for part in given.split(",")]
        counts = [int(part) if part.isascii() and part.isdigit() and len(part) < 19 else part for part in parts]
    else:
        counts = list(given) if isinstance(given, Iterable) else [given]
    for count in counts:
        require_count(name, count, 0)
    return list(dict.fromkeys(map(int, counts)))


def estimate(
    model: ModelLike,
    device: DeviceLike,
    quant: str | None = None,
    n_prompt: int | str | Iterable[int] = 512,
    n_gen: int | str | Iterable[int] = 128,
    depth: int | str | Iterable[int] = 0,
    ubatch: int = 512,
    design: DesignLike = None,
    variant: str = "after",
    *,
    kv_type: str = "f16",
) -> Estimate:
    """What llama-bench would give. As there, the counts may be lists, and 0 skips a test."""
    require_count("ubatch", ubatch)
    tests = [(n, 0) for n in _counts("n_prompt", n_prompt) if n] + [(0, n) for n in _counts("n_gen", n_gen) if n]
    if not tests or not (depths := _counts("depth", depth)):
        raise InputError("there is no test to estimate: n_prompt and n_gen are both 0")
    variant, kv_type = choose("variant", variant, VARIANTS), choose("cache type", kv_type, KV_TYPES)
    setup = Setup(
        load_model(model, quant),
        load_device(device, design),
        design,
        variant,
        int(ubatch),
        CacheTypes(kv_type, kv_type),
    )
    backend = design_of(setup.device, design)
    has_users_kernels = isinstance(backend, Overlay) and variant == "after"
    rates, all_ops = [], []
    for cached in depths:
        for test in tests:
            ops = setup.ops(*test, cached)
            rate = rate_of(setup, *test, cached, ops)
            rates.append(with_gain(setup, rate, ops) if has_users_kernels else rate)
            all_ops += ops
    notes = about_the_kernels(backend.name, all_ops) if has_users_kernels else []
    return Estimate(setup, rates, notes + idle_choices(all_ops, design, variant))
