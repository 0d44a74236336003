"""MMQ: one pass quantises the activations to Q8_1, and the next multiplies int8 tiles of them by Q4_0 weights."""

import jax.numpy as jnp

import kernelbook as kb
from kernelbook.design import Buffer, Engine, Kernel, Pass, ceil_div, choice, verify


def tile(number, size):
    return slice(number * size, (number + 1) * size)


def multiply(sums, x, w):
    """The codes of each group of 32 are multiplied as integers, and only their sum is scaled."""
    dots = jnp.einsum("tgi,rgi->gtr", x.codes, w.codes, preferred_element_type=jnp.int32)
    return sums + (dots * x.scales.T[:, :, None] * w.scales.T[:, None, :]).sum(axis=0)


class Mmq(Kernel):
    tile_tokens: int = 128
    tile_rows: int = 64
    tile_k: int = choice(256, multiple_of=32)

    def refusal(self):
        if (self.op.weight_type, self.op.activation_type) != ("q4_0", "f32") or self.op.tokens <= 8:
            return "it takes Q4_0 weights, and over 8 tokens in f32"

    def workspace(self):
        return [Buffer("rounded", (self.op.tokens, self.op.k), "q8_1")]

    def passes(self):
        tiles = [
            Buffer("x", (self.tile_tokens, self.tile_k), "q8_1"),
            Buffer("w", (self.tile_rows, self.tile_k), "q4_0"),
            Buffer("sums", (self.tile_tokens, self.tile_rows), memory="registers"),
        ]
        grid = ceil_div(self.op.rows, self.tile_rows), ceil_div(self.op.tokens, self.tile_tokens)
        return [
            Pass(self.quantise, blocks=self.op.tokens, threads=128),
            Pass(self.in_tiles, blocks=grid, layout=tiles, threads=256),
        ]

    def quantise(self, block, x, rounded):
        Engine(block, "warps").copy(x[block.index], into=rounded[block.index], kind="quantise")

    def in_tiles(self, block, w, rounded, y):
        rows, tokens = tile(block.index[0], self.tile_rows), tile(block.index[1], self.tile_tokens)
        warps = Engine(block, "warps")
        x_tile, w_tile, sums = map(block.buffer, ["x", "w", "sums"])
        warps.fill(sums, 0)
        for turn in block.rounds(ceil_div(self.op.k, self.tile_k)):
            k = tile(turn, self.tile_k)
            warps.copy(rounded[tokens, k].masked(), into=x_tile)
            warps.copy(w[rows, k].masked(), into=w_tile)
            block.barrier()
            warps.compute(multiply, sums, x_tile.coded(), w_tile.coded(), into=sums)
            block.barrier()
        warps.copy(sums, into=y[tokens, rows].masked())


if __name__ == "__main__":
    op = "MUL_MAT(type_a=q4_0,m=14336,n=512,k=4096)"
    print(verify(Mmq, "rtx-4090"))
    print(kb.explain(kb.plan(op, "rtx-4090", Mmq)))
    print(kb.tune(op, "rtx-4090", Mmq, tile_tokens=[64, 128], tile_rows=[64, 128], tile_k=[128, 256]))
    print(kb.estimate("llama-3-8b", "rtx-4090", "Q4_0", n_gen=0, design=Mmq))
