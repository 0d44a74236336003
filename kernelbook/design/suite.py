"""`verify`: the tests that every kernel must pass, whoever wrote it.

Beside random inputs, further ones expose the usual mistakes, such as a lost product or a softmax without its maximum.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from kernelbook.design.dispatch import Chain, Formula, Link, Overlay, override_names, planned, spelt_out
from kernelbook.design.kernel import Kernel, is_for, stated_op
from kernelbook.design.ops.op import Op
from kernelbook.design.ops.stated import Stated
from kernelbook.design.origin import KernelError
from kernelbook.design.plan import Plan, on_its_op
from kernelbook.design.resizing import past_the_first_tile, with_more_turns
from kernelbook.design.trying import to_run, tried, why_not_run
from kernelbook.device.device import Device, Figure
from kernelbook.device.hardware import FALLBACK
from kernelbook.errors import InputError, require_count
from kernelbook.ops.weights import TYPES
from kernelbook.shapes import BLOCKS, AnyOp, FlashAttn, MulMat, MulMatId, is_quantised
from kernelbook.spelling import parse_op
from kernelbook.text import Document, Table

_OPS_OF_EACH_KIND = 4
_TYPES = ("f32", "q4_0", "bf16", "f16", "q8_0")
# Rows, k and tokens, the most ragged first. The later ones are for kernels that need round sizes.
_PRODUCTS = [
    (37, 1100, 3),
    (75, 288, 37),
    (203, 2336, 1),
    (45, 1280, 21),
    (22, 1280, 1),
    (96, 352, 37),
    (1, 300, 11),
    (32, 2048, 70),
    (256, 1024, 1),
    (128, 1024, 64),
]
_ATTENTION = [
    FlashAttn(heads=6, kv_heads=2, tokens=37, kv=333, dk=64, dv=64),
    FlashAttn(heads=3, kv_heads=1, tokens=1, kv=500, dk=64, dv=64),
    FlashAttn(heads=2, kv_heads=2, tokens=5, kv=70, dk=40, dv=64),
    FlashAttn(heads=4, kv_heads=2, tokens=64, kv=512, dk=128, dv=128),
    FlashAttn(heads=8, kv_heads=2, tokens=1, kv=301, dk=128, dv=128),
    FlashAttn(heads=8, kv_heads=2, tokens=1, kv=1024, dk=128, dv=128),
    FlashAttn(heads=2, kv_heads=2, tokens=1, kv=1024, dk=64, dv=64),
    FlashAttn(heads=2, kv_heads=2, tokens=128, kv=256, dk=64, dv=64),
    FlashAttn(heads=2, kv_heads=1, tokens=1, kv=256, dk=256, dv=256),
]
_SMALL_ATTENTION = FlashAttn(heads=6, kv_heads=2, tokens=5, kv=70, dk=64, dv=64)
_OF_ATTENTION: list[dict[str, Any]] = [
    {"mask": False},
    {"sinks": True},
    {"sequences": 2, "kv": 1024},
    {"max_bias": 8},
    {"logit_softcap": 2},
    {"key_type": "q8_0", "value_type": "q8_0"},
]
# Each has one feature that is easy to forget, so that a kernel that refuses one is still tried on the others.
_FEATURES: list[Sequence[AnyOp]] = [
    *([replace(op, **one) for op in (_SMALL_ATTENTION, *_ATTENTION) if op.dk % 32 == 0] for one in _OF_ATTENTION),
    [
        MulMat(48, 256, tokens, type, batch=batch, repeat=repeat)
        for batch, repeat in [((3, 2), (2, 2)), ((3, 1), (1, 1))]
        for tokens in (3, 1)
        for type in TYPES
    ],
]
_PlanOf = Callable[[AnyOp, Device], Plan | None]
_FEW_WORKERS = {"workers": Figure(value=3, unit="count"), "blocks_per_worker": Figure(value=1, unit="count")}


class Trial(NamedTuple):
    kernel: str
    op: str
    nmse: float | None  # the worst of all the orders
    failures: list[str]


class Verification(Document, list[Trial]):
    """A trial for each kernel and op. It is true if all of them passed."""

    @property
    def failures(self) -> list[str]:
        return [f"{trial.kernel}, {trial.op}: {failure}" for trial in self for failure in trial.failures]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def parts(self) -> list[str | Table]:
        rows = []
        for trial in self:
            error = "" if trial.nmse is None else f"{trial.nmse:.0e}"
            rows.append([trial.kernel, trial.op, error, "FAILED" if trial.failures else "passed"])
        return [Table(["kernel", "op", "NMSE against float64", "verdict"], rows), *self.failures]


def trials_of(
    chain: Chain,
    device: Device,
    ops: Iterable[AnyOp | str] | None,
    orders: int,
    tolerance: float | None,
    overrides: Mapping[str, Any],
) -> Verification:
    """Of the kernels that the chain adds, each of which must take some op, or else of all that it has."""
    require_count("orders", orders)
    is_added = isinstance(chain, Overlay)
    kernels = chain.design.kernels if isinstance(chain, Overlay) else chain.all_links
    given = None if ops is None else [parse_op(op) if isinstance(op, str) else op for op in _as_list(ops)]
    overrides = spelt_out(overrides, override_names(chain, device))
    named = chain.read({name: one for name, one in overrides.items() if name in chain.override_names}).get("kernel")
    groups = _ragged_ops() if given is None else [_Group([op], 1) for op in given if not isinstance(op, Op)]
    few = device.with_figures(_FEW_WORKERS)
    trials = Verification()
    refusals: dict[AnyOp, str] = {}
    for kernel in kernels:
        if kernel.name == FALLBACK or named not in (None, kernel.name):
            continue
        refused: dict[AnyOp, str] = {}
        plan_of = partial(_plan, kernel, chain, overrides, refused)
        stated = stated_op(kernel) if given is None and not isinstance(kernel, Formula) else None
        wanted = [stated] if stated else [op for op in given or () if isinstance(op, Op)]
        own = [trial for op in wanted for trial in _on_its_own_op(plan_of(op, device), orders, tolerance)]
        plans = list(_plans(plan_of, _around(stated, plan_of, device) if stated else groups, (device, few)))
        if plans and given is None:
            plans += _larger(plans)
        own += [_trial(made, orders, tolerance) for made in plans]
        if not own and is_added:
            reason = next(iter(refused.values()), "they are of another kind")
            own = [Trial(kernel.name, "any op", None, [f"it takes none of the ops, so give ops=[...]: {reason}"])]
        trials += own
        refusals |= refused
    if not len(trials):
        raise InputError(f"no kernel of the design {chain.name} takes any of these ops")
    taken = {trial.op for trial in trials}
    if is_added and "any op" not in taken:
        for op in (op for op in given or () if str(op) not in taken):
            reason = refusals.get(op, "it is of another kind")
            trials.append(Trial(chain.name, str(op), None, [f"no kernel takes it, so it was not tried: {reason}"]))
    return trials


def _as_list(ops: Iterable[AnyOp | str]) -> list[AnyOp | str]:
    return [ops] if isinstance(ops, AnyOp | str) else list(ops)


class _Group(NamedTuple):
    """A kernel is tried on the first few of these that it takes, each of another shape."""

    ops: Sequence[AnyOp]
    most: int


def _ragged_ops() -> list[_Group]:
    """Each shape comes in every type in turn, starting from another type than the shape before it."""
    products: list[MulMat] = []
    experts: list[AnyOp] = []
    rarer_types = [type for type in TYPES if type not in _TYPES]
    for number, (rows, k, tokens) in enumerate(_PRODUCTS):
        first = number % len(_TYPES)
        for type in (*_TYPES[first:], *_TYPES[:first], *rarer_types):
            if k % BLOCKS[type][0] == 0:
                products.append(MulMat(rows, k, tokens, type))
                experts.append(MulMatId(rows, k, tokens, experts=4, used=2, shared=number % 2 == 0, weight_type=type))
    # For kernels on matrix or integer units, which may take no f32.
    products += [MulMat(*sizes, type, type) for type in ("f16", "bf16") for sizes in _PRODUCTS]
    products += [replace(op, activation_type="q8_1") for op in products if is_quantised(op.weight_type)]
    kinds = [_Group(ops, _OPS_OF_EACH_KIND) for ops in (products, experts, _ATTENTION)]
    return kinds + [_Group(ops, 1) for ops in _FEATURES]


def _around(op: Op, plan_of: _PlanOf, device: Device) -> list[_Group]:
    form = Stated(op)
    others = dict.fromkeys(form.awkward(lambda other: plan_of(other, device) is not None))
    return [_Group([other], 1) for other in others if other != op]


def _on_its_own_op(made: Plan | None, orders: int, tolerance: float | None) -> list[Trial]:
    """It is checked as it stands. If it is large, a smaller one is run in its place."""
    if made is None or not isinstance(made.made_by, Kernel):
        return []
    with _naming(made.op):
        if failures := _findings(made):
            return [Trial(made.kernel, str(made.op), None, failures)]
        small = next((one for one in to_run(made) if not one.check()), made)
    trial = _trial(small, orders, tolerance)
    return [trial] if small is made else [Trial(made.kernel, str(made.op), None, []), trial]


def _plan(
    kernel: Link, chain: Chain, overrides: Mapping[str, Any], refusals: dict[AnyOp, str], op: AnyOp, device: Device
) -> Plan | None:
    """If the kernel takes the op."""
    if not (isinstance(kernel, Formula) or is_for(kernel, op)):
        return None
    variant = "after" if kernel in chain.links else "before"
    try:
        with _naming(op):
            made = planned(op, device, chain, variant, {**overrides, "kernel": kernel.name})
    except KernelError:
        raise
    except InputError as error:
        refusals[op] = str(error)
        return None
    is_another_of_its_name = isinstance(kernel, Formula) == isinstance(made.made_by, Kernel)
    return None if is_another_of_its_name else made


def _plans(plan_of: _PlanOf, groups: Iterable[_Group], devices: tuple[Device, Device]) -> Iterator[Plan]:
    """The second device has only a few workers for the generic engines, so that every other plan runs in waves."""
    count = 0
    for ops, most in groups:
        shapes: list[Any] = []
        for op in ops:
            shape = (op.rows, op.k, op.tokens) if isinstance(op, MulMat | MulMatId) else op
            if shape not in shapes and len(shapes) < most and (made := plan_of(op, devices[count % 2])):
                shapes.append(shape)
                count += 1
                yield made


def _larger(plans: list[Plan]) -> list[Plan]:
    """The ops above are small, and a mistake may show only from a kernel's second tile on."""
    kernels = [made.made_by for made in plans if isinstance(made.made_by, Kernel)]
    kinds = dict.fromkeys(type(one.op) for one in kernels)
    larger = [past_the_first_tile([one for one in kernels if type(one.op) is kind]) for kind in kinds]
    larger += map(with_more_turns, kernels[:1])
    return [on_its_op(plans[0], one) for one in larger if one]


@contextmanager
def _naming(op: AnyOp) -> Iterator[None]:
    """The author did not choose the op, and so cannot know on which one their code failed."""
    try:
        yield
    except KernelError as error:
        raise KernelError(f"{error} (for {op})") from error


def _findings(made: Plan) -> list[str]:
    return [f"{rule}: {message}" for rule, message in made.check()]


def _trial(made: Plan, orders: int, tolerance: float | None) -> Trial:
    with _naming(made.op):
        failures = _findings(made)
        cause = why_not_run(made)
        if cause:
            return Trial(
                made.kernel, str(made.op), None, [*failures, f"its result is untested, since {cause}: try it on q8_0"]
            )
        outcome = tried(made, orders, tolerance)
    return Trial(made.kernel, str(made.op), outcome.nmse, failures + outcome.failures)
