"""A log's settings, in `calibrate` and in `compare` against a device: each is used, or refused."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.models.options import KV_TYPES
from kernelbook.shapes import row_bytes

# As llama-bench's JSON gives them.
USUAL = {"backends": "ROCm", "n_batch": 2048, "n_ubatch": 512, "n_threads": 16, "cpu_mask": "0x0", "cpu_strict": False}
USUAL |= {"poll": 50, "type_k": "f16", "type_v": "f16", "n_gpu_layers": -1, "n_cpu_moe": 0, "split_mode": "layer"}
USUAL |= {"main_gpu": 0, "no_kv_offload": False, "flash_attn": -1, "devices": "auto", "tensor_split": "0.00"}
USUAL |= {
    "tensor_buft_overrides": "none",
    "load_mode": "auto",
    "repack": True,
    "lazy_mode": "auto",
    "embeddings": False,
}
USUAL |= {"no_op_offload": 0, "no_host": False, "fit_target": 0, "fit_min_ctx": 0}
NOT_MODELLED = {"n_gpu_layers": 10, "n_cpu_moe": 12, "no_kv_offload": 1, "tensor_split": "3.00/1.00", "embeddings": 1}
NOT_MODELLED |= {"tensor_buft_overrides": "exps=CPU", "split_mode": "row", "devices": "ROCm0/ROCm1", "flash_attn": 7}
NOT_MODELLED |= {"fit_target": 1024, "type_k": "q6_0", "type_v": "q8_kv", "n_ubatch": "many", "speculative": 1}


def log(**settings):
    return json.dumps(USUAL | {"n_prompt": 0, "n_gen": 1, "n_depth": 4095, "avg_ts": 20.0} | settings) + "\n"


def compared(before, after=None, model="gpt-oss-20b"):
    return kb.compare(before, after or before, "gfx1151", model)


def table(*rows, header="test", build=None):
    text = f"| {header} | t/s |\n" + "".join(f"| {row} |\n" for row in rows)
    return f"{text}\nbuild: 0123abcd ({build})\n" if build else text


def timing(rate):
    return f"eval time = 1000.00 ms / 40 runs (25.00 ms per token, {rate:.2f} tokens per second)\n"


def share(rate, model, device, quant, *test, **options):
    return pytest.approx(rate / kb.estimate(model, device, quant, *test, **options)[0].roofline_tokens_per_s)


@pytest.mark.parametrize("name", NOT_MODELLED)
def test_a_setting_that_is_not_modelled_is_refused(name):
    odd = log(**{name: NOT_MODELLED[name]})
    cause = f"line 1 has {name}={NOT_MODELLED[name]}, which is not modelled"
    with pytest.raises(kb.InputError, match=cause):
        compared(odd, log())
    with pytest.raises(kb.InputError, match=cause):
        kb.calibrate(odd, "gpt-oss-20b", "gfx1151")


@pytest.mark.parametrize(
    ("above", "cause"),
    [
        ("$ llama-cli -m m.gguf -ngl 16 -p hi", "n_gpu_layers=16"),
        ("./llama-server -m m.gguf \\\n  --cpu-moe \\\n  -fa on", "cpu_moe=1"),
        ('llama-cli.exe -ot "exps=CPU"', "exps=CPU"),
        ("llama-cli --device ROCm0,ROCm1", "split between devices"),
        ("llama-cli --rpc box:50052", "other machines"),
        ("load_tensors: offloaded 20/25 layers to GPU", "offloaded=20/25"),
        ("main: n_kv_max = 4096, n_batch = 2048, flash_attn = 1, n_gpu_layers = 8, n_threads = 8", "n_gpu_layers=8"),
    ],
)
def test_so_is_one_that_stands_above_the_results(above, cause):
    with pytest.raises(kb.InputError, match=cause):
        compared(f"{above}\n{timing(20)}")


def test_so_is_an_offload_that_is_reported_below_the_results():
    with pytest.raises(kb.InputError, match="offloaded=20/25"):
        compared(f"{timing(20)}load_tensors: offloaded 20/25 layers to GPU\n")


@pytest.mark.parametrize("name", ["fit_target", "fit_min_ctx"])
def test_fitting_to_the_memory_may_move_layers_off_one_gpu_too(name):
    with pytest.raises(kb.InputError, match="which layers were moved"):
        compared(log(gpu_info="Radeon 8060S Graphics", **{name: 1024}))


@pytest.mark.parametrize(
    "text",
    [
        log(n_gpu_layers=17),  # the output counts as a layer
        log(n_cpu_moe=8),  # this model has no experts
        log(tensor_split="0.00/1.00"),
        log(type_v="Q8_0"),
        f"$ llama-cli -ngl 8 -p hi\n$ llama-cli -ngl $LAYERS -fa -r User | sort -ts 1,1\n{timing(20)}",
        f"$ llama-bench -ngl 8,99\n{table('99 | tg8 | 20.00', header='ngl | test')}",
        f"I ran llama-cli -m ... -ngl <N> -p 'try -ngl 3' -fa with no other change 2>&1\n{timing(20)}",
        f"load_tensors: offloaded 17/17 layers to GPU\n{timing(20)}",
    ],
)
def test_a_setting_that_leaves_this_models_work_alone_is_accepted(text):
    result = compared(text, model="llama-3.2-1b")
    assert result[0].roofline
    assert "is ignored" not in str(result)


@pytest.mark.parametrize(
    ("column", "value", "is_refused"),
    [
        *[(column, 1, True) for column in ("ngl", "n_cpu_moe", "ncmoe", "nkvo", "embd", "fitt")],
        *[(column, "exps=CPU", True) for column in ("ot", "Tensor overrides")],
        *[("sm", "tensor", True), ("dev", "ROCm0/ROCm1", True), ("ts", "1.00/1.00", True)],
        *[(column, 1, False) for column in ("threads", "cpu_strict", "poll", "n_batch", "n_ubatch", "fa", "nopo")],
        *[(column, 0, False) for column in ("main_gpu", "mmap", "dio", "noh", "fitc")],
        *[("cpu_mask", "0xFF", False), ("type_k", "q8_0", False), ("lm", "mmap", False), ("lazy_mode", "on", False)],
    ],
)
def test_no_column_of_llama_benchs_table_is_ignored(column, value, is_refused):
    text = table(f"{value} | tg8 | 20.00", header=f"{column} | test")
    if is_refused:
        with pytest.raises(kb.InputError, match="not modelled"):
            compared(text)
    else:
        assert "is ignored" not in str(compared(text))


@pytest.mark.parametrize(("name", "size"), [("F16", "12.83 GiB"), ("Q8_0", "11.27 GiB"), ("Q4_K_M", "10.81 GiB")])
def test_a_file_of_gpt_oss_keeps_its_experts_in_mxfp4_whatever_it_is_called(name, size):
    text = table(f"gpt-oss 20B {name} | {size} | tg8 | 20.00", header="model | size | test")
    assert compared(text)[0].roofline["after"] == share(20, "gpt-oss-20b", "gfx1151", name, 0, 8, size=size)


def test_a_model_that_the_card_cannot_hold_did_not_run_on_it_alone():
    with pytest.raises(kb.InputError, match=r"cannot have run on the device alone.*holds 24"):
        kb.calibrate(table("tg128 | 2.50"), "llama-3-70b", "rtx-4090")


@pytest.mark.parametrize(
    ("text", "build", "has_it"),
    [
        (table("pp4096 | 900.00", build=9436), 9436, False),
        (table("pp4096 | 900.00", build=9437), 9437, True),
        (table("pp4096 | 900.00"), None, True),
        (table("1 | pp4096 | 900.00", header="fa | test", build=9436), 9436, True),
        (table("b9000 | pp4096 | 900.00", header="build | test"), 9000, False),
        ("$ llama-bench -fa 1\n" + table("pp4096 | 900.00", build=9000), 9000, True),
        (f"$ llama-bench -fa 1\n{table('tg1 | 9.00', build=9000)}{table('pp4096 | 900.00', build=9000)}", 9000, False),
    ],
)
def test_without_a_column_flash_attention_follows_the_build(text, build, has_it):
    case = "llama-3.2-1b", "rtx-3070", "Q4_0", 4096, 0
    (rate,) = kb.estimate(*case, build=build, flash_attn=has_it)
    rows = kb.read(text).where(lambda row: row.kind == "pp")
    assert kb.calibrate(rows, *case[:3]).rows[0]["uncalibrated"] == pytest.approx(rate.tokens_per_s)
    (change,) = kb.compare(rows, rows, "rtx-3070", "llama-3.2-1b", quant="Q4_0")
    assert change.roofline["after"] == pytest.approx(900 / rate.roofline_tokens_per_s)


@pytest.mark.parametrize(
    ("old", "new", "differ"),
    [(9436, 9437, True), (9500, 9000, True), (9000, None, True), (9000, 9436, False), (9437, None, False)],
)
def test_two_runs_on_either_side_of_the_new_default_differ(old, new, differ):
    result = kb.compare(table("pp8 | 10.00", build=old), table("pp8 | 12.00", build=new))
    in_view = str(result).partition("<details>")[0]
    assert ("differ in flash" in in_view, "since build 9437" in in_view) == (differ, differ)


def test_two_default_tables_pair_beside_others_that_set_flash_attention():
    old, new = (
        table("pp8 | 10.00", build=build) + table("1 | pp8 | 12.00", header="fa | test", build=build)
        for build in (9000, 9500)
    )
    for result in (kb.compare(old, new), kb.compare(new, old)):
        assert sorted((change.before, change.after) for change in result) == [(10, 10), (12, 12)]
        assert "since build 9437" in str(result)


def test_the_new_default_pairs_with_an_older_run_that_has_flash_attention():
    old = table("0 | pp8 | 10.00", "1 | pp8 | 12.00", header="fa | test", build=9000)
    (change,) = kb.compare(old, table("pp8 | 13.00", build=9500))
    assert (change.before, change.after) == (12, 13)


def decode_of(model, size, params, rate=40):
    return table(f"{model} | {size} GiB | {params} B | tg128 | {rate:.2f}", header="model | size | params | test")


@pytest.mark.parametrize(
    ("text", "model", "quant", "cause"),
    [
        (decode_of("qwen3 32B Q4_K - Medium", 18.4, 32.76), "qwen3-30b-a3b", None, "32.8 B parameters"),
        (decode_of("qwen3moe 30B.A3B Q4_K - Medium", 17.28, 30.53), "gemma-4-31b", None, "30.5 B parameters"),
        (decode_of("llama 8B Q4_K - Medium", 4.58, 8.03), "qwen3-8b", None, "8.03 B parameters"),
        (decode_of("llama 8B Q8_0", 7.95, 8.03), "llama-3-8b", "Q4_K_M", "7.95 GiB"),
        (decode_of("llama 8B Q5_K - Medium", 5.33, 8.03), "llama-3-8b", "Q4_K_M", "5.33 GiB"),
        (decode_of("llama 8B Q4_K - Medium", 4.58, 8.03, 400), "llama-3-8b", None, "400.0 t/s, and the roofline"),
    ],
    ids=range(6),
)
def test_rows_that_cannot_be_of_the_model_are_not_fitted(text, model, quant, cause):
    with pytest.raises(kb.InputError, match=cause):
        kb.calibrate(text, model, "rtx-4090", quant)


@pytest.mark.parametrize(
    ("text", "model"),
    [
        (decode_of("qwen3 1.7B Q8_0", 2.01, 2.03), "qwen3-1.7b"),  # with its embeddings twice
        (decode_of("qwen3vl 8B Q8_0", 8.11, 8.19), "qwen3-8b"),
        (decode_of("qwen35moe 35B.A3B Q4_K - Medium", 20.2, 35.51), "qwen3.6-35b-a3b"),  # with its multi-token head
    ],
    ids=range(3),
)
def test_another_file_of_the_model_is(text, model):
    assert kb.compare(text, text, "rtx-4090", model)[0].roofline


def test_unless_both_ran_without_it():
    new = table("0 | pp8 | 12.00", "1 | pp8 | 20.00", header="fa | test", build=9500)
    result = kb.compare(table("pp8 | 10.00", build=9000), new)
    assert ([change.speedup for change in result], result.notes) == ([1.2], [])


def batched(*lines):
    header = "| PP | TG | B | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s |\n"
    return header + "".join(f"| 128 | 32 | {line} | 9000.00 | 0.5 | 600.00 |\n" for line in lines)


def test_a_batch_is_costed_with_its_sequences():
    text = batched("1 | 160 | 0.014", "8 | 1280 | 0.114")
    case = "llama-3.2-1b", "rtx-3070", "Q4_0"
    tests = [(128, 0, 0), (0, 32, 128)]
    rates = [kb.estimate(*case, *test, parallel=count)[0] for count in (1, 8) for test in tests]
    changes = kb.compare(text, text, "rtx-3070", "llama-3.2-1b", quant="Q4_0")
    rooflines = [change.after / change.roofline["after"] for change in changes]
    assert rooflines == pytest.approx([rate.roofline_tokens_per_s for rate in rates])
    rows = kb.calibrate(text, *case).rows
    assert [row["uncalibrated"] for row in rows] == pytest.approx([rate.tokens_per_s for rate in rates])
    assert (rows[3]["test"], rows[3]["measured"]) == ("tg32 @ d128, sequences=8", pytest.approx(600))


def test_a_shared_prompt_is_costed_once_and_a_shared_cache_is_refused():
    prefill, decode = compared(batched("8 | 1280 | 0.014"), model="llama-3.2-1b")
    assert prefill.roofline["after"] == share(9000, "llama-3.2-1b", "gfx1151", None, 128, 0)
    assert decode.roofline["after"] == share(600, "llama-3.2-1b", "gfx1151", None, 0, 32, 128, parallel=8)
    with pytest.raises(kb.InputError, match="one cached prompt"):
        compared(batched("8 | 384 | 0.014"))


def two_runs(heading, old=40, new=44):
    return f"{heading}\nBefore:\n{timing(old)}After:\n{timing(new)}\n"


@pytest.mark.parametrize(
    "names",
    [
        ("Qwen3-8B-Q4_0", "Qwen3-1.7B-Q4_0"),
        ("### Llama 3.2 1B", "### Qwen3 1.7B"),
        ("## Phi-4", "## Qwen3-1.7B"),
        ("$ llama-cli -m wren.gguf", "$ llama-cli -m heron.gguf"),
        (
            "These come from the larger model, Qwen3 8B, on my phone.",
            "And these are of Qwen3 1.7B, with no other change.",
        ),
    ],
)
def test_two_models_are_refused_wherever_they_are_named(names):
    with pytest.raises(kb.InputError, match="several models"):
        kb.compare(two_runs(names[0], 11, 12) + two_runs(names[1]), None, "s26+", "qwen3-1.7b", quant="Q4_0")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"Qwen3-8B-Q4_0\n{timing(11)}", "has 8 B parameters"),
        (table("qwen3 8B | tg8 | 11.00", header="model | test"), "has 8 B parameters"),
        (table("8.19 B | tg8 | 11.00", header="params | test"), "has 8.19 B parameters"),
        (table("4.4 GiB | tg8 | 11.00", header="size | test"), "has 4.4 GiB"),
        (table("MXFP4+F16 | tg8 | 11.00", header="model | test"), "names F16 and MXFP4"),
    ],
)
def test_so_is_another_model_than_the_one_given(text, cause):
    with pytest.raises(kb.InputError, match=cause):
        kb.calibrate(text, "qwen3-1.7b", "s26+")
    with pytest.raises(kb.InputError, match=cause):
        kb.compare(text, text, "s26+", "qwen3-1.7b")


@pytest.mark.parametrize(
    ("heading", "quant"),
    [
        ("Llama-3.2-1B-Q4_0", "Q4_0"),
        ("### llama_3.2_1b_q4_k_m", "Q4_K_M"),
        ("## Llama 3.2 1B\n### Q8_0", "Q8_0"),
        ("$ llama-cli -m models/Llama-3.2-1B-Instruct-IQ4_NL.gguf -n 40", "IQ4_NL"),
        ("llama_model_loader: loaded meta data with 3 key-value pairs from C:\\Q8_0\\m-Q4_0.gguf (version 3)", "Q4_0"),
        ("### With a Q8_0 KV cache", "F32"),
        ("### Loads of 16B", "F32"),
    ],
)
def test_the_quant_is_taken_from_wherever_it_is_named(heading, quant):
    result = kb.compare(two_runs(heading), None, "s26+", "llama-3.2-1b")
    assert f"taken as {quant}" in " ".join(result.notes)
    assert result[0].roofline["after"] == share(44, "llama-3.2-1b", "s26+", quant, 0, 40)


def test_each_quant_of_one_model_has_its_own_roofline():
    result = kb.compare(two_runs("Qwen3-1.7B-Q4_0") + two_runs("Qwen3-1.7B-Q8_0"), None, "s26+", "qwen3-1.7b")
    expected = [share(44, "qwen3-1.7b", "s26+", quant, 0, 40) for quant in ("Q4_0", "Q8_0")]
    assert [change.roofline["after"] for change in result] == expected


@given(st.sampled_from(KV_TYPES), st.sampled_from(KV_TYPES))
def test_keys_and_values_each_have_their_own_type(key, value):
    def moved(**types):
        """In a build that does not yet rotate a quantised cache."""
        return compared(log(build_commit="0123abcd", build_number=8000, **types), model="llama-3.2-1b")[0].roofline[
            "bytes"
        ]

    growth_of_a_row = row_bytes(key, 64) + row_bytes(value, 64) - 2 * row_bytes("f16", 64)
    assert moved(type_k=key, type_v=value) - moved() == 16 * 8 * 4096 * growth_of_a_row


@pytest.mark.parametrize("before", [{"type_v": "q4_0"}, {"model_type": "llama 1B Q8_0"}])
def test_each_run_is_set_against_its_own_roofline(before):
    usual = {"model_type": "llama 1B Q4_0"}
    old, new = log(**usual | before), log(**usual)
    (change,) = kb.compare(old, new, "gfx1151", "llama-3.2-1b", by="model")
    alone = [compared(text, model="llama-3.2-1b")[0].roofline["after"] for text in (old, new)]
    assert [change.roofline["before"], change.roofline["after"]] == alone
    assert alone[0] != alone[1]


def test_a_run_that_does_not_name_its_model_has_the_others():
    (change,) = compared(log(), log(model_type="llama 1B Q4_0"), "llama-3.2-1b")
    assert change.roofline["before"] == change.roofline["after"]


def test_what_else_is_left_out_is_named():
    op = "MUL_MAT(type_a=f16,type_b=f32,m=64,n=1,k=64,per=[0,2,1,3]): 9 runs - 5.00 us/run - 1 MFLOP/run\n"
    for result, words in [
        (compared(log(next_years=3), log()), "next_years=3 is ignored, in line(s) 1"),
        (compared(log(n_depth=131_072)), "context of 131,072 tokens is too short for tg1 @ d131072"),
        (
            kb.compare(*[log(model_type="llama 1B Q8_0")] * 2, "gfx1151", "llama-3.2-1b", quant="q4_0"),
            "Q8_0 is ignored",
        ),
        (compared("[ Prompt: 10.0 t/s | Generation: 2.0 t/s ]\n"), "2 rate(s) get no roofline"),
        (kb.compare(op, op, "gfx1151"), "From line 1, per=[0,2,1,3] is not modelled"),
        (kb.compare(*[op.replace("MUL_MAT", "OUT_PROD")] * 2, "gfx1151"), "1 op(s) get no roofline"),
    ]:
        assert words in " ".join(result.notes)


@pytest.mark.parametrize("heading", ["## b{}", "build {}", "master (b{})", "Llama-3.2-1B\n\nBefore (build {})"])
def test_a_heading_may_name_the_build(heading):
    old, new, batch = (f"{heading.format(number)}\n{table('tg8 | 20.00')}" for number in (9000, 9500, 2048))
    assert [kb.read(text)[0].settings.get("flash_attn") for text in (old, new, batch)] == [0, None, None]
    assert "build 9000 ran without it" in str(kb.compare(old, new))


@pytest.mark.parametrize(
    ("layout", "builds"),
    [
        ("{old}{rows}{new}{rows}", [9000, 9500]),
        ("{rows}{old}{rows}{new}", [9000, 9500]),
        ("## Before\n{old}{rows}## After\n{new}{rows}", [9000, 9500]),
        ("{old}## Before\n{rows}{new}## After\n{rows}", [9000, 9500]),
        ("{old}{rows}{old}{new}{rows}{new}", [9000, 9500]),
        ("{rows}{old}{new}{rows}", [9000, 9500]),
        ("{rows}\nWarm now\n{old}{rows}{new}", [9000, 9500]),
        ("{rows}{old}{rows}", [9000, None]),
        ("## Before\n{rows}## After\n{old}{rows}", [None, 9000]),
        ("## Before\n{old}{rows}## After\n{rows}", [9000, None]),
        ("{old}{rows}{rows}", [9000, 9000]),
    ],
)
def test_a_build_may_stand_above_its_table(layout, builds):
    rows = kb.read(layout.format(old="build: abc (9000)\n", new="build: def (9500)\n", rows=table("tg8 | 20.00")))
    assert [row.build_number for row in rows] == builds
    assert [row.settings.get("flash_attn") for row in rows] == [0 if build == 9000 else None for build in builds]


def test_a_command_holds_past_a_build_above_its_table():
    run = f"$ llama-bench -fa 1\nbuild: abc (9000)\n{table('tg8 | 20.00')}"
    assert [row.settings["flash_attn"] for row in kb.read(run * 2)] == [1, 1]


def test_a_models_gain_is_of_a_pass_in_the_build_of_its_device(tmp_path):
    (tmp_path / "july.toml").write_text('base = "s25+"\nbuild = 9900\n')
    op = "MUL_MAT(type_a=q4_0,type_b=f32,m=2048,n=512,k=8192)"
    before, after = (f"  {op}: 100 runs - {time}.00 us/run\n" for time in (2000, 1000))

    def gain(device):
        return kb.compare(before, after, device, "llama-3.2-1b", quant="Q4_0")[0].model_speedup

    assert gain(tmp_path / "july.toml") != pytest.approx(gain("s25+"), rel=1e-3)
