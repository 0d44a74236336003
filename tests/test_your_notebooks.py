"""Notebooks 06 to 08 as a reader uses them: their own cells, with other parameters, copied, and run again."""

import re

import IPython.display
import nbformat
import pytest
from IPython.display import HTML, Markdown

import kernelbook as kb
from kernelbook.book import explorer, page, parameters, plots
from kernelbook.reports.notebooks import Notebook, find

OLD = "| test | t/s |\n| tg8 | 40.00 ± 1.00 |\n"
NEW = "| test | t/s |\n| tg8 | 50.00 ± 1.00 |\n"
BOTH = "| test | t/s before | t/s after |\n| tg8 | 40.00 | 60.00 |\n"


class Session:
    """One notebook's code cells in one namespace. A cell goes by some text that only it has."""

    def __init__(self, number, shown, **given):
        self.cells = [cell.source for cell in nbformat.read(find(number), 4).cells if cell.cell_type == "code"]
        self.names, self.shown, self.given = {"__name__": __name__}, shown, given

    def cell(self, text):
        (source,) = (source for source in self.cells if text in source)
        return source

    def run(self, *sources):
        """Gives the prose and the tables that they show."""
        self.shown.clear()
        for source in sources:
            exec(source, self.names)
            if source == self.cells[0] or source.startswith("# To compare your own runs"):
                self.names |= self.given
        return " ".join(" ".join(one.data for one in self.shown if isinstance(one, Markdown | HTML)).split())

    def run_until(self, text):
        return self.run(*self.cells[: self.cells.index(self.cell(text)) + 1])


@pytest.fixture
def notebook(monkeypatch):
    shown = []
    for module in (IPython.display, page, explorer):
        monkeypatch.setattr(module, "display", lambda *things, **_: shown.extend(things))
    return lambda number, **given: Session(number, shown, **given)


@pytest.mark.parametrize(
    "given",
    [{"quant": None}, dict.fromkeys(["backend", "size", "build", "log", "depth"]), {"n_prompt": "512,128"}],
    ids=["quant", "the other empty defaults", "a list as text"],
)
def test_06_takes_none_for_an_empty_default_and_a_list_as_text(notebook, given):
    session = notebook("06", model="smollm2-135m", device="rtx-4090", **given)
    session.run_until("calls = both.calls()")
    assert list(session.names["both"]) == list(kb.estimate("smollm2-135m", "rtx-4090"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"n_prompt": [0]}, "needs both phases"),
        ({"n_gen": [8, -1]}, "n_gen must be"),
        ({"n_prompt": None}, "n_prompt must be"),
        ({"quant": ["Q4_0", "Q8_0"]}, "one quant"),
        ({"device": "all"}, "one device"),
        ({"seed": 0.5}, "seed must be"),
    ],
)
def test_06_refuses_bad_input_by_name(notebook, given, message):
    with pytest.raises(kb.InputError, match=message):
        notebook("06", model="smollm2-135m", **given).run_until("calls = both.calls()")


@pytest.mark.parametrize(
    ("model", "build"), [("gemma-4-e2b", 0), ("gemma-4-e2b", 9900), ("qwen3-30b-a3b", 0), ("glm-4.7-flash", 0)]
)
def test_the_count_by_hand_in_06_agrees_with_the_estimate(notebook, model, build):
    session = notebook("06", model=model, device="rtx-4090", build=build)
    session.run_until("calls = both.calls()")
    session.run(session.cell("by_hand = {"), session.cell("ceilings = {"))
    first, *_, last = session.names["by_hand"].values()
    assert last == pytest.approx(session.names["in_matmuls"], rel=0.05)
    assert first > 2 * last


@pytest.mark.slow
def test_06_answers_for_lists_and_says_how_far_to_trust_it(notebook):
    lists = {"n_prompt": [128, 512], "n_gen": [8, 16], "depth": [0, 1024]}
    text = notebook("06", model="smollm2-135m", device="rtx-4090", **lists).run_until("How far to trust")
    for rate in kb.estimate("smollm2-135m", "rtx-4090", **lists):
        assert f"{rate.tokens_per_s:,.1f}" in text
    assert re.search(r"published rates of this backend.*\d+% in prefill and \d+% in decode", text)


