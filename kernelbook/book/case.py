"""What a notebook is about: one model on one device. Here too are the tables that every notebook makes of it."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from kernelbook.cost.workload import Workload, speedup, time_of
from kernelbook.designs import DeviceLike, design_of, load_device, plan
from kernelbook.designs.base import VARIANTS, Plan
from kernelbook.errors import require_count
from kernelbook.models import load_model
from kernelbook.models.gguf_file import load_weight
from kernelbook.models.passes import BATCH, prompt_ops
from kernelbook.models.pricing import price, seconds_of, work_of, workload
from kernelbook.models.shapes import Matrix
from kernelbook.ops.weights import Weight, quantize
from kernelbook.shapes import Op


class BaseCase(ABC):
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
        for name, value in {"tokens": tokens, "ubatch": ubatch, "rounds": rounds}.items():
            require_count(name, value)
        require_count("seed", seed, 0)
        self.device, self.stored = load_device(device), load_model(model)
        self.habits = design_of(self.device, self.DESIGN).habits
        self.model, self.name, self.seed, self.rounds = self.stored, self.stored.name, seed, rounds
        self.ubatch = min(ubatch, BATCH)
        self.tokens = min(tokens, self.ubatch)

    @abstractmethod
    def op(self, name: str, tokens: int) -> Op:
        """One of the model's ops, by the name that the case gives it."""

    def _overrides(self, variant: str, overrides: dict[str, Any]) -> dict[str, Any]:
        return overrides

    def plan(self, name: str, tokens: int, variant: str = "after", **overrides: Any) -> Plan:
        return plan(self.op(name, tokens), self.device, self.DESIGN, variant, **self._overrides(variant, overrides))

    def ops(self, tokens: int, depth: int = 0) -> Counter[Op]:
        """Call counts for a prompt that follows `depth` cached tokens. One token is a step of decode."""
        return prompt_ops(self.model, tokens, ubatch=self.ubatch, depth=depth, habits=self.habits)

    def workload(self, tokens: int, variant: str, depth: int = 0, /, **overrides: Any) -> Workload:
        own = self._overrides(variant, overrides)
        return workload(price(self.ops(tokens, depth), self.device, variant, self.DESIGN, **own))

    def values(self, matrix: Matrix) -> Weight:
        """The file's own, or random numbers for a preset, in the type of `matrix`."""
        if self.stored.path:
            return quantize(load_weight(self.stored.path, matrix.name), matrix.type)
        random = np.random.default_rng([self.seed, matrix.rows, matrix.k])
        shape = (matrix.experts,) * (matrix.experts > 0) + (matrix.rows, matrix.k)
        return quantize(random.standard_normal(shape, np.float32), matrix.type)

    def _origin(self, *conversions: str) -> str:
        sentences = ["The weights are the file's own." if self.stored.path else "The weights are random numbers."]
        sentences += conversions
        size, room = sum(matrix.bytes for matrix in self.model.matrices), self.device.size("dram_size")
        if size > room:
            excess = f"{size / 1e9:.3g} GB, and the device has {room / 1e9:.3g} GB"
            sentences.append(f"They do not fit: they take {excess}. The rates are as if they did.")
        return " ".join([*sentences, *self.stored.assumptions])


def figures(case: BaseCase | Plan) -> pd.DataFrame:
    """The device's figures by name: value, unit, status, low, high, source, and cost (seconds per unit of work)."""
    rows = {
        name: (figure.value, figure.unit, figure.status, *(figure.range or [figure.value] * 2), figure.source)
        for name, figure in case.device.figures.items()
    }
    table = pd.DataFrame.from_dict(rows, "index", columns=["value", "unit", "status", "low", "high", "source"])
    return table.assign(cost=pd.Series(case.device.costs(), case.device.timed))


def peaks(case: BaseCase) -> tuple[float, float]:
    """FLOP per second, and DRAM bytes per second."""
    roofline = design_of(case.device, case.DESIGN).roofline(case.device)
    return roofline.flops_per_s, roofline.bytes_per_s


def totals(case: BaseCase, tokens: int, depth: int = 0) -> dict[str, int]:
    ops = case.ops(tokens, depth)
    return {total: sum(n * getattr(op, total) for op, n in ops.items()) for total in ("flops", "bytes")}


def rates(case: BaseCase, prompts: Iterable[int] | None = None, depth: int = 0) -> pd.DataFrame:
    """By prompt length: modelled tokens/s before and after, and speedup, each with its _low and _high."""
    if prompts is None:
        steps = {max(case.ubatch * i // 16, 1) for i in range(1, 33)}
        prompts = sorted(steps | {1, 2, 3, 4, 8, 16, case.tokens, case.ubatch, case.ubatch + 4})
    rows = {}
    for tokens in prompts:
        kind = "decode" if tokens == 1 else "prefill"
        before, after = (case.workload(tokens, variant, depth) for variant in VARIANTS)
        row: dict[str, float] = {**totals(case, tokens, depth)}
        for variant, work in (("before", before), ("after", after)):
            time = time_of(work, case.device, kind)
            row |= {variant: tokens / time.value}
            row |= {f"{variant}_low": tokens / time.high, f"{variant}_high": tokens / time.low}
        row["speedup"], row["speedup_low"], row["speedup_high"] = speedup(before, after, case.device, kind)
        rows[tokens] = row
    return pd.DataFrame.from_dict(rows, "index").rename_axis("tokens")


def what_if(case: BaseCase, name: str, tokens: int, changes: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """The modelled seconds and speedup of one op under each set of overrides, and the checker's verdict."""
    stock, rows = work_of(case.plan(name, tokens)), []
    for label, overrides in changes.items():
        plan = case.plan(name, tokens, **overrides)
        gain = speedup(stock, work_of(plan), case.device, changed=plan.device)
        verdict = ", ".join(dict.fromkeys(finding.rule for finding in plan.check())) or "passes"
        verdict = f"unused by the {plan.kernel} kernel" if plan.unused else verdict
        rows.append((label, seconds_of(plan), *gain, verdict))
    return pd.DataFrame(rows, columns=["change", "seconds", "speedup", "low", "high", "check"])
