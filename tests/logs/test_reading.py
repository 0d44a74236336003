"""The answers in cases/ are model-labelled, and their figures invented. Those in real/ are llama-bench's own."""

import csv
import io
import json
import re
import sqlite3
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.logs import source

CASES, REAL = Path(__file__).parent / "cases", Path(__file__).parent / "real"
EXPECTED = json.loads((CASES / "expected.json").read_text())["files"]
TABLE = """\
| model         |     size | backend | ngl |          test |             t/s |
| ------------- | -------: | ------- | --: | ------------: | --------------: |
| llama 7B Q4_0 | 3.56 GiB | ROCm    |  99 |         pp512 | 1187.36 ± 14.02 |
| llama 7B Q4_0 | 3.56 GiB | ROCm    |  99 | tg128 @ d4096 |    41.27 ± 0.18 |
"""
ROWS = [("pp512", 1187.36, 14.02), ("tg128 @ d4096", 41.27, 0.18)]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def figures(log):
    return [(str(row.test), row.value, row.stddev) for row in log]


def separated(separator, text=TABLE):
    lines = [line.strip("| ").split("|") for line in text.splitlines() if "--" not in line]
    return "".join(separator.join(cell.strip() for cell in line) + "\n" for line in lines)


def commas(text):
    return re.sub(r"(?<=\d)\.(?=\d)", ",", text)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_cases(command, name):
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        code, out, err = command("read", CASES / name, "--json")
    case = EXPECTED[name]
    assert code == (2 if case["outcome"] == "refuse" else 0)
    assert bool(err) == (case["outcome"] != "ok")
    for key in case.get("message", {}).keys() & {"mentions_any", "advice_any"}:
        assert any(fragment in err.lower() for fragment in case["message"][key])
    for row, expected in zip(json.loads(out or "[]"), case["rows"], strict=True):
        stated = {
            key: value for key, value in expected.items() if key != "extra" and (value is not None or key == "stddev")
        }
        assert {key: row[key] for key in stated} == pytest.approx(stated)
        known = row | row["settings"] | row["details"]
        assert all(known[key] == value for key, value in expected.get("extra", {}).items() if key in known)


