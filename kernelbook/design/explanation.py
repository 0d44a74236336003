"""`kb.explain`: a plan's time, what limits it, and whether it is right."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelbook.design.dispatch import STOCK
from kernelbook.design.gpu.profile import Profile, profile_of
from kernelbook.design.gpu.sm import FMA, MATRIX
from kernelbook.design.plan import Cost, Launch, Plan, launches_of, packs_of, require_plan, speedup, verdicts, work_of
from kernelbook.device.device import Device
from kernelbook.sim import simulator
from kernelbook.sim.buffers import Buffer
from kernelbook.sim.checker import Finding
from kernelbook.sim.packing import Packed, pack
from kernelbook.sim.simulator import schedule
from kernelbook.sim.steps import IN_FLIGHT, Pipeline
from kernelbook.sim.workload import Interval, Workload, time_of
from kernelbook.text import Displayed, Section, duration

if TYPE_CHECKING:
    import pandas as pd


class Stall(NamedTuple):
    """`engine` spends this `share` of the op's time waiting for steps of one kind `on` another engine."""

    engine: str
    step: str
    on: str
    share: float


def _stretch(pipeline: Pipeline, device: Device, seconds: float) -> float:
    """Steps on pipes are timed for one block alone. Among the others, they are taken to slow down evenly."""
    if pipeline.pipes is None:
        return 1
    launch = sum(amount * device.cost(name) for name, amount in pipeline.overhead.items())
    return (seconds - launch) / schedule(pipeline, device.timed, device.costs())[1].max()


def engine_use(pipeline: Pipeline, device: Device, seconds: float) -> tuple[dict[str, float], list[Stall]]:
    """Each engine's busy share of `seconds`, and the stalls of the engine that finishes the op. Largest first."""
    main = pipeline.steps[-1].engine
    seconds /= _stretch(pipeline, device, seconds)
    # Without the laps that are left out, every gap is one that a single step waits.
    starts, ends = schedule(replace(pipeline, repeats=[]), device.timed, device.costs())
    busy: dict[str, float] = defaultdict(float)
    gaps: dict[tuple[str, str], float] = defaultdict(float)
    free = 0.0
    for step, count, start, end in zip(pipeline.steps, pipeline.counts(), starts.tolist(), ends.tolist(), strict=True):
        if step.engine == IN_FLIGHT:
            continue
        busy[step.engine] += count * (end - start) / seconds
        if step.engine == main:
            if start > free:
                blocker = pipeline.steps[max(step.after, key=ends.__getitem__)]
                gaps[blocker.kind, blocker.engine] += count * (start - free)
            free = end

    # The gaps say what the engine waits for, and the schedule with all its laps says for how long.
    _, ends = schedule(pipeline, device.timed, device.costs())
    idle = max(float(ends[-1]) / seconds - busy[main], 0)
    stalls = [Stall(main, *cause, idle * gap / sum(gaps.values())) for cause, gap in gaps.items()]
    # Equal shares keep their order, whatever this machine makes of their last digits.
    busiest_first = dict(sorted(busy.items(), key=lambda item: -round(item[1], 9)))
    return busiest_first, sorted(stalls, key=lambda stall: -round(stall.share, 9))


def timeline_of(plan: Plan) -> "pd.DataFrame":
    import pandas as pd  # slow to import, and seldom needed

    rows, begun = [], 0.0
    for launch, packed in zip(launches_of(plan, whole=True), packs_of(plan), strict=True):
        seconds = Workload([(packed, 1)]).seconds(plan.device)
        own = _timeline(launch.pipeline, plan.device, seconds)
        rows += [(engine, kind, begun + start, begun + end) for engine, kind, start, end in own]
        begun += seconds
    return pd.DataFrame(rows, columns=["engine", "kind", "start", "end"])


def _timeline(pipeline: Pipeline, device: Device, seconds: float) -> list[tuple[str, str, float, float]]:
    costs = device.costs() * device.slowdowns
    packed = pack(pipeline, device.timed)
    launch = float(packed.overhead @ costs)
    stretch = _stretch(pipeline, device, seconds)
    starts, ends = (times * stretch + launch for times in simulator.schedule(pipeline, device.timed, costs))
    rows = [("host", "launch", 0.0, launch)]
    for step, start, end in zip(pipeline.steps, starts, ends, strict=True):
        if step.engine != IN_FLIGHT:
            rows.append((step.engine, step.kind, start, end))
    loads = packed.load * costs
    if launch + loads.max() > ends.max() * (1 + 1e-9):  # the worker alone would have finished sooner
        rows.append(("shared by all", device.timed[loads.argmax()], launch, launch + loads.max()))
    return rows


