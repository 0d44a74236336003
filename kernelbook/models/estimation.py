"""`kb.estimate`: a whole model's rates on a device, what limits them, and what would raise them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from math import inf
from typing import Any, NamedTuple

import numpy as np

from kernelbook.catalogue import DesignLike, DeviceLike, design_of, load_devices
from kernelbook.design.dispatch import Overlay
from kernelbook.design.plan import VARIANTS
from kernelbook.device.backends import in_build
from kernelbook.device.cpu import with_threads
from kernelbook.device.device import UNITS
from kernelbook.errors import InputError, choose, require_count
from kernelbook.models import estimate_text
from kernelbook.models.estimate_text import Run
from kernelbook.models.notes import about_the_kernels, about_the_run, idle_choices
from kernelbook.models.options import KV_TYPES, CacheTypes, Options
from kernelbook.models.pricing import Priced, require_right, workload
from kernelbook.models.rates import PHASES, Rate, rate_of
from kernelbook.models.setup import Setup
from kernelbook.models.sources import ModelLike, load_model
from kernelbook.models.speculation import load_draft
from kernelbook.models.what_if import checked_ops, what_if, with_changes
from kernelbook.shapes import FlashAttn, MulMat, MulMatId
from kernelbook.sim.workload import speedup, swept_seconds
from kernelbook.text import Document, Kind, Note, Table, noted, of_kind, plain

_KINDS: dict[type, str] = {MulMat: "matmul", MulMatId: "experts", FlashAttn: "attention"}  # the rest go by their roles


def _swept_seconds(setup: Setup, rate: Rate, name: str, values: list[Any]) -> np.ndarray:
    test = rate.n_prompt, rate.n_gen, rate.depth
    figure = setup.device.figures.get(name)
    if figure and UNITS[figure.unit].power:
        by_length = setup.ops_by_length(rate.n_gen, rate.depth) if setup.draft and not setup.draft.length else {}
        choices = map(workload, by_length.values() or [setup.ops(*test)])  # each value has its own best length
        return np.min([swept_seconds(work, setup.device, name, np.array(values, float)) for work in choices], axis=0)
    setups = [with_changes(setup, {name: value}) for value in values]  # a size, a count or a choice changes the plans
    return np.array([workload(checked_ops(one, setup, test)).seconds(one.device) for one in setups])


class Estimate(Document, list[Rate]):
    """A rate for each device, quant and test."""

    def __init__(self, runs: Sequence[Run], remarks: Sequence[Note] = (), changes: Sequence[str] = ()) -> None:
        """`changes` are the what-ifs that led here, in words."""
        super().__init__(rate for run in runs for rate in run.rates)
        self._runs = runs
        self._changes = changes
        first = runs[0].setup
        self.model = plain(first.model.name)
        self._devices = list(dict.fromkeys(run.setup.device.name for run in runs))
        self.device = ", ".join(self._devices)
        self.figures = first.device.figures
        caveats = _of_each(runs, [about_the_run(*run) + estimate_text.about_the_draft(run) for run in runs])
        self.notes = list(dict.fromkeys([*estimate_text.misfits(runs), *remarks, *caveats]))

    def what_if(self, faster: Mapping[str, Any] | None = None, **changes: Any) -> "Estimate":
        """The rates, each with its `speedup`, if ops were this many times `faster` and after these changes.

        A change is to a device figure (a number in its unit, or a factor such as "2x") or to a choice of the design.
        The result keeps this estimate's own changes, and its speedups are over this estimate.
        """
        outcomes = [what_if(run.setup, run.rates, faster or {}, changes) for run in self._runs]
        change = outcomes[0].change
        heading = f"What if: {change}."
        if self._changes:
            heading += f" That is on top of {'; '.join(self._changes)}, which the speedups do not count."
        runs = [Run(outcome.setup, outcome.rates) for outcome in outcomes]
        notes = _of_each(runs, [outcome.notes for outcome in outcomes])
        return Estimate(runs, [Note(heading), *notes], [*self._changes, change])

    def sweep(self, figure: str, values: Iterable[Any]) -> Any:
        """A table of each test's tokens per second, for each value of a device figure or of a choice of the design."""
        import pandas as pd  # the command does without it

        first = self._runs[0].setup
        name = choose("figure", figure, [*self.figures, *design_of(first.device, first.design).override_names])
        values = list(values)
        are_positive = all(isinstance(value, int | float | np.number) and 0 < value < inf for value in values)
        if name in self.figures and not (values and are_positive):
            raise InputError(f"a sweep needs positive values of {name}, in {self.figures[name].unit}")
        columns = {}
        for setup, rates in self._runs:
            for rate in rates:
                words = [setup.device.name] * (len(self._devices) > 1)
                words += [str(rate.quant)] * (len(self._runs) > len(self._devices))
                label = " ".join([*words, rate.test])
                columns[label] = setup.tokens(rate.n_prompt, rate.n_gen) / _swept_seconds(setup, rate, name, values)
        return pd.DataFrame(columns, pd.Index(values, name=name))

    def calls(self) -> Any:
        """A table with a row for each op of each test, the slowest first.

        It has the `test`; the `op` with its `kind` and `role`; its `plan` and `kernel`; and its `calls`, with their
        `seconds` in all. A product that joins several weights has a row for each, with its share of the calls.
        """
        import pandas as pd

        rows = []
        for setup, rate, ops in tests_of(self):
            timed = [(one, workload([one]).seconds(setup.device)) for one in ops]
            for one, seconds in sorted(timed, key=lambda pair: -pair[1]):
                plan = one.plan
                kind = _KINDS.get(type(plan.op), one.role)
                rows.append((rate.test, plan.op, kind, one.role, plan, plan.kernel, one.whole_calls, seconds))
        return pd.DataFrame(rows, columns=["test", "op", "kind", "role", "plan", "kernel", "calls", "seconds"])

    def as_json(self) -> list[dict[str, Any]]:
        records = []
        for setup, rates in self._runs:
            about = {"model": plain(setup.model.name), "device": setup.device.name, "provenance": "modelled"}
            for rate in rates:
                speedup = rate.speedup and rate.speedup._asdict()
                records.append(asdict(rate) | {"speedup": speedup} | about | {"notes": self.notes})
        return records

    def parts(self) -> list[str | Table]:
        below = of_kind(self.notes, Kind.REMARK, Kind.CAVEAT)
        return [*of_kind(self.notes, Kind.WARNING), *estimate_text.tables(self._runs), *below]


