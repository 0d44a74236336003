import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import kernelbook as kb
from kernelbook.book import plots, sample
from kernelbook.fit.scoring import measurements

CASES = Path(__file__).parent / "cases"


def log(*rows, header="test"):
    return f"| {header} | t/s |\n" + "".join(f"| {row} |\n" for row in rows)


def op_log(times, op="MUL_MAT(type_a=q4_0,type_b=f32,m=8192,n={},k=2048)"):
    return "".join(f"  {op.format(n)}: 9 runs - {us:.2f} us/run - 1 MFLOP/run\n" for n, us in times.items())


def equal_runs(rows, seed):
    """Two llama-bench tables of one build, whose five repetitions vary by 2%."""
    random, logs = np.random.default_rng(seed), []
    for _ in range(2):
        rates = 1000 * random.normal(1, 0, (rows, 1)) * random.normal(1, 0.02, (rows, 5))
        lines = [f"| pp{n} | {own.mean():.2f} ± {own.std(ddof=1):.2f} |\n" for n, own in enumerate(rates, 1)]
        logs.append("| test | t/s |\n" + "".join(lines))
    return logs


def test_the_interval_is_welchs_on_the_logarithms():
    (change,) = kb.compare(log("pp1 | 1000.00 ± 30.00"), log("pp1 | 1100.00 ± 11.00"), repetitions=7)
    test = stats.ttest_ind_from_stats(np.log(1.1), 0.01, 7, 0, 0.03, 7, equal_var=False)
    error = np.log(1.1) / test.statistic
    freedom = error**4 / ((0.01**2 / 7) ** 2 / 6 + (0.03**2 / 7) ** 2 / 6)
    assert (change.low, change.high) == pytest.approx(np.exp(stats.t.interval(0.95, freedom, np.log(1.1), error)))
    assert (change.speedup, change.verdict) == (pytest.approx(1.1), "faster")


def test_on_equal_runs_one_interval_in_twenty_excludes_1_and_tables_seldom_have_a_verdict():
    same = kb.compare(*equal_runs(6000, 1))
    assert 0.035 < np.mean([not change.low <= 1 <= change.high for change in same]) < 0.06
    assert "by too little for so many rows" in str(same)
    tables = [kb.compare(*equal_runs(30, seed)) for seed in range(200)]
    assert np.mean([any(change.verdict != "within noise" for change in table) for table in tables]) < 0.07


def test_the_repetitions_to_settle_settle_it_four_times_in_five():
    (change,) = kb.compare(log("pp1 | 1000.00 ± 20.00"), log("pp1 | 1015.00 ± 20.30"))
    old, new = np.random.default_rng(0).normal(1, 0.02, (2, 4000, change.repetitions_needed))
    assert 0.76 < (stats.ttest_ind(old, 1.015 * new, axis=1).pvalue < 0.05).mean() < 0.86


def test_without_a_spread_the_verdict_is_unknown_unless_one_is_assumed():
    logs = log("pp1 | 100.00 ± 1.00", "tg1 | 50.00"), log("pp1 | 200.00", "tg1 | 49.50")
    assert [(c.verdict, c.low, c.high) for c in kb.compare(*logs)] == [("unknown", None, None)] * 2
    assert [c.verdict for c in kb.compare(*logs, noise=2)] == ["faster", "within noise"]


def test_repeated_runs_are_judged_by_their_own_scatter_and_a_quote_is_no_run():
    before, after = log("pp1 | 100.00 ± 0.10"), log("pp1 | 103.00 ± 0.10")
    assert kb.compare(before, after)[0].verdict == "faster"
    assert kb.compare(before * 3, after)[0].low == kb.compare(before, after)[0].low
    (change,) = kb.compare(before + log("pp1 | 106.00 ± 0.10", "pp1 | 94.00 ± 0.10"), after)
    assert (change.before, change.verdict) == (100, "within noise")