SAVED = {
    "UTF-16 with a mark": TABLE.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": TABLE.encode("utf-16-be"),
    "UTF-16, cut inside a character": TABLE.encode("utf-16") + b"b",
    "UTF-16 appended to UTF-8": (TABLE[: TABLE.rindex("| llama")]).encode()
    + TABLE[TABLE.rindex("| llama") :].encode("utf-16"),
    "a UTF-8 mark": TABLE.encode("utf-8-sig"),
    "Latin-1": TABLE.encode("latin-1"),
    "code page 437": TABLE.encode("cp437"),
    "half a character in a log line": b"token \xe2\x96\n" + TABLE.encode(),
    **{f"± as {sign}": TABLE.replace("±", sign) for sign in ("Â±", "+/-", "+-", "??", "\ufffd", "&plusmn;")},
    "old Mac line ends": TABLE.replace("\n", "\r"),
    "no last line end": TABLE.rstrip(),
    "decimal commas": commas(TABLE),
    "thousands": TABLE.replace("1187.36", "1,187.36"),
    "German thousands": commas(TABLE).replace("1187,36", "1.187,36"),
    "French thousands": commas(TABLE).replace("1187,36", "1\xa0187,36"),
    "colours": TABLE.replace("pp512", "\x1b[1;34mpp512\x1b[0m"),
    "bold": re.sub(r"(pp512|t/s|41.27 ± 0.18)", r"**\1**", TABLE),
    "a quoted reply": "".join(f"> > {line}\n" for line in TABLE.splitlines()),
    "a CI log": "".join(f"2026-01-02T03:04:05.1234567Z {line}\n" for line in TABLE.splitlines()),
    "indented in a fence": "```\n" + TABLE.replace("| llama", "    | llama") + "```",
    "no rule": re.sub(r"\| -.*\n", "", TABLE),
    "no header": TABLE.split("\n", 2)[2],
    "a title row": "| My results | | | | | |\n" + TABLE,
    "prose between the rows": TABLE.replace("14.02 |\n", "14.02 |\npp512 is up, tg128 is flat\nrun 1, 2 threads\n"),
    "a repeated header": TABLE.replace("14.02 |\n", "14.02 |\n" + TABLE.split("\n")[0] + "\n"),
    "a log line that runs into a row": TABLE.replace("| llama", "warming up...| llama", 1),
    "a remark after a row": TABLE.replace("14.02 |", "14.02 | <- nice"),
    "a remark in a cell": TABLE.replace("14.02", "14.02 (+12%)"),
    "old names": TABLE.replace("ngl", "n_gpu_layers").replace("pp512", "pp 512"),
    "tabs": separated("\t"),
    "spaces": separated("   "),
    "semicolons": "Results;;;;;\n" + commas(separated(";")) + ";;;;;\n",
    "commas": separated(","),
    "plain lines": "pp512: 1187.36 ± 14.02\ntg128 @ d4096: 41.27 ± 0.18 t/s\n",
    "tests as columns": "| model | pp512 | tg128 @ d4096 t/s |\n| llama | 1187.36 ± 14.02 | 41.27 ± 0.18 |\n",
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_as_people_save_it(how):
    log = kb.read(SAVED[how])
    assert (figures(log), log.notes) == (ROWS, [])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("41.27 ± 0.18 |\n", "41.2", "line 4: no row, since it seems cut off"),
        ("| tg128 @ d4096 |    41.27 ± 0.18 |\n", "| tg1", "line 4: no row, since it seems cut off"),
        ("41.27 ± 0.18 |\n", "41\n", "line 4: no row, since it seems cut off"),
        ("0.18 |\n", "0\n```\n", "line 4: no row, since it seems cut off"),
        ("41.27 ± 0.18", "41.27 \u2013 45.18", "line 4: no row"),
        ("41.27 ± 0.18", "OOM", "line 4: no row, since 'OOM' is not a measurement"),
        ("41.27 ± 0.18", "nan ± nan", "line 4: no row"),
        ("41.27 ± 0.18", "", "line 4: no row, since its figure is missing"),
        ("41.27 ± 0.18", "0.00 ± 0.00", "line 4: no row"),
        ("41.27 ± 0.18", "-41.27 ± 0.18", "line 4: no row"),
        ("41.27 ± 0.18", "40.10 ± 0.18 | 41.27 ± 0.18", "line 4: no row"),
        ("|    41.27", "|\n41.27", "line"),
    ],
)
def test_a_damaged_row_is_named_and_the_rest_is_kept(old, new, cause):
    with pytest.warns(UserWarning, match=cause):
        assert figures(kb.read(TABLE.replace(old, new))) == ROWS[:1]


def test_a_figure_that_could_be_two_numbers_is_not_guessed():
    with pytest.raises(kb.InputError, match=r"line 2: no row, since 1,187 may be 1\.187 or 1187"):
        kb.read("| test | t/s |\n| pp512 | 1,187 |\n")
    assert figures(kb.read("| test | t/s |\n| pp512 | 1,187 |\n| tg8 | 41.27 |\n"))[0][1] == 1187
    assert figures(kb.read("| test | t/s |\n| pp512 | 1.187 |\n| tg8 | 41,27 |\n"))[0][1] == 1187


def test_another_table_is_not_read_under_the_last_header():
    text = "| build | pp512 |\n|---|---|\n| a | 5.00 |\n\n| build | PPL |\n|---|---|\n| a | 6.00 |\n"
    assert figures(kb.read(text)) == [("pp512", 5, None)]


def test_a_word_inside_a_columns_name_does_not_make_it_a_ratio():
    log = kb.read("| model | Prompt t/s | Generation t/s | tg128 speedup |\n| llama | 900.00 | 50.00 | 1.10 |\n")
    assert figures(log) == [("pp", 900, None), ("tg", 50, None)]


@pytest.mark.parametrize("name", ["05-ops-perf-ansi.txt", "06-cli-timings-decimal-comma.txt", "07-hexagon-profile.log"])
def test_results_of_one_line_survive_lost_line_ends(name):
    lines = (CASES / name).read_text().splitlines()
    results = [lines[number - 1] for number in dict.fromkeys(row.line for row in kb.read(CASES / name))]
    whole = [line for line in results if any(mark in line for mark in ("):", "eval time", "profile-op"))][:2]
    assert len(figures(kb.read(" ".join(whole) + "\n"))) >= 2
    assert figures(kb.read(" ".join(whole) + "\n")) == figures(kb.read("\n".join(whole) + "\n"))


