"""One layout function for each kernel. The solvers use its total, and the steps its offsets."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from kernelbook.chips.hexagon.hardware import SCALE_BYTES, SIDE, TILE_BYTES, VECTOR, VTCM
from kernelbook.errors import InputError, choose
from kernelbook.shapes import F16, F32, FlashAttn, ceil_div, round_up
from kernelbook.sim.buffers import BYTES, Buffer

Layout = tuple[Buffer, ...]
Sizes = list[tuple[str, Any]]  # names and bytes, in address order

MASK_SLOTS = 4
_MASK_CACHE = 16384


def stack(sizes: Iterable[tuple[str, int]], start: int = 0) -> Layout:
    buffers = []
    for name, size in sizes:
        if size:
            buffers.append(Buffer(name, (size,), BYTES, None, VTCM, start))
        start += size
    return tuple(buffers)


def total(layout: Layout) -> int:
    return max(buffer.offset + buffer.size for buffer in layout)


def _tiles(size: Any) -> Any:
    return round_up(size, TILE_BYTES)


def _copies(name: str, size: Any, count: int) -> Sizes:
    return [(f"{name} {number}", size) for number in range(count)]


class Product(NamedTuple):
    """What the HMX layout needs to know of a matrix product."""

    tokens: int
    rows: int  # padded to whole tiles
    k: int
    raw_row: int  # bytes of each weight row before it is dequantised
    copies: int = 1  # of the output and of the f16 weights: 2 if pipelined
    group: int = 1  # heads that share the weight, in the batched kernel
    new: bool = True

    @property
    def raw_copies(self) -> int:
        return 2 if self.group > 1 else self.copies


class Chunk(NamedTuple):
    tokens: int
    rows: int
    threads: int  # that prepare activations through the staging buffer; 0 if there is none


def least_staging(k: int, threads: int) -> int:
    """Two requests of two f32 rows for each thread."""
    return threads * 2 * 2 * k * F32


def hmx_product(p: Product, chunk: Chunk) -> Layout:
    activations = [("activations", _tiles(p.group * chunk.tokens * p.k * F16))]
    raw = _copies("raw weights", _tiles(chunk.rows * p.raw_row), p.raw_copies)
    weights = _copies("f16 weights", _tiles(chunk.rows * p.k * F16), p.copies)
    outputs = _copies("output", _tiles(p.group * chunk.tokens * chunk.rows * F16), p.copies)
    rest = weights + outputs if p.group > 1 else outputs[:1] + weights + outputs[1:]
    least = least_staging(p.k, chunk.threads)
    if not p.new:
        return stack([*raw, *activations, ("staging", _tiles(least)), *rest, ("scales", SCALE_BYTES)])
    if p.group > 1:
        return stack([*activations, ("scales", TILE_BYTES), *rest, *raw])
    always = stack([("scales", TILE_BYTES), *activations])
    computing = stack(raw + rest, total(always))
    # Nothing of the compute phase is live while activations are prepared, so staging takes its place.
    staging = round_up(min(16 * least, max(least, total(computing) - total(always))), VECTOR)
    return always + computing + stack([("staging", staging)], total(always))


def int8_row(k: int, weight_type: str, tiled: bool) -> int:
    """Bytes of one quantised activation. Q4_1 needs each block's sum beside its scale."""
    factors = 2 if weight_type == "q4_1" else 1
    if tiled:  # every four values, and each factor, fill a vector
        return round_up(k, VECTOR) // SIDE * (SIDE // 4 + factors) * VECTOR
    return round_up(k, VECTOR) + round_up(factors * F16 * ceil_div(k, SIDE), VECTOR)


def hvx_product(activations: int, ring: int, scratch: int, threads: int, weights: int = 1) -> Layout:
    """From the bytes of the activations, and of one thread's ring and scratch. A fused op has several rings."""
    if weights > 1:
        sizes = [("activations", round_up(activations, VECTOR)), *_copies("weight ring", threads * ring, weights)]
    else:
        sizes = [("activations", round_up(activations, 256)), ("weight ring 0", threads * round_up(ring, 256))]
    return stack([*sizes, ("scratch", threads * scratch)])


class Attending(NamedTuple):
    """What the HMX layout needs to know of attention, besides its block."""

    op: FlashAttn
    threads: int
    pipelined: bool
    new: bool = True
    compact_diagonal: bool = False
    kv_copies: int = 2


def hmx_attention(a: Attending, tokens: Any, keys: Any) -> Sizes:
    """For a block of `tokens` x `keys`, which may be arrays: the solver sizes every block in one call."""
    op, rows = a.op, round_up(a.op.group * tokens, SIDE)
    tile, raw, mask = (TILE_BYTES, 1, 256) if a.new else (4096, 4096, 4096)

    def tiles(height: Any, width: Any) -> Any:
        return round_up(height * width * F16, tile)

    queries = [("Q tiles", tiles(rows, op.dk)), *_copies("O tiles", tiles(rows, op.dv), 2)]
    work = [
        ("K tiles", tiles(keys, op.dk)),
        *_copies("V tiles", tiles(keys, op.dv), 2 if a.pipelined else 1),
        ("scores", tiles(rows, keys)),
        ("probabilities", tiles(rows, keys)),
        ("diagonal", tiles(rows, SIDE if a.compact_diagonal else rows)),
    ]
    arriving = _copies("raw K", round_up(keys * round_up(op.dk * F16, VECTOR), raw), a.kv_copies)
    arriving += _copies("raw V", round_up(keys * round_up(op.dv * F16, VECTOR), raw), a.kv_copies)
    small = [
        ("statistics", 4 * round_up(rows * F32, 256)),
        ("row buffers", 2 * a.threads * round_up(keys * F16, 256)),
        ("scales", 2 * SCALE_BYTES),
        ("masks", MASK_SLOTS * round_up(tokens * round_up(keys * F16, VECTOR), mask)),
        ("slopes", round_up(rows * F16, VECTOR)),
    ]
    return queries + (work + arriving if a.new else arriving + work) + small


def hvx_attention(op: FlashAttn, threads: int, keys: int) -> Layout:
    sizes = {
        "Q rows": round_up(op.dk * F32, VECTOR),
        "K blocks": 2 * keys * round_up(op.dk * F16, VECTOR),
        "V blocks": 2 * keys * round_up(op.dv * F16, VECTOR),
        "masks": _MASK_CACHE * op.mask,
        "sums": round_up(op.dv * F32, VECTOR),
    }
    return stack((name, threads * size) for name, size in sizes.items())


def placed(layout: Layout, moves: str | None) -> Layout:
    """With a user's moves, such as "output 0@activations, scales@4096"."""
    buffers = {buffer.name: buffer for buffer in layout}
    for move in moves.split(",") if moves else ():
        name, at, where = (part.strip() for part in move.partition("@"))
        if not at:
            raise InputError(f"place takes BUFFER@OFFSET or BUFFER@OTHER BUFFER, not {move.strip()!r}")
        name = choose("buffer", name, buffers)
        offset = int(where) if where.isdecimal() else buffers[choose("buffer", where, buffers)].offset
        if offset % VECTOR:
            raise InputError(f"a buffer starts on a whole vector, and {offset} is not a multiple of {VECTOR}")
        buffers[name] = buffers[name]._replace(offset=offset)
    return tuple(buffers.values())