def test_rows_pair_by_settings_and_an_absent_one_has_its_default():
    before = log("128 | pp512 | 10.00", "512 | pp512 | 20.00", header="n_ubatch | test")
    result = kb.compare(before, log("pp512 | 30.00", "tg8 | 5.00"))
    assert [(change.settings, change.speedup) for change in result] == [({"n_ubatch": 512}, 1.5)]
    assert [(row["side"], row["test"]) for row in result.unpaired] == [
        ("before", "pp512, n_ubatch=128"),
        ("after", "tg8, n_ubatch=512"),
    ]


def test_a_setting_that_differs_throughout_is_the_change_but_a_model_is_not():
    result = kb.compare(*(log(f"{fa} | pp1 | {fa + 1}.00", header="fa | test") for fa in (0, 1)))
    assert (result[0].speedup, result.notes) == (2, ["The runs differ in flash_attn: 0 before, 1 after."])
    models = [log(f"{name} | pp1 | 1.00", header="model | test") for name in ("llama 1B", "qwen 4B")]
    with pytest.raises(kb.InputError, match="different models"):
        kb.compare(*models)
    assert len(kb.compare(*models, by="model")) == 1
    with pytest.raises(kb.InputError, match="no test has a partner"):
        kb.compare(log("pp1 | 1.00"), log("pp2 | 1.00"))


CHAT = "Here are the main points", "Let us start with an example", "A new way to see it"
OLD, NEW = log("pp1 | 10.00"), log("pp1 | 20.00")


@pytest.mark.parametrize(
    "text",
    [
        f"### After\n{NEW}\n### Before\n{OLD}",
        f"With this PR:\n{NEW}\n**master**\n{OLD}",
        f"master:\n{OLD}\ntile-switch:\n{NEW}",
        f"tile-switch:\n{NEW}\nmaster:\n{OLD}",
        f"{OLD}\nbuild: abc (19)\n{NEW}\nbuild: def (20)\n",
        f"With master:\n{OLD}\nb1234:\n{NEW}",
        f"Results with CUDA:\n{OLD}\nResults with CUDA, this PR:\n{NEW}",
        "| Test | t/s b6000 | t/s master | Speedup |\n| pp1 | 10.00 | 20.00 | 2.00 |\n",
        "| test | t/s after | t/s before | Speedup |\n| pp1 | 20.00 | 10.00 | 2.00 |\n",
        "| test | tile-switch | master | speedup |\n| pp1 | 20.00 | 10.00 | 2.00 |\n",
        "| test | t/s |\n| **After** |\n| pp1 | 20.00 |\n| Before | |\n| pp1 | 10.00 |\n",
        log("pp1 | 10.00 → 20.00"),
        log("pp1 | 10.00 ± 0.10 -> 20.00 ± 0.20"),
        f"{OLD}\nbuild: abc (20)\n{NEW}\nbuild: abc (20)\n",
        "| test | PR | master | speedup |\n| pp1 | 20.00 | 10.00 | 2.00 |\n",
        log("llama (PR) | pp1 | 20.00", "llama (master) | pp1 | 10.00", header="model | test"),
        "Prefill t/s\n\nN\tet\toptimized\tspeedup\n1\t10.00\t20.00\t2.00x\n",
    ],
)
def test_two_runs_in_one_log(text):
    assert [change.speedup for change in kb.compare(text)] == [2]


@pytest.mark.parametrize(
    "labels",
    [
        "This PR:|With master:",
        "Patched:|Branch master:",
        "With flash attention, PR:|With flash attention, master:",
        "This PR (rebased on master):|master:",
        "### master + this PR|### upstream/master",
        "With the patch, on the same machine, I get|Without it I get",
        "Here are the results with this PR.|And here is master.",
        "<b>After</b>|<b>Before</b>",
        "After (ub=512):|Before (ub=512):",
        "PR: abc1234|master: def5678",
        "[PR]|[main]",
        "1. After|2. Before",
        "### post-patch|### pre-patch",
        "With it:|Without:",
        "New kernel|Old kernel",
        "$ git checkout my-pr|$ git checkout master",
        "$ ./build-pr/bin/llama-bench -m m.gguf|$ ./build-master/bin/llama-bench -m m.gguf",
    ],
)
def test_the_labels_and_not_their_order_say_which_run_is_new(labels):
    new, old = labels.split("|")
    for text in (f"{new}\n{NEW}\n{old}\n{OLD}", f"{old}\n\n{OLD}\n{new}\n\n{NEW}"):
        assert [change.speedup for change in kb.compare(text)] == [2]


