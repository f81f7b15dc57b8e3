import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Lasso

import jaxsel
from jaxsel.cli.outputs import write_results
from jaxsel.gee import pgs
from jaxsel.gee.clusters import read_repeated
from jaxsel.gee.folds import Folds
from jaxsel.gee.options import PGSOptions
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor
from jaxsel.screening.ranking import rank_markers
from tests.support.repeated import ROLES, fixed_columns, gappy_visits, mask_markers

SAMPLES = Path(__file__).parents[2] / "samples"
FOLD_OPTIONS = {"folds": 4, "repeats": 2}
GRID = {
    "sizes": [2, 8],
    "strengths": [0.5, 0.2, 0.05],
    "penalty": "lasso",
    "correlation": "independence",
}


@pytest.fixture(scope="module")
def visits():
    return gappy_visits(markers=30)


@pytest.fixture(scope="module")
def search(visits):
    return jaxsel.fit_pgs(visits, **ROLES, **FOLD_OPTIONS)


def test_true_markers_are_selected_and_reduce_cv_error(visits, search):
    summary = search.summary()
    assert {"m0", "m1"} <= set(search.selected)
    assert (summary.loc[["m0", "m1"], "frequency"] > 0.8).all()
    assert 0.8 < search.cv_error < 0.9 * search.baseline_error
    assert search.comparison().loc["covariates only", "p_value"] < 0.05
    assert search.working_correlation == pytest.approx(0.64, abs=0.25)


def test_the_grid_and_the_nested_error_match_plain_loops(visits, dtype):
    visits = mask_markers(visits)
    fit = jaxsel.fit_pgs(
        visits,
        **ROLES,
        **GRID,
        folds=3,
        repeats=1,
        screen_method="ols",
        cautious=False,
        dtype=dtype,
    )
    design = read_repeated(visits, "gaussian", **ROLES)
    (by_subject,) = Folds.from_design(design, PGSOptions(folds=3, repeats=1), 0).subject_folds
    folds = visits["id"].astype(str).map(dict(zip(design.subject_labels, by_subject, strict=True)))
    fixed, markers, response = (
        fixed_columns(visits),
        visits.filter(regex=r"^m\d").to_numpy(),
        visits["y"].to_numpy(),
    )

    def compute_losses(held_out_folds, fold):
        train, test = ~folds.isin(held_out_folds), folds == fold
        columns = np.column_stack([markers, response])
        columns = np.where(np.isnan(columns), np.nanmean(columns[train], axis=0), columns)
        columns = columns / columns[train].std(axis=0, ddof=1)
        columns -= fixed @ np.linalg.lstsq(fixed[train], columns[train])[0]
        ranking = np.argsort(-np.abs(np.corrcoef(columns[train].T)[-1, :-1]))
        errors = np.zeros((2, 3))
        for i, j in np.ndindex(2, 3):
            top, subjects_per_row = (
                columns[:, ranking[: GRID["sizes"][i]]],
                visits["id"][train].nunique() / train.sum(),
            )
            model = Lasso(GRID["strengths"][j] * subjects_per_row, fit_intercept=False, tol=1e-10)
            residual = columns[test, -1] - model.fit(top[train], columns[train, -1]).predict(
                top[test]
            )
            errors[i, j] = residual @ residual * response[train].var(ddof=1)
        return errors

    outer = [compute_losses([fold], fold) for fold in range(3)]
    np.testing.assert_allclose(fit.grid(), np.sqrt(sum(outer) / len(visits)), rtol=1e-3)
    inner = [sum(compute_losses([f, g], g) for g in range(3) if g != f) for f in range(3)]
    nested = sum(errors.flat[tuning.argmin()] for errors, tuning in zip(outer, inner, strict=True))
    assert fit.cv_error == pytest.approx(np.sqrt(nested / len(visits)), rel=1e-3)
    # The comparison is not limited to the grid's largest size.
    assert fit.comparison()["error"].is_unique


