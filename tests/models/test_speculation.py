import json
from dataclasses import replace

import pytest
from pytest import approx

import kernelbook as kb
from kernelbook.catalogue import load_device
from kernelbook.device.backends import in_build
from kernelbook.models.options import Options
from kernelbook.models.passes import prompt_nodes
from kernelbook.models.pricing import price, workload
from kernelbook.models.sources import load_model

TARGET, DRAFT, CARD = "llama-3-8b", "llama-3.2-1b:Q4_0", "rtx-4090"


def estimate(model=TARGET, device=CARD, **changes):
    return kb.estimate(model, device, **{"n_prompt": 0, "draft": DRAFT, "acceptance": 0.7} | changes)


def decode(*names, **changes):
    (rate,) = estimate(*names, **changes)
    return rate


def op(rate, name):
    return next(row for row in rate.ops if row["op"] == name)


def part(rate, group, name):
    return next(row for row in op(rate, group)["parts"] if row["op"] == name)


def pass_seconds(name, tokens, depth, parallel, all_logits=False):
    device = in_build(load_device(CARD))
    options = Options(parallel=parallel).on(device)
    nodes = prompt_nodes(load_model(name), tokens, options, depth=depth, all_logits=all_logits)
    return workload(price(nodes, device)).seconds(device)


@pytest.mark.parametrize(
    ("acceptance", "tokens", "depth", "parallel"), [(0, 1, 0, 1), (1, 4, 4096, 1), (0.5, 1.875, 1000, 3)]
)
def test_a_step_is_the_guesses_the_check_and_the_drafts_reading_of_it(acceptance, tokens, depth, parallel):
    rate = decode(n_gen=1, depth=depth, parallel=parallel, acceptance=acceptance, draft_length=3)
    step = 3 * pass_seconds(DRAFT, 1, depth, parallel) + pass_seconds(DRAFT, 4, depth, parallel)
    step += pass_seconds(TARGET, 4, depth, parallel, all_logits=True)
    assert rate.speculation["tokens_per_step"] == approx(tokens)
    assert rate.tokens_per_s == approx(parallel * tokens / step)


def test_the_best_length_is_used_unless_one_is_given():
    best, given = decode(), decode(draft_length=20)
    rates = {row["length"]: row["tokens_per_s"] for row in best.speculation["lengths"]}
    assert rates.pop(0) == approx(kb.estimate(TARGET, CARD, n_prompt=0)[0].tokens_per_s)
    assert best.speculation["length"] == given.speculation["best_length"] == max(rates, key=rates.get)
    assert best.tokens_per_s == approx(max(rates.values()))
    assert given.speculation["lengths"][-1] == {"length": 20, "tokens_per_s": approx(given.tokens_per_s)}
    assert decode(acceptance=0.95).speculation["length"] > decode(acceptance=0.3).speculation["length"]
    assert best.low < best.tokens_per_s < best.high <= best.roofline_tokens_per_s


def test_a_draft_that_loses_is_said_to():
    assert "plain decoding is faster than every draft length" in str(estimate(acceptance=0))


def test_the_servers_figure_is_given_with_its_length():
    own = decode(acceptance=f"{(0.5 + 0.25 + 0.125) / 3}:3", draft_length=3).speculation
    assert own["acceptance"] == approx(0.5)
    assert own["accepted_share"] == approx(0.875 / 3)
    assert [decode(acceptance=share).speculation["acceptance"] for share in ("0:4", "1:4")] == [0, 1]


def test_the_speedup_is_that_of_the_two_estimates():
    drafted = estimate()
    row = kb.speedup(kb.estimate(TARGET, CARD, n_prompt=0), drafted).iloc[0]
    assert [row.speedup, row.speedup_low, row.speedup_high] == approx([*drafted[0].speculation["speedup"].values()])
    assert drafted.calls().seconds.sum() == approx(128 / drafted[0].tokens_per_s)


def test_prefill_and_memory_pay_for_both_models():
    both = estimate(n_prompt=512, kv_type="q8_0")[0]
    target, draft = kb.estimate(TARGET, CARD, kv_type="q8_0")[0], kb.estimate(DRAFT, CARD)[0]
    assert 1 / both.tokens_per_s == approx(1 / target.tokens_per_s + 1 / draft.tokens_per_s)
    for name in ("weights", "cache", "host"):
        assert both.memory[name] == target.memory[name] + draft.memory[name]
    assert both.speculation is None
    assert decode(parallel=8).largest_context < kb.estimate(TARGET, CARD, parallel=8)[1].largest_context


