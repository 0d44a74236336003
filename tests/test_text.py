import pandas as pd

from kernelbook.book import page
from kernelbook.text import Displayed, Table

TABLE = Table(["name", "n"], [["a", 10], ["longer", None]])


def test_text_is_in_columns():
    assert TABLE.text() == "name    n\na       10\nlonger"


def test_compact_markdown_is_not_padded():
    assert TABLE.compact_markdown() == "| name | n |\n|---|---|\n| a | 10 |\n| longer | |"


def test_html_says_how_many_rows_it_leaves_out():
    assert TABLE.html(most_rows=1).endswith("</table><p>And 1 more rows.</p>")
    assert TABLE.html().endswith("</table>")


def test_a_notebooks_table_is_whole_and_holds_no_formula(monkeypatch):
    shown = []
    monkeypatch.setattr(page, "display", shown.append)
    page.table(pd.DataFrame({"price": ["$1"] * 300}), {"Price": "{price}"})
    assert shown[0].data.count("<span>$</span>1") == 300


def test_a_results_sections_are_escaped():
    class Result(Displayed):
        def sections(self):
            return [("Device", "<b>$x$")]

    assert "&lt;b&gt;<span>$</span>x<span>$</span></td>" in Result()._repr_html_()
