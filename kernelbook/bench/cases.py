"""What the benchmark times, and the ratio that each row of cases aims for."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

from kernelbook.errors import InputError
from kernelbook.shapes import FlashAttn, MulMat, MulMatId

TARGETS = {
    "decode-cache": 1.5,
    "decode-dram": 1.0,
    "prefill": 1.2,
    "k-decode-cache": 1.3,
    "k-decode-dram": 1.0,
    "k-prefill": 2.2,
    "tall-skinny": 1.25,
    "experts": 1.3,
    "attention": 1.5,
    "quantised-attention": 1.5,
    "model-decode": 1.3,
    "model-prefill": 2.0,
}
GPU_TARGETS = {"gpu-tall-skinny": 2.0, "gpu-decode": 1.0}
OVERALL, OVERALL_TARGET = "not from DRAM", 1.5  # the last line of a summary
_LARGE_CACHE = 32 << 20
_QUANTISED = ("q4_0", "q4_1", "q8_0", "mxfp4")
_K_AND_I = ("q4_k", "q5_k", "q6_k", "iq4_xs", "iq4_nl")
_LLAMA = ((512, 2048), (2048, 2048), (8192, 2048), (2048, 8192))  # Llama-3.2-1B's matrices
_LLAMA_HEAD = 128256, 2048  # so large that a launch is a small part of its time
_HEADS = ((32, 8, 64), (32, 8, 128), (8, 2, 256))  # those of Llama-3.2-1B, Llama-3.1-8B and Qwen3.5-2B
_EXPERTS = (
    MulMatId(2880, 2880, 1, 32, 4, True, "mxfp4"),  # GPT-OSS-20B's
    MulMatId(704, 2816, 1, 128, 8, True, "q4_0"),  # gemma-4-26B's
    MulMatId(2816, 704, 1, 128, 8, False, "q4_0"),
)


class Case(NamedTuple):
    row: str
    op: MulMat | MulMatId | FlashAttn

    @property
    def on_gpu(self) -> bool:
        return self.row in GPU_TARGETS

    @property
    def is_streamed(self) -> bool:
        """Whether each call reads another copy of the weight."""
        return self.row.endswith(("dram", "gpu-decode"))

    @property
    def is_from_dram(self) -> bool:
        """Whether memory bounds every contender: it reads more than a cache holds, and for few tokens."""
        is_large = self.is_model or isinstance(self.op, MulMatId) or self.op.bytes > _LARGE_CACHE
        return self.is_streamed or (is_large and self.op.tokens == 1)

    @property
    def is_model(self) -> bool:
        """Whether it is a whole model's pass of as many tokens as its op has."""
        return self.row.startswith("model")

    @property
    def name(self) -> str:
        op = self.op
        if self.is_model:
            return f"{self.row} llama-3.2-1b q4_k_m n={op.tokens}"
        if isinstance(op, FlashAttn):
            return f"{self.row} {op.key_type} {op.heads}/{op.kv_heads}x{op.dk} kv={op.kv} n={op.tokens}"
        experts = f"{op.used}/{op.experts}x" if isinstance(op, MulMatId) else ""
        return f"{self.row} {op.weight_type} {experts}{op.rows}x{op.k} n={op.tokens}"


def _products(row: str, types: tuple[str, ...], shapes: tuple[tuple[int, int], ...], *tokens: int) -> list[Case]:
    return [Case(row, MulMat(*shape, n, type)) for type, shape, n in product(types, shapes, tokens)]


CASES = [
    *_products("decode-cache", _QUANTISED, _LLAMA, 1, 2, 4),
    *_products("decode-cache", ("q8_0",), ((3072, 1024),), 3),
    *_products("decode-dram", (*_QUANTISED, "f16", "f32"), _LLAMA[2:3], 1, 2, 4),
    *_products("prefill", _QUANTISED, _LLAMA[1::2], 32, 128, 512),
    *_products("k-decode-cache", _K_AND_I, _LLAMA, 1),
    *_products("k-decode-cache", _K_AND_I, _LLAMA[1:2], 2, 4),
    *_products("k-decode-dram", _K_AND_I, _LLAMA[2:3], 1),
    *_products("k-prefill", ("q4_k", "q6_k"), _LLAMA[1::2], 32, 128, 512),
    *_products("tall-skinny", ("f32",), ((32, 2048),), 64, 128, 256, 512, 1024, 2048, 4096),
    *(Case("experts", replace(op, tokens=tokens)) for op in _EXPERTS for tokens in (1, 128)),
    *(
        Case("attention", FlashAttn(heads, kv_heads, tokens, kv, size, size))
        for heads, kv_heads, size in _HEADS
        for tokens, kv in [(1, 1024), (1, 8192), (1, 32768), (512, 512)]
    ),
    *(
        Case("quantised-attention", FlashAttn(32, 8, tokens, kv, 128, 128, key_type=type, value_type=type))
        for type in ("q8_0", "q4_0")
        for tokens, kv in [(1, 1024), (1, 8192), (512, 512)]
    ),
    *_products("model-decode", ("q4_k",), _LLAMA[2:3], 1),
    *_products("model-prefill", ("q4_k",), _LLAMA[2:3], 512),
]
GPU_CASES = [
    *_products("gpu-tall-skinny", ("f32",), ((32, 2048),), 64, 128, 256, 512),
    *_products("gpu-decode", ("f32", "q4_0"), (*_LLAMA[1:], _LLAMA_HEAD), 1),
]


def matching(filters: tuple[str, ...], on_gpu: bool = False) -> list[Case]:
    """The cases that have every word of any one filter among the words of their names."""
    chosen: dict[Case, None] = {}
    cases, rows = (GPU_CASES, GPU_TARGETS) if on_gpu else (CASES, TARGETS)
    for text in filters or [""]:
        found = [case for case in cases if set(text.lower().split()) <= set(case.name.split())]
        if not found:
            hint = f"Cases look like {cases[0].name!r}, in the rows {', '.join(rows)}"
            raise InputError(f"no case has all the words of {text!r}. {hint}")
        chosen |= dict.fromkeys(found)
    return list(chosen)
