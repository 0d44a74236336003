"""Each plot puts its data where it says."""

import numpy as np
import pandas as pd
import pytest

import kernelbook as kb
from kernelbook.book import plots


def key_of(picture):
    return [text.get_text() for text in picture.figure.legends[0].get_texts()]


def test_bars_are_stacked_and_published_totals_find_their_rows():
    table = pd.DataFrame({"loads": [1, 2], "sums": [3, 4], "never": 0}, ["old", "new"])
    picture = plots.bars(table, "us", pd.Series({"new": 7, "old": 5}))
    (axes,) = picture.figure.axes
    assert [(bar.get_x(), bar.get_width()) for bar in axes.patches] == [(0, 1), (0, 2), (1, 3), (2, 4)]
    assert axes.lines[0].get_xydata().tolist() == [[5, 0], [7, 1]]
    assert "never" not in key_of(picture)


def test_a_plans_bar_is_its_time_and_names_its_parameters_in_words():
    plan = kb.plan("MUL_MAT(m=32,n=128,k=2048)", "gfx1151", variant="before")
    picture = plots.explained({"old": plan})
    assert sum(bar.get_width() for bar in picture.figure.axes[0].patches) == pytest.approx(
        kb.explain(plan).seconds * 1e6
    )
    assert "the library's fixed cost (library_setup)" in key_of(picture)


def test_dots_take_a_row_that_nobody_has_timed_and_panels_of_other_rows():
    steps = pd.DataFrame({"modelled": [2, 1], "published": [3, np.nan]}, ["first", "mine"])
    upper, lower = plots.dots({"ms": steps, "us": steps.iloc[:1]}, log=True).figure.axes
    assert [label.get_text() for label in upper.get_yticklabels()] == ["first", "mine"]
    assert [line.get_xdata().tolist() for line in lower.lines] == [[2], [3]]


def test_a_tiling_colours_its_parts_and_a_later_one_covers_an_earlier():
    picture = plots.tiling({"w": ((2, 3), {"a row": 0, "one tile": np.s_[0, 1]}), "x": ((1, 1), {"a row": 0})})
    w, x = (mesh.get_array() for mesh in picture.figure.axes[0].collections)
    assert key_of(picture) == ["a row", "one tile"]
    assert w[0, 0].tolist() == w[0, 2].tolist() == x[0, 0].tolist()
    assert len({tuple(w[0, 0]), tuple(w[0, 1]), tuple(w[1, 1])}) == 3


def test_a_grid_keeps_the_colours_of_its_order_whatever_it_holds():
    def colour_of_bad(names):
        grid = plots.grids({"panel": pd.DataFrame([names])}, order=["good", "bad"])
        return grid.figure.axes[0].collections[0].get_array()[0, -1].tolist()

    assert colour_of_bad(["bad"]) == colour_of_bad(["good", "bad"])


def test_a_diagram_has_an_arrow_for_each_step_of_a_path():
    (axes,) = plots.diagram([["a", "b\nmore"], ["", "c"]], [["a", "b", "c"]]).figure.axes
    arrows = [[*text.xyann, *text.xy] for text in axes.texts if not text.get_text()]
    np.testing.assert_allclose(arrows, [[0, 0, 1, 0], [1, 0, 1, 1]], atol=1e-9)


def test_no_plan_hides_another_on_the_roofline():
    plan = kb.plan("MUL_MAT(m=32,n=128,k=2048)", "gfx1151")
    first, second = plots.roofline({"stock": plan, "the same": plan}).figure.axes[0].lines[-2:]
    assert first.get_marker() != second.get_marker()
    assert second.get_markerfacecolor() == "none"
