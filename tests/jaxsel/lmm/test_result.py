from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import norm

import jaxsel
from tests.support.cohorts import ROLES, dense_covariance, design_matrix, marker_names

SAMPLES = Path(__file__).parents[2] / "samples"


def test_summary_is_in_the_users_names(cohort, fit):
    summary = fit.summary()
    assert list(summary.index) == ["Intercept", "t", "sex[male]", *marker_names(cohort)]
    assert list(summary) == [
        *("estimate", "std_error", "lower", "upper", "selected", "borderline"),
        *("ess", "r_hat", "ess_tail"),
    ]
    assert summary.loc["Intercept", "lower"] > 0 and not summary.loc["Intercept", "selected"]
    assert list(fit.variance_components().index) == ["omega2", "sigma2", "tau2"]
    assert list(fit.hyperparameters().index) == ["global_scale"]


def test_selection_at_any_level(fit):
    assert set(fit.select(0.999)) <= set(fit.selected) < set(fit.select(0.05))
    draws = fit.to_arviz()["posterior"]["coefficient"].sel(term="twin")
    interval = fit.summary(0.8).loc["twin", ["lower", "upper"]].astype(float)
    np.testing.assert_allclose(interval, np.quantile(draws, [0.1, 0.9]))


def test_arviz_reads_the_draws(fit):
    r_hat = az.rhat(fit.to_arviz())["coefficient"]
    np.testing.assert_allclose(r_hat, fit.summary()["r_hat"], atol=1e-3)
    assert "coefficient[hsa-miR-21-5p]" in az.summary(fit.to_arviz()).index


def test_a_saved_fit_round_trips(cohort, fit, tmp_path):
    fit.save(tmp_path / "new" / "fit.nc")
    loaded = jaxsel.load(tmp_path / "new")
    xr.testing.assert_identical(loaded.to_tree(), fit.to_tree())
    assert (loaded.schema, loaded.omissions) == (fit.schema, fit.omissions)
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    pd.testing.assert_frame_equal(loaded.predict(cohort), fit.predict(cohort))
    assert "posterior" in az.from_netcdf(tmp_path / "new" / "fit.nc")


def test_format_1_still_opens(cohort):
    fit = jaxsel.load(SAMPLES / "lmm-format-1.nc")
    expected = pd.read_csv(SAMPLES / "lmm-format-1.csv", index_col="term")
    np.testing.assert_allclose(fit.summary()[expected.columns], expected)
    assert list(fit.variance_components().index) == ["omega2", "sigma2", "tau2", "range"]
    assert np.corrcoef(fit.predict(cohort)["estimate"], cohort["y"])[0, 1] > 0.9


def test_format_2_still_opens():
    fit = jaxsel.load(SAMPLES / "lmm-format-2.nc")
    expected = pd.read_csv(SAMPLES / "lmm-format-2.csv", index_col="id")
    np.testing.assert_allclose(fit.rates(threshold=0), expected)
    assert len(fit.imputations()) == 2 and fit.screening["fitted"].sum() == 4
    assert "omega2_set" in fit.variance_components().index


def test_save_refuses_to_overwrite_and_load_names_the_cause(fit, tmp_path):
    path = tmp_path / "fit.nc"
    path.write_text("existing content")
    with pytest.raises(jaxsel.InputError, match="already exists"):
        fit.save(path)
    with pytest.raises(jaxsel.InputError, match="not a fit saved by jaxsel"):
        jaxsel.load(path)
    assert path.read_text() == "existing content"
    future = fit.to_tree()
    future.attrs["jaxsel_format"] = 99
    future.to_netcdf(path, engine="h5netcdf")
    with pytest.raises(jaxsel.InputError, match=r"version 99.*Upgrade"):
        jaxsel.load(path)


def test_interval_plot_marks_points_as_the_paper_does(fit):
    axes = fit.plot().axes[0]
    names = [label.get_text() for label in axes.get_yticklabels()]
    shades = dict(zip(names, axes.collections[-1].get_facecolors()[:, 0], strict=True))
    assert {name for name in names if shades[name] == 0} == set(fit.selected)
    assert {name for name in names if shades[name] < 1} == set(fit.select(0.5))


def test_trace_plot_has_one_line_per_chain(fit):
    figure = fit.plot_trace(["tau2", "twin"])
    assert [(axes.get_title(), len(axes.lines)) for axes in figure.axes] == [
        ("tau2", 4),
        ("twin", 4),
    ]
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(jaxsel.InputError, match="Did you mean 'twin'"):
        fit.plot(["twine"])


@pytest.mark.filterwarnings("ignore::jaxsel.ConvergenceWarning")
@pytest.mark.parametrize("process", ["integrated_brownian", "exponential"])
def test_predictions_match_the_dense_conditional_normal(cohort, process):
    prior = "ridge" if process == "exponential" else "horseshoe"
    fit = jaxsel.fit_lmm(cohort, **ROLES, trend="linear", process=process, prior=prior, draws=100)
    new = cohort.iloc[[40, 5, 0, 9]].assign(t=[3.5, 0.7, 2.0, 1.0], id=["p12", "p02", "p00", "new"])
    both, n = pd.concat([cohort, new]), len(cohort)
    ids, design = pd.factorize(both["id"])[0], design_matrix(both)
    means, sds = [], []
    for draw in fit.posterior.draws.reshape(-1, 400).T:
        coef, variances = np.split(draw[:-1], [design.shape[1]])
        joint = dense_covariance(process, ids, both["t"].to_numpy(), *variances)
        weights = np.linalg.solve(joint[:n, :n], joint[:n, n:]).T
        means.append(design[n:] @ coef + weights @ (cohort["y"] - design[:n] @ coef))
        sds.append(np.sqrt(np.diag(joint[n:, n:] - weights @ joint[:n, n:])))
    prediction = fit.predict(new.drop(columns="y"), level=0.9)
    assert list(prediction.index) == list(new.index)
    np.testing.assert_allclose(prediction["estimate"], np.mean(means, axis=0))
    for column, probability in {"lower": 0.05, "upper": 0.95}.items():
        cumulative_probabilities = norm.cdf(prediction[column].to_numpy(), means, sds).mean(axis=0)
        np.testing.assert_allclose(cumulative_probabilities, probability, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.drop(columns="twin"), "no column 'twin'"),
        (lambda d: d.assign(sex="other"), "'other'.*not in the fit"),
        (lambda d: d.assign(t=-1), "before 0, where the fitted process starts"),
        (lambda d: d.assign(twin=np.nan), "missing in 'twin'"),
    ],
)
def test_invalid_new_data_raises_input_error(cohort, fit, change, message):
    with pytest.raises(jaxsel.InputError, match=message):
        fit.predict(change(cohort))
