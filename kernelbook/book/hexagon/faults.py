"""Two wrong results of the upstream kernels, shown by running our reconstruction of them."""

import numpy as np
import pandas as pd

from kernelbook.catalogue import plan
from kernelbook.design.running import run
from kernelbook.ops import reference
from kernelbook.ops.weights import dequantize, quantize

_DEVICE = "s26+"


def _second_chunk(random: np.random.Generator, has_fault: bool) -> float:
    """One KV head's values in an 8B Llama, without flash attention, at a context of 16,384."""
    made = plan("MUL_MAT(type_a=f16,m=128,n=32,k=16384,nr=[4,1])", _DEVICE, second_chunk_bug=has_fault)
    w = quantize(random.standard_normal((1, 128, 16384), np.float32), "f16")
    x = random.standard_normal((4, 32, 16384), np.float32)
    return reference.nmse(run(made, w, x), reference.mul_mat(dequantize(w), x))


def _alibi(random: np.random.Generator, kernel: str | None) -> float:
    """The mask holds minus the distance between two tokens, as llama.cpp makes it for ALiBi."""
    op = "FLASH_ATTN_EXT(hsk=64,nh=8,kv=64,nb=64,max_bias=8)"
    made = plan(op, _DEVICE, kernel=kernel) if kernel else plan(op, _DEVICE)
    q, k, v = random.standard_normal((3, 8, 64, 64), np.float32)
    distance = np.subtract.outer(np.arange(64), np.arange(64))
    mask = np.where(distance < 0, -np.inf, -distance).astype(np.float32)
    return reference.nmse(run(made, q, k, v, mask), reference.flash_attn_ext(q, k, v, mask, max_bias=8))


def faults(seed: int = 0) -> pd.DataFrame:
    """By fault: the NMSE against float64 of the `faulty` kernel, and of a `sound` one on the same op."""
    random = np.random.default_rng(seed)
    errors = {
        "second chunk": (_second_chunk(random, has_fault=True), _second_chunk(random, has_fault=False)),
        "ALiBi": (_alibi(random, None), _alibi(random, "hvx")),
    }
    return pd.DataFrame.from_dict(errors, "index", columns=["faulty", "sound"]).rename_axis("fault")
