"""A quantised MUL_MAT in llama.cpp's all-HVX Hexagon backend of January 2026, and the pull request of notebook 05.

The threads quantise the activations to int8. Each then streams its own rows of the weight, two at a time, past every
token. The pull request changed only the type of the sums and the tail of the dot, where both rows now share one sum
across the lanes (`dots.tail`). The work of a pair is counted by running this very code on zeros.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.chips.hexagon import layouts
from kernelbook.chips.hexagon.formats import MXFP4_DOUBLED
from kernelbook.chips.hexagon.hardware import SIDE, VECTOR
from kernelbook.chips.hexagon.npu import Npu, shared_out
from kernelbook.chips.hexagon_rx2.backend import LAUNCH, TYPES, Rx2Kernel
from kernelbook.chips.hexagon_rx2.dots import Version, tail
from kernelbook.chips.hexagon_rx2.hvx import LANES, Hvx
from kernelbook.design.block import Block
from kernelbook.design.kernel import choice
from kernelbook.shapes import BLOCKS, F32, MulMat, ceil_div, round_up, row_bytes
from kernelbook.sim.operands import Operand

GROUP = LANES * LANES  # weights in a turn of the loop, which leaves one block's sum in each lane
DEPTH = 8  # pairs of rows that a thread fetches ahead


class RowPairs(Rx2Kernel):
    name = "hvx"

    op: MulMat
    products: Version = choice()
    wait_dma: bool = True  # without it the kernel is wrong, which the checker must find

    def refusal(self) -> str | None:
        if self.op.weight_type not in TYPES or self.op.parts:
            return f"of the products, this design models only MUL_MAT with {', '.join(TYPES)} weights"
        return super().refusal()

    def solve(self) -> None:
        self.products = self.products or self.stock_version

    def layout(self) -> layouts.Layout:
        op = self.op
        ring = self.threads * DEPTH * 2 * vtcm_row(op.weight_type, op.k)
        return layouts.stack([("activations", op.tokens * vtcm_row("q8_0", op.k)), ("weight ring", ring)])

    def blocks(self) -> int:
        return self.threads

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        block.launched_with({LAUNCH: 1})
        npu = PairSteps(block, self)
        npu.fork(self.threads)
        npu.quantise(x[0])
        for pair in npu.stream("fetch weights", npu.active, DEPTH, partial(npu.fetch, w[0])):
            npu.dot(pair, y[0])


class PairSteps(Npu):
    """The steps that all threads take together, with what each costs."""

    def __init__(self, block: Block, kernel: RowPairs) -> None:
        super().__init__(block, kernel)
        self.op = op = kernel.op
        self.active = shared_out(ceil_div(op.rows, 2), self.threads)
        self.inputs = block.buffers["activations"].part(0, (op.tokens, vtcm_row("q8_0", op.k)))
        pair_bytes = 2 * vtcm_row(op.weight_type, op.k)
        self.slots = layouts.slots(block.buffers["weight ring"], self.threads, DEPTH, pair_bytes)
        self.code = (op.weight_type, op.k, kernel.device.size("arch"), kernel.products)
        self.dot_work = {"vector_op": op.tokens * kernel.total(counted(*self.code))}

    def quantise(self, x: Operand) -> None:
        vectors = ceil_div(self.op.tokens, self.threads) * self.op.k / SIDE
        work = {"load_vector": vectors, "quantise_vector": vectors}
        dram = self.op.activation_bytes
        self.work("quantise", work, dram=dram, does=_quantised, reads=[x], writes=[self.inputs])

    def _rows(self, pair: int) -> slice:
        first = 2 * (self.block.index * len(self.active) + pair)
        return slice(first, first + 2)

    def fetch(self, w: Operand, pair: int) -> None:
        size = self.active[pair] * 2 * row_bytes(self.op.weight_type, self.op.k)
        does = partial(_repacked, self.op.weight_type, self.op.k)
        rows, slot = w[self._rows(pair)].masked(), self.slots[pair % DEPTH]
        self.queue_dma("fetch weights", size=size, rows=2, together=DEPTH, does=does, reads=[rows], writes=[slot])

    def dot(self, pair: int, y: Operand) -> None:
        dram = self.active[pair] * 2 * self.op.tokens * F32
        reads, results = [self.slots[pair % DEPTH], self.inputs], y[:, self._rows(pair)].masked()
        self.work("dot", self.dot_work, dram=dram, does=self._dot, reads=reads, writes=[results])

    def _dot(self, pairs: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True):  # qf32 is modelled in float64
            return np.asarray(_compiled(pairs.reshape(self.threads, 2, -1), inputs, *self.code)).swapaxes(0, 1)


def two_rows(hvx: Hvx, codes: Any, scales: Any, x: Any, x_scales: Any, type: str, version: Version) -> Any:
    """(..., 2, bytes) and (..., 2, blocks) of a weight, times (..., k) int8 and (..., blocks): (..., 2).

    k is a whole number of groups.
    """
    size = code_bytes(type, GROUP)
    rows = []
    for row in (0, 1):
        sums = hvx.xp.zeros((*codes.shape[:-2], LANES), np.float32)
        for group in range(x.shape[-1] // GROUP):
            exact = _block_sums(hvx, codes[..., row, group * size : (group + 1) * size], x[..., group * GROUP :], type)
            blocks = slice(group * LANES, (group + 1) * LANES)
            weight_scales = hvx.did("shuffle", scales[..., row, blocks])
            activation_scales = hvx.did("shuffle", x_scales[..., blocks])
            scale = hvx.to_ieee(hvx.multiply(weight_scales, activation_scales))
            sums = hvx.add(sums, hvx.multiply(exact, scale))
            if version == "merged":  # the compiler struggled with MXFP4 unless the sums stayed in f32
                sums = hvx.to_ieee(sums)
        rows.append(sums)
    return tail(hvx, rows[0], rows[1], version)


def _block_sums(hvx: Hvx, codes: Any, x: Any, type: str) -> Any:
    """The exact dot of each of 32 blocks, one to a lane."""
    vectors = []
    for number, w in enumerate(_unpacked(hvx, codes, type)):
        products = w * x[..., number * VECTOR : (number + 1) * VECTOR]
        vectors.append(hvx.did("multiply", products.reshape(*w.shape[:-1], LANES, 4).sum(-1)))
    while len(vectors) > 1:  # deal two vectors into their even and odd lanes, and add those
        dealt = [hvx.did("shuffle", hvx.xp.concatenate(vectors[i : i + 2], -1)) for i in range(0, len(vectors), 2)]
        vectors = [hvx.did("add", both[..., 0::2] + both[..., 1::2]) for both in dealt]
    return hvx.did("convert", vectors[0].astype(np.float32))


def _unpacked(hvx: Hvx, codes: Any, type: str) -> Iterator[Any]:
    """Vectors of 128 whole numbers. A byte of 4-bit codes holds one from each of two such vectors."""
    for first in range(0, codes.shape[-1], VECTOR):
        raw = hvx.load(codes[..., first : first + VECTOR])
        if type == "q8_0":
            yield raw.astype(np.int8).astype(np.int32)
            continue
        for nibbles in (hvx.did("unpack", raw & 0xF), hvx.did("unpack", raw >> 4)):
            if type == "mxfp4":
                yield hvx.did("unpack", hvx.xp.asarray(MXFP4_DOUBLED, np.int32)[nibbles])
            else:
                yield hvx.did("unpack", nibbles.astype(np.int32) - 8)


@cache
def counted(type: str, k: int, arch: int, version: Version) -> Counter[str]:
    """The operations for two rows and one token."""
    k = round_up(k, GROUP)
    codes = np.zeros((2, code_bytes(type, k)), np.uint8)
    scales = np.zeros((2, k // SIDE), np.float32)
    hvx = Hvx(arch)
    two_rows(hvx, codes, scales, np.zeros(k, np.int8), scales[0], type, version)
    return hvx.counts


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _compiled(pairs: jax.Array, inputs: jax.Array, type: str, k: int, arch: int, version: Version) -> jax.Array:
    """(threads, 2, bytes), (tokens, bytes) -> (tokens, threads, 2)."""

    def codes_and_scales(rows: jax.Array, type: str) -> tuple[jax.Array, jax.Array]:
        size = code_bytes(type, k)
        return rows[..., :size], rows[..., size:].view(np.float32)[..., : round_up(k, GROUP) // SIDE]

    codes, scales = codes_and_scales(jnp.broadcast_to(pairs, (len(inputs), *pairs.shape)), type)
    x, x_scales = codes_and_scales(inputs[:, None], "q8_0")
    return two_rows(Hvx(arch, jnp), codes, scales, x.view(np.int8), x_scales, type, version)


# A row in VTCM is its codes, padded to whole groups, and then its scales as f32.


def code_bytes(type: str, k: int) -> int:
    return round_up(k, GROUP) // (1 if type == "q8_0" else 2)


def vtcm_row(type: str, k: int) -> int:
    return code_bytes(type, k) + round_up(round_up(k, GROUP) // SIDE * F32, VECTOR)


def _in_vtcm(codes: np.ndarray, scales: np.ndarray, type: str, k: int) -> np.ndarray:
    """(rows, k) codes and (rows, blocks) scales, as rows of bytes."""
    codes = np.pad(codes.astype(np.uint8), ((0, 0), (0, -k % GROUP)))
    if type != "q8_0":
        halves = codes.reshape(len(codes), -1, 2, VECTOR)
        codes = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(codes), -1)
    rows = np.concatenate([codes, np.ascontiguousarray(scales, np.float32).view(np.uint8)], axis=1)
    return np.pad(rows, ((0, 0), (0, vtcm_row(type, k) - rows.shape[1])))


def _repacked(type: str, k: int, stored: np.ndarray) -> np.ndarray:
    """From ggml's blocks, as the host does on loading."""
    blocks = stored.reshape(-1, k // SIDE, BLOCKS[type][1])
    nibbles = blocks[..., -16:]
    codes = blocks[..., 2:] if type == "q8_0" else np.concatenate([nibbles & 0xF, nibbles >> 4], -1)
    if type == "mxfp4":
        scales = np.ldexp(0.5, blocks[..., 0].astype(int) - 127)
    else:
        scales = blocks[..., :2].view(np.float16)[..., 0]
    return _in_vtcm(codes.reshape(len(codes), k), scales, type, k)


def _quantised(x: np.ndarray) -> np.ndarray:
    blocks = x.reshape(len(x), -1, SIDE)
    scales = (np.abs(blocks).max(axis=-1) / 127).astype(np.float16).astype(np.float32)
    codes = np.rint(blocks / np.where(scales == 0, 1, scales)[..., None]).clip(-127, 127).astype(np.int8)
    return _in_vtcm(codes.reshape(x.shape), scales, "q8_0", x.shape[1])
