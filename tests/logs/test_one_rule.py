"""The runs lie along one axis, whatever the layout. The figures are invented."""

import pytest
from layouts import Layouts

import kernelbook as kb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def speedups(*logs, **options):
    return sorted(change.speedup for change in kb.compare(*logs, **options))


@pytest.mark.parametrize("first_seed", range(0, 1000, 250))
def test_every_layout_gives_the_same_speedups_or_names_the_flag_that_does(first_seed):
    for seed in range(first_seed, first_seed + 250):
        layout, options = Layouts(seed).layout(), {}
        if layout.lacks_direction:
            with pytest.raises(kb.InputError, match="--unit"):
                kb.compare(layout.text)
            options["unit"] = layout.unit
        if layout.is_ambiguous:
            with pytest.raises(kb.InputError, match=f"two axes.*--by .*{layout.runs[0]}"):
                kb.compare(layout.text, **options)
            options["sides"] = layout.runs
        assert speedups(layout.text, **options) == pytest.approx(layout.speedups), f"seed {seed}:\n{layout.text}"


def table(*lines):
    return "".join(f"| {line} |\n" for line in lines)


UNITLESS = table("test | master | PR", "pp512 | 10.00 | 20.00")
# In each, one test is twice as fast after the change.
DOUBLED = {
    "a depth with a separator": table("test | t/s master | t/s PR", "pp512 @ d=8,192 | 10.00 | 20.00"),
    "a column headed Task": table("Task | t/s master | t/s PR", "pp512 | 10.00 | 20.00"),
    "an unknown test": table("Task | t/s plain | t/s packed", "summarise | 10.00 | 20.00"),
    "TS for t/s": table("model | test | t/s (main) | TS (PR)", "heron 9B | pp512 | 10.00 ± 0.10 | 20.00 ± 0.10"),
    "arrows under a phase": table("model | prefill", "heron 9B | 10.0 → 20.0"),
    "two units of time": table("step | before | after", "warm-up | 1.2 s | 600 ms"),
    "a word for a time": table("step | latency before | latency after", "decode | 20 | 10"),
    "a caption below": table("step | before | after", "encode | 20.0 | 10.0") + "\nAll figures are in ms.\n",
    "speedups that say less is better": table("phase | master | PR | speedup", "decode | 20.0 | 10.0 | 2.00x"),
    "a line of speedups": table(" | fft", "naive | 20.0", "tiled | 10.0", "speedup | 2.0x"),
    "a change that runs backwards": table("test | fused | plain | change", "tg8 | 20.00 | 10.00 | +100%"),
    "a slowdown, which orders nothing": table("test | a | b | slowdown", "tg8 | 10.00 | 20.00 | 0.50x"),
    "the newer release first": table("version | tg128", "b9350 | 20.00", "b9100 | 10.00"),
    "on before off": table("repack | tg128", "ON | 20.00", "OFF | 10.00"),
    "a header of two lines": table(" | tg128 | ", "model | PR | master", "heron 9B | 20.00 | 10.00"),
    "a heading over two columns": table("B |   tg t/s  ", "  | PR   | old ", "1 | 20.0 | 10.0"),
    "one file under two names": "".join(
        table("model | size | test | t/s", f"heron {name} | 4.1 GiB | tg8 | {rate}.00")
        for name, rate in (("9B", 10), ("?B", 20))
    ),
    "a side in a long sentence": "With this PR (`cache: no`):\ntg8: 20.0 t/s\n\nand otherwise:\ntg8: 10.0 t/s\n",
    "counts along the top": table("depth | 4096", "--- | ---", "master | 10.0 t/s", "PR | 20.0 t/s"),
    "a quant that ends like a unit": table("type | main (t/s) | PR (t/s)", "IQ3_S | 10.00 | 20.00"),
    "a phase in a run's name": table("kernel | pp512", "plain | 10.00", "fused decode | 20.00"),
    "other quantities": table(
        "metric | old | new", "tg8 | 10.00 | 20.00", "PPL | 5.97 | 5.98", "VRAM (GiB) | 4.1 | 8.2"
    ),
    "a diff": " | test | t/s |\n-| tg8 | 10.00 |\n+| tg8 | 20.00 |\n",
    "a drawn box": "┌──┬──┬──┐\n│ test │ old │ new │\n├──┼──┼──┤\n│ tg8 │ 10.0 │ 20.0 │\n└──┴──┴──┘\n",
    "a list of runs": "- this PR: 20.0 tok/s\n- master: 10.0 tok/s\n",
    "runs in one line": "tg128: 20.0 t/s (PR) vs 10.0 t/s (master)\n",
    "from and to": "Heron 9B: from 10.0 to 20.0 tok/s\n",
    "words above a list": "test PR master\ntg128 20.00 10.00\n",
    "a summary beside its table": table("test | old | new", "tg8 | 10.00 | 20.00") + "\n- Decode: 10 → 21 t/s\n",
    "a time in a heading's passing": f"### Reduce launch latency\n{UNITLESS}",
    "a caption of another quantity": f"{UNITLESS}\nPerplexity is unchanged (lower is better).\n",
    "a line's own unit": table("metric | old (t/s) | new (t/s)", "TTFT (ms) | 20.0 | 10.0"),
    "a count beside a rate": table("metric | old | new", "eval count | 200 | 150", "eval rate | 10.0 | 20.0"),
    "labels after the figures": "tg128: 20.0 t/s with this PR, 10.0 t/s on master\n",
    "the baseline in brackets": "tg128: 20.0 t/s (was 10.0 t/s)\n",
    "up from": "tg128: 20.0 t/s, up from 10.0 t/s\n",
    "single spaces": "test PR master\npp512 200.0 100.0\n",
    "a later master": table("test | old build | latest master", "tg8 | 10.00 | 20.00"),
    "master after a release": table("test | b9500 | master", "tg8 | 10.00 | 20.00"),
    "a negation": table("test | with optimization | without optimization", "tg8 | 20.00 | 10.00"),
    "a word that both sides have": table("test | PR (after fix) | PR (before fix)", "tg8 | 20.00 | 10.00"),
    "a setting's name above figures": table("test | no FA | FA", "tg8 | 10.00 | 20.00"),
    "decorated cells": table("test | master | PR", "tg8 | _10.0_ | 🟢 20.0 :rocket:"),
    "a side before a tool's line": "PR: eval time = 1000 ms / 20 runs\nmaster: eval time = 1000 ms / 10 runs\n",
    "a tool's other times": "".join(
        f"{side}:\ndecoding image\nimage decoded in {rate} ms\neval time = 1000 ms / {rate} runs\n"
        for side, rate in (("master", 10), ("PR", 20))
    ),
    "an op's time and its FLOPS": "".join(
        f"{side}:\nMUL_MAT(type_a=f16,type_b=f32,m=64,n=1,k=64): {us:.2f} us - {8.192 / us:.3f} GFLOPS\n"
        for side, us in (("old", 2), ("new", 1))
    ),
}