class Test(NamedTuple):
    setup: Setup
    rate: Rate
    ops: list[Priced]


def tests_of(estimate: Estimate) -> Iterator[Test]:
    for setup, rates in estimate._runs:
        for rate in rates:
            yield Test(setup, rate, setup.ops(rate.n_prompt, rate.n_gen, rate.depth))


def _of_each(runs: Sequence[Run], notes: Sequence[list[Note]]) -> list[Note]:
    """A note that does not hold for every run names its own devices, or its own quants."""
    holders: dict[Note, list[Run]] = {}
    for run, own in zip(runs, notes, strict=True):
        for note in dict.fromkeys(own):
            holders.setdefault(note, []).append(run)
    return [
        note if len(own) == len(runs) else Note(f"{estimate_text.names_among(own, runs)}: {note}", note.kind)
        for note, own in holders.items()
    ]


def _counts(name: str, given: int | str | Iterable[int]) -> list[int]:
    if isinstance(given, str):
        parts = [part.strip() for part in given.split(",")]
        counts = [int(part) if part.isascii() and part.isdigit() and len(part) < 19 else part for part in parts]
    else:
        counts = list(given) if isinstance(given, Iterable) else [given]
    for count in counts:
        require_count(name, count, 0)
    return list(dict.fromkeys(map(int, counts)))


def _quants(given: str | Iterable[str] | None) -> list[str | None]:
    if not isinstance(given, Iterable):
        return [given]
    names = given.split(",") if isinstance(given, str) else given
    distinct = {str(name).strip().upper(): str(name).strip() for name in names}
    return [name for name in distinct.values() if name] or [None]


def _flag(name: str, given: Any) -> bool:
    if given not in (True, False):
        raise InputError(f"{name} is True or False, not {given!r}")
    return bool(given)


