"""What a notebook is about: one model on one device. Here too are the tables that every notebook makes of it."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from math import nan
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from kernelbook.catalogue import DeviceLike, design_of, load_device, plan
from kernelbook.design.plan import VARIANTS, Plan, seconds_of, work_of
from kernelbook.device import builds
from kernelbook.errors import InputError, require_count
from kernelbook.models.gguf_file import load_weight
from kernelbook.models.matrix import Matrix
from kernelbook.models.options import BATCH, Options
from kernelbook.models.passes import prompt_ops
from kernelbook.models.pricing import price, workload
from kernelbook.models.sources import load_model
from kernelbook.ops.weights import Weight, quantize
from kernelbook.shapes import AnyOp
from kernelbook.sim.workload import Workload, speedup, time_of


class BaseCase(ABC):
    """A notebook's parameters, checked and loaded. Each pull request's `Case` gives names to the model's ops."""

    DESIGN: ClassVar[str]

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: DeviceLike,
        *,
        tokens: int,
        ubatch: int,
        seed: int,
        rounds: int,
    ) -> None:
        require_count("tokens", tokens)
        require_count("ubatch", ubatch)
        require_count("rounds", rounds)
        require_count("seed", seed, 0)
        self.device = load_device(device)
        self.stored = load_model(model)  # in the types of its file or preset
        self.model = self.stored  # a subclass may change its types to those that the design takes
        self.name = self.stored.name
        self.seed = seed
        self.rounds = rounds
        self.ubatch = min(ubatch, BATCH)
        self.tokens = min(tokens, self.ubatch)
        self.options = Options(self.ubatch).on(builds.in_build(self.device, builds.OF_THE_PULL_REQUESTS), self.DESIGN)

    @abstractmethod
    def op(self, name: str, tokens: int) -> AnyOp:
        """One of the model's ops, by the name that the case gives it."""

    def _overrides(self, variant: str, overrides: dict[str, Any]) -> dict[str, Any]:
        """A subclass adds the overrides that its notebook's parameters stand for."""
        return overrides

    def plan(self, name: str, tokens: int, variant: str = "after", **overrides: Any) -> Plan:
        return plan(self.op(name, tokens), self.device, self.DESIGN, variant, **self._overrides(variant, overrides))

    def ops(self, tokens: int, depth: int = 0) -> Counter[AnyOp]:
        """Call counts for a prompt that follows `depth` cached tokens. One token is a step of decode."""
        return prompt_ops(self.model, tokens, self.options, depth=depth)

    def workload(self, tokens: int, variant: str, depth: int = 0, /, **overrides: Any) -> Workload:
        """An experiment on a design: every op that the design models must take the overrides."""
        own = tuple(self._overrides(variant, overrides).items())
        ops = price(self.ops(tokens, depth), self.device, self.DESIGN, variant, own)
        for one in ops:
            if one.refusal and not one.plan.is_fallback():
                raise InputError(one.refusal)
        return workload(ops)

    def values(self, matrix: Matrix) -> Weight:
        """The weight, in the type of `matrix`. It is the file's own, or random numbers if the model has no file."""
        if self.stored.path:
            return quantize(load_weight(self.stored.path, matrix.name), matrix.type)
        random = np.random.default_rng([self.seed, matrix.rows, matrix.k])
        shape = (matrix.experts, matrix.rows, matrix.k) if matrix.experts else (matrix.rows, matrix.k)
        return quantize(random.standard_normal(shape, np.float32), matrix.type)

    def _origin(self, *conversions: str) -> str:
        sentences = ["The weights are the file's own." if self.stored.path else "The weights are random numbers."]
        sentences += conversions
        size = sum(matrix.bytes for matrix in self.model.matrices)
        room = self.device.size("dram_size")
        if size > room:
            excess = f"{size / 1e9:.3g} GB, and the device has {room / 1e9:.3g} GB"
            sentences.append(f"They do not fit: they take {excess}. The rates are as if they did.")
        if self.model.sharing_layers:
            sentences.append(
                f"The ops are those of llama.cpp at the pull request. Today's {builds.DROPPED_TOKENS.effect}, "
                "and so does far less in prefill."
            )
        return " ".join([*sentences, *self.stored.assumptions])


def figures(case: BaseCase | Plan) -> pd.DataFrame:
    """The device's parameters by name: value, unit, status, low, high, source, and cost (seconds per unit of work)."""
    rows = {}
    for name, parameter in case.device.figures.items():
        low, high = parameter.range or (parameter.value, parameter.value)
        rows[name] = parameter.value, parameter.unit, parameter.status, low, high, parameter.source
    table = pd.DataFrame.from_dict(rows, "index", columns=["value", "unit", "status", "low", "high", "source"])
    return table.assign(cost=pd.Series(case.device.costs(), case.device.timed))


def peaks(case: BaseCase) -> tuple[float, float]:
    """FLOP per second, and DRAM bytes per second."""
    roofline = design_of(case.device, case.DESIGN).hardware.roofline(case.device)
    return roofline.flops_per_s, roofline.bytes_per_s


def totals(case: BaseCase, tokens: int, depth: int = 0) -> dict[str, int]:
    """The flops and bytes of a whole prompt."""
    calls = case.ops(tokens, depth)
    return {
        "flops": sum(count * op.flops for op, count in calls.items()),
        "bytes": sum(count * op.bytes for op, count in calls.items()),
    }


def _usual_prompts(case: BaseCase) -> list[int]:
    """Even steps up to two micro-batches, a few short prompts, and one that just overflows a micro-batch."""
    steps = {max(case.ubatch * i // 16, 1) for i in range(1, 33)}
    return sorted(steps | {1, 2, 3, 4, 8, 16, case.tokens, case.ubatch, case.ubatch + 4})


def rates(case: BaseCase, prompts: Iterable[int] | None = None, depth: int = 0) -> pd.DataFrame:
    """By prompt length: modelled tokens/s before and after, and speedup, each with its _low and _high."""
    if prompts is None:
        prompts = _usual_prompts(case)
    rows = {}
    for tokens in prompts:
        kind = "decode" if tokens == 1 else "prefill"
        before, after = (case.workload(tokens, variant, depth) for variant in VARIANTS)
        row: dict[str, float] = {**totals(case, tokens, depth)}
        for variant, work in (("before", before), ("after", after)):
            time = time_of(work, case.device, kind)
            row[variant] = tokens / time.value
            row[f"{variant}_low"] = tokens / time.high
            row[f"{variant}_high"] = tokens / time.low
        row["speedup"], row["speedup_low"], row["speedup_high"] = speedup(before, after, case.device, kind)
        rows[tokens] = row
    return pd.DataFrame.from_dict(rows, "index").rename_axis("tokens")


def _verdict(plan: Plan) -> str:
    if plan.unused:
        return f"unused by the {plan.kernel} kernel"
    broken_rules = dict.fromkeys(finding.rule for finding in plan.check())
    return ", ".join(broken_rules) or "passes"


def what_if(case: BaseCase, name: str, tokens: int, changes: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """The modelled seconds and speedup of one op under each set of overrides, and the checker's verdict.

    A plan that fails the check has a time, and no speedup.
    """
    stock = work_of(case.plan(name, tokens))
    rows = []
    for label, overrides in changes.items():
        plan = case.plan(name, tokens, **overrides)
        gain = (nan, nan, nan) if plan.check() else speedup(stock, work_of(plan), case.device, changed=plan.device)
        rows.append((label, seconds_of(plan), *gain, _verdict(plan)))
    return pd.DataFrame(rows, columns=["change", "seconds", "speedup", "low", "high", "check"])
