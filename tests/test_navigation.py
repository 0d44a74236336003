"""A folder of reports as a static site."""

import re
from urllib.parse import unquote

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

import kernelbook as kb
from kernelbook import files
from kernelbook.book import hexagon, plots, upstream
from kernelbook.reports import folder, records

LEAD = "It is of [a change](https://github.com/owner/repo/pull/7). **Does it *gain*?**"


def add(out, name):
    picture = plots.explained({"op": kb.explain(kb.plan("MUL_MAT(m=32,n=9,k=2048)", "gfx1151"))})
    png, metadata = picture._repr_png_()
    drawn = new_output("display_data", {"image/png": png}, metadata={"image/png": metadata})
    cells = [
        new_markdown_cell(f"# About {name}\n\n{LEAD}"),
        new_markdown_cell("## Results & more\n\nSee `docs/et.md`, and [this](#Results--more).\n\n### Results & more"),
        new_code_cell("draw()", outputs=[drawn], metadata={"tags": ["main-figure"]}),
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
    assert len(pages) > 15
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
    assert "Across: us for one call (modelled)" in page.img["alt"]
    assert pages[out / "index.html"].img["alt"] == page.img["alt"]


def test_the_index_gives_each_report_its_number_question_and_pull_request(site):
    pages, out = site
    heading = pages[out / "index.html"].find_all("h2")[1]
    assert (heading.text, heading.find_next("p").text) == ("02. About 02_b", "It is of a change. Does it gain?")
    assert heading.find_next("a", string="The pull request")["href"] == "https://github.com/owner/repo/pull/7"


def test_a_users_page_in_the_manuals_folder_is_kept(tmp_path):
    (tmp_path / "manual").mkdir()
    (tmp_path / "manual" / "et.html").write_text("mine")
    add(tmp_path, "a")
    assert (tmp_path / "manual" / "et.html").read_text() == "mine"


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


def test_upstreams_two_faults_fail_ggmls_limit_and_only_they():
    errors = hexagon.faults()
    assert errors.faulty.min() > 100 * 5e-4
    assert errors.sound.max() < 5e-4
