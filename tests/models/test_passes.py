import pytest

from kernelbook.models.dense import load_model
from kernelbook.models.passes import micro_batches, prompt_ops
from kernelbook.shapes import FlashAttn, MulMat

LLAMA = load_model("Llama-3.2-1B")


def products(calls):
    return {op: count for op, count in calls.items() if isinstance(op, MulMat)}


@pytest.mark.parametrize(
    ("tokens", "ubatch", "expected"),
    [(100, 512, [100]), (512, 512, [512]), (700, 512, [512, 188]), (9, 4, [4, 4, 1]), (2500, 1500, [1500, 548, 452])],
)
def test_micro_batches(tokens, ubatch, expected):
    assert micro_batches(tokens, ubatch) == expected


def test_a_prompt_of_llama():
    calls = prompt_ops(LLAMA, 100)
    assert products(calls) == {
        MulMat(2048, 2048, 100): 32,
        MulMat(512, 2048, 100): 32,
        MulMat(8192, 2048, 100): 30,
        MulMat(2048, 8192, 100): 15,
        MulMat(8192, 2048, 1): 2,
        MulMat(2048, 8192, 1): 1,
        MulMat(128_256, 2048, 1): 1,
    }
    assert calls.total() == 16 * 17 + 3


def test_decode_reads_every_weight_once():
    read = sum(op.weight_bytes * count for op, count in products(prompt_ops(LLAMA, 1)).items())
    assert read == pytest.approx(4.94e9, rel=1e-3)


def test_only_the_last_micro_batch_has_logits_and_attention_grows():
    calls = prompt_ops(LLAMA, 700)
    assert (calls[MulMat(128_256, 2048, 1)], calls[MulMat(2048, 8192, 512)], calls[MulMat(2048, 8192, 188)]) == (
        1,
        15,
        15,
    )
    assert [(op.tokens, op.kv, n) for op, n in calls.items() if isinstance(op, FlashAttn)] == [
        (512, 512, 16),
        (188, 768, 16),
    ]
