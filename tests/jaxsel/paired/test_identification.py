"""Separation, aliased markers, the bound on the model size, and the end of the lasso's path."""

import numpy as np
import pytest

import jaxsel
from jaxsel.paired import lasso as lasso_module
from jaxsel.results.identification import describe_separation
from tests.support.pairs import ROLES

pytestmark = pytest.mark.filterwarnings("ignore::jaxsel.errors.ShrinkageWarning")
LASSO_ROLES = {name: value for name, value in ROLES.items() if name != "max_size"}


def test_one_covariate_separates_exactly_when_the_classes_do_not_overlap():
    rng, separated_count = np.random.default_rng(0), 0
    for _ in range(60):
        is_case = np.arange(8) < 4
        values = rng.integers(0, 4, 8) + rng.integers(-3, 4) * is_case
        cases, controls = values[is_case], values[~is_case]
        expected = cases.min() >= controls.max() or cases.max() <= controls.min()
        column = 1e6 + 10.0 ** rng.integers(-3, 4) * values[:, None]
        assert bool(describe_separation(["x"], column, is_case)) == expected
        separated_count += expected
    assert 10 < separated_count < 50


def test_only_the_separating_covariates_are_named():
    rng = np.random.default_rng(0)
    covariates, is_case = rng.normal(size=(300, 3)), rng.random(300) < 0.5
    assert describe_separation(["a", "b", "c"], covariates, is_case) is None
    covariates[:, 1] = is_case & (np.arange(300) < 5)
    assert "(s) 'b' separate" in describe_separation(["a", "b", "c"], covariates, is_case)
    covariates = rng.normal(size=(300, 2))
    assert "(s) 'a', 'b' separate" in describe_separation(
        ["a", "b"], covariates, covariates.sum(axis=1) > 0
    )


def test_a_level_with_only_cases_is_reported(study):
    table = study.assign(sex=study["sex"].where(study["y"] == "case", "f"))
    with pytest.warns(jaxsel.ConvergenceWarning, match="'sex.*separate cases from controls"):
        assert not jaxsel.fit_paired(table, **ROLES, draws=200).converged
    with pytest.raises(jaxsel.InputError, match=r"'sex.*separate cases from controls"):
        jaxsel.fit_sparse_group_lasso(table, **LASSO_ROLES)


def test_a_marker_that_copies_a_covariate_is_reported(study):
    table = study.assign(v3=2.0 * (study["sex"] == "m") + 1)
    with pytest.warns(jaxsel.ConvergenceWarning, match=r"Marker\(s\) 'v3' are linear functions"):
        jaxsel.fit_paired(table, **ROLES, draws=200)


def test_a_model_size_at_its_bound_is_not_converged(study):
    primaries = study[["u1", "u2", "u3", "u4"]].assign(u2=study["v1"])
    scores = (primaries - primaries.mean()) / primaries.std()
    table = study.assign(**primaries, v1=study["u2"], y=1 * (scores.sum(axis=1) > 0))
    with pytest.warns(jaxsel.ConvergenceWarning, match="its bound max_size=3"):
        fit = jaxsel.fit_paired(table, **ROLES, draws=200)
    assert fit.mass_at_max_size > 0.5 and not fit.converged


def test_the_lasso_path_is_extended_past_a_choice_at_its_end(study, lasso, monkeypatch):
    monkeypatch.setattr(lasso_module, "MIN_STRENGTH_RATIOS", (0.9,))
    with pytest.warns(jaxsel.ConvergenceWarning, match="smallest strength"):
        truncated = jaxsel.fit_sparse_group_lasso(study, **LASSO_ROLES, folds=4)
    assert truncated.settings["is_at_grid_end"] and not lasso.settings["is_at_grid_end"]
    monkeypatch.setattr(lasso_module, "MIN_STRENGTH_RATIOS", (0.9, 0.02, 0.005, 0.001))
    extended = jaxsel.fit_sparse_group_lasso(study, **LASSO_ROLES, folds=4)
    np.testing.assert_array_equal(extended.coef, lasso.coef)