def _with_gain(setup: Setup, rate: Rate, ops: list[Priced]) -> Rate:
    """The rate, with its speedup over the same test without the user's design."""
    test = rate.n_prompt, rate.n_gen, rate.depth
    require_right(one for one in ops + setup.ops_tried(*test) if one.is_of_the_design)
    stock = replace(setup, design=None, overrides=()).ops(*test)
    return replace(rate, speedup=speedup(workload(stock), workload(ops), setup.device, PHASES[rate.kind]))


def _run(setup: Setup, tests: list[tuple[int, int, int]]) -> tuple[Run, list[Note]]:
    """With notes on its design."""
    design = design_of(setup.device, setup.design)
    for op in design.design.ops() if isinstance(design, Overlay) else ():
        if not op.replaces:
            raise InputError(f"{op.name} has no place in a model: say which ops it replaces, as in replaces=('glu',)")
    has_users_kernels = isinstance(design, Overlay) and setup.variant == "after"
    rates, all_ops = [], []
    for test in tests:
        ops = setup.ops(*test)
        rate = rate_of(setup, *test, ops)
        rates.append(_with_gain(setup, rate, ops) if has_users_kernels else rate)
        all_ops += ops
    notes = about_the_kernels(design.name, all_ops) if has_users_kernels else []
    return Run(setup, rates), noted(Kind.REMARK, notes + idle_choices(all_ops, setup.design, setup.variant))


def estimate(
    model: ModelLike,
    device: DeviceLike | Iterable[DeviceLike],
    quant: str | Iterable[str] | None = None,
    n_prompt: int | str | Iterable[int] = 512,
    n_gen: int | str | Iterable[int] = 128,
    depth: int | str | Iterable[int] = 0,
    ubatch: int = 512,
    design: DesignLike = None,
    variant: str = "after",
    *,
    kv_type: str = "f16",
    backend: str | None = None,
    build: int | None = None,
    flash_attn: bool = True,
    size: float | str | None = None,
    parallel: int = 1,
    threads: int | None = None,
    draft: ModelLike | None = None,
    acceptance: float | str | None = None,
    draft_length: int | None = None,
) -> Estimate:
    """What llama-bench would give. As there, the counts may be lists, and 0 skips a test.

    `quant` and `device` may be lists too, and the device "all" is every bundled one that has the backend.

    With a `draft` (a model, "head" or "new-head"), decode is speculative, at the best `draft_length` if none is given.
    `acceptance` is the chance that a drafted token is kept if those before it were. llama-server prints another
    figure, accepted / generated: give that with the length of its drafts, as "0.58:3".
    """
    lengths = [(n, 0) for n in _counts("n_prompt", n_prompt) if n] + [(0, n) for n in _counts("n_gen", n_gen) if n]
    tests = [(*length, cached) for cached in _counts("depth", depth) for length in lengths]
    if not tests:
        raise InputError("there is no test to estimate: n_prompt and n_gen are both 0")
    if draft is not None and not any(generated for _, generated in lengths):
        raise InputError("a draft has no tokens to guess: n_gen is 0")
    quants = _quants(quant)
    if size is not None and len(quants) > 1:
        raise InputError("size is that of one file, so it needs one quant")
    variant = choose("variant", variant, VARIANTS)
    kv_type = choose("cache type", kv_type, KV_TYPES)
    devices = [in_build(with_threads(one, threads), build) for one in load_devices(device, design, backend)]
    options = Options(
        ubatch=ubatch,
        cache=CacheTypes(kv_type, kv_type),
        flash_attn=_flag("flash_attn", flash_attn),
        parallel=parallel,
        restores_depth=parallel == 1,  # llama-bench runs one sequence
    )
    models = [load_model(model, one, size) for one in quants]
    drafted = [(loaded, load_draft(loaded, draft, acceptance, draft_length)) for loaded in models]
    setups = [Setup(loaded, one, design, variant, options, draft=own) for one in devices for loaded, own in drafted]
    runs, notes = zip(*(_run(setup, tests) for setup in setups), strict=True)
    return Estimate(runs, _of_each(runs, notes))
