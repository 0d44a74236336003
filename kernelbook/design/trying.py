"""A plan run against float64: on ordinary inputs, and on inputs that are chosen to show the usual mistakes."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kernelbook.design import arguments
from kernelbook.design.plan import Cost, Plan
from kernelbook.design.running import run_in_orders
from kernelbook.design.tracing import Bound
from kernelbook.ops import reference
from kernelbook.ops.weights import TYPES, dequantize, quantize
from kernelbook.shapes import FlashAttn, MulMatId, is_quantised
from kernelbook.sim.buffers import Part
from kernelbook.sim.checker import unlucky_order
from kernelbook.sim.steps import Pipeline


class Precision(NamedTuple):
    roundoff: float  # of one value, as a fraction of it
    tolerance: float  # the NMSE that a right kernel stays under


_FLOATS = {"f32": Precision(2**-24, 1e-9), "f16": Precision(2**-11, 1e-4), "bf16": Precision(2**-8, 5e-4)}
_QUANTISED = Precision(2**-11, 5e-4)  # it may round its activations to int8, with f16 scales. This is ggml's limit
_WRONG_VALUE = 0.4  # where a mistake moves a value by about 1
_MAGNITUDE = 32  # activations are so many times too large or too small for a fixed scale, and their sums still fit f16


class Example(NamedTuple):
    about: str
    arrays: tuple[Any, ...]
    options: dict[str, Any]
    expected: np.ndarray
    slack: Any = None  # if rounding hardly touches these inputs, how far each value may be off


class Outcome(NamedTuple):
    nmse: float  # on ordinary inputs, in the worst order
    failures: list[str]


def stored_types(op: Any) -> tuple[str, ...]:
    return (op.key_type, op.value_type) if isinstance(op, FlashAttn) else (op.weight_type,)


def why_not_run(plan: Plan) -> str | None:
    if plan.is_fallback():
        return "no design models this op"
    if isinstance(plan.made_by, Cost) and not (plan.made_by.runs_as or getattr(plan.op, "parts", None)):
        return f"{plan.kernel} is only a formula"
    costed_only = [type for type in stored_types(plan.op) if type not in TYPES]
    return f"{costed_only[0]} is costed but not run" if costed_only else None


def precision_of(plan: Plan) -> Precision:
    """That of the narrowest type among the operands, the buffers and the arithmetic."""
    types = {*stored_types(plan.op), *(getattr(plan.op, name, "f32") for name in ("activation_type", "result_type"))}
    for step in plan.pipeline().steps:
        types.update(access.type for access in step.writes if isinstance(access, Part))
        if isinstance(step.does, Bound):
            types.update(step.does.arithmetic.types)
    precisions = [_FLOATS.get(type, _QUANTISED) for type in types - {"i32"}]
    return Precision(*map(max, zip(*precisions, strict=True)))


def tried(plan: Plan, orders: int = 1, tolerance: float | None = None) -> Outcome:
    """With a tolerance that is looser than any type's, the kernel is meant to be rough, and no value is held exact."""
    precision = precision_of(plan)
    tolerance = precision.tolerance if tolerance is None else tolerance
    ordinary, *hostile = _attention(plan.op) if isinstance(plan.op, FlashAttn) else _products(plan.op, precision)

    def results(example: Example, count: int) -> list[Any]:
        shuffled: list[Any] = [partial(Pipeline.legal_order, seed=seed) for seed in range(count - 1)]
        return run_in_orders(
            plan, arguments.given(plan.op, example.arrays, example.options), [unlucky_order, *shuffled]
        )

    errors = [reference.nmse(result, ordinary.expected) for result in results(ordinary, orders)]
    wrong = sum(error > tolerance for error in errors)
    if wrong:
        how_often = f" in {wrong} of {orders} legal orders" * (orders > 1)
        failure = f"its result is wrong{how_often} on {ordinary.about}, {_by_how_much(max(errors), tolerance)}"
        return Outcome(max(errors), [failure])
    failures = []
    for example in hostile:
        (result,) = results(example, 1)
        if example.slack is None or tolerance > _QUANTISED.tolerance:
            error = reference.nmse(result, example.expected)
            how = _by_how_much(error, tolerance) if error > tolerance else None
        else:
            how = _first_wrong_value(np.asarray(result), example)
        if how:
            failures.append(f"its result is wrong on {example.about}, {how}")
    return Outcome(max(errors), failures)


def _by_how_much(error: float, tolerance: float) -> str:
    return "with values that are not finite" if np.isinf(error) else f"with an NMSE of {error:.2g}, over {tolerance:g}"


def _first_wrong_value(result: np.ndarray, example: Example) -> str | None:
    expected = example.expected.reshape(result.shape)
    wrong = np.argwhere(~(np.abs(result - expected) <= example.slack))
    if not len(wrong):
        return None
    place = tuple(wrong[0].tolist())
    return f"in {len(wrong):,} value(s): y{list(place)} is {result[place]:.5g}, and should be {expected[place]:.5g}"


