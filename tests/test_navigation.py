"""A folder of reports as a static site."""

import json
import re
import shutil
from itertools import zip_longest
from urllib.parse import unquote

import nbformat
import pytest
from bs4 import BeautifulSoup
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

import kernelbook as kb
from kernelbook import files
from kernelbook.book import upstream
from kernelbook.book.plots.style import picture
from kernelbook.reports import folder, records
from kernelbook.reports.pages import Failure

LEAD = "It is of [a change](https://github.com/owner/repo/pull/7). **Does it *gain*?**"
ANSWER = "> **One** is\n> [here](#results--more).\n>\n> Two &#60;i&#62;.\n>\n> - Three.\n\nAn aside.\n\n> Four."


def said(text, *tags):
    return new_code_cell(
        "say()", outputs=[new_output("display_data", {"text/markdown": text})], metadata={"tags": [*tags]}
    )


def add(out, name):
    png, metadata = drawn(2.5)._repr_png_()
    shown = new_output("display_data", {"image/png": png}, metadata={"image/png": metadata})
    cells = [
        new_markdown_cell(f"# About {name}\n\n{LEAD}"),
        said(ANSWER, "finding"),
        new_markdown_cell("## Results & more\n\nSee `docs/api.md`, and [this](#Results--more).\n\n### Results & more"),
        new_code_cell("draw()", outputs=[shown], metadata={"tags": ["main-figure"]}),
        new_markdown_cell("*How to\nread it.* And why.\n\nSee [`docs/ops.md`](docs_v2/ops.md)."),
    ]
    executed = new_notebook(cells=cells)
    folder.add_report(out, name, executed, records.collect(executed, {}), [])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    out = tmp_path_factory.mktemp("site")
    (out / "manual").mkdir()
    (out / "manual" / "mine.html").write_text("mine")
    for name in ("03_c", "01_et_gemv", "02_b"):
        add(out, name)
    return {path: BeautifulSoup(path.read_text(), "html.parser") for path in out.rglob("*.html")}, out


def test_every_link_within_the_folder_leads_somewhere(site):
    pages, _ = site
    assert len(pages) > 10
    for path, page in pages.items():
        for link in page.select("a[href]:not([href^='https://'])"):
            name, _, anchor = unquote(link["href"]).partition("#")
            target = (path.parent / name).resolve() if name else path
            assert target.is_file(), (path.name, link)
            assert not anchor or pages[target].find(id=anchor), (path.name, link)


def test_reports_link_to_their_neighbours_whatever_order_they_came_in(site):
    pages, out = site
    found = [
        [link["href"][:2] for link in pages[out / f"{name}.html"].select(".neighbours a")]
        for name in ("01_et_gemv", "02_b", "03_c")
    ]
    assert found == [["02"], ["01", "03"], ["02"]]


def test_a_report_has_contents_and_describes_its_pictures(site):
    pages, out = site
    page = pages[out / "02_b.html"]
    assert [link["href"] for link in page.select("#contents a")] == ["#results--more", "#results--more-1"]
    assert page.img["alt"].startswith("Timings. Across: ms.")
    assert page.img["alt"].endswith(". How to read it. And why.")
    assert pages[out / "index.html"].img["alt"] == page.img["alt"]
    assert records.read(out / "02_b.json")["figure_description"] == page.img["alt"]


@pytest.mark.parametrize(
    ("following", "caption"),
    [(said("*Said.* So."), "Said. So."), (said("**Bold** prose."), ""), (new_markdown_cell("* A list"), "")],
)
def test_a_caption_is_the_next_paragraph_if_that_starts_in_italics(following, caption):
    cell = new_code_cell(outputs=[new_output("display_data", {"image/png": ""}) for _ in range(2)])
    assert [words for *_, words in records.pictures(new_notebook(cells=[cell, following]))] == ["", caption]


@picture
def drawn(milliseconds):
    """A docstring."""
    figure = Figure()
    bars, lines = figure.subplots(1, 2)
    bars.barh(["ours", "32 threads"], [milliseconds, 1234.5])
    bars.set(title="Timings", xlabel="ms")
    lines.plot(range(30), [(tokens - 10) ** 2 for tokens in range(30)], color="red", label="after")
    lines.plot([4, 8], [0.25, float("nan")], "D", color="red")
    lines.axhline(1, label="no gain")
    lines.set(xlabel="tokens", ylabel="speedup")
    figure.legend(handles=[*lines.get_legend_handles_labels()[0], Line2D([], [], marker="D", label="published")])
    return figure


