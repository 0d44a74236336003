from dataclasses import replace

import numpy as np
import pytest

import kernelbook as kb
from kernelbook.book import hexagon as book
from kernelbook.fit import studies
from kernelbook.fit.scoring import cells_of
from kernelbook.models.pricing import price
from kernelbook.shapes import HostWork, SmallOp

DOWN = "ffn_down (1,536 × 12,288)"

pytestmark = pytest.mark.xdist_group("fits")  # one process makes each fit once


@pytest.fixture(scope="module")
def case():
    return book.Case()


def test_the_left_out_errors():
    scores = book.scores()
    rates, speedups = scores.loc["hexagon-vtcm"], scores.loc["hexagon-vtcm-speedup"]
    assert (rates.cells, speedups.cells) == (22, 18)
    assert rates.mean_error <= 0.15
    assert speedups.mean_error < speedups.naive_error == pytest.approx(0.046, abs=5e-4)


def test_a_pair_is_left_out_with_both_its_phases_and_variants():
    seen = studies.hexagon_observations()
    assert sum(one.configuration == ("s26+", "gemma-4-e2b") for one in seen) == 4
    assert len({one.configuration for one in seen if one.kind != "op"}) == 11


def test_the_error_without_the_two_figures_that_hindsight_added():
    def plain(priced):
        op = priced.plan.op
        changes = {HostWork: {"ops": 0}, SmallOp: {"gelu": False}}
        calls = {replace(op, **changes.get(type(op), {})): priced.calls}
        return price(calls, priced.plan.device, variant=priced.plan.variant)[0]

    seen = [replace(one, ops=list(map(plain, one.ops))) for one in studies.hexagon_observations()]
    cells = cells_of(studies.fit_hexagons(seen)).query("side == 'after'")
    errors = cells["published"] / cells["left_out"] - 1
    assert f"{errors.abs().mean():.1%}" == "14.8%"


def test_the_gain_of_a_product_comes_from_the_earlier_fetch(case):
    parts = book.ablation(case, DOWN, 48)
    assert parts["early_fetch"] > 1.4 > 1.05 > parts.drop(["early_fetch", "all"]).max()
    assert parts["all"] == pytest.approx(book.op_times(case, [DOWN], [48]).speedup.item())


@pytest.mark.parametrize("model", ["gemma-4-e2b", "gpt-oss-20b"])
def test_what_the_search_finds_can_be_asked_for_and_fits(model):
    case = book.Case(model, "s25+")
    found = book.search(case, case.parts, 300)
    assert found.speedup.min() >= 1
    assert found.speedup.max() > 1.1
    for name, row in found.iterrows():
        result = kb.explain(case.plan(name, 300, **row.best))
        assert (result.speedup.value, result.findings) == (pytest.approx(row.speedup), [])
        assert result.local_bytes <= 8 << 20


def test_the_map_holds_the_solvers_choice_at_its_least_cost(case):
    chunks = book.chunk_map(case, "attn_output (1,536 × 2,048)", 96)
    assert chunks[chunks.chosen].cost.item() == chunks.cost.min()


def test_speculation(case):
    table = book.speculation(case, 0.5, [0, 2]).loc["after"]
    assert table.kept.tolist() == [1, 1.75]
    assert 1 / table.verify[0] == pytest.approx(book.rates(case, [1], case.tokens).after.item())
    with pytest.raises(kb.InputError, match="acceptance must be a number from 0 to 1"):
        book.speculation(case, 70, [1])


def test_the_causes_add_up_to_the_pass(case):
    assert book.causes(case, 100).sum(axis=1)["after"] == pytest.approx(100 / book.rates(case, [100]).after.item())


def test_a_files_own_blocks_are_used_and_other_types_are_said_to_be_converted(write_gguf):
    path, stored = write_gguf(kind="Q4_1")
    own = book.Case(path)
    np.testing.assert_array_equal(kb.dequantize(own.values(own.model.matrices[0])), stored["blk.0.attn_q.weight"])
    assert "taken as" not in own.origin
    assert "Its Q4_1 matrices are taken as Q8_0." in book.Case(path, quant="Q8_0").origin
    assert "Its Q5_0 matrices are taken as Q4_0." in book.Case(write_gguf("five.gguf", "Q5_0")[0]).origin


def test_only_a_published_case_is_called_so(case):
    assert case.is_published
    assert book.Case("qwen3.5-2b", "s24u").is_published
    assert not any(
        book.Case(**other).is_published for other in [{"ubatch": 256}, {"quant": "q8_0"}, {"device": "8gen2"}]
    )
    with pytest.raises(kb.InputError, match="cannot take the design hexagon-vtcm"):
        book.Case(device="et-soc-1")