@pytest.mark.slow
def test_the_explorer_of_06_says_what_does_not_fit(notebook):
    session = notebook("06", model="llama-3-70b", device="h100-sxm", quant="Q4_K_M")
    assert "does not fit" not in session.run_until("How far to trust")
    session.run(session.cell("def slowest_ops"), session.cell("OTHERS = ["), session.cell("def elsewhere"))
    titles = [session.names["elsewhere"](device).figure.get_suptitle() for device in ("this one", "t4")]
    assert ["does not fit" in title for title in titles] == [False, True]


@pytest.mark.parametrize(
    ("given", "speedup", "subject"),
    [
        ({"pasted_after": BOTH}, 1.5, "two runs in your `pasted_after`"),
        ({"after": BOTH}, 1.5, "two runs in your `after`"),
        ({"pasted_before": OLD, "pasted_after": NEW}, 1.25, "your `pasted_before` to your `pasted_after`"),
        ({"before": OLD, "pasted_after": NEW}, 1.25, "your `before` to your `pasted_after`"),
        ({"pasted_before": OLD, "after": NEW}, 1.25, "your `pasted_before` to your `after`"),
    ],
)
def test_07_uses_each_log_that_it_is_given_and_says_so(notebook, given, speedup, subject):
    session = notebook("07", **given)
    text = session.run_until("Verdicts:")
    assert [change.speedup for change in session.names["result"]] == [speedup]
    assert subject in text
    assert "**measured**" in text


@pytest.mark.parametrize(
    "given",
    [{"pasted_after": NEW}, {"after": OLD, "pasted_after": NEW}, {"before": ""}],
    ids=["one run", "two", "none"],
)
def test_07_refuses_logs_that_it_cannot_use(notebook, given):
    with pytest.raises(kb.InputError):
        notebook("07", **given).run_until("Verdicts:")


def test_07_shows_its_sample_and_puts_it_on_the_roofline_where_an_estimate_does(notebook):
    session = notebook("07")
    assert "| llama 1B F32 | pp512 | 345.19 | 526.19 |" in session.run_until("Verdicts:")
    session.run(session.cell("def roofline"))
    result, cost = session.names["result"], parameters("et-soc-1").cost
    lengths = [int(change.test.removeprefix("pp")) for change in result]
    rates = kb.estimate("llama-3.2-1b", "et-soc-1", "F32", lengths, 0, build=9900)
    published = kb.speedup(rates, rates).assign(before=[one.before for one in result])
    published["after"] = [one.after for one in result]
    theirs = plots.roofline((1 / cost.peak_rate, 1 / cost.dram_bandwidth), published=published)
    for ours, other in zip(session.shown[0].figure.axes[0].lines, theirs.figure.axes[0].lines, strict=True):
        assert ours.get_xydata() == pytest.approx(other.get_xydata())


@pytest.mark.slow
def test_08_follows_the_best_right_kernel_through_copies_and_reruns(notebook):
    session = notebook("08", k=1024)
    few = 'SIZES = {"tile_tokens": [2, 4]}'
    session.cells = [re.sub(r"SIZES = .*", few, source) for source in session.cells]
    session.cells[session.cells.index(session.cell('study("rdna")'))] = "against = pd.DataFrame()"  # slow
    original = session.cell("class SplitK")
    below = session.cells[session.cells.index(original) + 1 :]
    session.run(*(source for source in session.cells for _ in range(2)))
    assert list(session.names["plans"])[:-1] == ["stock", "naive", "tiled", "double-buffered", "split-K"]

    deeper = original.replace("SplitK", "Deeper").replace("depth: int = 2", "depth: int = 3")
    cheating = deeper.replace("Deeper", "Cheating").replace("block.rounds(turns)", "block.rounds(turns // 2)")
    text = session.run(deeper, cheating, *below)
    assert "The best right kernel is `Deeper`" in text
    assert "`depth=3`" in text
    assert "SplitK" not in text
    assert issubclass(session.names["Router"], session.names["Deeper"])
    assert {plan.kernel for plan in session.names["plans"].values()} == {
        "hipblas",
        "naive",
        "tiled",
        "split-k",
        "deeper",
    }

    assert "Deeper" not in session.run(cheating.replace("Cheating", "Deeper"), *below)  # it is now wrong


@pytest.mark.parametrize(("text", "value"), [("128", 128), ("128,512", "128,512"), ("[128, 512]", [128, 512])])
def test_a_report_of_06_takes_a_list_of_prompts(text, value):
    source = Notebook.read(find("06")).parameters
    assert source["n_prompt"].value(text) == value