@pytest.mark.parametrize("branch", ["mmq-improvements", "gated-delta-net", "pp512-opt", "diffusion", "me/fa-speedup"])
def test_a_branch_may_have_any_name(branch):
    result = kb.compare(f"| Test | t/s master | t/s {branch} | Speedup |\n| pp1 | 10.00 | 20.00 | 2.00 |\n")
    assert (result.labels, [(c.test, c.speedup) for c in result]) == (("master", branch), [("pp1", 2)])


def test_a_branch_that_is_behind_master_is_not_taken_for_the_baseline():
    result = kb.compare(f"{OLD}\nbuild: abc (20)\n{NEW}\nbuild: def (19)\n")
    assert result[0].speedup == 2
    assert "higher build number" in result.notes[0]


@pytest.mark.parametrize(
    "form",
    [
        "## {}\nmaster:\n{}\nPR:\n{}\n",
        "{}:\nmaster:\n{}\nPR:\n{}\n",
        "### {}\n### master\n{}\n### PR\n{}\n",
        "A card that is called {}\n\nmaster:\n{}\nPR:\n{}\n",
    ],
)
def test_two_gpus_are_not_repeats_of_each_other(form):
    text = form.format("RTX 3090", OLD, NEW) + form.format("RTX 4090", log("pp1 | 40.00"), log("pp1 | 30.00"))
    assert [(c.settings["title"][-8:], c.speedup) for c in kb.compare(text)] == [("RTX 3090", 2), ("RTX 4090", 0.75)]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("test", ["**RTX 3090** | ", "pp1 | {}.00", "**RTX 4090** | ", "pp1 | {}.00"]),
        ("model | size | test", ["llama | 4.58 GiB | pp1 | {}.00", "llama | 4.95 GiB | pp1 | {}.00"]),
        ("model | test", ["llama | tg1 | 1.00", " | pp1 | {}.00", "qwen | tg1 | 1.00", " | pp1 | {}.00"]),
    ],
)
def test_nor_are_two_parts_of_a_table(header, rows):
    logs = [log(*rows, header=header).format(*rates) for rates in ((10, 40), (20, 30))]
    assert [change.speedup for change in kb.compare(*logs) if change.test == "pp1"] == [2, 0.75]


def test_what_a_model_says_names_no_run():
    chat = "".join(f"\n{words}:\n[ Prompt: 10.0 t/s | Generation: 2.0 t/s ]\n" for words in CHAT)
    assert {row.side for row in kb.read(chat)} == {None}


def test_other_runs_in_one_log_must_be_picked():
    three = "".join(f"{log(f'pp1 | {n}.00')}\nbuild: c{n} ({n})\n" for n in (1, 2, 4))
    with pytest.raises(kb.InputError, match="has 3 runs"):
        kb.compare(three)
    assert kb.compare(three, sides=("c4", "c1"))[0].speedup == 0.25
    threads = log("4 | pp1 | 10.00", "8 | pp1 | 18.00", header="threads | test")
    with pytest.raises(kb.InputError, match=r"holds one run.*--by 'n_threads' \('4', '8'\)"):
        kb.compare(threads)
    assert kb.compare(threads, by="threads")[0].speedup == 1.8
    assert kb.compare(threads, sides=("8", "4"))[0].speedup == 1 / 1.8


def test_a_switch_holds_the_runs_if_nothing_else_does():
    result = kb.compare(CASES / "03-md-powershell-utf16.txt")
    assert result[0].speedup == 1243.9 / 1187.36
    assert str(result).startswith('Before is "flash_attn=0", after is "flash_attn=1", and more t/s is better.')


