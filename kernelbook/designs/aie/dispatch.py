"""From an op to the GEMV's tiles and descriptors."""

from dataclasses import replace

from kernelbook.cost.device import Device
from kernelbook.designs import fallback
from kernelbook.designs.aie.gemv import L1, LANES, Gemv, fifos
from kernelbook.designs.aie.overrides import Overrides
from kernelbook.designs.aie.transfers import RULES, transfers
from kernelbook.designs.base import Plan
from kernelbook.errors import InputError
from kernelbook.shapes import MulMat, Op

FIGURES = {
    "column_count": "count",
    **dict.fromkeys(["l1_size", "stack_size"], "size"),
    **dict.fromkeys(["npu_bandwidth", "channel_bandwidth"], "bandwidth"),
    "core_rate": "rate",
    **dict.fromkeys(["row", "descriptor", "task_wait"], "time"),
}
_LONGEST_OUT = 64  # results in an object of C, unless the user says


def _refusal(op: Op) -> str | None:
    if not isinstance(op, MulMat) or op.weight_type != "bf16" or op.activation_type not in ("bf16", "f32"):
        return "the AIE design models MUL_MAT with bf16 weights only"
    if op.tokens > 1 or op.repeat != (1, 1):
        return "the AIE design is a GEMV: each matrix takes one vector"
    return f"the kernel takes k in multiples of {LANES}, not {op.k:,}" if op.k % LANES else None


def _tiles(op: MulMat, device: Device, o: Overrides) -> tuple[int, int, int]:
    """Columns, rows in an object of A, and results in one of C. A column's results must be whole words."""
    most, room = device.size("column_count"), device.size("l1_size") - device.size("stack_size")
    columns = o.columns or next((n for n in range(most, 0, -1) if op.rows % (2 * n) == 0), 1)
    if columns > most:
        raise InputError(f"columns={columns} is more than the {most} of {device.name}")
    if op.rows % columns:
        raise InputError(f"{columns} columns do not divide the {op.rows:,} rows")

    def needed(tile_in: int, tile_out: int) -> int:
        return sum(buffer.size for buffer in fifos(op.k, tile_in, tile_out, o.depth))

    own = op.rows // columns
    tile_in = o.tile_in or (2 if (o.tile_out or own) % 2 == 0 and needed(2, o.tile_out or _LONGEST_OUT) <= room else 1)
    even = (n for n in range(max(_LONGEST_OUT, 2 * tile_in), 0, -2) if own % n == 0 and n % tile_in == 0)
    tile_out = o.tile_out or next(even, tile_in)
    if own % tile_in or tile_out % tile_in:
        raise InputError(f"tile_in={tile_in} must divide a column's {own:,} rows, and tile_out={tile_out}")
    if own % tile_out:
        raise InputError(f"tile_out={tile_out} does not divide a column's {own:,} rows")
    if needed(tile_in, tile_out) > room:
        sizes = f"tile_in={tile_in}, tile_out={tile_out} and depth={o.depth}"
        raise InputError(
            f"with {sizes}, the fifos need {needed(tile_in, tile_out):,} B, and L1 has {room:,} beside its stack"
        )
    return columns, tile_in, tile_out


def plan(op: Op, device: Device, variant: str, o: Overrides) -> Plan:
    if reason := _refusal(op):
        return fallback.FallbackPlan(op=op, device=device, variant=variant, reason=reason)
    assert isinstance(op, MulMat)
    columns, tile_in, tile_out = _tiles(op, device, o)
    wanted = o.kernel == "coalesced" if o.kernel else variant == "after"
    moves, refusal = transfers(op.rows, op.k, op.slices, columns, RULES[o.rule] if wanted else None)
    if refusal and o.kernel == "coalesced":
        raise InputError(f"the coalesced kernel cannot take this op: {refusal}")
    if not refusal and o.depth < 2:
        raise InputError(
            "coalesced transfers are paced by the fifos alone, so the design requires depth=2 or more for overlap"
        )
    if o.batch_stride:
        first = replace(moves.a.first, strides=(0, o.batch_stride * (not refusal), *moves.a.first.strides[2:]))
        moves = moves._replace(a=moves.a._replace(first=first, step=o.batch_stride * bool(refusal)))
    reason = "one descriptor for each batch" if refusal else "each column's batches fit one descriptor"
    return Gemv(
        op=op,
        device=device,
        variant=variant,
        options=o,
        kernel="unrolled" if refusal else "coalesced",
        reason="chosen by an override" if o.kernel else reason,
        refused=(("coalesced", refusal),) if refusal and not o.kernel else (),
        buffers=fifos(op.k, tile_in, tile_out, o.depth),
        capacities=((L1, device.size("l1_size")),),
        columns=columns,
        tile_in=tile_in,
        tile_out=tile_out,
        transfers=moves,
    )
