"""An op with two results: a residual's ADD, fused with the RMS_NORM and the MUL that follow it."""

import jax.numpy as jnp
import numpy as np

import kernelbook as kb
from kernelbook.design import Engine, Kernel, Op, verify


def add_and_norm(x, residual, weight, eps):
    total = x + residual
    return {"total": total, "normed": total / jnp.sqrt(jnp.mean(total**2, axis=-1, keepdims=True) + eps) * weight}


class AddAndNorm(Kernel):
    op = Op(
        add_and_norm,
        x=("tokens", "width"),
        residual=("tokens", "width"),
        weight=("width",),
        tokens=64,
        width=4096,
        eps=1e-5,
        replaces=("add", "rms_norm", "mul"),
    )

    def blocks(self):
        return self.op.tokens

    def body(self, block, x, residual, weight, total, normed):
        def one_row(x, residual, weight):
            return tuple(add_and_norm(x, residual, weight, self.op.eps).values())

        row = block.index
        Engine(block, "warps").compute(one_row, x[row], residual[row], weight, into=(total[row], normed[row]))


if __name__ == "__main__":
    plan = kb.plan(AddAndNorm.op, "rtx-4090", AddAndNorm)
    total, normed = kb.run(plan, np.ones((64, 4096)), np.ones((64, 4096)), np.ones(4096))
    assert np.allclose(normed, 1)
    assert verify(AddAndNorm, "rtx-4090")
    print(kb.explain(plan))
    print(kb.estimate("llama-3-8b", "rtx-4090", "Q4_0", design=AddAndNorm))
