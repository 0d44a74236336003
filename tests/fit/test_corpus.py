from math import log

import numpy as np
import pandas as pd
import pytest

import kernelbook as kb
from kernelbook.device.backends import shipped
from kernelbook.fit import intervals, scorecard
from kernelbook.fit.corpus import (
    after_calibrating,
    given_of,
    gpus,
    of_cpus,
    of_gpus,
    runs,
    setup_of,
    stored,
    with_the_fit,
)
from kernelbook.fit.scoring import Validation
from kernelbook.models.published import corpus

pytestmark = pytest.mark.xdist_group("fits")


def estimated(rate, **options):
    """Through the public interface, as a user would ask for it."""
    n_prompt, n_gen, depth = rate.counts
    own = rate.options
    settings = {"kv_type": own.cache.key, "flash_attn": own.flash_attn, "size": rate.size, "build": rate.build}
    settings |= {"parallel": own.parallel, "threads": rate.threads}
    variant = "after" if rate.backend == "hexagon" and rate.build > 9900 else "before"
    arguments = rate.model, rate.device, rate.quant, n_prompt, n_gen, depth, own.ubatch, None, variant
    (found,) = kb.estimate(*arguments, backend=rate.backend, **settings | options)
    return found


def test_the_corpus_is_whole():
    assert len(corpus()) == len(stored()) == 2816
    assert all(rate.source.startswith("https://") and rate.measured_by for rate in corpus())


def test_the_shipped_fit_still_gives_the_predictions_that_were_scored():
    """The fit holds each critical path still, and the ceiling of the peaks aside, so a few rates differ a little."""
    sample = [(rate, seconds) for rate, seconds in zip(corpus(), stored()["fitted"], strict=True)][::11]
    usual = [
        (rate, seconds) for rate, seconds in sample if rate.options.batch == 2048 and len({*rate.options.cache}) == 1
    ]
    changes = np.abs(
        [estimated(rate).tokens_per_s * seconds / rate.seconds / rate.tokens_per_s - 1 for rate, seconds in usual]
    )
    assert len(changes) > 150
    assert np.quantile(changes, 0.9) < 0.003, "run `make refit`"
    assert changes.max() < 0.05, "run `make refit`"


def test_an_estimates_interval_has_the_width_that_was_scored():
    rate = next(rate for rate in corpus() if (rate.device, rate.kind) == ("dgx-spark", "pp") and rate.has_a_build)
    found = estimated(rate)
    error = intervals.error(stored().query("backend not in ('cpu', 'hexagon')"), "measured", "cuda", "prefill")
    assert error == pytest.approx(shipped("cuda").errors["measured"]["unseen prefill"], rel=0.01)
    assert log(found.high / found.low) == pytest.approx(2 * intervals.EDGE * error, rel=0.1)


def test_every_study_beats_its_naive_rule_and_its_intervals_hold_70_to_90_percent():
    validations = scorecard.on_gpus(), scorecard.on_cpus(), scorecard.on_hexagon_builds()
    scores = [score for one in validations for score in one.scores() if score["cells"] > 4]
    assert len(scores) == 20
    for score in (score for score in scores if not score["study"].startswith("recent-chip")):
        assert score["mean_error"] < score["naive_error"], score["study"]
        assert 0.7 <= round(score["coverage"], 2) <= 0.9, score["study"]


def test_recent_chips_beat_the_naive_rule_but_for_the_only_one_of_its_maker():
    recent = scorecard.on_gpus().cells.query("study.str.startswith('recent-chip') and device != 'arc-pro-b70'")
    decode, prefill = Validation([], 0, recent).scores()
    assert all(score["mean_error"] < score["naive_error"] for score in (decode, prefill))
    figures = f"{decode['mean_error']:.1%} in decode and {prefill['mean_error']:.1%} in prefill"
    assert figures in (kb.files.ROOT / "docs" / "accuracy.md").read_text()


def test_a_calibration_is_given_five_rates_and_scored_on_the_others():
    run = next(run for run in runs() if {rate.device for rate in run} == {"dgx-spark"})
    given = given_of(run)
    assert len(set(given)) == 5
    predictions = after_calibrating(run, with_the_fit("dgx-spark", "cuda", shipped("cuda")))
    assert {corpus()[one["place"]] for one in predictions} == set(run) - set(given)


def test_no_published_build_has_the_rdna_pull_request():
    rate = next(rate for rate in corpus() if rate.device == "gfx1151")
    assert setup_of(rate, with_the_fit("gfx1151", "rocm", shipped("rocm"))).variant == "before"


@pytest.mark.slow
def test_fitting_again_gives_the_shipped_shares_and_the_stored_predictions():
    columns = ["fitted", "unseen_model", "unseen_chip"]
    fresh = pd.concat([of_gpus(), of_cpus()])[columns]
    pd.testing.assert_frame_equal(fresh, stored().loc[fresh.index, columns], rtol=0.01, check_index_type=False)
    fitted = gpus()
    used = (fitted.table["shape"] != "gpt-oss-20b").to_numpy()
    before = fitted.solve(used)
    fitted._published = np.where(used, fitted._published, 3 * fitted._published)
    try:
        np.testing.assert_array_equal(fitted.solve(used), before)  # what is left out has no say
    finally:
        gpus.cache_clear()
