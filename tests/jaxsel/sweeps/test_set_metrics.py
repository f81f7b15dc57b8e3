"""The metrics of credible sets, and the generator of correlated blocks."""

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.lmm.simulate_blocks import BlockSimulator
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor
from jaxsel.runtime.method_protocol import Replicate
from jaxsel.sweeps.custom import UserGeneratorAdapter
from jaxsel.sweeps.metrics import METRICS, Trial
from jaxsel.sweeps.set_metrics import SET_METRICS, choose_estimator
from tests.support.cohorts import PAPER_MODEL, ROLES, marker_names


def compute_scores(summary, truth):
    return [metric(Trial(summary, truth, {}, None)) for metric in SET_METRICS.values()]


def test_scores_of_sets_and_of_selected_markers():
    truth = pd.Series([1.0, -1, 0, 0, 0, 1, 0], list("abcdefg"))
    summary = pd.DataFrame({"selected": [1, 0, 0, 1, 1, 0]}, list("abcdef"))
    assert compute_scores(summary, truth) == [2 / 3, 1, 1, 1]
    assert compute_scores(summary.assign(credible_set=[1, 1, 1, 2, 2, None]), truth) == [
        *(0.5, 1, 2, 2.5)
    ]
    np.testing.assert_equal(compute_scores(summary.assign(selected=0), truth), [0, 0, 0, np.nan])


def test_only_a_study_of_sets_under_a_sparse_prior_computes_them():
    horseshoe, lasso = jaxsel.LMM(), jaxsel.LMM(prior="lasso")
    assert choose_estimator(horseshoe, {"auc": METRICS["auc"]}) == horseshoe.estimate
    assert choose_estimator(lasso, SET_METRICS) == lasso.estimate


def test_a_sweep_scores_the_fits_own_sets(cohort, fit):
    truth = pd.Series(0.0, marker_names(cohort)).mask(lambda x: x.index == "level_a", 2)
    generator = UserGeneratorAdapter(lambda rng: jaxsel.Dataset(cohort, truth, ROLES), {})
    replicate = Replicate(generator, np.array([0]), Backend.choose())
    estimate = choose_estimator(jaxsel.LMM(**PAPER_MODEL), SET_METRICS)
    summary = Executor(replicate.backend).run_fit(estimate(replicate, 0, False)).summary
    groups = summary.groupby("credible_set").groups.values()
    assert list(map(set, groups)) == list(map(set, fit.credible_sets()["markers"]))
    assert compute_scores(summary, truth)[1:3] == [1, 1]


@pytest.mark.parametrize("marker_level", ["visit", "subject"])
def test_blocks_have_the_stated_distribution(marker_level):
    simulator = BlockSimulator(2000, 2, 5, marker_level, block_size=3, rho=0.8, omega2=2)
    dataset = simulator.dataset(np.array([0]))
    markers, blocks = dataset.table[dataset.markers], np.arange(5) // 3
    expected = 0.8 * (blocks[:, None] == blocks) + 0.2 * np.eye(5)
    # Each tolerance is four standard errors of the largest variance.
    np.testing.assert_allclose(markers.cov(), expected, atol=0.13)
    assert sorted(dataset.truth.abs()) == [0, 0, 0.5, 0.5, 0.5]
    assert (markers.groupby(dataset.table["id"]).std() == 0).all(axis=None) == (
        marker_level == "subject"
    )
    residuals = (dataset.table["y"] - markers @ dataset.truth).to_numpy().reshape(-1, 2)
    np.testing.assert_allclose(np.cov(residuals.T), [[3, 2], [2, 3]], atol=0.38)