def test_crossovers():
    assert kb.compare(sample("et-soc-1.md")).crossovers == [("pp", 100, 220, 145, "after")]
    assert kb.compare(CASES / "09-compare-script-table.md").crossovers[0][1:] == (2, 4, 4, "after")
    flat = op_log({1: 10, 4: 10, 16: 10, 64: 10})
    assert kb.compare(flat, op_log({1: 5, 4: 5, 16: 20, 64: 20})).crossovers[0][1:] == (4, 16, 9, "before")
    assert kb.compare(flat, op_log({1: 10.1, 4: 9, 16: 8, 64: 7})).crossovers == []


def test_the_roofline_flags_cache_and_ranks_what_could_be_won():
    size = 8192 * 2048 * 18 // 32 + 4 * (2048 + 8192)
    result = kb.compare(op_log({1: 80, 2: 50, 512: 900}), op_log({1: 20, 2: 50, 512: 800}), "gfx1151")
    assert result[0].roofline["before"] == pytest.approx(size / 256e9 / 80e-6)
    assert [(c.roofline["bound"], c.roofline["flag"]) for c in result] == [
        ("memory", "only possible from cache"),
        ("memory", None),
        ("compute", None),
    ]
    assert [row["test"] for row in result.ranking] == [result[2].test, result[1].test]


def test_an_ops_gain_is_worth_its_calls_in_the_model():
    logs = op_log({1: 50, 3: 60}), op_log({1: 25, 3: 60})
    gain, unchanged = kb.compare(*logs, "gfx1151", "llama-3.2-1b", quant="Q4_0")
    (rate,) = kb.estimate("llama-3.2-1b", "gfx1151", "Q4_0", 0, 1)
    modelled = sum(op["seconds"] for op in rate.ops if op["op"] in ("ffn_gate", "ffn_up"))
    seconds = 1 / rate.tokens_per_s - modelled + 32 * 50e-6
    assert (gain.model_speedup, unchanged.model_speedup) == pytest.approx((seconds / (seconds - 32 * 25e-6), 1))
    assert "runs none of these ops" in str(kb.compare(*logs, "gfx1151", "gpt-oss-20b"))


def test_a_whole_models_rows_take_the_logs_quant():
    logs = [log(f"llama 1B Q8_0 | tg128 | {rate}.00", header="model | test") for rate in (50, 100)]
    (change,) = kb.compare(*logs, "gfx1151", "llama-3.2-1b")
    assert change.roofline["after"] == pytest.approx(
        100 / kb.estimate("llama-3.2-1b", "gfx1151", "Q8_0")[1].roofline_tokens_per_s
    )


def test_the_command(command, tmp_path):
    paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for path, rate in zip(paths, (100, 90), strict=True):
        path.write_text(log(f"pp1 | {rate}.00 ± 1.00"))
    code, out, _ = command("compare", *paths, "--json")
    assert (code, json.loads(out)[0]["verdict"], json.loads(out)[0]["speedup"]) == (0, "slower", 0.9)
    assert command("compare", *paths, "--fail-on-regression")[0] == 1
    assert command("compare", *paths[::-1], "--fail-on-regression")[0] == 0
    assert command("compare", *paths, "--model", "llama-3.2-1b")[0] == 2


