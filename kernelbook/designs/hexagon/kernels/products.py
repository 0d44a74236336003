"""MUL_MAT and MUL_MAT_ID, step by step."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.cost.steps import Step
from kernelbook.designs.hexagon.hardware import QUANTISED, SIDE, tile_in_vtcm
from kernelbook.designs.hexagon.hmx_product import At, HmxProduct
from kernelbook.designs.hexagon.hvx_product import HvxProduct, Shape
from kernelbook.designs.hexagon.jobs import ProductPlan
from kernelbook.designs.hexagon.kernels import formats
from kernelbook.designs.hexagon.kernels.formats import Tiles, from_tiles, to_tiles
from kernelbook.designs.hexagon.kernels.vtcm import Vtcm
from kernelbook.ops.weights import DTYPES, Weight, stored_rows
from kernelbook.shapes import MulMatId, row_bytes


@partial(jax.jit, static_argnums=(1, 2))
def dequantise(raw: jax.Array, weight_type: str, k: int) -> Tiles:
    """A chunk of the weight as it arrived, to f16 tiles of its transpose."""
    if weight_type not in QUANTISED:
        return to_tiles(raw.view(DTYPES[weight_type]).reshape(-1, k).T)
    values, scale, offset = formats.unpack(raw.reshape(-1, k // SIDE, tile_in_vtcm(weight_type)), weight_type)
    if weight_type == "mxfp4":  # f16 cannot hold every exponent
        scale = jnp.where(scale < -14, 0, jnp.ldexp(0.5, jnp.minimum(scale, 15)))
    weights = values * scale[..., None].astype(jnp.float32) + jnp.asarray(offset)[..., None]
    return to_tiles(weights.swapaxes(1, 2).reshape(-1, k).T)


@partial(jax.jit, static_argnums=3)
def multiply(activations: Tiles, weights: Tiles, scales: jax.Array, k: int) -> Tiles:
    return formats.finish(formats.product(from_tiles(activations, k), from_tiles(weights, len(weights) // k)), scales)


_widen = jax.jit(from_tiles, static_argnums=1)


@partial(jax.jit, static_argnums=2)
def dot(raw: jax.Array, inputs: jax.Array, shape: Shape) -> jax.Array:
    """Each thread's unit of the weight times each activation: (tokens, threads, rows of a unit)."""
    kind, k = shape.op.weight_type, shape.op.k
    if not shape.quantised:
        x = inputs.view(DTYPES[kind])[:, :k] if shape.tiled else inputs.astype(DTYPES[kind])
        return formats.product(x.astype(jnp.float32), raw.view(DTYPES[kind])[:, :k].astype(jnp.float32).T)[..., None]
    values, scale, offset = formats.unpack(raw.reshape(len(raw), k // SIDE, -1), kind)
    scale = jnp.ldexp(0.5, scale) if kind == "mxfp4" else scale
    codes, factors = formats.quantised(inputs, k, kind, shape.tiled)
    # A lane is an output row. Each tile gives it an exact int32, and the tiles are summed in f32.
    exact = (values.astype(jnp.int32) * codes[:, None]).sum(axis=-1)
    return (exact * factors[:, None, ..., 0] * scale + factors[:, None, ..., -1] * offset).sum(axis=2)


class _Dram:
    """The operands and the result as rows, and those of them that each job takes."""

    def __init__(self, plan: ProductPlan, w: Weight, x: Any, ids: Any = None) -> None:
        self.plan, op = plan, plan.op
        self.w = stored_rows(w).reshape(-1, op.rows, row_bytes(op.weight_type, op.k))
        self.x = np.asarray(x, np.float32).reshape(-1, op.k)
        self.ids = None if ids is None else np.ravel(ids)
        self.shape = (op.tokens, op.used) if isinstance(op, MulMatId) else (1,) * (len(w.shape) - x.ndim) + x.shape[:-1]
        self.y = np.full((np.prod(self.shape), op.rows), np.nan, np.float32)
        self.units = lru_cache(3)(self._units)

    def _units(self, job: int, first: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows first..stop of a job's weight, as the DMA delivers them: padded tiles, or rows of floats."""
        op = self.plan.op
        if not isinstance(op, MulMatId):
            outer, inner = divmod(job * self.plan.group, op.batch[0] * op.repeat[0])
            job = outer // op.repeat[1] * op.batch[0] + inner // op.repeat[0]
        if op.weight_type not in QUANTISED:
            return self.w[job, first:stop]
        tiles = formats.repack(self.w[job, first:stop], op.weight_type)
        return np.pad(tiles, ((0, 0), (0, 0), (0, tile_in_vtcm(op.weight_type) - tiles.shape[-1])))

    def rows(self, job: int, first: int = 0, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Those of the activation and of the result, for some of a job's tokens."""
        op, own = self.plan.op, slice(first, count and first + count)
        if isinstance(op, MulMatId):
            pairs = np.flatnonzero(self.ids == job)[own]
            return pairs // op.used if op.shared else pairs, pairs
        rows = np.arange(self.plan.group * op.tokens).reshape(-1, op.tokens)[:, own].ravel()
        return (rows + job * self.plan.group * op.tokens,) * 2

    def result(self) -> jax.Array:
        return jax.device_put(self.y.reshape(*self.shape, -1))


def on_hmx(plan: HmxProduct, steps: Iterable[Step], *arrays: Any) -> jax.Array:
    dram, vtcm, (kind, k) = _Dram(plan, *arrays), Vtcm(plan.capacities[0][1]), (plan.op.weight_type, plan.op.k)

    def staged(at: At) -> list[np.ndarray]:
        """For each preparing thread, the tokens of the block that this request holds."""
        rows = [t * SIDE + at.first_row + np.arange(at.rows) for t in range(plan.chunk.threads)]
        return [own[own < at.tokens] for own in rows]

    for step in steps:
        at = At(*step.at or (0, 0, 0))
        match step.kind:
            case "set scales":
                vtcm.write(step.writes[0], formats.scale_block(1))
            case "fetch activations":
                inputs = dram.rows(*at[:3])[0]
                for part, own in zip(step.writes, staged(at), strict=True):
                    vtcm.write(part, dram.x[inputs[own]])
            case "convert":
                for rows, own in zip(vtcm.read_each(step.reads, np.float32), staged(at), strict=True):
                    formats.put_rows(vtcm.view(step.writes[0], np.float16), own, rows.reshape(-1, k)[: len(own)])
            case "gather":
                inputs = dram.rows(*at[:3])[0]
                formats.put_rows(vtcm.view(step.writes[0], np.float16), np.arange(len(inputs)), dram.x[inputs])
            case "fetch weights":
                unit = SIDE if kind in QUANTISED else 1
                vtcm.write(step.writes[0], dram.units(at.job)[at.first_row // unit :][: at.rows // unit])
            case "dequantise":
                vtcm.write(step.writes[0], dequantise(vtcm.read(step.reads[0]), kind, k))
            case "multiply":
                vtcm.write(step.writes[0], multiply(*(vtcm.read(part, np.float16) for part in step.reads), k))
            case "store":
                outputs, width = dram.rows(*at[:3])[1], min(at.rows, plan.op.rows - at.first_row)
                values = np.asarray(_widen(vtcm.read(step.reads[0], np.float16), at.rows))
                dram.y[outputs, at.first_row : at.first_row + width] = values[: len(outputs), :width]
    return dram.result()


def on_hvx(plan: HvxProduct, steps: Iterable[Step], *arrays: Any) -> jax.Array:
    dram, vtcm, shape, threads = _Dram(plan, *arrays), Vtcm(plan.capacities[0][1]), plan.shape, plan.threads
    edges = np.cumsum([0, *shape.parts]).tolist()
    for step in steps:
        match step.kind:
            case "quantise" | "convert":
                first, count = step.at
                x: Any = dram.x[first : first + count]
                if shape.quantised:
                    vtcm.write_each(step.writes[:-1], x)
                    x = formats.quantise(
                        vtcm.read_each(step.writes[:count], np.float32), shape.op.weight_type, shape.tiled
                    )
                else:
                    x = jnp.asarray(x, DTYPES[shape.op.weight_type])
                raw = np.asarray(x).view(np.uint8)
                vtcm.view(step.writes[-1]).reshape(shape.inputs, -1)[first : first + count, : raw.shape[1]] = raw
            case "fetch weights":
                job, part, unit = step.at
                vtcm.write_each(step.writes, dram.units(job, *edges[part : part + 2])[unit :: plan.share(part)])
            case "dot":
                job, part, unit = step.at
                inputs, outputs = dram.rows(job)
                x = vtcm.read(step.reads[-1]).reshape(shape.inputs, -1)[inputs] if shape.staged else dram.x[inputs]
                sums = np.asarray(dot(vtcm.read_each(step.reads[:threads]), x, shape))
                if shape.collects:
                    for scratch, own in zip(step.writes, sums[0], strict=True):
                        vtcm.view(scratch, np.float32).reshape(-1, shape.unit_rows)[unit] = own
                else:
                    firsts = (np.arange(threads) * plan.share(part) + unit) * shape.unit_rows
                    rows = firsts[:, None] + np.arange(shape.unit_rows)
                    real = rows < shape.parts[part]
                    dram.y[outputs[:, None], edges[part] + rows[real]] = sums[:, real]
            case "store":
                dram.y[step.at[0]] = vtcm.read_each(step.reads, np.float32).ravel()[: plan.op.rows]
    return dram.result()
