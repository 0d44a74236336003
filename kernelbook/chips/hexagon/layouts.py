"""Where everything lies in VTCM. A kernel's layout function gives its buffers, and its steps take parts of those.

The pull request has the host, which needs a layout's total to choose sizes, and the NPU, which needs its offsets, call
the same function. Before, each had its own copy of the arithmetic.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kernelbook.chips.hexagon.hardware import QUANTISED, SCALE_BYTES, SIDE, TILE_BYTES, VECTOR, VTCM, raw_row
from kernelbook.errors import InputError, choose
from kernelbook.shapes import F16, F32, FlashAttn, MulMat, MulMatId, ceil_div, round_up, row_bytes
from kernelbook.sim.buffers import BYTES, Buffer, Part

Layout = tuple[Buffer, ...]
Sizes = list[tuple[str, Any]]  # names and bytes, in address order

MASK_SLOTS = 4
_MASK_CACHE = 16384
_OLD_RESERVE = 53760  # what attention's old estimate set aside for rounding and the small buffers


def stack(sizes: Iterable[tuple[str, int]], start: int = 0) -> Layout:
    buffers = []
    for name, size in sizes:
        if size:
            buffers.append(Buffer(name, (size,), BYTES, None, VTCM, start))
        start += size
    return tuple(buffers)


def total(layout: Layout) -> int:
    return max(buffer.offset + buffer.size for buffer in layout)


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


def _copies(name: str, size: Any, count: int) -> Sizes:
    return [(f"{name} {number}", size) for number in range(count)]


def _tiles(buffer: Buffer, height: int, width: int) -> Part:
    """A matrix as HMX holds it."""
    return buffer.part(0, (round_up(height, SIDE) * round_up(width, SIDE),), "f16")


# A product on HMX.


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


def product_before(p: Product, chunk: Chunk) -> Layout:
    """Every buffer has its own place."""
    activations, raw, computing = _product_sizes(p, chunk)
    staging = round_up(_least_staging(p.k, chunk.threads), TILE_BYTES)
    return stack([*raw, *activations, ("staging", staging), *computing, ("scales", SCALE_BYTES)])


def product_after(p: Product, chunk: Chunk) -> Layout:
    """No buffer of a chunk is live while the activations are prepared, so staging lies over them, and can grow."""
    activations, raw, computing = _product_sizes(p, chunk)
    if p.group > 1:  # the batched kernel has no staging
        return stack([*activations, ("scales", TILE_BYTES), *computing, *raw])
    always = stack([("scales", TILE_BYTES), *activations])
    start = total(always)
    of_chunks = stack(raw + computing, start)
    least = _least_staging(p.k, chunk.threads)
    staging = min(16 * least, max(least, total(of_chunks) - start))
    return always + of_chunks + stack([("staging", round_up(staging, VECTOR))], start)


def hmx_product(p: Product, chunk: Chunk) -> Layout:
    return product_after(p, chunk) if p.new else product_before(p, chunk)


def _product_sizes(p: Product, chunk: Chunk) -> tuple[Sizes, Sizes, Sizes]:
    """The activations' tiles, the weights as they arrive, and the f16 weights with the outputs."""
    activations = [("activations", p.group * chunk.tokens * p.k * F16)]
    raw = _copies("raw weights", round_up(chunk.rows * p.raw_row, TILE_BYTES), p.raw_copies)
    weights = _copies("f16 weights", chunk.rows * p.k * F16, p.copies)
    outputs = _copies("output", p.group * chunk.tokens * chunk.rows * F16, p.copies)
    return activations, raw, weights + outputs if p.group > 1 else outputs[:1] + weights + outputs[1:]


def _least_staging(k: int, threads: int) -> int:
    """Two requests of two f32 rows for each thread."""
    return threads * 2 * 2 * k * F32


def estimated_tokens(p: Product, rows: Any, threads: int, vtcm: int) -> Any:
    """The most that fit beside so many rows, as the solver guesses. Even now it sets bytes aside for staging."""
    free = vtcm - SCALE_BYTES - round_up(_least_staging(p.k, threads), TILE_BYTES)
    per_row = p.raw_copies * p.raw_row + p.copies * p.k * F16
    per_token = F16 * (p.group * p.k + p.copies * rows)
    return (free - rows * per_row) // per_token // SIDE * SIDE