@pytest.mark.parametrize(
    ("before", "after", "options", "cause"),
    [
        (log("tg8 | 100.00 ± 0.00"), log("tg8 | 10.00 ± 0.00"), [], "tg8 is over 5% slower (0.100x)"),
        (log("tg8 | 100.00 ± 1.00"), log("tg8 | 94.90"), ["--json"], "over 5% slower"),
        (log("tg8 | 100.00"), log("tg8 | 95.00"), [], None),
        (op_log({1: 100}), op_log({1: 105.1}), ["--csv"], "over 5% slower"),
        (op_log({1: 100}), op_log({1: 50}), [], None),
        (log("tg8 | 100.00"), log("tg8 | 97.00"), ["--noise", 2], "over 2% slower"),
        (log("tg8 | 100.00"), log("tg8 | 85.00"), ["--noise", 10], "over 10% slower"),
        (log("tg8 | 100.00"), log("tg8 | 92.00"), ["--noise", 10], None),
        (log("tg8 | 100.00 ± 15.00"), log("tg8 | 90.00 ± 15.00"), ["--noise", 2], None),
        (log("tg8 | 100.00 ± 0.10"), log("tg8 | 98.00 ± 0.10"), ["--noise", 10], "tg8 is slower"),
        (log("pp8 | 9.00", "tg8 | 5.00"), log("pp8 | 9.00"), [], "tg8 is missing from the second run"),
        (log("pp8 | 9.00", "tg8 | 5.00"), log("pp8 | 9.00", "tg8 | nan"), [], "tg8 is missing"),
        (log("pp8 | 9.00"), log("pp8 | 9.00", "tg8 | 5.00"), [], None),
    ],
)
def test_what_counts_as_a_regression(command, before, after, options, cause):
    code, out, err = command("compare", before, after, "--fail-on-regression", *options)
    assert code == (1 if cause else 0)
    assert not cause or (cause in err and "within noise" not in out)


def test_a_logs_text_stays_text():
    names = ["=1+1 <img src=x> [a](b) *b* $x$ @bob | `c` \x1b]0;t\x07\u202e", r"$\frac{$ 模型"]
    rows = [{"model_type": name, "n_prompt": 1, "n_gen": 0, "avg_ts": 2.0} for name in names]
    result = kb.compare(*["\n".join(map(json.dumps, rows))] * 2)
    assert r"=1+1 &lt;img src=x&gt; \[a\](b) \*b\* \$x\$ @" + "\u200bbob \\| \\`c\\` " in str(result)
    assert not set(str(result)) & set("\x1b\x07\u202e")
    assert "<img" not in result._repr_html_()
    assert list(csv.reader(io.StringIO(result.as_csv())))[1][0].startswith("'=1+1")
    picture = plots.intervals(pd.DataFrame([c.as_dict() | {"label": c.label} for c in result]), "measured")
    assert picture.png().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["et-soc-1", "hexagon", "gfx1151-ops", "gfx1151-model"])
def test_the_prose_of_a_sample_gives_no_row_and_no_warning(name):
    assert {row.format for row in kb.read(sample(f"{name}.md"))} == {"table"}
    assert kb.read(sample(f"{name}.md")).notes == []


def test_the_published_samples_are_the_published_measurements():
    for name in ("et-soc-1", "hexagon"):
        assert {row.tokens_per_s for row in kb.read(sample(f"{name}.md"))} <= set(measurements(name)["tokens_per_s"])


@pytest.mark.parametrize(
    ("first", "second", "counts"),
    [
        ("$ ./llama-bench -m wren.gguf -p 0 -n 128 -r 30", "$ ./llama-bench -m wren.gguf -r 30", [30, 30]),
        ("I ran `llama-bench --repetitions 30` on both.", "", [30, 30]),
        ("PS> .\\llama-bench.exe -m a.gguf `\n  -r 30", "$ llama-bench -m a.gguf \\\n -r 20 > b.md", [30, 20]),
        ("$ llama-bench -r 30", "$ llama-bench -m a.gguf | sort -r 9", [30, None]),
        ("$ llama-cli -r 30", "$ llama-bench -r $N", [None, None]),
    ],
)
def test_a_pasted_command_gives_the_repetitions(first, second, counts):
    text = f"before\n{first}\n{log('tg128 | 200.00 ± 6.00')}\nafter\n{second}\n{log('tg128 | 207.00 ± 6.00')}"
    assert [row.repetitions for row in kb.read(text)] == counts
    assert kb.compare(text)[0].verdict == ("faster" if all(counts) else "within noise")