@pytest.mark.parametrize(
    "line", ["**eval time** = {} 50.00 {}", "eval time = {} **50.00** {}", "| eval time = {} 50.00 {}"]
)
def test_a_dressed_timing_line(line):
    text = line.format("1261.00 ms / 63 runs ( 20.00 ms per token,", "tokens per second)\n")
    assert figures(kb.read(text)) == [("tg63", 50, None)]


def test_vulkans_ops_with_dimensions():
    log = kb.read("RMS_NORM(4096,1,1,1): 1 x 5.1 us = 5.1 us\nADD: 64 x 2.1 us\n")
    assert (figures(log), log.notes) == ([("RMS_NORM(4096,1,1,1)", 5.1, None), ("ADD()", 2.1, None)], [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [("  MUL_MAT(type_a=q4_0,type_b=f32,m=40", "this op is cut off"), ("1;" * 30 + "14.89;1.38", "without its header")],
)
def test_the_remains_of_a_result_are_named(line, cause):
    assert cause in kb.read(f"{TABLE}\n{line}\n").notes[0]


def test_a_json_array_may_close_after_other_output():
    text = (REAL / "json.json").read_text().rstrip().removesuffix("]")
    assert kb.read(f"{text}\n\nbuild: abc (1)\n\n]\n").notes == []
    assert "not closed" in kb.read(text).notes[0]


def test_endless_different_settings_are_refused():
    rows = [json.dumps({"n_prompt": 1, "n_gen": 0, "avg_ts": 2.0, f"key{n}": 1}) for n in range(201)]
    with pytest.raises(kb.InputError, match="more than 200 different settings"):
        kb.read("\n".join(rows))


def test_a_spread_of_zero_is_unknown():
    assert kb.read(TABLE.replace("0.18", "0.00"))[1].stddev is None


@pytest.fixture
def database(tmp_path):
    connection = sqlite3.connect(tmp_path / "runs.sqlite")
    connection.executescript((REAL / "sql.sql").read_text())
    yield tmp_path / "runs.sqlite", connection
    connection.close()


def test_every_format_of_a_real_llama_bench(database):
    """Each file is a run of its own."""
    for path in [*REAL.glob("[cjms][sdq]*"), database[0]]:
        log = kb.read(path)
        assert [str(row.test) for row in log] == ["pp8", "tg4", "pp4+tg2", "pp8 @ d16", "tg4 @ d16", "pp4+tg2 @ d16"]
        assert (log.notes, {row.settings["n_threads"] for row in log}) == ([], {2})
        assert {row.repetitions for row in log} == {3 if "json" in path.name else None}
    printed = [float(row["avg_ts"]) for row in csv.DictReader(io.StringIO((REAL / "csv.csv").read_text()))]
    assert [row.tokens_per_s for row in kb.read(REAL / "csv.csv")] == printed
    assert len(kb.compare(REAL / "md.md", REAL / "json.json")) == 6


def test_a_capture_of_two_formats_has_each_result_once():
    log = kb.read(REAL / "two-formats.txt")
    assert [(str(row.test), row.repetitions) for row in log] == [("pp8", 3), ("tg4", 3)]


def test_sqlite_is_only_read_and_sql_only_parsed(database, tmp_path):
    path, connection = database
    expected, before = figures(kb.read(REAL / "sql.sql")), path.read_bytes()
    assert figures(kb.read(path)) == figures(kb.read(before)) == expected
    assert figures(kb.read("\n".join(connection.iterdump()))) == expected
    script = f"ATTACH '{tmp_path}/made.db' AS x; CREATE TABLE x.y (z);\n" + (REAL / "sql.sql").read_text()
    assert figures(kb.read(script.replace("q8_0.gguf", "bob's.gguf"))) == expected
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
    with pytest.raises(kb.InputError, match="SQLite file that is cut off"):
        kb.read(before[:300])


def test_csv_through_a_spreadsheet():
    text = (REAL / "csv.csv").read_text()
    cells, expected, saved = list(csv.reader(io.StringIO(text))), figures(kb.read(text)), io.StringIO()
    csv.writer(saved, delimiter=";").writerows([["My runs"], *([commas(cell) for cell in row] for row in cells)])
    assert figures(kb.read(saved.getvalue())) == expected
    fewer = "".join(",".join(f'"{cell}"' for cell in row[::-1][:9]) + "\n" for row in cells)
    assert figures(kb.read(text + fewer)) == expected * 2
    assert figures(kb.read(text + ",".join(["Total", *cells[1][1:]]) + "\n")) == expected
    assert figures(kb.read(text.replace("avg_ts", "Avg Ts").replace("n_gen", "N Gen"))) == expected
    with pytest.warns(UserWarning, match="line 2.*lost the decimal point"):
        kb.read(text.replace(cells[1][-2], cells[1][-2].replace(".", "")))


@pytest.mark.parametrize(
    "path", [*sorted(REAL.glob("[cjms][sdq]*")), *sorted(CASES.glob("0[15679]*"))], ids=lambda path: path.name
)
def test_wherever_a_log_is_cut_no_figure_is_misread(path):
    raw, whole = path.read_bytes(), figures(kb.read(path))
    for end in range(max(len(raw) - 1500, 1), len(raw)):
        try:
            rows = figures(kb.read(raw[:end]))
        except kb.InputError:
            continue
        assert [row[0] for row in rows] == [row[0] for row in whole[: len(rows)]]
        assert [row[1] for row in rows] == pytest.approx([row[1] for row in whole[: len(rows)]], rel=3e-4), raw[:end][
            -80:
        ]
        assert all(row[2] in (None, other[2]) for row, other in zip(rows, whole, strict=False))


def test_baselines_added_by_hand():
    line = "{} eval time = 338.34 ms / 741 tokens ( 0.46 ms per token, 2190.13 tokens per second) {}\n"
    log = kb.read("## gemma\n\nS25+\n" + line.format("prompt", "(vs1966.10  master)") + "\nX2\n" + line.format("", ""))
    assert [(row.title, row.side, row.kind, row.value) for row in log] == [
        ("gemma, S25+", "master", "pp", 1966.1),
        ("gemma, S25+", "this run", "pp", 2190.13),
        ("gemma, X2", "this run", "tg", 2190.13),
    ]


def test_the_servers_and_the_newer_clis_timings():
    timings = {
        "prompt_n": 9,
        "prompt_per_second": 80.5,
        "predicted_n": 20,
        "predicted_per_second": 7.25,
        "cache_n": 100,
    }
    text = (
        json.dumps({"choices": [{"text": "a {brace"}], "timings": timings})
        + "\n[ Prompt: 61,5 t/s | Generation: 8,1 t/s ]\n"
    )
    assert [row[:2] for row in figures(kb.read(text))] == [
        ("pp9 @ d100", 80.5),
        ("tg20 @ d109", 7.25),
        ("pp", 61.5),
        ("tg", 8.1),
    ]


def progress(task, tokens, rate, count="n_decoded"):
    return f"I slot print_timing: id  1 | task {task} | {count} = {tokens}, tg = {rate} t/s, tg_3s = 9.00 t/s\n"


@pytest.mark.parametrize("count", ["n_decoded", "n_gen"])
def test_the_last_progress_line_of_a_task_gives_its_rate(count):
    lines = [(7, 140, 46.25), (8, 100, 20.25), (7, 277, 45.81), (8, 200, 20.15), (7, 412, 45.48), (7, 150, 50.25)]
    log = kb.read("".join(progress(*line, count) for line in lines))
    assert (figures(log), log.notes) == ([("tg200", 20.15, None), ("tg412", 45.48, None), ("tg150", 50.25, None)], [])
    (change,) = kb.compare(f"Before:\n{progress(0, 140, 40.25)}\nAfter:\n{progress(0, 280, 80.5)}")
    assert change.speedup == 2
    apart = f"{progress(0, 140, 40.25)}Then I rebuilt it, and sent the same request again.\n{progress(0, 280, 80.5)}"
    assert len(kb.read(apart)) == 2


def test_a_task_that_is_cut_short_leaves_the_others_paired():
    before, after = (f"eval time = 1000.00 ms / {tokens} tokens\n" for tokens in (45, 54))
    result = kb.compare(before + progress(900, 100, 46.25), after)
    assert ([change.speedup for change in result], [row["test"] for row in result.unpaired]) == ([1.2], ["tg100"])


def test_closing_timings_replace_the_progress_lines():
    start = "I slot print_timing: id  1 | task 7 |"
    prompt = f"{start} prompt processing, n_tokens =   2048, progress = 0.50, t =   4.00 s / 512.00 tokens per second\n"
    closing = f"{start} prompt eval time = 8192.00 ms / 4096 tokens\n{start} eval time = 4000.00 ms / 180 tokens\n"
    assert figures(kb.read(prompt)) == [("pp2048", 512, None)]
    log = kb.read(prompt + progress(7, 140, 46.25) + closing)
    assert (figures(log), log.notes) == ([("pp4096", 500, None), ("tg180", 45, None)], [])


def test_ops_in_their_other_forms():
    op, name = "type_a=q4_0,type_b=f32,m=64,n=2,k=32", "MUL_MAT(type_a=q4_0,type_b=f32,m=64,n=2,k=32)"
    columns = "op_name, op_params, test_mode, supported, time_us"
    for text in [
        f"  MUL_MAT({op},bs=[1,1],nr=[1,1],per=[0,1,2,3],v=0): a log\n 99 runs - 4.00 us/run - 8 kFLOP/run\n",
        f"INSERT INTO test_backend_ops ({columns}) VALUES ('MUL_MAT', '{op}', 'perf', '1', '4.0');\n"
        f"INSERT INTO test_backend_ops ({columns}) VALUES ('MUL_MAT', '{op}', 'perf', '0', '0.0');\n",
        f"| GGML op | Op parameters | GFLOPS master |\n| MUL_MAT | {op} | 2.048 |\n",
        "ggml-hex: HTP0 profile-op MUL_MAT: a x b : 32:64 x 32:2 -> 64:2 : q4_0 x f32 -> f32 : 1 : usec 4 cycles 9\n",
        "ggml-hex: HTP0 MUL_MAT : a : 32:64 x 32:2 -> 64:2 : q4_0 x f32 -> f32 : op-usec 4 op-cycles 9 call-usec 30\n",
    ]:
        log = kb.read(text)
        assert (figures(log), log.notes) == ([(name, pytest.approx(4), None)], [])
    with pytest.raises(kb.InputError, match="perf mode"):
        kb.read(f"  MUL_MAT({op}): OK\n")


def test_sources_and_their_refusals(command, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(TABLE.encode("utf-16"))))
    assert len(json.loads(command("read", "-", "--json")[1])) == 2
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(source.LARGEST + 1)
    for log, cause in [
        (tmp_path / "huge.txt", "larger than 256 MiB"),
        ("no-such.txt", "does not exist"),
        (tmp_path, "is a folder"),
        (b"", "it is empty"),
        (b"\x1f\x8b\x08", "gzip"),
        ("hello\nworld\n", "what can be read is"),
        (None, "given by its path"),
    ]:
        with pytest.raises(kb.InputError, match=cause):
            kb.read(log)


