"""Formulas for what the NPU's kernels do not take: the ops around the big three, the CPU's share, and later builds."""

from dataclasses import replace

from kernelbook.chips.hexagon.hardware import QUANTISED, SIDE, VECTOR, from_dram
from kernelbook.chips.hexagon.npu import FEW_TOKENS, MOST_ROWS, changes, joins, may_fuse, unsupported
from kernelbook.design.plan import Cost, Plan
from kernelbook.design.preparing import Request
from kernelbook.errors import InputError
from kernelbook.shapes import (
    AnyOp,
    BigOp,
    FlashAttn,
    HostWork,
    MulMat,
    MulMatId,
    Recurrence,
    ceil_div,
    is_quantised,
    round_up,
    row_bytes,
)

NOT_FUSED = "not-fused"
_LATER_TYPES = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q5_0", "q5_1", "bf16", "f16", "f32")
_CHUNK, _FEWEST_IN_A_CHUNK = 64, 8  # tokens
_BLOCK = 256  # a length that every type's blocks divide


def on_cpu(request: Request) -> Cost:
    op = request.op
    traffic = {"cpu_bandwidth": op.bytes, "dram_bandwidth": op.bytes, "cpu_rate": op.flops}
    reason = "no NPU kernel takes it, so it is a roofline at the CPU's rates"
    return Cost(reason, traffic=traffic, launch={"round_trip": 1}, engine="CPU", runs_as="auto")


def streamed(request: Request, workers_poll: bool | None = None) -> Cost | None:
    """A norm, a rotation or the like. Its rows are shared out among the threads, which read and write DRAM."""
    op, device = request.op, request.device
    if isinstance(op, BigOp):
        return None
    if workers_poll is None:
        workers_poll = changes(request.variant, device)["workers_poll"]
    cost = Cost("it is not one of the three big ops", engine="HVX", choices={"workers_poll": workers_poll})
    if isinstance(op, HostWork):
        unmapped = max(op.weights - device.size("mapped_size"), 0)
        return cost._replace(launch={}, work={"enqueue": op.ops, "remap_bandwidth": unmapped}, engine="CPU")
    tasks = op.heads if isinstance(op, Recurrence) else op.rows
    threads = min(tasks, device.size("threads"))
    own = ceil_div(tasks, threads) / tasks  # the busiest thread's share
    work = {"stream_vector": own * op.bytes / VECTOR}
    if isinstance(op, Recurrence):
        work["recurrence_vector"] = own * op.tokens * op.heads * op.size * op.key_size / SIDE
    else:
        work["gelu_vector" if op.gelu else "sigmoid_vector"] = own * op.gated / SIDE
    fork = {"poll" if workers_poll else "wake": 1} if threads > 1 else {}
    return cost._replace(launch={"launch": 1, **fork}, work=work, traffic=from_dram(op.bytes))


def scan_with_handover(request: Request, workers_poll: bool | None = None) -> Cost | None:
    """In Qualcomm's runs a recurrent layer costs a time that does not grow with the model, and differs by system.

    That it goes to the CPU and back is a hypothesis.
    """
    cost = streamed(request, workers_poll) if isinstance(request.op, Recurrence) else None
    return cost and cost._replace(launch={**cost.launch, "round_trip": 1})


def scan_in_chunks(request: Request, workers_poll: bool | None = None) -> Cost | None:
    """Upstream has since turned a delta net's steps into products on HMX, over chunks of tokens."""
    op = request.op
    cost = scan_with_handover(request, workers_poll)
    if not (cost and isinstance(op, Recurrence) and op.corrects and op.tokens >= _FEWEST_IN_A_CHUNK):
        return None
    work = dict(cost.work)
    work["chunk_vector"] = work.pop("recurrence_vector") * round_up(op.tokens, _CHUNK) / op.tokens
    return cost._replace(reason="in this build, a delta net runs in chunks of tokens", work=work, engine="HMX")


def not_fused(request: Request) -> Cost | None:
    """Products of one activation that run one after another. Two neighbours of three may still pair up."""
    op = request.op
    if not (isinstance(op, MulMat) and op.parts):
        return None
    if not may_fuse(op):
        raise InputError(f"the backend fuses only two or three quantised products of up to {FEW_TOKENS} tokens")

    def planned(parts: tuple[int, ...]) -> Plan:
        return request.plan(replace(op, rows=sum(parts), parts=parts if len(parts) > 1 else ()))

    groups: list[tuple[int, ...]] = [(rows,) for rows in op.parts]
    for first in (0, 1) if len(op.parts) == 3 else ():
        pair = op.parts[first : first + 2]
        if planned(pair).kernel != NOT_FUSED:
            groups[first : first + 2] = [pair]
            break
    reason = "the products do not fit in VTCM together"
    if not joins(op):
        reason = "the backend fuses a pair, or K and V with Q, only if the two have equal rows"
    return Cost(reason, launch={}, parts=tuple(map(planned, groups)))


def moved_to_npu(request: Request) -> Cost | None:
    """An op that upstream has since moved to the NPU, costed as the nearest that the pull request's kernels take."""
    op = request.op
    like: AnyOp
    if isinstance(op, FlashAttn):
        is_taken = (op.sequences > 1 or unsupported(op)) and {op.key_type, op.value_type} <= {"f16", "q8_0"}
        like, calls = replace(op, key_type="f16", value_type="f16", sequences=1), op.sequences
    elif isinstance(op, MulMat | MulMatId) and op.weight_type in (*QUANTISED, *_LATER_TYPES):
        like, calls = _like_product(op)
        is_taken = not getattr(op, "parts", ()) and unsupported(op) and not unsupported(like)
    else:
        return None
    reason = "in this build, the NPU takes it. It is only costed, as a like op on the pull request's kernels"
    return Cost(reason, launch={}, parts=(request.plan(like),) * calls) if is_taken else None


def _nearest_type(op: MulMat | MulMatId) -> str:
    if op.weight_type in QUANTISED:
        return op.weight_type
    if isinstance(op, MulMat) and not is_quantised(op.weight_type):
        return "f16"
    size = row_bytes(op.weight_type, _BLOCK)
    return min(("q4_0", "q8_0"), key=lambda one: abs(row_bytes(one, _BLOCK) - size))


def _like_product(op: MulMat | MulMatId) -> tuple[MulMat | MulMatId, int]:
    """An op that the kernels take, and the calls of it that stand for this one.

    With a few tokens the weight's bytes decide the time, so its rows are scaled to keep them.
    """
    weight_type = _nearest_type(op)
    rows = op.rows
    if op.tokens <= FEW_TOKENS:
        rows = ceil_div(rows * row_bytes(op.weight_type, _BLOCK), row_bytes(weight_type, _BLOCK))
    calls = ceil_div(rows, MOST_ROWS)
    return replace(op, weight_type=weight_type, rows=round_up(ceil_div(rows, calls), SIDE)), calls
