"""An f16 GEMM on a GPU's matrix units, with a pipeline of asynchronous copies. Notebook 09 builds up to it."""

from collections import deque

import jax.numpy as jnp

import kernelbook as kb
from kernelbook.design import Buffer, Engine, Kernel, ceil_div, choice, verify


def tile(number, size):
    return slice(number * size, (number + 1) * size)


def multiply(sums, x, w):
    return sums + jnp.dot(x, w.T, preferred_element_type=jnp.float32)


class Gemm(Kernel):
    tile_tokens: int = 128
    tile_rows: int = 128
    tile_k: int = 64
    stages: int = choice(3, least=2)
    warps: int = 8

    def refusal(self):
        if (self.op.weight_type, self.op.activation_type) != ("f16", "f16"):
            return "it takes f16"

    def block_threads(self):
        return 32 * self.warps

    def blocks(self):
        return ceil_div(self.op.tokens, self.tile_tokens), ceil_div(self.op.rows, self.tile_rows)

    def layout(self):
        return [
            Buffer("x", (self.tile_tokens, self.tile_k), "f16", copies=self.stages, banks="swizzled"),
            Buffer("w", (self.tile_rows, self.tile_k), "f16", copies=self.stages, banks="swizzled"),
            Buffer("sums", (self.tile_tokens, self.tile_rows), memory="registers"),
        ]

    def body(self, block, w, x, y):
        tokens, rows = tile(block.index[0], self.tile_tokens), tile(block.index[1], self.tile_rows)
        warps, sums = Engine(block, "warps"), block.buffer("sums")
        x_ring, w_ring = block.ring("x"), block.ring("w")
        turns, ahead = ceil_div(self.op.k, self.tile_k), self.stages - 1

        def fetch(turn):
            k, x_tile, w_tile = tile(turn, self.tile_k), x_ring.next(), w_ring.next()
            warps.copy(x[tokens, k].masked(), into=x_tile, vector=16, asynchronous=True)
            return x_tile, w_tile, warps.copy(w[rows, k].masked(), into=w_tile, vector=16, asynchronous=True)

        warps.fill(sums, 0)
        coming = deque(fetch(turn) for turn in range(min(ahead, turns)))
        for turn in block.rounds(turns):
            x_tile, w_tile, loaded = coming.popleft()
            warps.wait(loaded)
            block.barrier()  # every thread has also finished with the tiles that the next fetch fills
            if turn + ahead < turns:
                coming.append(fetch(turn + ahead))
            warps.compute(multiply, sums, x_tile, w_tile, into=sums)
        warps.copy(sums, into=y[tokens, rows].masked())


if __name__ == "__main__":
    op = "MUL_MAT(type_a=f16,type_b=f16,type_d=f16,m=4096,n=4096,k=4096)"
    print(kb.explain(kb.plan(op, "h100-sxm", Gemm, tile_rows=256)))
    assert verify(Gemm, "rtx-4090", ["MUL_MAT(type_a=f16,type_b=f16,m=200,n=150,k=300)"])
    print(
        kb.tune(
            op, "rtx-4090", Gemm, tile_tokens=[64, 128, 256], tile_rows=[64, 128], tile_k=[32, 64], stages=[2, 3, 4]
        )
    )
