"""What the bundled designs make of a grid of requests, so that a change to their code shows what it moves.

`python tests/pins.py [DESIGN...]` stores the answers again, which takes minutes for all the designs. Do that in a
commit that means to change a number, and in no other.
"""

import json
import sys
from pathlib import Path

import numpy as np

import kernelbook as kb
from kernelbook.shapes import FlashAttn, MulMatId

STORED = Path(__file__).parent / "chips" / "pinned.jsonl"


def arguments(op):
    random = np.random.default_rng(0)

    def values(*shape):
        return random.standard_normal(shape, np.float32)

    if isinstance(op, FlashAttn):
        k, v = (values(op.sequences, op.kv_heads, op.kv, size) for size in (op.dk, op.dv))
        mask = np.where(np.tri(op.tokens, op.kv, max(op.kv - op.tokens, 0)), 0, -np.inf) if op.mask else None
        options = {"sinks": values(op.heads)} if op.sinks else {}
        return (values(op.sequences, op.heads, op.tokens, op.dk), k, v, mask), options
    if isinstance(op, MulMatId):
        ids = random.random((op.tokens, op.experts)).argsort()[:, : op.used]
        return (values(op.experts, op.rows, op.k), values(op.tokens, op.inputs // op.tokens, op.k), ids), {}
    if op.slices == 1:
        return (values(op.rows, op.k), values(op.tokens, op.k)), {}
    slices = np.multiply(op.batch, op.repeat)[::-1]
    return (values(*op.batch[::-1], op.rows, op.k), values(*slices, op.tokens, op.k)), {}


def result(request):
    plan = kb.plan(**request)
    arrays, options = arguments(plan.op)
    return np.asarray(kb.run(plan, *arrays, **options))


def sketch(values):
    """Three random projections, which an error in any one value moves."""
    directions = np.random.default_rng(1).standard_normal((3, values.size))
    return (directions @ values.ravel() / np.linalg.norm(values)).round(7).tolist()


def answer(request):
    try:
        plan = kb.plan(**request)
        explained = kb.explain(plan)
    except kb.InputError:
        return {"kernel": None}
    return {
        "kernel": plan.kernel,
        "seconds": float(f"{explained.seconds:.10g}"),
        "choices": plan.choices(),
        "unused": list(plan.unused),
        "buffers": " ".join(f"{buffer.name}@{buffer.offset}+{buffer.size}" for buffer in explained.buffers),
        "findings": sorted({finding.rule for finding in explained.findings}),
    }


def read():
    return [json.loads(line) for line in STORED.read_text(encoding="utf-8").splitlines()]


def renewed(pin):
    pin = pin | {"answer": answer(pin["request"])}
    return pin | {"sketch": sketch(result(pin["request"]))} if "sketch" in pin else pin


if __name__ == "__main__":
    designs = sys.argv[1:]
    pins = [renewed(pin) if not designs or pin["request"]["design"] in designs else pin for pin in read()]
    STORED.write_text("".join(json.dumps(pin) + "\n" for pin in pins), encoding="utf-8")