@pytest.mark.parametrize("what", DOUBLED)
def test_a_layout(what):
    assert speedups(DOUBLED[what]) == pytest.approx([2])


def test_recognising_a_test_is_optional_and_gives_the_roofline():
    text = table("Task | master | PR", "pp512 @ d=8,192 | 900 t/s | 990 t/s", "summarise | 50 t/s | 40 t/s")
    known, unknown = kb.compare(text, None, "rtx-4090", "qwen3-8b")
    assert (known.test, known.speedup, bool(known.roofline)) == ("pp512 @ d8192", 1.1, True)
    assert (unknown.label, unknown.speedup, unknown.roofline) == ("task=summarise", 0.8, None)
    (timed,) = kb.compare(table("test | old (ms) | new (ms)", "pp512 | 900 | 450"), None, "rtx-4090", "qwen3-8b")
    assert (timed.speedup, timed.before, timed.unit, timed.roofline) == (2, 900_000, "us", None)


def test_two_figures_in_a_cell_are_named_by_its_heading():
    text = table("GPU | master (pp512 / tg128) | PR (pp512 / tg128)", "Kite | 100.0 / 10.0 | 150.0 / 9.0")
    assert [(change.test, change.speedup) for change in kb.compare(text)] == [("pp512", 1.5), ("tg128", 0.9)]


def test_tables_of_one_log_may_each_have_their_own_layout_and_words():
    first = table("test | master | PR", "tg8 | 10.00 | 20.00")
    second = table("run | tg8", "after | 30.00", "before | 10.00")
    assert speedups(f"### Kite\n{first}\n### Tern\n{second}") == [2, 3]


