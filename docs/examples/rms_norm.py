"""RMS_NORM fused with the MUL by its weight. A block keeps its rows in registers, so it reads them once."""

import jax.numpy as jnp

import kernelbook as kb
from kernelbook.design import Buffer, Engine, Kernel, Op, ceil_div, verify


def rms_norm_mul(x, weight, eps):
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * weight


class RmsNormMul(Kernel):
    op = Op(
        rms_norm_mul,
        x=("tokens", "width"),
        weight=("width",),
        tokens=512,
        width=4096,
        eps=1e-5,
        replaces=("rms_norm", "mul"),
    )
    tile_tokens: int = 1
    threads: int = 256

    def block_threads(self):
        return self.threads

    def blocks(self):
        return ceil_div(self.op.tokens, self.tile_tokens)

    def layout(self):
        return [
            Buffer("rows", (self.tile_tokens, self.op.width), memory="registers"),
            Buffer("scales", (self.tile_tokens, 1)),
        ]

    def body(self, block, x, weight, y):
        warps, rows, scales = Engine(block, "warps"), block.buffer("rows"), block.buffer("scales")
        tokens = slice(block.index * self.tile_tokens, (block.index + 1) * self.tile_tokens)

        def scale_of(rows):
            return 1 / jnp.sqrt((rows * rows).sum(axis=1, keepdims=True) / self.op.width + self.op.eps)

        warps.copy(x[tokens].masked(), into=rows)
        warps.compute(scale_of, rows, into=scales)
        block.barrier()
        warps.compute(
            lambda rows, scales, weight: rows * scales * weight, rows, scales, weight, into=y[tokens].masked()
        )


if __name__ == "__main__":
    print(verify(RmsNormMul, "rtx-4090"))
    print(kb.explain(kb.plan(RmsNormMul.op, "rtx-4090", RmsNormMul)))
    print(kb.tune(RmsNormMul.op, "rtx-4090", RmsNormMul, tile_tokens=[1, 2, 4], threads=[128, 256, 1024]))
    for build in (5900, None):  # llama.cpp's CUDA backend has had this fusion since about build 5972
        print(kb.estimate("llama-3-8b", "rtx-4090", "Q4_0", design=RmsNormMul, build=build))