def test_a_head_is_a_layer_behind_a_projection_and_shares_the_output():
    model = load_model(TARGET, "Q8_0")
    rate = decode(quant="Q8_0", draft="new-head", acceptance=1, draft_length=3, n_gen=4)
    plain = kb.estimate(model, CARD, n_prompt=0, n_gen=4)[0]
    layer = sum(matrix.bytes for matrix in model.layers[-1].matrices)
    assert rate.memory["weights"] - plain.memory["weights"] == layer + 2 * model.width**2 * 34 // 32
    assert rate.memory["cache"] == plain.memory["cache"] * 33 // 32
    assert part(rate, "draft", "draft output")["flops"] == 3 * 2 * model.head.values
    assert part(rate, "draft", "draft eh_proj")["flops"] == (3 + 4) * 4 * model.width**2


def test_a_stored_head_has_its_own_weights():
    model = load_model("glm-4.5-air")
    weights = decode(model, draft="mtp").memory["weights"] - kb.estimate(model, CARD)[1].memory["weights"]
    assert weights == sum(matrix.bytes for matrix in model.draft)


def test_a_head_that_shares_the_cache_costs_prefill_nothing():
    drafted = estimate("gemma-4-e2b", draft="new-head", n_prompt=512)[0]
    assert drafted.tokens_per_s == approx(kb.estimate("gemma-4-e2b", CARD)[0].tokens_per_s)


def test_with_a_head_a_delta_net_keeps_a_state_for_each_token():
    short, long = (decode("qwen3.5-2b", draft="head", draft_length=length) for length in (1, 3))
    state = 18 * (16 * 128 * 128 + 3 * 6144) * 4
    assert long.memory["cache"] - short.memory["cache"] == 2 * state
    steps = 128 / long.speculation["tokens_per_step"]
    assert part(long, "small ops", "rollback")["bytes"] == approx(steps * 3 * 3 * state)


def test_with_a_draft_model_a_delta_net_runs_the_kept_tokens_again():
    drafted = estimate("qwen3.5-9b", draft="qwen3.5-0.8b", acceptance=0, draft_length=3)
    assert drafted[0].speculation["tokens_per_step"] == 2
    assert op(drafted[0], "output")["flops"] == 64 * (4 + 2) * 2 * load_model("qwen3.5-9b").head.values
    assert "runs the kept tokens again" in str(drafted)


def test_what_ifs_and_sweeps_choose_their_own_length():
    drafted = estimate()
    free = drafted.what_if(faster={"draft": 1000})[0]
    assert free.speculation["length"] > drafted[0].speculation["length"]
    assert free.speedup.value == approx(free.tokens_per_s / drafted[0].tokens_per_s)
    for changed in (drafted, estimate(draft_length=2)):
        swept = changed.sweep("dram_bandwidth", [50, 20_000]).tg128
        assert [changed.what_if(dram_bandwidth=value)[0].tokens_per_s for value in swept.index] == approx(list(swept))


def test_a_faster_op_is_faster_in_the_draft_too():
    drafted = estimate(draft_length=3)
    before = part(drafted[0], "draft", "draft output")["seconds"]
    for faster, factor in [({"output": 2}, 2), ({"output": 2, "draft output": 1}, 1), ({"MUL_MAT": 4}, 4)]:
        assert part(drafted.what_if(faster)[0], "draft", "draft output")["seconds"] == approx(before / factor)


def test_nothing_is_said_to_validate_it():
    drafted = estimate(n_prompt=512)
    assert not any(rate.validated for rate in drafted)
    assert "your own figure" in str(drafted)
    assert "No measurement validates decode with" not in str(drafted)
    assert "which have no draft" in str(drafted)


def test_the_command_compares_devices_and_quants(command):
    line = f"estimate {TARGET} --device {CARD},t4 --quant Q4_0,Q8_0 -p 0 -md {DRAFT} --acceptance 0.6:3".split()
    code, text, _ = command(*line)
    assert code == 0
    assert "best length" in text
    assert "0.58:3" in text
    last = json.loads(command(*line, "--json")[1])[-1]
    assert last["speculation"] == decode(TARGET, "t4", quant="Q8_0", acceptance="0.6:3").speculation


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"acceptance": None}, "a draft needs an acceptance"),
        *[({"acceptance": bad}, "from 0 to 1") for bad in (70, -0.1, "70%", "nan", True, "0.5:0", "0.5:", [0.7])],
        ({"draft": None}, "needs a draft"),
        ({"draft": None, "acceptance": None, "draft_length": 3}, "needs a draft"),
        *[({"draft_length": bad}, "draft length") for bad in (0, 2.5, 65)],
        ({"draft": "qwen3-0.6b"}, "vocabulary"),
        ({"draft": "haed"}, "the draft is head, new-head or a model"),
        ({"draft": "head"}, "has no multi-token head"),
        ({"n_prompt": 512, "n_gen": 0}, "n_gen is 0"),
        ({"n_gen": 1 << 21}, "at most"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(kb.InputError, match=message):
        estimate(**changes)


def test_a_file_without_its_head_is_refused():
    with pytest.raises(kb.InputError, match="its file holds none"):
        estimate(replace(load_model("qwen3.5-2b"), is_file=True), draft="head")
