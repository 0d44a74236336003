"""A user's op in the places of a model's own."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernelbook as kb
from kernelbook.design import Engine, FlashAttn, Kernel, MulMat, MulMatId, Op, Pass

GPU = "rtx-4090"
LLAMA = "llama-3.2-1b"  # 16 layers of 2048, with 8192 in the feed-forward block and 512 in the keys


def norm(x, weight):
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True)) * weight


def product(w, x):
    return x @ w.T


def norm_op(replaces=("rms_norm", "mul")):
    return Op(norm, x=("tokens", "width"), weight=("width",), tokens=8, width=64, replaces=replaces)


def product_op(replaces, type="weight_type"):
    sizes = {"rows": 64, "k": 64, "tokens": 1, "weight_type": "q8_0"}
    return Op(product, w=(("rows", "k"), type), x=("tokens", "k"), replaces=replaces, **sizes)


def kernel_for(stated, why_not=lambda op: None):
    class Mine(Kernel):
        op = stated

        def refusal(self):
            return why_not(self.op)

        def body(self, block, *arrays):
            Engine(block, "warps").compute(self.op.call, *arrays[:-1], into=arrays[-1])

    return Mine


def decode(design=None, model=LLAMA, quant="Q4_0", **options):
    return kb.estimate(model, GPU, quant, n_prompt=0, n_gen=1, design=design, **options)


stock = cache(decode)


def rows_of(rate):
    """By name, with the parts of each group in its place."""
    return {part["op"]: part for row in rate.ops for part in row["parts"] or [row]}


def calls(rate):
    return {name: row["calls"] for name, row in rows_of(rate).items()}


def gap():
    return kb.plan(MulMat(64, 64, 1), GPU).device.figures["enqueue"].base


def added_launches(design):
    changed, usual = (rows_of(rate)["host"]["seconds"] for (rate,) in (decode(design), stock()))
    return round((changed - usual) / gap())


def test_a_name_that_the_model_lacks_lists_those_that_it_has():
    with pytest.raises(kb.InputError, match="ffn_up_exps") as error:
        decode(kernel_for(product_op("ffn_up_exps")))
    assert all(name in str(error.value) for name in ("attn_q", "ffn_up", "rms_norm", "rope", "output"))


def test_names_out_of_order_get_a_layers_order():
    layer = "rms_norm, mul, attn_q, attn_k, attn_v, rope, rope, set_rows, set_rows, attention, attn_output, add, "
    layer += "rms_norm, mul, ffn_gate, ffn_up, glu, ffn_down, add"
    with pytest.raises(kb.InputError, match=f"do not follow one another.*A layer runs {layer}"):
        decode(kernel_for(norm_op(("rms_norm", "add"))))
    with pytest.raises(kb.InputError, match="mul comes after its rms_norm"):
        norm_op(("mul", "rms_norm"))


def test_an_op_that_replaces_nothing_has_no_place_in_a_model():
    with pytest.raises(kb.InputError, match="norm has no place in a model"):
        decode(kernel_for(norm_op(())))


def test_an_op_takes_the_sizes_and_the_type_of_each_model():
    kernel = kernel_for(product_op("ffn_down"))
    for model, quant, layers, rows, k, block in [
        (LLAMA, "Q8_0", 16, 2048, 8192, 34),
        ("qwen3-4b", "F16", 36, 2560, 9728, 64),
    ]:
        found = rows_of(decode(kernel, model, quant)[0])
        assert "ffn_down" not in found
        assert (found["product"]["calls"], found["product"]["flops"]) == (layers, layers * 2 * rows * k)
        assert found["product"]["bytes"] == layers * (rows * k // 32 * block + 4 * (rows + k))


def test_each_head_counts_as_a_token_of_an_op_that_has_no_heads():
    seen = set()
    (rate,) = decode(kernel_for(norm_op(), lambda op: seen.add(op.x.shape)), "qwen3-4b")
    assert seen == {(1, 2560), (32, 128), (8, 128)}
    assert calls(rate)["norm"] == 4 * 36 + 1


def test_a_size_may_be_named_after_its_op():
    def queries_and_keys(wq, wk, x):
        return jnp.concatenate([x @ wq.T, x @ wk.T], axis=1)

    weights = {"wq": (("rows", "k"), "q4_0"), "wk": (("attn_k_rows", "k"), "q4_0")}
    op = Op(queries_and_keys, **weights, x=(1, "k"), rows=64, attn_k_rows=32, k=64, replaces=("attn_k", "attn_q"))
    found = rows_of(decode(kernel_for(op))[0])
    assert found["queries_and_keys"]["flops"] == 16 * 2 * 2048 * (2048 + 512)
    assert found.keys() & {"attn_q", "attn_k", "attn_v"} == {"attn_v"}


def test_a_run_is_replaced_from_one_layer_into_the_next():
    def add_and_norm(x, residual, weight):
        return norm(x + residual, weight)

    rows = {"x": ("tokens", "width"), "residual": ("tokens", "width"), "weight": ("width",)}
    op = Op(add_and_norm, **rows, tokens=1, width=64, replaces=("add", "rms_norm", "mul"))
    found = calls(decode(kernel_for(op), build=5000)[0])
    assert (found["add_and_norm"], found["rms_norm"], found["mul"], found.get("add")) == (32, 1, 1, None)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (kernel_for(product_op("attn_q", "q8_0")), "is not the size or the type of attn_q"),
        (kernel_for(Op(norm, x=(1, 96), weight=(96,), replaces=("rms_norm", "mul"))), "not the size or the type"),
        (kernel_for(norm_op(), lambda op: "it is shy"), "it is shy"),
    ],
)
def test_an_op_that_does_not_fit_leaves_the_model_as_it_is_and_says_why(kernel, reason):
    estimate = decode(kernel)
    assert estimate[0].tokens_per_s == pytest.approx(stock()[0].tokens_per_s)
    assert any("takes none of these ops" in note and reason in note for note in estimate.notes)


def test_an_op_of_one_shape_is_not_put_where_only_its_weight_has_the_size():
    op = Op(norm, x=(512, 2048), weight=(2048,), replaces=("rms_norm", "mul"))
    assert "norm" not in calls(decode(kernel_for(op))[0])


@pytest.mark.parametrize(("value_type", "wanted"), [("f16", 16), ("q4_0", None)])
def test_attention_is_replaced_only_by_an_op_that_holds_the_values_in_their_type(value_type, wanted):
    def attend(q, k, v):
        scores = jnp.einsum("hgd,hkd->hgk", q.reshape(8, 4, 64), k)
        return jnp.einsum("hgk,hkd->hgd", jax.nn.softmax(scores), v)

    op = Op(attend, q=(32, 64), k=((8, "kv", 64), "f16"), v=((8, "kv", 64), value_type), kv=32, replaces="attention")
    assert calls(decode(kernel_for(op))[0]).get("attend") == wanted


def test_an_op_that_is_refused_in_some_places_takes_the_others():
    estimate = decode(kernel_for(norm_op(), lambda op: "it takes no heads" if op.width == 128 else None), "qwen3-4b")
    assert (calls(estimate[0])["norm"], calls(estimate[0])["rms_norm"]) == (2 * 36 + 1, 2 * 36)
    assert any("leaves some" in note and "it takes no heads" in note for note in estimate.notes)


def test_before_the_change_the_model_keeps_its_own_ops():
    assert calls(decode(kernel_for(norm_op()), variant="before")[0]) == calls(stock()[0])


def test_a_wrong_kernel_gets_no_rate():
    class Half(kernel_for(norm_op())):
        def body(self, block, x, weight, y):
            Engine(block, "warps").compute(norm, x[:, :32], weight[:32], into=y[:, :32])

    with pytest.raises(kb.InputError, match="fails the check"):
        decode(Half)


def test_the_rest_of_a_fused_norm_runs_by_itself():
    op = Op(lambda x: norm(x, 1), x=("tokens", "width"), tokens=1, width=64, replaces="rms_norm")
    assert (calls(stock()[0]).get("mul"), calls(decode(kernel_for(op))[0]).get("mul")) == (None, 33)


def test_gate_and_up_run_by_themselves_if_their_glu_is_replaced():
    rows = {"gate": ("tokens", "width"), "up": ("tokens", "width")}
    op = Op(lambda gate, up: jax.nn.silu(gate) * up, **rows, tokens=1, width=64, replaces="glu")
    assert added_launches(kernel_for(op)) == 2 * 16


def test_replacing_the_queries_does_not_fuse_the_keys_with_the_values():
    assert added_launches(kernel_for(product_op("attn_q"))) == 0


def test_in_a_model_a_further_pass_costs_a_gap_and_not_a_launch():
    class Once(Kernel):
        op = norm_op()

        def passes(self):
            return [Pass(self.work)]

        def work(self, block, x, weight, y):
            Engine(block, "warps").compute(norm, x, weight, into=y)

    class Twice(Once):
        def passes(self):
            return super().passes() * 2

    once, twice = (rows_of(decode(kernel)[0])["norm"]["seconds"] / 33 for kernel in (Once, Twice))
    assert twice - 2 * once == pytest.approx(gap(), rel=0.1)


def stock_parts(op):
    return [part.op for part in kb.plan(op, GPU).made_by.parts]


def seconds(op, device=GPU):
    return kb.explain(kb.plan(op, device)).seconds


def swiglu_op(tokens):
    weights = dict.fromkeys(["gate", "up"], ((8192, 2048), "q4_0"))
    names = "ffn_gate", "ffn_up", "glu"
    return Op(lambda gate, up, x: jax.nn.silu(x @ gate.T) * (x @ up.T), **weights, x=(tokens, 2048), replaces=names)


@pytest.mark.parametrize("device", [GPU, "m1-ultra", "et-soc-1"])
def test_the_stock_plan_of_one_product_takes_as_long_as_that_product(device):
    op = product_op("attn_q").resized(rows=1024, k=512, tokens=16)
    assert seconds(op, device) == pytest.approx(seconds(MulMat(1024, 512, 16, "q8_0"), device))


def test_the_stock_plan_is_the_replaced_ops_one_after_another():
    gate, up, glu = stock_parts(swiglu_op(64))
    assert gate == up == MulMat(8192, 2048, 64, "q4_0")
    assert glu.bytes == 3 * 64 * 8192 * 4
    assert seconds(swiglu_op(64)) == pytest.approx(2 * seconds(gate) + seconds(glu))


def test_the_stock_plan_has_the_backends_own_fusion():
    joined = MulMat(16384, 2048, 1, "q4_0", parts=(8192, 8192))
    assert stock_parts(swiglu_op(1)) == [joined]
    assert seconds(swiglu_op(1)) == pytest.approx(seconds(joined))
    assert [part.bytes for part in stock_parts(norm_op())] == [2 * 8 * 64 * 4]


def test_the_stock_plan_reads_attention_and_experts_from_the_function():
    def attention(q, k, v):
        scores = jnp.einsum("hgd,hkd->hgk", q.reshape(2, 4, 64), k)
        return jnp.einsum("hgk,hkd->hgd", jax.nn.softmax(scores), v)

    def experts(w, x, ids):
        return jnp.einsum("tk,turk->tur", x, w[ids])

    caches = {"k": ((2, 512, 64), "f16"), "v": ((2, 512, 96), "q8_0")}
    op = Op(attention, q=(8, 64), **caches, replaces="attention")
    assert stock_parts(op) == [FlashAttn(8, 2, 1, 512, 64, 96, value_type="q8_0")]
    op = Op(experts, w=((8, 96, 64), "q4_0"), x=(3, 64), ids=np.arange(6).reshape(3, 2), replaces="ffn_up_exps")
    assert stock_parts(op) == [MulMatId(96, 64, 3, 8, 2, True, "q4_0")]


@pytest.mark.parametrize("model", [LLAMA, "qwen3-30b-a3b"])
def test_the_parts_of_the_small_ops_add_up(model):
    (group,) = [row for row in stock(model=model)[0].ops if row["op"] == "small ops"]
    assert {"rms_norm", "set_rows", "get_rows"} <= {part["op"] for part in group["parts"]}
    for key in ("seconds", "calls", "bytes", "share"):
        assert sum(part[key] for part in group["parts"]) == pytest.approx(group[key])


def saved(**faster):
    estimate = stock(build=5000)
    changed = estimate.what_if({name.replace("small_", "small "): factor for name, factor in faster.items()})
    return 1 / estimate[0].tokens_per_s - 1 / changed[0].tokens_per_s


def test_a_small_op_is_made_faster_by_its_name_or_its_group_and_its_own_factor_wins():
    (rate,) = stock(build=5000)
    rope = rows_of(rate)["rope"]["seconds"]
    (group,) = [row["seconds"] for row in rate.ops if row["op"] == "small ops"]
    assert saved(rope=2) == pytest.approx(rope / 2)
    assert saved(small_ops=2) == pytest.approx(group / 2)
    assert saved(small_ops=2, rope=4) == pytest.approx((group - rope) / 2 + rope * 3 / 4)


def test_a_factor_for_an_op_that_the_backend_fuses_away_gets_a_note():
    assert "These tests run no mul by itself, so its factor is ignored." in stock().what_if({"mul": 2}).notes


def test_a_store_takes_the_place_only_of_one_into_a_cache_of_its_type():
    def store(x):
        return -x

    def with_results(type):
        op = Op(store, x=("tokens", "width"), tokens=1, width=64, cache_type="f16", results=type, replaces="set_rows")
        return decode(kernel_for(op), kv_type="q8_0")

    assert calls(with_results("cache_type")[0])["store"] == 32
    assert "store" not in calls(with_results("f16")[0])
    assert "cache_type=q8_0" in with_results("f16").notes[0]


def test_the_softmax_of_unfused_attention_can_be_replaced():
    op = Op(lambda x: jax.nn.softmax(x), x=("tokens", "width"), tokens=1, width=64, replaces="kq_soft_max")
    (rate,) = decode(kernel_for(op), flash_attn=False)
    assert (rows_of(rate)["kq_soft_max"]["kernel"], calls(rate)["kq_soft_max"]) == ("mine", 16)


def test_a_delta_net_can_be_replaced():
    def step(state, q):
        return jnp.einsum("hij,thj->thi", state, q)

    shapes = {"state": ("heads", "size", "size"), "q": ("tokens", "heads", "size")}
    op = Op(step, **shapes, tokens=1, heads=2, size=8, replaces="linear attention")
    before, after = (calls(decode(design, "qwen3.5-2b")[0]) for design in (None, kernel_for(op)))
    assert after["step"] == before["linear attention"]
    assert "linear attention" not in after


def test_a_factor_for_matmuls_says_that_it_leaves_out_those_of_a_users_op():
    changed = decode(kernel_for(product_op("ffn_down"))).what_if(faster={"MUL_MAT": 2})
    assert any("MUL_MAT leaves out what product does" in note for note in changed.notes)


def test_the_stock_ops_have_the_sizes_of_their_own_results_and_share_what_is_hot():
    op = Op(lambda q, k: (-q, -k), q=(512, 4096), k=(512, 1024), replaces=("rope", "rope"))
    cold, hot = (kb.plan(op, GPU, hot=is_hot) for is_hot in (False, True))
    assert [part.op.bytes for part in cold.made_by.parts] == [512 * 4096 * 8, 512 * 1024 * 8]
    assert kb.explain(hot).seconds < 0.8 * kb.explain(cold).seconds


def test_with_a_draft_the_op_runs_in_both_models_and_is_checked_at_every_length():
    class WrongForSix(kernel_for(norm_op())):
        def body(self, block, x, weight, y):
            rows = slice(0, 1) if x.shape[0] == 6 else slice(None)
            Engine(block, "warps").compute(norm, x[rows], weight, into=y[rows])

    drafted = {"draft": "new-head", "acceptance": 0.5, "draft_length": 2}
    (rate,) = decode(kernel_for(norm_op()), **drafted)
    assert {"norm", "draft norm"} <= rows_of(rate).keys()
    assert rate.speedup.value == pytest.approx(rate.tokens_per_s / decode(**drafted)[0].tokens_per_s)
    with pytest.raises(kb.InputError, match="fails the check"):
        decode(WrongForSix, **drafted)