class ProductParts:
    """Chunk `i` of the weight has so many `rows`. The chunks take the copies of a buffer in turn."""

    def __init__(self, layout: Layout, p: Product) -> None:
        self.buffers = {buffer.name: buffer for buffer in layout}
        self.p = p
        self.scales = self.buffers["scales"].part(0, (1, SCALE_BYTES // F16), "f16")

    def staging(self, threads: int) -> list[Part]:
        """Two slots of (threads, rows, k). With twice the least room, a request brings four rows and not two."""
        buffer, k = self.buffers["staging"], self.p.k
        rows = 4 if buffer.size >= 2 * _least_staging(k, threads) else 2
        slots = buffer.part(0, (threads, 2, rows, k), "f32")
        return [slots[:, 0], slots[:, 1]]

    def activations(self, tokens: int) -> Part:
        return _tiles(self.buffers["activations"], self.p.group * tokens, self.p.k)

    def raw_weights(self, i: int, rows: int) -> Part:
        return self.buffers[f"raw weights {i % self.p.raw_copies}"].part(0, (rows * self.p.raw_row,))

    def weights(self, i: int, rows: int) -> Part:
        return _tiles(self.buffers[f"f16 weights {i % self.p.copies}"], rows, self.p.k)

    def output(self, i: int, rows: int, tokens: int) -> Part:
        return _tiles(self.buffers[f"output {i % self.p.copies}"], self.p.group * tokens, rows)


# Attention on HMX. A block's `tokens` and `keys` may be arrays: the solver sizes every block in one call.


class Attending(NamedTuple):
    """What the HMX layout needs to know of attention, besides its block."""

    op: FlashAttn
    threads: int
    pipelined: bool
    new: bool = True
    compact_diagonal: bool = False
    kv_copies: int = 2


def attention_before(a: Attending, tokens: Any, keys: Any) -> Sizes:
    """Each large buffer is rounded up to 4,096 bytes."""
    queries, arriving, computing, small = _attention_sizes(a, tokens, keys, tile=4096, raw=4096, mask=4096)
    return queries + arriving + computing + small


def attention_after(a: Attending, tokens: Any, keys: Any) -> Sizes:
    """Only what HMX touches is rounded up to whole tiles."""
    queries, arriving, computing, small = _attention_sizes(a, tokens, keys, tile=TILE_BYTES, raw=1, mask=256)
    return queries + computing + arriving + small


def hmx_attention(a: Attending, tokens: Any, keys: Any) -> Sizes:
    return attention_after(a, tokens, keys) if a.new else attention_before(a, tokens, keys)


def with_raw_q(layout: Layout, op: FlashAttn, tokens: int) -> Layout:
    """Q arrives in the two O buffers, if it fits in them."""
    size = op.group * tokens * op.dk * F32
    first_o = layout[1]
    return layout + stack([("raw Q", size)], first_o.offset) if size <= 2 * first_o.size else layout


def _attention_sizes(a: Attending, tokens: Any, keys: Any, tile: int, raw: int, mask: int) -> tuple[Sizes, ...]:
    op, rows = a.op, round_up(a.op.group * tokens, SIDE)

    def tiles(height: Any, width: Any) -> Any:
        return round_up(height * width * F16, tile)

    queries = [("Q tiles", tiles(rows, op.dk)), *_copies("O tiles", tiles(rows, op.dv), 2)]
    computing = [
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
    return queries, arriving, computing, small


def old_estimate(a: Attending, tokens: Any, keys: Any) -> Any:
    """The bytes that the solver guessed before the pull request. They kept it from some blocks that do fit."""
    op, rows = a.op, round_up(a.op.group * tokens, SIDE)
    fixed = _OLD_RESERVE + rows * (2 * op.dk + 4 * op.dv + 16) + 2 * rows * rows
    per_key = 6 * op.dk + (8 if a.pipelined else 6) * op.dv + 4 * a.threads + 4 * rows + 8 * tokens
    return fixed + keys * per_key


class AttentionParts:
    """For a block of `tokens`. Block `j` of K and V has so many `keys`, and they take a buffer's copies in turn."""

    def __init__(self, buffers: Mapping[str, Buffer], a: Attending, tokens: int) -> None:
        self.buffers = buffers
        self.a = a
        self.tokens = tokens
        self.rows = rows = a.op.group * tokens
        self.raw_q = buffers["raw Q"].part(0, (rows, a.op.dk), "f32") if "raw Q" in buffers else None
        self.q_tiles = _tiles(buffers["Q tiles"], rows, a.op.dk)
        self.o_tiles = [_tiles(buffers[f"O tiles {copy}"], rows, a.op.dv) for copy in range(2)]
        self.diagonal = _tiles(buffers["diagonal"], rows, SIDE if a.compact_diagonal else rows)
        self.scales = self._in_rows("scales", 2, "f16", F16)  # for outputs, and for scores
        self.statistics = self._in_rows("statistics", 4, "f32", F32)  # the first two: maximums, and totals
        self.slopes = self._in_rows("slopes", 1, "f16", F16)
        self.row_buffers = self._in_rows("row buffers", 1, "f16", F16)

    def _in_rows(self, name: str, rows: int, type: str, size: int) -> Part:
        return self.buffers[name].part(0, (rows, self.buffers[name].size // rows // size), type)

    def raw_k(self, j: int, keys: int) -> Part:
        return self.buffers[f"raw K {j % self.a.kv_copies}"].part(0, (keys, self.a.op.dk), "f16")

    def raw_v(self, j: int, keys: int) -> Part:
        return self.buffers[f"raw V {j % self.a.kv_copies}"].part(0, (keys, self.a.op.dv), "f16")

    def mask(self, j: int, keys: int) -> Part:
        start = j % MASK_SLOTS * self.buffers["masks"].size // MASK_SLOTS
        return self.buffers["masks"].part(start, (self.tokens, round_up(keys, VECTOR // F16)), "f16")

    def k_tiles(self, keys: int) -> Part:
        return _tiles(self.buffers["K tiles"], keys, self.a.op.dk)

    def v_tiles(self, j: int, keys: int) -> Part:
        """The pipelined kernel has two, as HMX may still be reading one."""
        return _tiles(self.buffers[f"V tiles {j % 2 if self.a.pipelined else 0}"], keys, self.a.op.dv)

    def scores(self, keys: int) -> Part:
        return _tiles(self.buffers["scores"], self.rows, keys)

    def probabilities(self, keys: int) -> Part:
        return _tiles(self.buffers["probabilities"], self.rows, keys)


# The HVX kernels, whose sizes the pull request leaves alone. Each thread has an equal share of a buffer.


def int8_row(k: int, weight_type: str, tiled: bool) -> int:
    """Bytes of one quantised activation. Q4_1 needs each block's sum beside its scale."""
    factors = 2 if weight_type == "q4_1" else 1
    if tiled:  # every four values, and each factor, fill a vector
        return round_up(k, VECTOR) // SIDE * (SIDE // 4 + factors) * VECTOR
    return round_up(k, VECTOR) + round_up(factors * F16 * ceil_div(k, SIDE), VECTOR)


class Shape:
    """How the HVX kernels see a product. With a float weight, `tiled` says that the activations are kept in VTCM."""

    def __init__(self, op: MulMat | MulMatId, tiled: bool) -> None:
        self.op = op
        self.tiled = tiled
        self.quantised = op.weight_type in QUANTISED
        self.staged = self.quantised or tiled
        self.parts: tuple[int, ...] = (op.rows,)  # the rows of each weight, if several products are fused
        self.group = 1  # the slices of the activation in one job
        self.collects = False  # whether the results gather in scratch, and not in DRAM
        if isinstance(op, MulMatId):
            self.inputs = op.inputs  # the rows of the activation
        else:
            self.inputs = op.tokens * op.slices
            self.parts = op.parts or self.parts
            self.group = op.slices if self.staged else 1  # those in VTCM all meet each row of the weight
            self.collects = self.inputs == len(self.parts) == 1
        self.unit_rows = SIDE if self.quantised else 1
        self.unit_bytes = round_up(self.unit_rows * raw_row(op.weight_type, op.k), VECTOR if self.staged else 1)
        if self.quantised:
            self.input_bytes = int8_row(op.k, op.weight_type, tiled)
        else:
            self.input_bytes = self.unit_bytes if tiled else row_bytes(op.activation_type, op.k)


def hvx_product(shape: Shape, threads: int, depth: int) -> Layout:
    """Each weight has a ring of `depth` units. The scratch holds a row that is being quantised, and then results."""
    # Without staging, each thread still reserves a ring for activations, and reads them from DRAM.
    inputs = shape.inputs * shape.input_bytes if shape.staged else threads * round_up(depth * shape.input_bytes, 256)
    ring = depth * shape.unit_bytes
    results = round_up(round_up(shape.op.rows, shape.unit_rows) * F32, VECTOR) if shape.collects else 0
    scratch = max(results, round_up(shape.op.k * F32, 512) if shape.quantised else 0)
    grain = VECTOR if len(shape.parts) > 1 else 256
    rings = _copies("weight ring", threads * round_up(ring, grain), len(shape.parts))
    return stack([("activations", round_up(inputs, grain)), *rings, ("scratch", threads * scratch)])


def hvx_attention(op: FlashAttn, threads: int, keys: int) -> Layout:
    """There are two slots for a block of K and of V. A key's row is padded to whole vectors."""
    sizes = {
        "Q rows": round_up(op.dk * F32, VECTOR),
        "K blocks": 2 * keys * round_up(op.dk * F16, VECTOR),
        "V blocks": 2 * keys * round_up(op.dv * F16, VECTOR),
        "masks": _MASK_CACHE * op.mask,
        "sums": round_up(op.dv * F32, VECTOR),
    }
    return stack((name, threads * size) for name, size in sizes.items())


def slots(buffer: Buffer, threads: int, count: int, size: int) -> list[Part]:
    """The first `count` slots of every thread's ring, each as (threads, bytes)."""
    return [buffer.shares(threads, slot * size, (size,)) for slot in range(count)]


def key_slots(buffers: Mapping[str, Buffer], op: FlashAttn, threads: int, keys: int) -> list[tuple[Part, ...]]:
    """For each of the two slots: K, V, and the mask if there is one."""
    rings = [slots(buffers[name], threads, 2, buffers[name].size // threads // 2) for name in ("K blocks", "V blocks")]
    if op.mask:
        rings.append(slots(buffers["masks"], threads, 2, keys * F16))
    return list(zip(*rings, strict=True))