class Timed(NamedTuple):
    """A pass of a kernel, or one of the ops that a stock plan is made of."""

    name: str
    seconds: float  # with its launch
    bound: str
    profile: Profile | None


def _timed(launch: Launch, packed: Packed, device: Device) -> Timed:
    work = Workload([(packed, 1)])
    seconds = work.seconds(device)
    profile = profile_of(launch.kernel, launch.pipeline, seconds) if launch.kernel and launch.pipeline.pipes else None
    return Timed(launch.name, seconds, next(iter(work.shares(device))), profile)


@dataclass(frozen=True, repr=False)
class Explanation(Displayed):
    """Every time here is modelled. `low` and `high` bound an 80% interval."""

    plan: Plan
    kernel: str
    seconds: float
    low: float
    high: float
    roofline_seconds: float
    flops: int
    bytes: int
    bound: str  # the figure with the largest share
    shares: dict[str, float]  # of the time, by device figure
    local_bytes: int
    buffers: list[Buffer]
    busy: dict[str, float]  # the fraction of the time that each engine works
    stalls: list[Stall]  # of the engine that finishes the op
    findings: list[Finding]
    speedup: Interval | None  # over the plan without its overrides, or a user's kernel over the stock one
    profile: Profile | None  # of a kernel on a GPU
    passes: list[Timed]  # `busy`, `stalls` and `profile` are those of the longest

    @cached_property
    def timeline(self) -> "pd.DataFrame":
        """Every step of the busiest worker: its engine, kind, start and end in seconds."""
        return timeline_of(self.plan)

    def sections(self) -> list[Section]:
        roofline = self.plan.roofline.bound(self.plan.op)
        # The roofline is the op's, whatever the plan.
        beaten = ". It is for cold operands, f32 on the vector units, and no int8" * (
            self.seconds < self.roofline_seconds
        )
        in_words = self.plan.device_hardware.in_words
        limits = [f"{in_words(name)} {share:.0%}" for name, share in self.shares.items() if share >= 0.01]
        span = f"{duration(self.low)} to {duration(self.high)}"
        rows = [
            *self.plan.sections(),
            ("Time", f"{duration(self.seconds)} modelled (80% interval {span})"),
            (
                "Roofline",
                f"{duration(self.roofline_seconds)}, set by {roofline}: {self.flops:,} FLOP, {self.bytes:,} B{beaten}",
            ),
            ("Limited by", ", ".join(limits)),
        ]
        if len(self.passes) > 1:
            times = "; ".join(f"{one.name} {duration(one.seconds)}, most in {one.bound}" for one in self.passes)
            longest = max(self.passes, key=lambda one: one.seconds).name
            rows.append(("Passes", times + f". The next rows are of {longest}" * bool(self.profile or self.stalls)))
        if self.profile:
            rows += self.profile.sections()
        elif len(self.busy) > 1:
            rows.append(
                ("Busy", ", ".join(f"{name} {share:.0%}" for name, share in self.busy.items() if share >= 0.01))
            )
            waits = [f"for {s.step!r} on {s.on} {s.share:.0%}" for s in self.stalls if s.share >= 0.01]
            rows.append(("Stalls", f"of {self.stalls[0].engine}: {', '.join(waits)} of the time" if waits else "none"))
        assumed = self.plan.device.unmeasured(self.shares)
        share = sum(self.shares[name] for name in assumed)
        if share >= 0.01:
            rows.append(("Assumed", f"{share:.0%} of the time rests on unmeasured defaults: {', '.join(assumed)}"))
        if self.speedup and self.plan.stock:
            gain = self.speedup
            stock = self.plan.stock
            is_same_kernel = (stock.kernel, type(stock.made_by)) == (self.kernel, type(self.plan.made_by))
            base = "the plan without overrides" if is_same_kernel else f"the stock {stock.backend_kernel()} kernel"
            base += "s" * (stock.kernel == STOCK and len(packs_of(stock)) > 1)
            text = f"{gain.value:.2f}x modelled ({gain.low:.2f}x to {gain.high:.2f}x) over {base}"
            if abs(gain.value - 1) < 1e-9:
                text += ": none of the time depends on the change"
            if isinstance(stock.made_by, Cost) and not is_same_kernel:
                text += ", whose time is only a formula"
            rows.append(("Speedup", text))
        elif self.plan.stock and not (self.findings or self.plan.is_substitute):
            rows.append(("Speedup", f"none, since in the stock plan {self.plan.stock.why_no_speedup()}"))
        return rows + [("Check", text) for text in self._about_the_check()]

    def _about_the_check(self) -> list[str]:
        if self.findings:
            return [f"FAILED, {rule}: {message}" for rule, message in self.findings]
        followed = [one.op for one in verdicts(self.plan)]
        if not followed:
            return ["none: this time is a formula, with no steps or buffers to check"]
        passed = "passed: every access is in bounds and ordered by a wait, all input is read"
        passed += ", and each result has one writer or is reduced"
        if not isinstance(self.plan.made_by, Cost) and followed != [self.plan.op]:
            passed += f". The op is large, so it was checked in part, and whole as {followed[0]}"
        return [passed]

    def as_dict(self) -> dict[str, Any]:
        plan = self.plan
        numbers = ["seconds", "low", "high", "roofline_seconds", "flops", "bytes", "bound", "shares", "local_bytes"]
        return {
            "op": str(plan.op),
            "device": plan.device.name,
            "variant": plan.variant,
            "kernel": self.kernel,
            "reason": plan.reason,
            "refused": [{"kernel": kernel, "reason": reason} for kernel, reason in plan.refused],
            "remarks": [text for _, text in plan.remarks()],
            "choices": plan.choices(),
            "unused": list(plan.unused),
            "provenance": "modelled",
            **{name: getattr(self, name) for name in numbers},
            "buffers": [{"name": b.name, "offset": b.offset, "size": b.size} for b in self.buffers],
            "busy": self.busy,
            "stalls": [stall._asdict() for stall in self.stalls],
            "findings": [finding._asdict() for finding in self.findings],
            "speedup": self.speedup._asdict() if self.speedup else None,
            "profile": self.profile._asdict() if self.profile else None,
            "passes": [one._asdict() | {"profile": one.profile and one.profile._asdict()} for one in self.passes],
        }

    def trace(self) -> dict[str, Any]:
        """The timeline in the Trace Event format, which Perfetto opens."""
        tracks = {engine: number for number, engine in enumerate(self.timeline["engine"].unique(), 1)}
        title = f"{self.plan.op} on {self.plan.device.name}, modelled"
        events = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}]
        events += [
            {"ph": "M", "pid": 1, "tid": n, "name": "thread_name", "args": {"name": e}} for e, n in tracks.items()
        ]
        for engine, kind, *times in self.timeline.itertuples(index=False):
            # Whole nanoseconds, so that rounding never makes neighbours overlap.
            start, end = (round(time * 1e9) for time in times)
            place = {"pid": 1, "tid": tracks[engine], "ts": start / 1e3, "dur": (end - start) / 1e3}
            events.append({"ph": "X", "name": kind, **place})
        return {"traceEvents": events, "displayTimeUnit": "ns"}


