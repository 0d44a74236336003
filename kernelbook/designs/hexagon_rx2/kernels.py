"""The steps' arithmetic in JAX, lane by lane, on buffers in VTCM."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.cost.steps import Step
from kernelbook.designs.hexagon.hardware import SIDE
from kernelbook.designs.hexagon.kernels.attention import on_hvx
from kernelbook.designs.hexagon.kernels.vtcm import Vtcm
from kernelbook.designs.hexagon_rx2 import loops
from kernelbook.designs.hexagon_rx2.dots import Version
from kernelbook.designs.hexagon_rx2.hvx import Hvx
from kernelbook.designs.hexagon_rx2.plans import Attention, RowPairs, code_bytes, vtcm_row
from kernelbook.ops.weights import Weight, stored_rows
from kernelbook.shapes import BLOCKS, round_up


@partial(jax.jit, static_argnums=(2, 3, 4))
def _attend(operands: tuple[Any, ...], scale: Any, softcap: float, arch: int, version: Version) -> Any:
    return loops.attend(Hvx(arch, jnp), operands, scale, softcap, version)


def attention(plan: Attention, steps: Iterable[Step], *arrays: Any) -> jax.Array:
    def block(q: np.ndarray, *others: Any) -> Any:
        *operands, scale, softcap = others
        with jax.enable_x64(True):  # qf32 is modelled in float64
            q = q.astype(np.float16) if plan.f16_queries else q
            return jax.device_get(
                _attend((q, *operands), np.float32(scale), softcap, plan.device.size("arch"), plan.version)
            )

    return on_hvx(plan, steps, *arrays, block=block)


def _in_vtcm(codes: np.ndarray, scales: np.ndarray, type: str, k: int) -> np.ndarray:
    """(rows, k) codes and (rows, blocks) scales, as rows of bytes."""
    codes = np.pad(codes.astype(np.uint8), ((0, 0), (0, -k % loops.GROUP)))
    if type != "q8_0":
        halves = codes.reshape(len(codes), -1, 2, 4 * SIDE)
        codes = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(codes), -1)
    rows = np.concatenate([codes, np.ascontiguousarray(scales, np.float32).view(np.uint8)], axis=1)
    return np.pad(rows, ((0, 0), (0, vtcm_row(type, k) - rows.shape[1])))


def _repacked(w: Weight) -> np.ndarray:
    blocks, k = stored_rows(w).reshape(w.shape[-2], -1, BLOCKS[w.type][1]), w.shape[-1]
    codes = (
        blocks[..., 2:] if w.type == "q8_0" else np.concatenate([blocks[..., -16:] & 0xF, blocks[..., -16:] >> 4], -1)
    )
    scales = (
        np.ldexp(0.5, blocks[..., 0].astype(int) - 127)
        if w.type == "mxfp4"
        else blocks[..., :2].view(np.float16)[..., 0]
    )
    return _in_vtcm(codes.reshape(len(codes), k), scales, w.type, k)


def _quantised(x: np.ndarray) -> np.ndarray:
    blocks = x.reshape(len(x), -1, SIDE)
    scales = (np.abs(blocks).max(axis=-1) / 127).astype(np.float16).astype(np.float32)
    codes = np.rint(blocks / np.where(scales == 0, 1, scales)[..., None]).clip(-127, 127).astype(np.int8)
    return _in_vtcm(codes.reshape(x.shape), scales, "q8_0", x.shape[1])


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _dots(pairs: jax.Array, inputs: jax.Array, type: str, k: int, arch: int, version: Version) -> jax.Array:
    """(threads, 2, bytes), (tokens, bytes) -> (tokens, threads, 2)."""

    def parts(rows: jax.Array, type: str) -> tuple[jax.Array, jax.Array]:
        size = code_bytes(type, k)
        return rows[..., :size], rows[..., size:].view(np.float32)[..., : round_up(k, loops.GROUP) // SIDE]

    pairs = jnp.broadcast_to(pairs, (len(inputs), *pairs.shape))
    x, x_scales = parts(inputs[:, None], "q8_0")
    return loops.two_rows(Hvx(arch, jnp), *parts(pairs, type), x.view(np.int8), x_scales, type, version)


def product(plan: RowPairs, steps: Iterable[Step], w: Weight, x: Any) -> jax.Array:
    op, vtcm, threads = plan.op, Vtcm(plan.capacities[0][1]), plan.threads
    weights = np.pad(_repacked(w), ((0, 2 * threads * plan.share - op.rows), (0, 0))).reshape(
        threads, plan.share, 2, -1
    )
    y = np.full((op.tokens, threads, plan.share, 2), np.nan, np.float32)
    for step in steps:
        match step.kind:
            case "quantise":
                vtcm.write(step.writes[0], _quantised(np.asarray(x, np.float32).reshape(op.tokens, op.k)))
            case "fetch weights":
                vtcm.write_each(step.writes, weights[:, step.at[0]])
            case "dot":
                pairs, inputs = vtcm.read_each(step.reads[:-1]), vtcm.read(step.reads[-1]).reshape(op.tokens, -1)
                with jax.enable_x64(True):
                    static = op.weight_type, op.k, plan.device.size("arch"), plan.version
                    y[:, :, step.at[0]] = _dots(pairs.reshape(threads, 2, -1), inputs, *static)
    return jax.device_put(y.reshape(op.tokens, -1)[:, : op.rows].reshape(*x.shape[:-1], op.rows))
