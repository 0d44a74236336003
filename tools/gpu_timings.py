"""The GPU model against published timings of kernels whose designs are known. docs/accuracy.md has the scores.

    python tools/gpu_timings.py FOLDER          # the scores, on rows that are left out of the fit
    python tools/gpu_timings.py FOLDER --write  # also store the fit in data/gpus/fit.toml, and the scores in the docs

FOLDER has the tables of timings, which are not part of the project. A run takes five minutes.
`Gemm` and `plan_of` use public names alone.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

import kernelbook as kb
from kernelbook.design import Block, Buffer, Engine, Kernel, MulMat, Operand, ceil_div, choice

GROUP = 8  # tiles of tokens whose blocks are launched together, so that they share tiles of the weight in L2


def multiply(sums: Any, x: Any, w: Any) -> Any:
    return sums + jnp.dot(x, w.astype(x.dtype).T, preferred_element_type=sums.dtype)


def tile(number: Any, size: int) -> slice:
    return slice(number * size, (number + 1) * size)


class Gemm(Kernel):
    """Every tiled GEMM of the tables, from one output for each thread to a pipeline on the matrix units."""

    tile_tokens: int = 128
    tile_rows: int = 128
    tile_k: int = 32
    threads: int = 256
    x_tile: str = "shared"  # or "transposed" on its way there, or "direct" for no buffer
    w_tile: str = "shared"
    banks: str = "swizzled"
    load: str = "async"  # or "sync", or "prefetch" into registers
    stages: int = choice(3, least=1)
    x_vector: int | None = None
    w_vector: int | None = None
    narrow_reads: bool = False  # of the shared tiles: no wider than the loads
    sums: str = "f32"
    unit: str | None = None
    warp_tile: tuple[int, int] | None = None
    thread_tile: tuple[int, int] | None = None
    lanes: int | None = None

    def block_threads(self) -> int:
        return self.threads

    def blocks(self) -> int:
        return ceil_div(self.op.tokens, self.tile_tokens) * ceil_div(self.op.rows, self.tile_rows)

    def layout(self) -> list[Buffer]:
        buffers = [Buffer("sums", (self.tile_tokens, self.tile_rows), self.sums, memory="registers")]
        sides = ("x", self.tile_tokens, self.op.activation_type), ("w", self.tile_rows, self.op.weight_type)
        for name, height, type in sides:
            way, shape, as_stored = getattr(self, f"{name}_tile"), (height, self.tile_k), name in self.op.transposed
            if way != "direct":
                turned = as_stored != (way == "transposed")
                buffers.append(Buffer(name, shape, type, self.stages, banks=self.banks, transposed=turned))
            if way != "direct" and self.load == "prefetch":
                buffers.append(Buffer(f"next {name}", shape, type, memory="registers", transposed=as_stored))
        return buffers

    def place(self, index: Any) -> tuple[slice, slice]:
        """A block's tokens and rows."""
        down, across = ceil_div(self.op.tokens, self.tile_tokens), ceil_div(self.op.rows, self.tile_rows)
        group, within = divmod(index, GROUP * across)
        height = (down - group * GROUP).clip(max=GROUP)
        return tile(group * GROUP + within % height, self.tile_tokens), tile(within // height, self.tile_rows)

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        warps, sums = Engine(block, "warps"), block.buffer("sums")
        tokens, rows = self.place(block.index)
        strips = {"x": (x.masked(), tokens), "w": (w.masked(), rows)}
        vectors = {"x": self.x_vector, "w": self.w_vector}
        rings = {name: block.ring(name) for name in strips if getattr(self, f"{name}_tile") != "direct"}
        turns, prefetches = ceil_div(self.op.k, self.tile_k), self.load == "prefetch"

        def fetch(turn: int) -> tuple[dict[str, Any], int | None]:
            """Where a round's two tiles will be, and the last step that fills them."""
            tiles = {name: operand[strip, tile(turn, self.tile_k)] for name, (operand, strip) in strips.items()}
            loaded = None
            for name, ring in rings.items():
                into = block.buffer(f"next {name}") if prefetches else ring.next()
                loaded = warps.copy(tiles[name], into=into, vector=vectors[name], asynchronous=self.load == "async")
                tiles[name] = into
            return tiles, loaded

        reads = tuple(vectors[name] if self.narrow_reads or name not in rings else None for name in strips)
        how = {name: getattr(self, name) for name in ("unit", "warp_tile", "thread_tile", "lanes")}
        ahead = 1 if prefetches else self.stages - 1
        warps.fill(sums, 0)
        coming = deque(fetch(turn) for turn in range(min(ahead, turns)))
        for turn in block.rounds(turns):
            tiles, loaded = coming.popleft() if ahead else fetch(turn)
            if prefetches:
                for name, ring in rings.items():
                    fetched, tiles[name] = tiles[name], ring.next()
                    warps.copy(fetched, into=tiles[name], vector=vectors[name])
            else:
                warps.wait(loaded)
            if rings:
                block.barrier()
            if ahead and turn + ahead < turns:
                coming.append(fetch(turn + ahead))
            warps.compute(multiply, sums, tiles["x"], tiles["w"], into=sums, vector=reads, **how)
            if rings and self.stages == 1:
                block.barrier()
        warps.copy(sums, into=y[tokens, rows].masked())


def op_of(row: Mapping[str, str]) -> MulMat:
    sizes = (int(row[name]) for name in ("rows", "k", "tokens"))
    types = (row[f"{name}_type"].replace("int8", "i8") for name in "wx")
    transposed = tuple(name for name in "wx" if row[f"{name}_along_k"] == "0")
    return MulMat(*sizes, *types, result_type=row["y_type"], transposed=transposed)


def overrides_of(row: Mapping[str, str]) -> dict[str, Any]:
    """A blank is left to the compiler."""
    names = [name for name in Gemm.CHOICES if name != "lanes" and row[name]]
    overrides: dict[str, Any] = {name: row[name] for name in names}
    if row["unit"] == "fma":
        overrides["lanes"] = ["tokens", "rows"].index(row["lanes"]) if row["lanes"] else None
    else:
        overrides.pop("thread_tile", None)
    if row["clock_mhz"]:
        overrides["clock"] = float(row["clock_mhz"]) / 1000
    if row["dram_gb_s"]:
        overrides["dram_bandwidth"] = float(row["dram_gb_s"])
    return overrides | {"kernel": Gemm.name, "hot": row["cold"] != "1", "graph": row["graph"] == "1"}


def plan_of(row: Mapping[str, str]) -> Any:
    """The plan for a row of `gemms.csv`, which `kb.explain` times."""
    return kb.plan(op_of(row), row["gpu"], Gemm, **overrides_of(row))


if __name__ == "__main__":
    from gpu_scores import main

    main()