def _products(op: Any, precision: Precision) -> Iterator[Example]:
    random = np.random.default_rng(0)
    if isinstance(op, MulMatId):
        shapes = (op.experts, op.rows, op.k), (op.tokens, op.inputs // op.tokens, op.k)
        spread = random.random((op.tokens, op.experts)).argsort()[:, : op.used]
        crowded = op.experts - 1 - random.random((op.tokens, op.used)).argsort()
        routings: Any = [spread], [crowded]
        multiply: Any = reference.mul_mat_id
    else:
        shapes = (*op.batch[::-1], op.rows, op.k), (*np.multiply(op.batch, op.repeat)[::-1], op.tokens, op.k)
        routings = [], []
        multiply = reference.mul_mat

    def example(about: str, w: np.ndarray, x: np.ndarray, ids: list[np.ndarray]) -> Example:
        weight = quantize(w, op.weight_type)
        return Example(about, (weight, x, *ids), {}, multiply(dequantize(weight), x, *ids))

    normal = [random.standard_normal(shape, np.float32) for shape in shapes]
    yield example("random inputs, with small activations", normal[0], normal[1] / _MAGNITUDE, routings[0])

    # Every type holds these, so a product that is lost or counted twice shows however long k is.
    about = f"weights of ±1 and activations of ±{_MAGNITUDE}"
    if isinstance(op, MulMatId):
        about += ", with every token on the same experts"
    signs = example(about, np.sign(normal[0]), _MAGNITUDE * np.sign(normal[1]), routings[1])
    rounded = np.abs(signs.expected) + _MAGNITUDE * op.k**0.5 * is_quantised(op.weight_type)
    yield signs._replace(slack=_MAGNITUDE * _WRONG_VALUE + 2 * precision.roundoff * rounded)


def _attention(op: FlashAttn) -> Iterator[Example]:
    random = np.random.default_rng(0)
    sinks = random.standard_normal(op.heads, np.float32) if op.sinks else None

    def example(about: str, q: Any, k: Any, v: Any, mask: np.ndarray, scale: float) -> Example:
        k, v = quantize(k, op.key_type), quantize(v, op.value_type)
        given = mask.astype(np.float16) if op.mask else None
        options: Any = {"scale": scale, "max_bias": op.max_bias, "logit_softcap": op.logit_softcap, "sinks": sinks}
        expected = reference.flash_attn_ext(q, dequantize(k), dequantize(v), given, **options)
        return Example(about, (q, k, v, given), options, expected)

    q = random.standard_normal((op.sequences, op.heads, op.tokens, op.dk), np.float32)
    k, v = (random.standard_normal((op.sequences, op.kv_heads, op.kv, size), np.float32) for size in (op.dk, op.dv))
    scale = 1.25 * op.dk**-0.5
    # With only zeros where a key is seen, a kernel could ignore the mask's values, and ALiBi, and still pass.
    biases = random.uniform(-2, 0, (op.sequences, 1, op.tokens, op.kv))
    mask = np.where(biases < -1.8, -np.inf, biases)
    mask[..., -1] = biases[..., -1]
    about = "random inputs, with a scale that is not the default"
    yield example(f"{about}, and a random mask for each sequence" if op.mask else about, q, k, v, mask, scale)

    sharp_q, sharp_k = _sharp(op, np.sign(k), random)
    sharp = example("scores that are far from 0", sharp_q, sharp_k, np.sign(v), np.zeros_like(mask), scale=0.5)
    yield sharp._replace(slack=_WRONG_VALUE)

    if op.mask:
        # Each token sees a window of keys, so whole tiles are hidden before it and after it. They differ by sequence.
        earlier = np.arange(op.sequences).reshape(-1, 1, 1, 1) % 2 * op.kv / 2
        last = np.linspace(op.kv * 0.8, op.kv, op.tokens)[:, None] - earlier
        is_seen = (np.arange(op.kv) <= last) & (np.arange(op.kv) >= last - op.kv / 4 - 1)
        window = np.where(is_seen, biases, -np.inf)
        q, k = q.copy(), k.copy()
        q[..., 0], k[..., 0] = 4, 0  # the first value then counts only in the first key
        k[..., 0, 0] = 100 / scale
        about = "a mask that hides the first keys, of which one would score highest"
        if op.tokens == 1:
            yield example(about, q, k, v, window, scale)
        window[-1, :, op.tokens // 2] = -np.inf
        yield example(f"{about}, and all of one row", q, k, v, window, scale)


def _sharp(op: FlashAttn, k: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Queries and keys. Each query picks out one key, and every other query has all its scores far below 0.

    One half of a key is its own pattern of signs, and the other half is the same in all keys.
    """
    half = op.dk // 2
    k[..., half:] = 1
    rows = op.sequences * op.heads * op.tokens
    picked = random.integers(op.kv, size=rows)
    picked[:4] = [op.kv - 1, 0, 0, op.kv - 1][:rows]
    sequence, head, _ = np.indices((op.sequences, op.heads, op.tokens)).reshape(3, rows)
    q = 16 * k[sequence, head // op.group, picked]
    q[0::2, half:] = 0
    q[1::2, half:] = -32
    return q.reshape(op.sequences, op.heads, op.tokens, op.dk), k
