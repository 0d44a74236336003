import json
import os
import subprocess
import sys
from itertools import pairwise

import pytest

OP = "MUL_MAT(type_a=f32,type_b=f32,m=8192,n=100,k=2048)"


def test_explain_as_json(command):
    code, out, err = command("explain", OP, "--device", "ET-SoC-1", "--json")
    result = json.loads(out)
    assert (code, err) == (0, "")
    assert (result["kernel"], result["flops"], result["bytes"]) == ("pipelined", 3_355_443_200, 71_204_864)
    assert result["roofline_seconds"] < result["low"] < result["seconds"] < result["high"]
    assert (result["bound"], result["local_bytes"]) == ("panel_transpose", 65_664)
    assert result["buffers"][1] == {"name": "window 1", "offset": 16_384, "size": 16_384}


def test_set_says_what_a_change_gains_and_whether_it_is_right(command):
    _, out, _ = command(
        "explain", OP, "--device", "et-soc-1", "--set", "prefetch=false", "--set", "window = 8", "--json"
    )
    assert json.loads(out)["choices"].items() >= {"prefetch": False, "window": 8}.items()
    assert json.loads(out)["speedup"]["value"] < 1
    code, out, err = command("explain", OP, "--device", "et-soc-1", "--set", "buffer_depth=3")
    assert (code, "Time" in out, "Speedup" in out) == (1, True, False)
    assert "FAILED, out-of-bounds" in out
    assert "fails the check" in err


def test_the_trace_has_a_track_for_each_engine(command, tmp_path):
    _, out, _ = command("explain", OP, "--device", "et-soc-1", "--trace", tmp_path / "t.json", "--json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert {"hart 0", "hart 1"} < set(tracks)
    slices = [event for event in events if event["ph"] == "X"]
    assert max(s["ts"] + s["dur"] for s in slices) == pytest.approx(json.loads(out)["seconds"] * 1e6, rel=1e-4)
    for track in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(s for s in slices if s["tid"] == track))


@pytest.mark.parametrize("device", ["et-soc-1", "s26+"])
def test_a_printed_device_is_a_device_file(command, tmp_path, device):
    assert device in [row["name"] for row in json.loads(command("devices", "--json")[1])]
    (tmp_path / "mine.toml").write_text(command("devices", device)[1])
    assert "base =" not in (tmp_path / "mine.toml").read_text()
    assert command("explain", OP, "--device", tmp_path / "mine.toml") == command("explain", OP, "--device", device)


def test_explain_on_a_phone_says_what_runs_what_fits_and_what_stalls(command):
    op = "MUL_MAT(type_a=q4_0,type_b=f32,m=6144,n=742,k=2048)"
    result = json.loads(command("explain", op, "--device", "S26+", "--variant", "before", "--json")[1])
    assert (result["kernel"], result["local_bytes"], result["findings"]) == ("hmx-tiled", 8_274_176, [])
    assert result["stalls"][0]["engine"] == "HVX"
    assert 0 < result["busy"]["HMX"] < 1
    out = command("explain", op, "--device", "s26+", "--set", "vtcm_size=0.05")[1]
    assert [line.split()[1] for line in out.splitlines() if line.startswith(("Kernel", "Refused"))] == [
        "cpu:", "hmx-tiled:", "hvx-tiled:", "hvx-flat:",
    ]  # fmt: skip


@pytest.mark.xdist_group("fits")
def test_validate(command):
    scores = json.loads(command("validate", "--json")[1])
    assert {"et", "hexagon-vtcm", "hexagon-vtcm-speedup"} <= {score["study"] for score in scores}
    assert set(scores[0]) >= {"cells", "fitted", "mean_error", "worst_error", "roofline_error", "naive_error"}
    assert f"{scores[0]['mean_error']:.1%}" in command("validate")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["explain", OP, "--device", "et-soc1"], "Did you mean 'et-soc-1'"),
        (["explain", OP, "--device", "none.toml"], "does not exist"),
        (["explain", OP, "--device", "et-soc-1", "--set", "window"], "NAME=VALUE"),
        (["explain", OP, "--device", "et-soc-1", "--set", "variant=before"], "unknown override 'variant'"),
        (["explain", OP, "--device", "et-soc-1", "--trace", "no/such/folder/t.json"], "cannot write"),
        (["explain", "matmul", "--device", "et-soc-1"], "is not an op"),
        (["devices", "et"], "Did you mean 'et-soc-1'"),
        (["report", "01_et_gemm"], "Did you mean '01_et_gemv'"),
        (["report", "99"], "unknown notebook '99'"),
        (["report", "01", "-p", "token", "4"], "Did you mean 'tokens'"),
        (["report", "1", "-p", "tokens", "many"], "tokens must be a whole number, not 'many'"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(command, arguments, cause):
    code, out, err = command(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_redirected_output_is_utf8_in_any_locale():
    log = "| model | test | t/s |\n| 模型 | pp8 | 5.00 ± 0.10 |\n| 模型 | tg8 | 失败 |\n"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}  # as a pipe has on Windows
    arguments = [sys.executable, "-m", "kernelbook", "read", "-"]
    done = subprocess.run(arguments, input=log.encode(), env=environment, capture_output=True, check=True)
    assert "模型" in done.stdout.decode()
    assert "失败" in done.stderr.decode()


@pytest.mark.parametrize(
    ("code", "unneeded"),
    [
        ("cli.app(['devices'], standalone_mode=False); from kernelbook.design import Kernel", {"jax", "numba"}),
        ("[kb.plan('MUL_MAT(m=16,n=3,k=16)', name).check() for name in ('et-soc-1', 's25+', 'gfx1151')]", {"numba"}),
    ],
)
def test_what_needs_no_compiler_does_not_import_it(code, unneeded):
    program = f"import sys, kernelbook as kb; from kernelbook import cli; from kernelbook.reports import batch; {code}"
    program += f"; print({unneeded} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1] == "set()"