def test_each_fold_is_ranked_as_a_screen_of_its_rows_would(visits):
    design = read_repeated(visits, "gaussian", **ROLES)
    options = PGSOptions(**FOLD_OPTIONS)
    data, folds = pgs._build_grid_data(design, options), Folds.from_design(design, options, 0)
    splits = Executor(Backend.choose()).run_fit(
        pgs._create_splits(design, data, folds, options, 30)
    )
    training = visits.iloc[design.rows[splits.training_mask[7]]]
    screened = jaxsel.screen(training, **ROLES, method="lmm").summary()
    assert list(splits.ranking[7]) == list(np.argsort(-screened["statistic"].abs()))


def test_single_subject_markers_do_not_rank_first_under_gee(visits):
    rare = {f"m{index}": (visits["id"] == index) * visits[f"m{index}"] for index in range(3, 30)}
    design = read_repeated(visits.assign(**rare), "gaussian", **ROLES)
    coroutine = rank_markers(design, design.markers.T, np.ones((1, len(visits)), bool), "gee", 2)
    assert set(Executor(Backend.choose()).run_fit(coroutine)[0]) == {0, 1}


def test_a_response_that_is_constant_in_a_fold_is_refused(visits):
    with pytest.raises(jaxsel.InputError, match="constant but for a few subjects"):
        jaxsel.fit_pgs(visits.eval("y = (id == 3) * dose"), **ROLES)


@pytest.mark.validation
def test_screen_once_underestimates_cv_error_on_null_data():
    ratios, optimistic_ratios, selections = [], [], []
    for seed in range(6):
        table = gappy_visits(seed, markers=302).drop(columns=["m0", "m1"])
        fit, once = (
            jaxsel.fit_pgs(table, **ROLES, **FOLD_OPTIONS, screen_once=x) for x in (False, True)
        )
        ratios.append(fit.cv_error / fit.baseline_error)
        optimistic_ratios.append(once.cv_error / once.baseline_error)
        selections.append(len(fit.selected))
    assert np.mean(ratios) > 1 - 2 * np.std(ratios) / 6**0.5 - 1e-9
    assert np.median(selections) == 0
    assert np.mean(optimistic_ratios) < 0.99


def test_fit_is_invariant_to_labels_row_order_and_units(visits, search):
    changed = visits.sample(frac=1, random_state=0).assign(
        id=lambda x: 500 - x["id"], y=lambda x: 100 * x["y"]
    )
    fit = jaxsel.fit_pgs(changed, **ROLES, **FOLD_OPTIONS)
    assert fit.cv_error == pytest.approx(100 * search.cv_error, rel=1e-4)
    np.testing.assert_allclose(
        fit.summary()["estimate"], 100 * search.summary()["estimate"], rtol=1e-4
    )


def test_a_default_grid_grows_when_its_edge_is_best(visits, monkeypatch):
    monkeypatch.setattr(pgs, "MAX_DEFAULT_SIZE", 1)
    monkeypatch.setattr(pgs, "MIN_STRENGTH_RATIO", 0.6)
    fit = jaxsel.fit_pgs(visits, **ROLES, **FOLD_OPTIONS, nested=False)
    assert fit.size > 1 and fit.strength < 0.6 * fit.grid().columns[0]
    assert np.isnan(fit.cv_error)


@pytest.mark.parametrize("kind", ["screen", "pgee", "pgs"])
def test_reports_and_saved_fits(visits, search, tmp_path, kind):
    fit = jaxsel.screen(visits, **ROLES) if kind == "screen" else search
    if kind == "pgee":
        fit = jaxsel.PGEEFit(*(getattr(fit, x.name) for x in dataclasses.fields(jaxsel.PGEEFit)))
    write_results(fit, tmp_path, overwrite=False)
    loaded = jaxsel.load(tmp_path)
    assert repr(loaded) == repr(fit)
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    assert loaded.predict(visits).equals(fit.predict(visits))

    released = jaxsel.load(SAMPLES / f"{kind}-format-1.nc")
    expected = pd.read_csv(SAMPLES / f"{kind}-format-1.csv", index_col="term")
    pd.testing.assert_frame_equal(released.summary()[expected.columns], expected)
    assert released.notes()
