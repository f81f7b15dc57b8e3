"""Binary outcomes and counts, offsets and missing markers in penalized GEE and PGS."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import jaxsel
from jaxsel.gee.clusters import read_repeated
from jaxsel.gee.folds import Folds
from jaxsel.gee.options import PGSOptions
from jaxsel.gee.simulate import RepeatedSimulator
from tests.support.repeated import ROLES, fixed_columns, gappy_visits, mask_markers

SAMPLE = Path(__file__).parents[2] / "samples" / "pgee-format-5-counts.nc"
COUNTS = ROLES | {"family": "negative_binomial", "offset": "log(days)"}


@pytest.fixture(scope="module")
def counts():
    """The marker m2 is constant within subject."""
    table, rng = gappy_visits(), np.random.default_rng(0)
    days = rng.uniform(10, 60, len(table))
    effects = (table[["m0", "m2"]] - 3) / table[["m0", "m2"]].std() @ [0.5, -0.8]
    rates = np.exp(effects - 2 + 0.3 * rng.normal(size=40)[table["id"]])
    table = table.assign(days=days, y=rng.poisson(days * rates * rng.gamma(5, 1 / 5, len(table))))
    return table.assign(m2=table["m2"].mask(table["id"].duplicated()), m0=mask_markers(table)["m0"])


@pytest.fixture(scope="module")
def tuned_fit(counts):
    return jaxsel.fit_pgee(counts, **COUNTS)


def build_imputed_columns(counts):
    table = counts.assign(m0=counts["m0"].fillna(counts["m0"].mean()), m2=counts["m2"].ffill())
    return np.column_stack([fixed_columns(table), table.filter(regex=r"^m\d")])


def test_negative_binomial_fit_meets_the_dense_equations(counts):
    table, columns = counts, build_imputed_columns(counts)
    fit = jaxsel.fit_pgee(counts, **COUNTS, strength=0)
    mean = table["days"].to_numpy() * np.exp(columns @ fit.summary()["estimate"])
    np.testing.assert_allclose(fit.predict(counts)["estimate"], mean)

    deviations = np.sqrt(mean + fit.settings["dispersion"] * mean**2)
    residuals = (table["y"].to_numpy() - mean) / deviations
    assert residuals @ residuals == pytest.approx(len(table) - columns.shape[1])
    members = np.eye(40)[table["id"]]
    matrix = members @ members.T * fit.working_correlation ** (1 - np.eye(len(table)))
    derivatives = columns * (mean / deviations)[:, None]
    whitened = np.linalg.solve(matrix, derivatives)
    bread = np.linalg.inv(whitened.T @ derivatives)
    influence = members.T @ (whitened * residuals[:, None]) @ bread
    np.testing.assert_allclose(influence.sum(axis=0), 0, atol=1e-6)
    np.testing.assert_allclose(fit.summary()["std_error"], np.linalg.norm(influence, axis=0))


def test_the_tuned_fit_selects_the_effects_whatever_the_labels_and_units(counts, tuned_fit):
    assert tuned_fit.selected == ["m0", "m2"] and tuned_fit.converged
    changed = counts.sample(frac=1, random_state=0).eval("id = 500 - id").eval("m0 = 7 * m0 + 1")
    fit = jaxsel.fit_pgee(changed.eval("days = days / 365"), **COUNTS)
    assert fit.strength == pytest.approx(tuned_fit.strength, rel=1e-6)
    np.testing.assert_allclose(
        fit.predict(changed.eval("days = days / 365")).sort_index(), tuned_fit.predict(counts), 1e-5
    )


def test_markers_of_one_kind_give_the_fit_at_the_chosen_strength(counts):
    options = COUNTS | {"markers": ["m0", "m1", "m3", "m4"]}
    tuned = jaxsel.fit_pgee(counts, **options)
    given = jaxsel.fit_pgee(counts, **options, strength=tuned.strength)
    pd.testing.assert_frame_equal(tuned.summary(), given.summary())
    assert tuned.selected == ["m0"]
    with pytest.raises(jaxsel.InputError, match="its strength was given"):
        given.grid()


def test_separation_gives_the_estimate_of_a_weak_prior(counts):
    table = counts.assign(y=counts["y"] * (counts["sex"] == "f"))
    with pytest.warns(
        jaxsel.ConvergenceWarning, match=r"'sex\[m\]' are infinite without the prior"
    ):
        fit = jaxsel.fit_pgee(table, **COUNTS, strength=1e3)
    assert -12 < fit.summary().loc["sex[m]", "estimate"] < -4
    assert fit.settings["violation"] <= 1e-8 and "normal prior" in repr(fit)


def test_ratios_are_reported_and_saved(counts, tuned_fit, tmp_path):
    ratios, summary = tuned_fit.ratios(), tuned_fit.summary()
    assert list(ratios.index) == ["month", "sex[m]", "dose", "m0", "m2"]
    np.testing.assert_allclose(np.log(ratios["rate_ratio"]), summary["estimate"][ratios.index])
    tuned_fit.write_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Rate ratios", "log(days)", "10-fold cross-validation"))
    tuned_fit.save(tmp_path / "fit.nc")
    loaded = jaxsel.load(tmp_path / "fit.nc")
    assert repr(loaded) == repr(tuned_fit) and loaded.grid().equals(tuned_fit.grid())
    assert loaded.predict(counts).equals(tuned_fit.predict(counts))


def test_a_released_fit_keeps_its_offset_and_imputation(counts):
    fit = jaxsel.load(SAMPLE)
    estimate = fit.summary()["estimate"]
    assert estimate[fit.selected].tolist() == pytest.approx([0.05687, -0.03967], rel=1e-3)
    assert fit.grid().index[-1] < fit.strength < fit.grid().index[0]
    expected = counts["days"] * np.exp(build_imputed_columns(counts) @ estimate)
    np.testing.assert_allclose(fit.predict(counts)["estimate"], expected)


def test_a_gaussian_offset_is_subtracted_and_predicted():
    table = gappy_visits()
    fit = jaxsel.fit_pgee(
        table.eval("base = 3 * m5").eval("y = y + base"), **ROLES, offset="base", strength=0.1
    )
    expected = jaxsel.fit_pgee(table, **ROLES, strength=0.1).predict(table)["estimate"]
    np.testing.assert_allclose(fit.predict(table.assign(base=2))["estimate"], expected + 2)
    with pytest.raises(jaxsel.InputError, match="no odds or rate ratios"):
        fit.ratios()


@pytest.mark.parametrize("function", [jaxsel.fit_pgee, jaxsel.fit_pgs])
@pytest.mark.parametrize(
    ("response", "family", "message"),
    [
        (np.arange(128) % 2, None, "family='binomial'"),
        (np.arange(128) / 2, "negative_binomial", "fractional"),
        (np.arange(128) - 1, "poisson", "negative"),
        (0, "binomial", "exactly two classes"),
        (0, "gamma", "family"),
    ],
)
def test_a_response_must_suit_its_family(function, response, family, message):
    with pytest.raises(jaxsel.InputError, match=message):
        function(gappy_visits().assign(y=response), **ROLES, family=family)


def test_an_explicit_gaussian_family_is_obeyed():
    table = gappy_visits().eval("y = 1 * (y > 10)")
    fit = jaxsel.fit_pgee(table, **ROLES, family="gaussian", strength=0.3)
    assert fit.predict(table.assign(m0=1e3))["estimate"].min() > 1


@pytest.mark.parametrize("family", ["binomial", "poisson", "negative_binomial"])
def test_simulated_responses_have_the_stated_means_and_variances(family):
    parameters = {"n_subjects": 20_000, "n_markers": 1, "n_effects": 1, "effects": [0.5]}
    table = jaxsel.simulate_repeated(**parameters, family=family, intercept=-0.5, dispersion=0.7)
    mean = (expit if family == "binomial" else np.exp)(0.5 * table["marker1"] - 0.5)
    excess = {"binomial": -1, "poisson": 0, "negative_binomial": 0.7}[family]
    residuals = (table["y"] - mean) / np.sqrt(mean + excess * mean**2)
    for moments in (residuals, residuals * table["marker1"], residuals**2 - 1):
        by_subject = moments.groupby(table["id"]).mean()
        assert abs(by_subject.mean()) < 4 * by_subject.sem()
    assert np.corrcoef(residuals[::2], residuals[1::2])[0, 1] > 0.25
    assert RepeatedSimulator(family=family).simulate_design(np.zeros(2, int), "none") is None


@pytest.mark.validation
def test_the_binomial_grid_is_close_to_exact_fits():
    parameters = {"n_subjects": 150, "n_markers": 12, "n_effects": 3, "effects": [1, -0.6, 0.3]}
    table = mask_markers(jaxsel.simulate_repeated(**parameters, family="binomial", intercept=-1))
    table["status"] = np.where(table.pop("y"), "ill", "well")
    roles = {"response": "status", "subject": "id", "markers": "marker*", "case": "ill"}
    folds = {"folds": 4, "repeats": 1, "nested": False}
    grid = {"sizes": [12], "strengths": [9, 0.2, 0.1, 0.05, 0.02], "penalty": "lasso"}
    fit = jaxsel.fit_pgs(
        table, **roles, **folds, **grid, family="binomial", correlation="independence"
    )
    design = read_repeated(table, "binomial", "none", **roles)
    (by_subject,) = Folds.from_design(design, PGSOptions(**folds), 0).subject_folds
    deviances = np.zeros(5)
    for fold, index in np.ndindex(4, 5):
        train = by_subject[design.subjects] != fold
        markers = pd.DataFrame(design.markers)
        markers = (markers - markers[train].mean()).fillna(0)
        markers = (markers / markers[train].std()).to_numpy()
        model = LogisticRegression(
            C=2 / train.sum() / grid["strengths"][index],
            l1_ratio=1,
            solver="saga",
            tol=1e-8,
            max_iter=10_000,
        )
        predictor = model.fit(markers[train], design.response[train]).decision_function(markers)
        if not index:
            predictor[:] = np.log(
                design.response[train].mean() / (1 - design.response[train].mean())
            )
        deviances[index] += 2 * np.sum(
            (np.logaddexp(0, predictor) - design.response * predictor)[~train]
        )
    expected = np.sqrt(deviances / len(table))
    assert fit.baseline_error == pytest.approx(expected[0], rel=1e-6)
    # One scoring step's error grows with the distance from the pilot fit, which is not shrunk.
    relative_errors = np.abs(fit.grid().iloc[0] / expected - 1)
    assert (relative_errors < [1e-6, 0.03, 0.01, 0.001, 0.001]).all()
    assert {"marker1", "marker5"} <= set(fit.selected) and fit.converged
    assert fit.ratios().loc["marker1", "odds_ratio"] > 1.5


@pytest.mark.validation
def test_pgs_finds_effects_on_counts_with_an_offset(counts):
    fit = jaxsel.fit_pgs(counts, **COUNTS, folds=4, repeats=2)
    assert {"m0", "m2"} <= set(fit.selected) and fit.converged
    assert fit.cv_error < 0.75 * fit.baseline_error
    assert fit.predict(counts)["estimate"].sum() == pytest.approx(counts["y"].sum(), rel=0.2)
    assert "score test" in fit.describe_method() and len(fit.tables()) == 2
