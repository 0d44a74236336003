from dataclasses import replace

import pytest

import kernelbook as kb
from kernelbook.book import study
from kernelbook.fit import studies
from kernelbook.fit.scoring import cells_of
from kernelbook.models.pricing import price
from kernelbook.shapes import HostWork, SmallOp

pytestmark = pytest.mark.xdist_group("fits")  # one process makes each fit once


def test_the_left_out_errors():
    scores = study("hexagon-vtcm").scores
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


def test_the_gain_of_a_product_comes_from_the_earlier_fetch():
    def gain(**changes):
        return kb.explain(
            kb.plan("MUL_MAT(type_a=q4_0,m=1536,n=48,k=12288)", "s26+", None, "before", **changes)
        ).speedup

    others = [gain(**{change: True}).value for change in ("new_layout", "hold_lock", "workers_poll")]
    assert gain(early_fetch=True).value > 1.4 > 1.05 > max(others)


def test_both_sides_of_each_published_pair_are_there():
    table = study("hexagon-vtcm").before_and_after("device", "model", "test")
    assert (len(table), len(table.dropna())) == (22, 18)
    assert table.loc[("s24u", "gemma-4-e2b", "pp"), ["before", "after"]].tolist() == [873.28, 971.37]
