import numpy as np
import pytest

import kernelbook as kb
from kernelbook.book import measurements, plots

WHOLE = (4096, 2048, 1024)


def lanes_of(picture):
    """The numbers in the warp's panel, in reading order."""
    numbers = [text for text in picture.figure.axes[2].texts if text.get_text().isdigit()]
    return [int(text.get_text()) for text in sorted(numbers, key=lambda text: text.get_position()[::-1])]


@pytest.mark.parametrize(
    ("block", "thread", "lanes", "warp"),
    [((32, 32, 32), (1, 1), 0, "32 × 1"), ((32, 32, 32), (1, 1), 1, "1 × 32"), ((128, 128, 8), (8, 8), 1, "16 × 128")],
)
def test_a_warp_is_its_threads_side_by_side(block, thread, lanes, warp):
    assert f"One warp: {warp} sums" in plots.tiles(WHOLE, block, thread=thread, lanes=lanes).alt_text()


def test_pieces_go_round_the_lanes_along_their_axis():
    across, down = (plots.tiles(WHOLE, (128, 128, 16), (64, 64), (8, 16), piece=(4, 4), lanes=axis) for axis in (1, 0))
    assert lanes_of(across)[:8] == [0, 1, 2, 3] * 2
    assert lanes_of(down)[:8] == [0, 8, 16, 24] * 2
    assert np.bincount(lanes_of(across)).tolist() == [8] * 32


def test_the_key_says_where_the_tiles_live():
    direct, staged = (plots.tiles(WHOLE, (64, 64, 32), (32, 16), stages=stages) for stages in (0, 3))
    assert "shared memory" not in direct.alt_text()
    assert "in shared memory (3 stages)" in staged.alt_text()
    assert staged.png(dpi=20).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("tiles", "message"),
    [
        ({"thread": (3, 1)}, "tiles of 3 x 32 do not fill"),
        ({"warp": (48, 16)}, "tiles of 48 x 16 do not fill one of 64 x 64"),
    ],
)
def test_tiles_that_cannot_be_drawn_are_refused(tiles, message):
    with pytest.raises(kb.InputError, match=message):
        plots.tiles(WHOLE, (64, 64, 32), **tiles)


def test_every_published_rung_has_its_source():
    assert measurements("gpu-ladders")["source"].str.match(r"https://github\.com/.+/tree/[0-9a-f]{40}$").all()


def test_a_misspelt_table_is_named():
    with pytest.raises(kb.InputError, match="gpu-ladders"):
        measurements("gpu-ladder")
