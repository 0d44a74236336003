"""A tall-skinny GEMM on Q4_0 weights.

Each block keeps a tile of tokens in local memory, and streams the weight past it through a ring of buffers.
"""

import numpy as np

import kernelbook as kb
from kernelbook.book import plots
from kernelbook.design import Buffer, Engine, Kernel, ceil_div, choice, verify


class Q4Skinny(Kernel):
    tile_tokens: int = 4
    tile_k: int = choice(256, multiple_of=32)
    depth: int = 2

    def refusal(self):
        if self.op.weight_type != "q4_0" or self.op.rows > 128:
            return "it takes Q4_0 weights of up to 128 rows"

    def blocks(self):
        return ceil_div(self.op.tokens, self.tile_tokens)

    def layout(self):
        return [
            Buffer("x", (self.tile_tokens, ceil_div(self.op.k, self.tile_k) * self.tile_k)),
            Buffer("w", (self.op.rows, self.tile_k), "q4_0", copies=self.depth),
            Buffer("sums", (self.tile_tokens, self.op.rows)),
        ]

    def body(self, block, w, x, y):
        dma, core = Engine(block, "DMA"), Engine(block, "core")
        tile, ring, sums = block.buffer("x"), block.ring("w"), block.buffer("sums")
        tokens = slice(block.index * self.tile_tokens, (block.index + 1) * self.tile_tokens)
        dma.copy(x[tokens, : tile.shape[1]].masked(), into=tile)
        core.fill(sums, 0)
        for turn in block.rounds(ceil_div(self.op.k, self.tile_k)):
            k = slice(turn * self.tile_k, (turn + 1) * self.tile_k)
            weights = ring.next()
            dma.wait(ring.released)
            core.wait(dma.copy(w[:, k].masked(), into=weights))
            ring.release(core.compute(lambda sums, w, x: sums + x @ w.T, sums, weights, tile[:, k], into=sums))
        core.copy(sums, into=y[tokens].masked())


if __name__ == "__main__":
    op = "MUL_MAT(type_a=q4_0,m=32,n=128,k=2048)"
    mine, stock = kb.plan(op, "gfx1151", Q4Skinny), kb.plan(op, "gfx1151")
    w, x = kb.quantize(np.random.rand(32, 2048), "q4_0"), np.random.rand(128, 2048)
    assert np.allclose(kb.run(mine, w, x), x @ kb.dequantize(w).T, rtol=1e-4)
    assert mine.check() == []
    assert verify(Q4Skinny, "gfx1151")
    print(kb.explain(mine), kb.speedup(stock, mine))
    print(kb.tune(op, "gfx1151", Q4Skinny, tile_tokens=[2, 4, 8], tile_k=[128, 256, 512], depth=[2, 4]))
    plots.timeline({"mine": mine}), plots.roofline({"stock": stock, "mine": mine})
