from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import brier_score_loss, roc_auc_score

import jaxsel
from jaxsel.cli.outputs import write_results
from jaxsel.paired.inclusion import select_by_probability
from jaxsel.paired.validation import CrossValidation
from jaxsel.runtime import checkpoint
from jaxsel.runtime.progress import ProgressCallback
from tests.support.pairs import ROLES

pytestmark = pytest.mark.filterwarnings("ignore::jaxsel.errors.ShrinkageWarning")
SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture(scope="module")
def dense(paired):
    coefficients = paired.to_arviz(min_inclusion=0).posterior["coefficient"]
    return coefficients.to_dataframe()["coefficient"].unstack("term")[paired.summary().index]


def test_summaries_match_the_dense_draws(study, paired, dense):
    summary = paired.summary(0.9)
    expected = [dense.mean(), dense.std(), dense.quantile(0.05), dense.quantile(0.95)]
    np.testing.assert_allclose(summary.iloc[:, :4].T, expected, atol=1e-12)
    for letter in "uv":
        sizes = (dense * study.filter(regex=f"^{letter}").std()).dropna(axis=1).abs()
        fractions = sizes.div(sizes.sum(axis=1) * (sizes > 0).sum(axis=1), axis=0).fillna(0)
        np.testing.assert_allclose(summary.loc[sizes.columns, "combined_summary"], fractions.mean())
    both = (dense.filter(regex="^v") != 0).sum(axis=1)
    np.testing.assert_allclose(paired.sizes()["both"], np.bincount(both, minlength=4) / len(both))


def test_predictions_average_over_models(study, paired, dense):
    design = study.assign(Intercept=1, **{"sex[m]": study["sex"] == "m"})[dense.columns]
    probabilities = expit(design.astype(float) @ dense.T)
    expected = [
        probabilities.mean(axis=1),
        *probabilities.quantile([0.025, 0.975], axis=1).to_numpy(),
    ]
    np.testing.assert_allclose(paired.predict(study.drop(columns="y")).T, expected)


def test_correlated_clusters_form_a_group(paired, dense):
    (group,) = paired.groups().itertuples()
    assert sorted(group.clusters.split(", ")) == ["u1", "u2"]
    assert group.any == (dense[["u1", "u2"]] != 0).any(axis=1).mean()
    assert group.any > paired.inclusion()["any"][["u1", "u2"]].max() + 0.1


def test_selection_at_a_false_discovery_rate():
    probabilities = np.array([0.7, 0.99, 0.4, 0.92, 1, 1, 1, 1])
    assert list(select_by_probability(probabilities, None)) == [1, 1, 0, 1, 1, 1, 1, 1]
    assert list(select_by_probability(probabilities, 0.05)) == [0, 1, 0, 1, 1, 1, 1, 1]
    assert list(select_by_probability(probabilities, 0.5)) == list(
        select_by_probability(probabilities, None)
    )


def test_a_fold_is_predicted_by_a_fit_to_the_other_rows(study, paired):
    table = paired.cross_validation.predictions()
    assert np.ptp(pd.crosstab(table["fold"], table["case"]).to_numpy(), axis=0).max() <= 1
    assert (table["case"] == (study["y"] == "case")).all()
    held_out_mask = table["fold"] == 1
    refit = jaxsel.fit_paired(study[~held_out_mask], **ROLES, draws=3000)
    np.testing.assert_allclose(
        refit.predict(study[held_out_mask])["estimate"], table["estimate"][held_out_mask], atol=0.02
    )
    np.testing.assert_allclose(refit.inclusion()["any"], paired.fold_inclusion[1], atol=0.04)
    ranks = paired.rank_stability(2)
    assert list(ranks["rank"]) == [1, 2]
    assert ranks["fold_mean"].iloc[0] == pytest.approx(
        paired.fold_inclusion.mean(0)[int(ranks.index[0][1]) - 1]
    )


def test_metrics_match_scikit_learn_and_the_bootstrap(paired):
    cases, probabilities = paired.pairs.cases, paired.cross_validation.probabilities.round(1)
    metrics = CrossValidation(paired.pairs, paired.cross_validation.folds, probabilities).metrics()
    expected = [
        ((probabilities > 0.5) != cases).mean(),
        brier_score_loss(cases, probabilities),
        roc_auc_score(cases, probabilities),
    ]
    np.testing.assert_allclose(metrics["estimate"], expected)
    resamples = np.random.default_rng(0).integers(60, size=(400, 60))
    bounds = np.quantile(
        [roc_auc_score(cases[i], probabilities[i]) for i in resamples], [0.025, 0.975]
    )
    np.testing.assert_allclose(metrics.loc["auc", ["lower", "upper"]], bounds, atol=0.04)


@pytest.mark.parametrize("kind", ["paired", "lasso"])
def test_a_report_is_written_and_the_fit_round_trips(request, study, tmp_path, kind):
    fit = request.getfixturevalue(kind)
    write_results(fit, tmp_path, overwrite=False)
    assert "Cases have y = &#39;case&#39;" in (tmp_path / "report.html").read_text()
    loaded = jaxsel.load(tmp_path)
    assert repr(loaded) == repr(fit)
    assert loaded.predict(study).equals(fit.predict(study))
    for name, table in fit.tables().items():
        pd.testing.assert_frame_equal(loaded.tables()[name], table)
    assert loaded.cross_validation.predictions().equals(fit.cross_validation.predictions())


def test_a_checkpoint_restores_the_averages(study, paired, tmp_path, monkeypatch):
    options, iterations = ROLES | {"draws": 3000, "checkpoint": tmp_path / "chains"}, []

    def interrupt_once(self, run, planned):
        iterations.append(run.iteration)
        if np.count_nonzero(run.batches.lengths) == 3 and len(iterations) == len(set(iterations)):
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(ProgressCallback, "on_chunk", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        jaxsel.fit_paired(study, **options)
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 30)
    resumed = jaxsel.fit_paired(study, **options)
    assert iterations == sorted(set(iterations))
    assert resumed.inclusion().equals(paired.inclusion())


@pytest.mark.parametrize("kind", ["paired", "sparse-group-lasso"])
def test_format_1_still_opens(kind):
    fit = jaxsel.load(SAMPLES / f"{kind}-format-1.nc")
    expected = pd.read_csv(SAMPLES / f"{kind}-format-1.csv", index_col="term")
    pd.testing.assert_frame_equal(fit.summary()[expected.columns], expected)
    assert fit.cross_validation.metrics().shape == (3, 3)


@pytest.mark.validation
def test_a_batched_sweep_equals_single_replicates(tmp_path):
    study = jaxsel.Study(
        generator="pairs",
        parameters={"n_subjects": 80, "n_pairs": 4, "effects": [[2, 1.5, 1.5], [4, 1.5, 0]]},
        methods={"paired": jaxsel.Paired(draws=2000, secondary_prior=(1, 1))},
        metrics=["true_pair_rate", "missed_secondaries", "mean_squared_error"],
        replicates=2,
        keep_draws=True,
    )
    rows = jaxsel.sweep(study, out=tmp_path, batch_size=2).replicates()
    assert list(rows["true_pair_rate"]) == [1, 1]
    assert list(rows["missed_secondaries"]) == [0, 0]
    assert list(rows["selected"][1]) == jaxsel.rebuild(study, replicate=1).selected