def explain(plan: Plan) -> Explanation:
    """Time and check a plan. If it has overrides, say too what they gain."""
    require_plan(plan)
    op, device = plan.op, plan.device
    work = work_of(plan)
    time = time_of(work, device, "op")
    launches = launches_of(plan)
    passes = [_timed(launch, packed, device) for launch, packed in zip(launches, packs_of(plan), strict=True)]
    floor = sum(map(partial(_least_seconds, plan), launches, passes))
    slowest, longest = max(zip(launches, passes, strict=True), key=lambda pair: pair[1].seconds)
    shares = work.shares(device)
    busy, stalls = engine_use(slowest.pipeline, device, longest.seconds)
    return Explanation(
        plan=plan,
        kernel=plan.kernel,
        seconds=time.value,
        low=max(time.low, floor),
        high=time.high,
        roofline_seconds=plan.roofline.seconds(op),
        flops=op.flops,
        bytes=op.bytes,
        bound=next(iter(shares)),
        shares=shares,
        local_bytes=plan.local_bytes,
        buffers=plan.local_buffers,
        busy=busy,
        stalls=stalls,
        findings=plan.check(),
        speedup=_over_its_stock(plan),
        profile=longest.profile,
        passes=passes,
    )


def _least_seconds(plan: Plan, launch: Launch, timed: Timed) -> float:
    """No error of the model takes the memory or a unit past its peak."""
    of_its_bytes = launch.pipeline.least["dram_bandwidth"] / plan.roofline.bytes_per_s / plan.device.headroom()
    busiest_unit = max(timed.profile.pipes[FMA], timed.profile.pipes[MATRIX]) if timed.profile else 0
    return max(of_its_bytes, timed.seconds * busiest_unit)


def _over_its_stock(plan: Plan) -> Interval | None:
    if plan.stock is None or plan.why_no_speedup() or plan.stock.why_no_speedup():
        return None
    return speedup(plan.stock, plan)