def test_an_alt_text_gives_the_pictures_own_words_and_values_and_nbval_sees_none():
    assert drawn(2.5).alt_text() == (
        "Timings. Across: ms. Bars: 2.5 for ours; 1,234 for 32 threads. Across: tokens. Up: speedup. "
        "after: 100 at 0; 0 at 10; 361 at 29. after, published: 0.25 at 4. Legend: no gain; published."
    )
    assert repr(drawn(2.5)) == repr(drawn(3))


def test_the_index_gives_each_report_its_number_question_and_pull_request(site):
    pages, out = site
    heading = pages[out / "index.html"].find_all("h2")[1]
    assert (heading.text, heading.find_next("p").text) == ("02. About 02_b", "It is of a change. Does it gain?")
    assert heading.find_next("a", string="The pull request")["href"] == "https://github.com/owner/repo/pull/7"


@pytest.mark.parametrize(
    ("finding", "shown"),
    [
        ("One is here. Two <i>. - Three. Four.", ["One is here.", "Two <i>.", "Three.", "Four."]),
        ("One is here. Two <i>.", ["One is here.", "Two <i>.", "Three.", "Four."]),  # an earlier release's record
        ("Its notebook was <i> run since.", ["Its notebook was <i> run since."]),
    ],
)
def test_the_index_gives_the_whole_answer(site, tmp_path, finding, shown):
    out = shutil.copytree(site[1], tmp_path / "out")
    record = records.read(out / "01_et_gemv.json")
    assert record["finding"] == "One is here. Two <i>. - Three. Four."
    (out / "01_et_gemv.json").write_text(json.dumps(record | {"finding": finding}))
    folder.add_failure(out, "other", Failure("", {}))
    quote = BeautifulSoup((out / "index.html").read_text(), "html.parser").blockquote
    assert [" ".join(part.text.split()) for part in quote.select("p, li")] == shown


def test_the_manual_has_an_index_and_titled_pages_that_lead_to_each_other(site):
    pages, out = site
    assert pages[out / "index.html"].find("a", href="manual/index.html")
    links = pages[out / "manual" / "index.html"].select("dt a")
    names = [link["href"].removesuffix(".html") for link in links]
    in_readme = re.findall(r"(?m)^\| .*?\(docs/([\w-]+)\.md\)", (files.ROOT / "README.md").read_text())
    assert sorted(in_readme) == sorted(files.bundled("docs", ".md"))
    assert names == [*in_readme, *files.bundled("docs/examples", ".py")]
    for link, following in zip_longest(links, links[1:]):
        page = pages[out / "manual" / link["href"]]
        assert (page.h1.text, page.title.text) == (link.text, f"{link.text} · kernelbook manual")
        assert page.select_one(".bar a[href='index.html']")
        assert (page.select_one("a[rel=next]") or {}).get("href") == (following or {}).get("href")
    assert links[-1].find_next("dd").text == page.main.p.text != ""


def test_a_manual_that_had_no_index_gets_one(tmp_path):
    (tmp_path / "manual").mkdir()
    (tmp_path / "manual" / "glossary.html").write_text('<meta name="generator" content="kernelbook">')
    executed = new_notebook(cells=[new_markdown_cell("No title, and no word of the docs")])
    folder.add_report(tmp_path, "a", executed, records.collect(executed, {}), [])
    assert 'href="manual/index.html"' in (tmp_path / "index.html").read_text()
    assert "<title>a</title>" in (tmp_path / "a.html").read_text()


def test_a_users_page_in_the_manuals_folder_is_kept(tmp_path):
    (tmp_path / "manual").mkdir()
    (tmp_path / "manual" / "api.html").write_text("mine")
    add(tmp_path, "a")
    assert (tmp_path / "manual" / "api.html").read_text() == "mine"


def test_in_a_notebook_bad_input_is_one_line_and_notes_name_parameters():
    with pytest.raises(kb.InputError) as caught:
        kb.compare("| test | t/s |\n| pp1 | 1.00 |\n", model="llama-3.2-1b")
    assert caught.value._render_traceback_() == ["InputError: `model` needs `device`, and `quant` needs `model`"]
    assert "assume one with <code>noise</code>" in kb.compare("| test | t/s |\n| pp1 | 1.00 → 2.00 |\n")._repr_html_()


def test_every_citation_is_shown_and_pins_its_commit():
    code = [
        cell.source for path in files.bundled("notebooks", ".ipynb").values() for cell in nbformat.read(path, 4).cells
    ]
    assert set(re.findall(r'cite\("([^"]+)"\)', "".join(code))) == set(upstream.CITATIONS)
    addresses = [address for citation in upstream.CITATIONS.values() for address in citation.links.values()]
    assert all(re.search(r"/blob/[0-9a-f]{40}/|/pull/\d+", address) for address in addresses)