SAMPLES = [path.read_bytes() for path in sorted([*CASES.glob("0*"), *REAL.iterdir()])]
JUNK = st.sampled_from(
    [b"|", b'"', b"{", b"}", b"\n", b",", b"9" * 400, b"0", b"-", b"'", b"[", b"e99", b":", b"\0"]
) | st.binary(max_size=4)


@settings(max_examples=600)
@given(st.sampled_from(SAMPLES), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 30), JUNK), min_size=1, max_size=6))
def test_damage_gives_rows_or_a_message(raw, edits):
    for place, length, junk in edits:
        at = int(place * len(raw))
        raw = raw[:at] + junk + raw[at + length :]
    try:
        log = kb.read(raw)
        json.dumps([row.as_dict() for row in log], allow_nan=False)
        assert all(row.value > 0 for row in log)
        assert "\x1b" not in str(log)
        json.dumps([change.as_dict() for change in kb.compare(log, log)], allow_nan=False)
    except kb.InputError:
        pass


@pytest.mark.parametrize("spelt", ["10", "10.0", '"10"'])
def test_the_servers_counts_give_the_depth_however_they_are_spelt(spelt):
    counts = f'"cache_n": {spelt}, "prompt_n": {spelt}, "predicted_n": {spelt}'
    log = kb.read(f'{{"timings": {{{counts}, "prompt_per_second": 301.5, "predicted_per_second": 52.9}}}}')
    assert [str(row.test) for row in log] == ["pp10 @ d10", "tg10 @ d20"]
