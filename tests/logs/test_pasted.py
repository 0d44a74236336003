"""The figures in pasted/ and here are invented, and the answers model-labelled."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.logs.found import Found
from kernelbook.logs.reading import Scanner
from kernelbook.spelling import parse_op

PASTED = Path(__file__).parent / "pasted"
EXPECTED = json.loads((PASTED / "expected.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def table(rate, header="test", cells="pp512"):
    return f"| {header} | t/s |\n| --- | --- |\n| {cells} | {rate:.2f} ± 0.50 |\n"


def timing(rate):
    return f"eval time = 1000.00 ms / 40 runs ( 25.00 ms per token, {rate:.2f} tokens per second)\n"


def speedups(*logs, **options):
    return [round(change.speedup, 3) for change in kb.compare(*logs, **options)]


@pytest.mark.parametrize("name", EXPECTED)
def test_the_cases(name):
    case, log = EXPECTED[name], kb.read(PASTED / name)
    wanted = sorted(case["rows"], key=lambda row: row.get("tokens_per_s") or row["us_per_run"])
    for row, expected in zip(sorted(log, key=lambda row: row.value), wanted, strict=True):
        own = row.as_dict() | {"depth": row.depth or 0}  # a timing line does not state its depth
        stated = {key: value for key, value in expected.items() if value is not None or key == "stddev"}
        extra = stated.pop("extra")
        assert {key: own[key] for key in stated} == pytest.approx(stated)
        known = own | dict(row.settings) | dict(row.details) | {"gpu": row.settings.get("gpu_info")}
        assert all(known[key] == value for key, value in extra.items() if key in known)
    assert log.notes == []
    if "speedups" in case:
        found = sorted(change.speedup for change in kb.compare(log))
        assert found == pytest.approx(sorted(speedup for _, speedup in case["speedups"]), abs=1e-3)


BETWEEN = [
    "And these are from my laptop, which has far less cooling than the first machine.",
    "  Device 0: Borel Tern 40, compute capability 8.6, VMM: yes",
    "ggml_sycl_init: found device Borel Tern 40",
    "$ llama-bench -m other.gguf",
    "heron-7b",
]


@pytest.mark.parametrize("between", BETWEEN)
def test_anything_between_two_tables_keeps_them_apart(between):
    before = f"{table(100)}\n{between}\n{table(101)}"
    after = f"{table(110)}\n{between}\n{table(90.9)}"
    assert speedups(before, after) == [1.1, 0.9]


@pytest.mark.parametrize(
    "between", ["", "Run 2:", "Again.", "load_tensors: took 31.2 ms", "$ llama-bench -m a.gguf", "```\n```"]
)
def test_unless_it_shows_them_to_be_the_same_run(between):
    result = kb.compare(f"$ llama-bench -m a.gguf\n{table(100)}\n{between}\n{table(102)}", table(202))
    assert ([change.speedup for change in result], result.notes) == ([2], [])


def test_builds_that_alternate_are_repeats_and_a_third_is_not():
    rounds = f"My results.\n\nmaster:\n{table(100)}\nPR:\n{table(200)}\nmaster:\n{table(102)}\nPR:\n{table(204)}"
    assert speedups(rounds) == [2]
    built = f"master:\n{table(100)}\nPR:\n{table(110)}\nbuild: abc (2)\n{table(112)}\nbuild: def (3)\n"
    assert (speedups(built), speedups(built, join=True)) == ([1.1], [1.11])
    assert "give --join" in str(kb.compare(built)).partition("<details>")[0]


def test_rows_far_apart_are_never_pooled_in_silence():
    before, after = table(100) + table(400), table(120) + table(360)
    assert speedups(before, after) == [1.2, 0.9]
    assert "Taken as repeats, though" in kb.compare(before, after, join=True).notes[0]
    assert "line 3, 110 ± 0.5 t/s in line 6" in kb.compare(table(100) + table(110), table(120)).notes[0]


@pytest.mark.parametrize("style", ["{}", "{}:", "**{}**", "### {}"])
def test_names_under_a_side_are_no_sides_though_in_the_same_style(style):
    def block(side, *rates):
        models = zip(("wren-1b", "heron-7b"), rates, strict=True)
        return style.format(side) + "".join(f"\n{style.format(name)}\n{timing(rate)}" for name, rate in models)

    result = kb.compare(f"{block('Before', 60, 10)}\n{block('After', 66, 9)}")
    assert [(c.settings["title"], c.speedup) for c in result] == [("wren-1b", 1.1), ("heron-7b", 0.9)]


def test_a_branch_may_come_before_master_under_each_model():
    text = "".join(
        f"{model}\ndma-overlap\n{timing(new)}\nmaster\n{timing(old)}\n"
        for model, new, old in [("wren-1b", 66, 60), ("heron-7b", 9, 10)]
    )
    assert [(c.settings["title"], c.speedup) for c in kb.compare(text)] == [("wren-1b", 1.1), ("heron-7b", 0.9)]


@pytest.mark.parametrize(("name", "value"), [("flash_attn", 0), ("n_cpu_moe", 20)])
def test_a_setting_on_one_side_is_a_difference(name, value):
    result = kb.compare(table(100, f"{name} | test", f"{value} | pp512"), table(210))
    assert result.notes == [f"The runs differ in {name}: {value} before, not shown after."]
    assert kb.compare(table(100, "n_cpu_moe | test", "0 | pp512"), table(210)).notes == []


@pytest.mark.parametrize(
    ("case", "arguments", "code", "output"),
    [
        ("31", ["compare", "--device", "rtx-4090", "--model", "qwen3-8b"], 0, r"(?s)Q4_0[^\n]*%.*Q8_0[^\n]*%"),
        ("32", ["compare"], 2, "line 2: no row, since nothing says whether more is better: give --unit"),
        ("32", ["compare", "--unit", "TFLOPS"], 0, r"1\.161x"),
        ("32", ["compare", "--unit", "us"], 0, r"0\.861x"),
        ("40", ["read"], 0, r"-\W*\n\W*3 \| tg412 \| 45\.48 [^\n]*\n$"),
        ("41", ["compare"], 2, "--unit"),
        ("41", ["compare", "--unit", "tflops"], 0, r"(?s)1\.200x.*0\.950x"),
        ("42", ["compare"], 0, r"(?s)1\.200x.*0\.950x"),
    ],
)
def test_the_cases_of_commands(command, case, arguments, code, output):
    exit_code, out, err = command(*arguments, *PASTED.glob(f"{case}-*"))
    assert exit_code == code
    assert re.search(output, err if code else out)


def test_the_speedup_column_gives_the_order_and_the_digits():
    assert speedups("| test | t/s | t/s | speedup |\n| pp6 | 190.20 | 88.40 | 2.152 |\n") == [2.152]
    header = "| GGML op | Op parameters | TFLOPS master | TFLOPS diff_attn | Speedup |\n"
    row = "| MUL_MAT | type_a=q4_0,type_b=f32,m=64,n=1,k=32 | 0.03 | 0.04 | {} |\n"
    result = kb.compare(header + row.format("1.02"))
    assert (result.labels, result[0].speedup) == (("master", "diff_attn"), 1.02)
    assert speedups(header + row.format("9.00")) == [1.333]


def test_batched_benchs_jsonl_and_its_closing_totals():
    line = {"n_kv_max": 4096, "pp": 256, "tg": 32, "pl": 4, "n_kv": 1152, "speed_pp": 842.7, "speed_tg": 88.6}
    totals = f"llama_perf_context_print: prompt {timing(400)}llama_perf_context_print: total time = 9.00 ms\n"
    log = kb.read(f"{json.dumps(line)}\n\n{totals}{timing(50)}")
    assert [(str(row.test), row.value) for row in log] == [("pp256", 842.7), ("tg32 @ d256", 88.6), ("tg40", 50)]
    assert (log[0].settings, log.notes) == ({"sequences": 4}, [])


def test_a_speculative_run_is_noted():
    timings = {"prompt_n": 9, "prompt_per_second": 80.5, "predicted_n": 20, "predicted_per_second": 7.25}
    assert "speculatively" in kb.read(json.dumps(timings | {"draft_n": 12})).notes[0]
    assert "differ in speculative" in str(kb.compare(json.dumps(timings), json.dumps(timings | {"draft_n": 12})))


def test_a_profile_is_ranked_by_its_calls_and_names_what_it_leaves_out():
    text = (PASTED / "20-vulkan-call-counts-ignored.txt").read_text() + "\nSOFT_MAX: 10 x 646 us = 6460 us\n"
    result = kb.compare(text, text, "gfx1151")
    assert [(row["calls"], row["seconds"]) for row in result.ranking] == [(64, 0.00576), (1, 0.0007)]
    assert "leaves out 50% of the profile's time, in ops without a roofline such as SOFT_MAX" in str(result)


@pytest.mark.parametrize(
    ("line", "op", "flops"),
    [
        ("MUL_MAT_ADD MUL_MAT_VEC q4_0 m=64 n=1 k=32: 2 x 9 us", "MUL_MAT+ADD", 2 * 64 * 32),
        ("MUL_MAT f16 m=64 n=8 k=32 batch=4: 2 x 9 us", "MUL_MAT", 2 * 64 * 8 * 32 * 4),
        ("MUL_MAT_ID_MUL MUL_MAT_ID_VEC q4_K m=64 n=4 k=256 n_expert=8: 2 x 9 us", "MUL_MAT_ID+MUL", 2 * 64 * 4 * 256),
        (
            "FLASH_ATTN_EXT dst(64,8,2,1),  q(64,2,8,1),  k(64,256,2,1),  v(64,256,2,1),  m(256,2,1,1): 2 x 9 us",
            "FLASH_ATTN_EXT",
            4 * 64 * 8 * 2 * 256,
        ),
        (
            "ggml-hex: HTP0:1 profile-op MUL_MAT_NX|a|32:64 x 32:16 x 32:2 -> 64:2|q4_0 x q4_0 x f32 -> f32|1"
            "|hvx-tiled nhvx 4 vtcm 99|usec 9 cycles 1",
            "MUL_MAT_NX",
            2 * 80 * 32 * 2,
        ),
        (
            "ggml-hex: HTP0 profile-op MUL_MAT_ID_NX|a|32:64:8 x 32:64:8 x 32:1:3 x 2:3 -> 64:2:3"
            "|q4_0 x q4_0 x f32 x i32 -> f32|1|usec 9 cycles 1",
            "MUL_MAT_ID_NX",
            2 * 128 * 32 * 2 * 3,
        ),
    ],
)
def test_fused_ops_experts_and_attention_get_a_shape_and_a_roofline(line, op, flops):
    (row,) = kb.read(f"{line}\n")
    assert (row.op, row.flops_per_run) == (op, flops)
    assert kb.compare(f"{line}\n", f"{line}\n", "s26+" if "usec" in line else "gfx1151")[0].roofline["flops"] == flops


def test_newer_op_keys_at_their_usual_values_change_nothing():
    line = "MUL_MAT(type_a=q4_0,type_b=f32,m=64,n=2,k=32{}): 9 runs - 4.00 us/run\n"
    assert speedups(line.format(""), line.format(",m_v=0,pad=0,offset_a=0")) == [1]
    dense = "FLASH_ATTN_EXT(hsk=64,nh=8,kv=4096,nb=1,n_kv_max={},q_head_padding=0,mask_heads=1)"
    assert parse_op(dense.format(0)).flops == 8 * parse_op(dense.format(512)).flops


def test_the_table_for_a_pull_request():
    text = (PASTED / "03-gpus-named-by-vulkan-banner.md").read_text().partition("\n\n")[0] + "\n"
    shown, _, folded = str(kb.compare(text)).partition("<details>")
    assert (shown.count("Acme Kite 900"), shown.count("heron 9B")) == (1, 1)
    assert "1.190x in prefill, and 1.093x in decode" in shown
    assert "5 repetitions" in folded


SAMPLES = [(PASTED / name).read_text().splitlines() for name in EXPECTED]
# The figures of these samples. The rest of their numbers are totals and overheads.
MEASUREMENT = re.compile(r"\d ± \d|\d tokens per second|\d tokens/s|\d x \d+ us|usec \d|^\|.*\d\.\d\d \|$|\d → \d")


@settings(max_examples=500)
@given(st.lists(st.sampled_from(SAMPLES), min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_every_measurement_ends_in_a_row_or_a_warning(samples, random):
    lines = [line for sample in samples for line in sample]
    for _ in range(random.randrange(6)):
        line = lines.pop(random.randrange(len(lines))) if len(lines) > 1 else ""
        start = random.randrange(len(line) + 1)
        damaged = random.choice([line, "", line[:start], line[start:], line[:start] + line[start + 3 :]])
        lines.insert(random.randrange(len(lines) + 1), damaged)
    found = Found("\n".join(lines) + "\n")
    Scanner(found).scan()
    accounted = {row.line for row in found.rows}.union(*found.causes.values())
    lost = [line for number, line in enumerate(lines, 1) if MEASUREMENT.search(line) and number not in accounted]
    assert not lost
