import pytest

from kernelbook.chips.hexagon.design import DESIGN
from kernelbook.models.options import Options
from kernelbook.models.passes import generation_ops, micro_batches, prompt_ops
from kernelbook.models.sources import load_model
from kernelbook.shapes import FlashAttn, MulMat, Recurrence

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


@pytest.mark.parametrize(
    ("name", "layers", "head"),
    [
        ("gemma-4-e2b", 1.877, 0.403),
        ("qwen3.5-2b", 1.373, 0.509),
        ("gpt-oss-20b", 3.026, 0.579),
        ("gemma-4-26b", 3.073, 0.738),
    ],
)
def test_a_token_meets_the_published_billions_of_weights(name, layers, head):
    model = load_model(name)
    flops = sum(op.flops * n for op, n in prompt_ops(model, 1).items() if hasattr(op, "weight_bytes"))
    assert model.head.rows * model.head.k / 1e9 == pytest.approx(head, abs=1e-3)
    assert flops / 2e9 - head == pytest.approx(layers, rel=5e-3)


def test_a_window_keeps_a_short_cache_and_shared_layers_make_no_keys():
    calls = prompt_ops(load_model("gemma-4-e2b"), 1, depth=8000)
    assert {(op.dk, op.kv): n for op, n in calls.items() if isinstance(op, FlashAttn)} == {
        (256, 1024): 28,
        (512, 8192): 7,
    }
    assert calls[MulMat(512, 1536, 1, "q4_0")] == 2 * 3  # K and V of the global layers among the first 15


def test_linear_layers_do_not_grow_with_the_context():
    calls = prompt_ops(load_model("qwen3.5-2b"), 1, depth=30000)
    assert calls[Recurrence(1, 16, 128, 128)] == 18
    assert sum(n for op, n in calls.items() if isinstance(op, FlashAttn)) == 6


def test_hexagon_joins_products_in_decode_only():
    options, model = Options(habits=DESIGN.habits), LLAMA.as_type("q4_0")
    assert {op.parts for op in products(prompt_ops(model, 4, options))} == {(), (2048, 512, 512), (8192, 8192)}
    assert {op.parts for op in products(prompt_ops(model, 5, options, all_logits=True))} == {()}


def test_generation_follows_the_growing_cache():
    calls = generation_ops(LLAMA, 10, depth=250)
    assert {op.kv: n for op, n in calls.items() if isinstance(op, FlashAttn)} == {256: 6 * 16, 512: 4 * 16}
