"""A command that writes to a path of the user's replaces only what it wrote earlier."""

import json
import os

import pytest
from matplotlib.figure import Figure

from kernelbook import files
from kernelbook.book.plots.style import WIDTH, picture
from kernelbook.device.device_files import device_file
from kernelbook.errors import InputError

TRACE = ["explain", "MUL_MAT(m=64,n=1,k=64)", "--device", "et-soc-1", "--trace"]
PLOT = ["bench", "--list", "--plot"]
RELEASED_TRACE = (
    '{"traceEvents": [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": '
    '"MUL_MAT(type_a=f32,type_b=f32,m=8,n=1,k=16) on mine, modelled"}}], "displayTimeUnit": "ns"}'
)
PROFILERS_TRACE = '{"traceEvents": [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "python"}}]}'


def test_a_trace_replaces_an_earlier_one(command, tmp_path):
    path = tmp_path / "trace.json"
    path.write_text(RELEASED_TRACE)
    assert [command(*TRACE, path)[0], command(*TRACE, path)[0]] == [0, 0]
    assert "on et-soc-1" in json.loads(path.read_text())["traceEvents"][0]["args"]["name"]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("arguments", [TRACE, PLOT])
@pytest.mark.parametrize("text", [device_file("et-soc-1").read_text(), PROFILERS_TRACE, ""], ids=len)
def test_any_other_file_is_kept(command, tmp_path, arguments, text):
    (tmp_path / "mine.png").write_text(text)
    code, out, err = command(*arguments, tmp_path / "mine.png")
    assert (code, out, (tmp_path / "mine.png").read_text()) == (2, "", text)
    assert "mine.png exists, and is not a" in err


@pytest.mark.parametrize("arguments", [TRACE, PLOT])
@pytest.mark.parametrize("target", ["trace.json", "nowhere"])
def test_a_link_is_neither_followed_nor_replaced(command, tmp_path, arguments, target):
    (tmp_path / "trace.json").write_text(RELEASED_TRACE)
    (tmp_path / "link.png").symlink_to(target)
    code, _, err = command(*arguments, tmp_path / "link.png")
    assert (code, "it is a link" in err, (tmp_path / "link.png").is_symlink()) == (2, True, True)
    assert ((tmp_path / "trace.json").read_text(), (tmp_path / "nowhere").exists()) == (RELEASED_TRACE, False)


def test_a_plot_replaces_ours_and_not_one_of_the_same_size(command, tmp_path):
    picture(lambda: Figure((WIDTH, 2)))().save(tmp_path / "ours.png")
    Figure((WIDTH, 2)).savefig(tmp_path / "theirs.png", dpi=170)
    assert [command(*PLOT, tmp_path / name)[0] for name in ("ours.png", "theirs.png")] == [0, 2]


def test_no_writer_takes_the_place_of_a_pipe_or_writes_beside_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="it is a pipe or a device"):
        files.write_texts({tmp_path / "first": "text", tmp_path / "pipe": "text"})
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]
