"""The gate and up GEMVs of a feed-forward block, fused with SwiGLU, on Q4_0 weights."""

import jax
import jax.numpy as jnp

import kernelbook as kb
from kernelbook.design import Buffer, Engine, Kernel, Op, ceil_div, choice, verify


def swiglu(gate, up, x):
    return jax.nn.silu(x @ gate.T) * (x @ up.T)


def add_products(gated, lifted, gate, up, x):
    return gated + x @ gate.T, lifted + x @ up.T


class GateUp(Kernel):
    op = Op(
        swiglu,
        gate=(("rows", "k"), "q4_0"),
        up=(("rows", "k"), "q4_0"),
        x=("tokens", "k"),
        rows=14336,
        k=4096,
        tokens=1,
        replaces=("ffn_gate", "ffn_up", "glu"),
    )
    tile_rows: int = 4
    tile_k: int = choice(2048, multiple_of=32)

    def refusal(self):
        if self.op.tokens > 1:
            return "it takes one token"

    def block_threads(self):
        return 128

    def blocks(self):
        return ceil_div(self.op.rows, self.tile_rows)

    def layout(self):
        return [Buffer(name, (1, self.tile_rows), memory="registers") for name in ("gated", "lifted")]

    def body(self, block, gate, up, x, y):
        warps = Engine(block, "warps")
        sums = block.buffer("gated"), block.buffer("lifted")
        rows = slice(block.index * self.tile_rows, (block.index + 1) * self.tile_rows)
        warps.compute(lambda: (jnp.float32(0), jnp.float32(0)), into=sums, kind="clear")
        for turn in block.rounds(ceil_div(self.op.k, self.tile_k)):
            k = slice(turn * self.tile_k, (turn + 1) * self.tile_k)
            tiles = gate[rows, k].masked(), up[rows, k].masked(), x[:, k].masked()
            warps.compute(add_products, *sums, *tiles, into=sums, lanes="k")
        warps.compute(lambda gated, lifted: jax.nn.silu(gated) * lifted, *sums, into=y[:, rows].masked(), kind="glu")


if __name__ == "__main__":
    print(verify(GateUp, "rtx-4090"))
    print(kb.explain(kb.plan(GateUp.op, "rtx-4090", GateUp)))
    print(kb.tune(GateUp.op, "rtx-4090", GateUp, tile_rows=[2, 4, 8], tile_k=[1024, 4096]))
    for build in (6800, None):  # llama.cpp's CUDA backend has had this fusion since build 6851
        print(kb.estimate("llama-3-8b", "rtx-4090", "Q4_0", n_prompt=0, design=GateUp, build=build))
