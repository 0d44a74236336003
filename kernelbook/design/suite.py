"""`verify`: the tests that every kernel must pass, whoever wrote it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from math import isclose
from typing import Any, NamedTuple

import numpy as np

from kernelbook.cost import simulator
from kernelbook.cost.checker import unlucky_order
from kernelbook.cost.device import Device, Figure
from kernelbook.cost.steps import Pipeline
from kernelbook.cost.workload import Workload
from kernelbook.design import arguments
from kernelbook.design.catalogue import DesignLike, DeviceLike, design_of, load_device
from kernelbook.design.dispatch import Backend, Overlay
from kernelbook.design.kernel import Kernel
from kernelbook.design.origin import KernelError
from kernelbook.design.plan import FALLBACK
from kernelbook.design.planning import plan_with
from kernelbook.design.running import run_in_order
from kernelbook.design.timing import seconds_of
from kernelbook.errors import InputError, require_count
from kernelbook.ops import reference
from kernelbook.ops.weights import dequantize, quantize
from kernelbook.shapes import BIG_OPS, BLOCKS, FlashAttn, MulMat, MulMatId, Op
from kernelbook.spelling import parse_op
from kernelbook.text import Document, Table

_OPS_FOR_EACH_KERNEL = 4
_LONGER = 9  # times the rows and k, or the keys, of an op that is only timed, so that its loops get cut short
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
    FlashAttn(heads=3, kv_heads=1, tokens=1, kv=500, dk=64, dv=64, mask=False, sinks=True),
    FlashAttn(heads=2, kv_heads=2, tokens=5, kv=70, dk=40, dv=64),
    FlashAttn(heads=4, kv_heads=2, tokens=64, kv=512, dk=128, dv=128),
]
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


def verify(
    design: DesignLike,
    device: DeviceLike,
    ops: Iterable[Op | str] | None = None,
    *,
    orders: int = 4,
    tolerance: float = 5e-4,
    **overrides: Any,
) -> Verification:
    """Try each kernel of a design on ragged ops that it takes, or on `ops`.

    A kernel must pass the checker, be within `tolerance` (an NMSE) of float64 in each of `orders` legal orders of its
    steps, and take the same time whether or not its loops are cut short.
    """
    require_count("orders", orders)
    device = load_device(device, design)
    backend = design_of(device, design)
    kernels = backend.design.kernels if isinstance(backend, Overlay) else backend.kernels
    given = None if ops is None else [parse_op(op) if isinstance(op, str) else op for op in _as_list(ops)]
    if "kernel" in overrides:
        kernels = tuple(one for one in kernels if one.name == backend.read({"kernel": overrides["kernel"]})["kernel"])
    trials = Verification()
    for kernel in kernels:
        if kernel.name == FALLBACK or not (given or any(kernel.applies(op) for op in _ragged_ops())):
            continue
        refusals: list[str] = []
        plans = _plans(kernel, given or _ragged_ops(), device, backend, overrides, refusals)
        own = [
            _trial(made, backend, orders, tolerance) for made in islice(plans, len(given or ()) or _OPS_FOR_EACH_KERNEL)
        ]
        if not own and isinstance(backend, Overlay):
            reason = refusals[0] if refusals else "they are of another kind"
            own = [Trial(kernel.name, "any op", None, [f"it takes none of the ops, so give ops=[...]: {reason}"])]
        trials += own
    if not len(trials):
        raise InputError(f"no kernel of the design {backend.name} takes any of these ops")
    return trials


def _as_list(ops: Iterable[Op | str]) -> list[Op | str]:
    return [ops] if isinstance(ops, Op | str) else list(ops)


def _ragged_ops() -> Iterator[Op]:
    """Each shape comes in every type in turn, starting from another type than the shape before it."""
    for number, (rows, k, tokens) in enumerate(_PRODUCTS):
        first = number % len(_TYPES)
        for type in (*_TYPES[first:], *_TYPES[:first]):
            if k % BLOCKS[type][0] == 0:
                yield MulMat(rows, k, tokens, type)
                yield MulMatId(rows, k, tokens, experts=4, used=2, shared=number % 2 == 0, weight_type=type)
    yield from _ATTENTION
    yield MulMat(48, 192, 1, "bf16", batch=(3, 1))


def _plans(
    kernel: type[Kernel],
    ops: Iterable[Op],
    device: Device,
    backend: Backend,
    overrides: Mapping[str, Any],
    refusals: list[str],
) -> Iterator[Kernel]:
    """One for each shape that the kernel takes. Every other one has only a few workers, so that it runs in waves."""
    shapes: list[Any] = []
    for op in ops:
        shape = (op.rows, op.k, op.tokens) if isinstance(op, MulMat | MulMatId) else op
        if not kernel.applies(op) or not isinstance(op, BIG_OPS) or (shape in shapes and not isinstance(ops, list)):
            continue
        has_few = isinstance(backend, Overlay) and len(shapes) % 2 == 1 and not kernel.TIMES_ONE_BLOCK
        chip = device.with_figures(_FEW_WORKERS) if has_few else device
        try:
            made = plan_with(op, chip, backend, kernel.VARIANTS[-1], {**overrides, "kernel": kernel.name})
        except KernelError:
            raise
        except InputError as error:
            refusals.append(str(error))
            continue
        shapes.append(shape)
        yield made


def _trial(made: Kernel, backend: Backend, orders: int, tolerance: float) -> Trial:
    failures = [f"{rule}: {message}" for rule, message in made.check()]
    arrays, options, expected = _example(made.op)
    given = arguments.given(made.op, arrays, options)
    shuffled: list[Any] = [partial(Pipeline.legal_order, seed=seed) for seed in range(orders - 1)]
    errors = [reference.nmse(run_in_order(made, given, order), expected) for order in [unlucky_order, *shuffled]]
    wrong = sum(error > tolerance for error in errors)
    if wrong:
        failures.append(f"its result is wrong in {wrong} of {orders} legal orders, with an NMSE of {max(errors):.2g}")
    failures += _cut_short_faults(made) or _cut_short_faults(_longer(made, backend))
    return Trial(made.kernel, str(made.op), max(errors), failures)


def _longer(made: Kernel, backend: Backend) -> Kernel:
    """The same choices on a larger op, if the kernel takes it."""
    op = made.op
    assert isinstance(op, BIG_OPS)
    if isinstance(op, FlashAttn):
        longer: Op = replace(op, kv=op.kv * _LONGER)
    else:
        longer = replace(op, rows=op.rows * _LONGER, k=op.k * _LONGER)
    try:
        return backend.plan(longer, made.device, made.variant, made.request.overrides)
    except KernelError:
        raise
    except InputError:
        return made


def _cut_short_faults(made: Kernel) -> list[str]:
    short = seconds_of(made)
    whole = Workload([(simulator.pack(made.pipeline(whole=True), made.device.timed), 1)]).seconds(made.device)
    if isclose(short, whole, rel_tol=1e-6):
        return []
    cause = "some rounds of a block.rounds loop are not alike, or wait further back than its looks_back"
    return [f"with its loops cut short, {made.op} takes {short / whole:.4f} times as long as whole: {cause}"]


def _example(op: Any) -> tuple[tuple[Any, ...], dict[str, Any], np.ndarray]:
    """Random arguments and options for an op, and its result in float64."""
    random = np.random.default_rng(0)

    def values(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    if isinstance(op, FlashAttn):
        q = values(op.sequences, op.heads, op.tokens, op.dk)
        k = quantize(values(op.sequences, op.kv_heads, op.kv, op.dk), op.key_type)
        v = quantize(values(op.sequences, op.kv_heads, op.kv, op.dv), op.value_type)
        mask = np.where(np.tri(op.tokens, op.kv, max(op.kv - op.tokens, 0)), 0, -np.inf) if op.mask else None
        options: dict[str, Any] = {"max_bias": op.max_bias, "logit_softcap": op.logit_softcap}
        options["sinks"] = values(op.heads) if op.sinks else None
        return (q, k, v, mask), options, reference.flash_attn_ext(q, dequantize(k), dequantize(v), mask, **options)
    if isinstance(op, MulMatId):
        w = quantize(values(op.experts, op.rows, op.k), op.weight_type)
        x = values(op.tokens, op.inputs // op.tokens, op.k)
        ids = random.random((op.tokens, op.experts)).argsort()[:, : op.used]
        return (w, x, ids), {}, reference.mul_mat_id(dequantize(w), x, ids)
    w = quantize(values(*op.batch[::-1], op.rows, op.k), op.weight_type)
    x = values(*np.multiply(op.batch, op.repeat)[::-1], op.tokens, op.k)
    return (w, x), {}, reference.mul_mat(dequantize(w), x)
