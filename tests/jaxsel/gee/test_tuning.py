"""Choosing the strength of penalized GEE by cross-validation."""

import numpy as np
import pytest
from scipy.special import ndtr
from sklearn.linear_model import Lasso

import jaxsel
from jaxsel.gee.clusters import read_repeated
from jaxsel.gee.folds import assign_subject_folds, rank_subjects
from jaxsel.gee.scaled_design import compute_marker_scales
from jaxsel.gee.tuning import TuningPath, choose_position
from tests.support.discrete_outcomes import ROLES as OUTCOME_ROLES, read_outcome
from tests.support.planted_markers import add_markers, plant_effects
from tests.support.repeated import ROLES, fixed_columns, gappy_visits, mask_markers

LASSO = {"penalty": "lasso", "correlation": "independence", "folds": 3, "cautious": False}


@pytest.fixture(scope="module")
def visits():
    return mask_markers(gappy_visits(markers=30))


@pytest.fixture(scope="module")
def lasso_fit(visits):
    return jaxsel.fit_pgee(visits, **ROLES, **LASSO)


def fit_plain_lasso(table, train, strength):
    """Impute, scale and fit on the rows ``train``; return adjusted markers and residuals."""
    columns, fixed = table.filter(regex=r"^m\d|^y"), fixed_columns(table)
    columns = columns.fillna(columns[train].mean()).to_numpy()
    columns = columns / columns[train].std(axis=0, ddof=1)
    columns -= fixed @ np.linalg.lstsq(fixed[train], columns[train])[0]
    alpha = strength * table["id"][train].nunique() / train.sum()
    model = Lasso(alpha, fit_intercept=False, tol=1e-10).fit(
        columns[train, :-1], columns[train, -1]
    )
    return columns[:, :-1], columns[:, -1] - model.predict(columns[:, :-1])


def test_errors_match_plain_loops_that_impute_within_folds(visits, lasso_fit):
    design = read_repeated(visits, "gaussian", **ROLES)
    (by_subject,) = assign_subject_folds(rank_subjects(design), 3, 1, seed=0)
    folds = visits["id"].astype(str).map(dict(zip(design.subject_labels, by_subject, strict=True)))
    grid = lasso_fit.grid()["error"].iloc[:16:3]
    squares = np.zeros(len(grid))
    for index, fold in np.ndindex(len(grid), 3):
        train = (folds != fold).to_numpy()
        _, residuals = fit_plain_lasso(visits, train, grid.index[index] if index else 1e3)
        squares[index] += np.sum(residuals[~train] ** 2) * visits["y"][train].var()
    np.testing.assert_allclose(grid, np.sqrt(squares / len(visits)), rtol=3e-4)
    assert lasso_fit.strength == pytest.approx(lasso_fit.grid()["error"].idxmin())


def test_false_selections_match_the_normal_approximation(visits, lasso_fit):
    strength, count = (
        lasso_fit.grid().query("false_selections > 3")["false_selections"].reset_index().iloc[0]
    )
    markers, residuals = fit_plain_lasso(visits, np.ones(len(visits), bool), strength)
    scores = np.eye(40)[visits["id"]].T @ (markers * residuals[:, None])
    expected = 2 * ndtr(-40 * strength / np.linalg.norm(scores, axis=0)).sum()
    # The Monte Carlo error of 256 flips is 4%, and the covariates' degrees of freedom add 20%.
    assert 0.9 * expected < count < 1.35 * expected


@pytest.mark.parametrize(
    ("losses", "cautious", "expected"),
    [
        ([10, 9, 8, 7], True, 1.375),
        ([10, 9, 8, 7], False, 3),
        ([10, 11, 11, 7], True, 0),
        ([10, 9, 5, 2], True, 2.375),
    ],
)
def test_the_choice_keeps_the_bound_unless_it_doubles_the_deviance(losses, cautious, expected):
    path = TuningPath(0.5 ** np.arange(4), np.array(losses, float), np.array([0, 0.05, 0.5, 5]))
    assert choose_position(path, cautious)[0] == expected


@pytest.mark.parametrize(("correlation", "expected"), [("exchangeable", 2), ("independence", 0.63)])
def test_only_markers_of_another_kind_are_rescaled(correlation, expected):
    table = jaxsel.simulate_repeated(n_subjects=400, n_visits=4, n_markers=30, n_effects=0, rho=0)
    table["marker1"] = table.groupby("id")["marker1"].transform("first")
    table["y"] = table["marker1"] + table.pop("marker30")
    design = read_repeated(table, "gaussian", "none", response="y", subject="id", markers="m*")
    scales = compute_marker_scales(design, design.response - design.response.mean(), correlation)
    # At a correlation of 0.5 the eigenvalues are 0.5 within subjects, and 2.5 between them.
    assert scales[0] == pytest.approx(expected, rel=0.1) and (scales[1:] == 1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.query("id < 5"), "5 subjects are too few"),
        (lambda x: x.eval("y = (id == 3) * dose"), "constant but for a few subjects"),
    ],
)
def test_data_that_cannot_be_cross_validated_are_refused(visits, change, message):
    with pytest.raises(jaxsel.InputError, match=f"{message}.*give a `strength`"):
        jaxsel.fit_pgee(change(visits), **ROLES)


@pytest.mark.validation
@pytest.mark.parametrize(
    ("name", "family", "effects", "replicate_count"),
    [
        ("seizure", "negative_binomial", [0.8, 0.4], 20),
        ("respiratory", "binomial", [2.0, 0.8], 20),
        ("ohio", "binomial", [1.2, 0.5], 8),
    ],
)
def test_real_outcomes_give_few_false_selections_and_keep_planted_effects(
    name, family, effects, replicate_count
):
    outcome, covariates = read_outcome(name)
    options = OUTCOME_ROLES | {"covariates": covariates, "markers": "m*", "family": family}
    null_counts, false_counts, true_counts = [], [], []
    for seed in range(replicate_count):
        rng = np.random.default_rng(seed)
        table = add_markers(outcome, rng)
        null_counts.append(len(jaxsel.fit_pgee(table, **options).selected))
        if seed % 2:
            planted = plant_effects(table, rng, family, effects)
            selected = set(jaxsel.fit_pgee(planted, **options).selected)
            false_counts.append(len(selected - {"m0", "m1"}))
            true_counts.append(len(selected & {"m0", "m1"}))
    print(f"{name}: null {null_counts}; planted: false {false_counts}, true {true_counts}")
    counts = null_counts + false_counts
    assert np.mean(counts) <= 0.25 + 2 * np.std(counts) / len(counts) ** 0.5
    assert np.mean(true_counts) >= 1.5