@pytest.mark.parametrize(
    ("text", "flag", "options"),
    [
        (table("model | tg8", "Heron | 10.00", "Finch | 20.00"), "--by 'model'", {"by": "model"}),
        (table("GPU | Kite | Tern", "tg8 | 10.00 | 20.00"), "--by 'gpu_info'", {"by": "gpu"}),
        (table("test | Q4_0 | Q8_0", "tg8 | 10.00 | 20.00"), "--by 'column 1'", {"by": "column 1"}),
        (table("test | RTX 3090 | RTX 4090 | speedup", "tg8 | 10.0 | 20.0 | 2.0"), "--by", {"by": "column 1"}),
        (table("setup | tg8", "ub=256 | 10.00", "ub=512 | 20.00"), "--by 'setup'", {"by": "setup"}),
        (table("Task | t/s", "code | 10.00", "prose | 20.00"), "--by 'task'", {"by": "Task"}),
        ("Heron 9B:\ntg8: 10.00 t/s\n\nFinch 4B:\ntg8: 20.00 t/s\n", "--by 'heading 1'", {"by": "heading 1"}),
        (table(" | tg8", "Ryzen 7950X | 10.00", "Graviton 3 | 20.00"), "--by 'row 1'", {"by": "row 1"}),
        (table("model | tg8", "Heron 2.5 | 10.00", "Finch 4.5 | 20.00"), "--by 'model'", {"by": "model"}),
        (table("kernel | us", "softmax | 20.0", "rope | 10.0"), "--by 'kernel'", {"by": "kernel"}),
        (table("test | t/s", "pp64 | 10.00", "pp512 | 20.00"), "holds one run", {"by": "test"}),
        ("Time per token on my box:\n" + table(" | old | new", "decode | 20.0 | 10.0"), "--unit", {"unit": "ms"}),
        (f"Kernels were timed in us, and below are llama-bench's results.\n{UNITLESS}", "--unit", {"unit": "t/s"}),
        (table("variant | t/s a | t/s b", "NEON | 10.0 | 20.0", "SVE | 15.0 | "), "two axes", {"by": "column 1"}),
        (table("phase | scalar | neon | speedup", "prefill | 20.0 | 10.0 | 2.0x"), "--unit", {"unit": "ms"}),
        (table("test | master | v1 | PR", "tg8 | 10.00 | 15.00 | 20.00"), "3 runs", {"sides": ["master", "PR"]}),
        (table("op | before | after | change", "fft | 10.0 | 20.0 | +100%"), "--unit", {"unit": "GB/s"}),
        (table(" | old | new", "decode | 20.0 | 10.0") + "\nLower is better.\n", "--unit", {"unit": "ms"}),
    ],
)
def test_what_is_not_guessed_is_settled_by_the_flag_that_is_named(text, flag, options):
    with pytest.raises(kb.InputError, match=flag):
        kb.compare(text)
    assert speedups(text, **options) == [2]


def test_a_cards_bandwidth_in_one_log_is_no_missing_test():
    before, after = (table("test | t/s", f"tg8 | {rate}.00") for rate in (10, 20))
    result = kb.compare(table("item | value", "bus | 1008 GB/s") + f"\n{before}", after)
    assert (result.regressions, result.notes) == ([], ["1 row(s) belong to neither run, and are left out."])
    assert "task=code is missing" in kb.compare(table("task | t/s", "code | 5.0") + f"\n{before}", after).regressions[0]


def test_speedups_give_the_direction_in_the_order_of_the_releases():
    result = kb.compare(table("step | b9350 | b9100 | speedup", "fft | 20.0 | 10.0 | 2.0x"))
    assert (result.labels, result[0].unit, result[0].speedup) == (("b9100", "b9350"), "rate", 2)


def test_a_time_in_a_sentence_is_named():
    log = kb.read(f"{UNITLESS}\nThe first token took 30 ms on my laptop, which is about what it took last week.\n")
    assert "line 4: no row" in log.notes[0]


def test_a_line_of_unknown_figures_is_named():
    result = kb.compare(table("test | master | PR", "pp512 | 1.2k | 1.4k", "tg8 | 10.0 | 20.0"))
    assert "line 2: no row, since '1.2k' is not a measurement" in result.notes[0]


def test_headings_with_no_word_for_a_side_stay_titles():
    text = "".join(f"### ROCm {version}\n{table('test | t/s', f'tg8 | {version}0')}" for version in (6.4, 7.1))
    assert [row.title for row in kb.read(text)] == ["ROCm 6.4", "ROCm 7.1"]
    assert (speedups(text), speedups(text, text)) == (pytest.approx([7.1 / 6.4]), [1, 1])


@pytest.mark.parametrize("by", ["side", "title", "build", "table", "test"])
def test_two_logs_take_any_axis(by):
    assert speedups("master:\ntg8: 10.0 t/s\n", "PR:\ntg8: 20.0 t/s\n", by=by) == [2]


def test_the_order_of_two_logs_is_shown_by_their_labels():
    assert kb.compare("PR\ntg8: 20.0 t/s\n", "master\ntg8: 10.0 t/s\n").labels == ("PR", "master")


def test_labels_that_could_be_runs_name_the_pairs_of_two_logs():
    before, after = (table("isa | tg8", f"NEON | {neon}.00", f"AVX2 | {avx}.00") for neon, avx in ((10, 11), (20, 33)))
    assert [(change.settings, change.speedup) for change in kb.compare(before, after)] == [
        ({"isa": "NEON"}, 2),
        ({"isa": "AVX2"}, 3),
    ]


def test_the_first_line_says_what_was_taken():
    text = table("step | tiled (ms) | master (ms)", "fft | 10.0 | 20.0")
    first, _, header, *_ = str(kb.compare(text)).splitlines()
    assert first == 'Before is "master", after is "tiled", and less time is better.'
    assert "Before: master (ms)" in header


def test_a_unit_is_only_for_figures_that_have_none():
    text = table("step | old | new", "fft | 20.0 ms | 10.0 ms")
    assert speedups(text, unit="t/s") == [2]
    assert speedups("Speed comparison\n" + table("step | old | new", "fft | 20.0 | 10.0"), unit="ms") == [2]
    with pytest.raises(kb.InputError, match="unit is one such as"):
        kb.compare(text, unit="furlongs")
    with pytest.raises(kb.InputError, match="has been read already"):
        kb.compare(kb.read(text), unit="ms")
