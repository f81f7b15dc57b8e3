"""Missing markers, against fits to tables that the tests complete themselves."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxsel
from tests.support.pairs import ROLES

SAMPLES = Path(__file__).parents[2] / "samples"
LASSO_ROLES = {name: value for name, value in ROLES.items() if name != "max_size"}

pytestmark = pytest.mark.filterwarnings("ignore::jaxsel.errors.ShrinkageWarning")


@pytest.fixture(scope="module")
def incomplete(study):
    markers = study.filter(regex="^[uv]")
    return study.assign(**markers.mask(np.random.default_rng(0).random(markers.shape) < 0.2))


def fill_from_rows(table, training_mask):
    return table.fillna(table[training_mask].mean(numeric_only=True))


def test_a_lasso_fold_is_imputed_from_its_training_rows(incomplete):
    options = LASSO_ROLES | {"folds": 4, "strength": 0.02}
    fit = jaxsel.fit_sparse_group_lasso(incomplete, **options)
    predictions = fit.cross_validation.predictions()
    is_training = predictions["fold"] != 1
    completed = fill_from_rows(incomplete, is_training)
    refit = jaxsel.fit_sparse_group_lasso(completed[is_training], **options)
    expected = refit.predict(completed[~is_training])["estimate"]
    np.testing.assert_allclose(predictions["estimate"][~is_training], expected, atol=1e-3)
    completed = fill_from_rows(incomplete, np.ones(60, bool))
    pd.testing.assert_frame_equal(fit.predict(incomplete[:9]), fit.predict(completed[:9]))


@pytest.mark.validation
def test_a_bayesian_fold_ignores_the_held_out_markers(incomplete, monkeypatch, tmp_path):
    def fit_folds(table):
        return jaxsel.fit_paired(table, **ROLES, draws=3000, folds=3)

    fit = fit_folds(incomplete)
    predictions = fit.cross_validation.predictions()
    is_training = predictions["fold"] != 1
    # A held-out outlier would move every imputed value, if it entered the mean.
    outlier = predictions.index[~is_training & incomplete["u1"].notna()][0]
    changed = incomplete.copy()
    changed.loc[outlier, "u1"] = 1000
    monkeypatch.setattr(
        "jaxsel.paired.fit.assign_stratified_folds",
        lambda schema, pairs, *_, **__: predictions["fold"][pairs.index].to_numpy(),
    )
    monkeypatch.setattr(jaxsel.PairedFit, "warn_if_unconverged", lambda fit: None)
    others = predictions.index[~is_training].drop(outlier)
    actual = fit_folds(changed).cross_validation.predictions()["estimate"][others]
    np.testing.assert_allclose(actual, predictions["estimate"][others], atol=0.02)

    fit.save(tmp_path / "fit.nc")
    loaded, completed = jaxsel.load(tmp_path), fill_from_rows(incomplete, np.ones(60, bool))
    pd.testing.assert_frame_equal(loaded.predict(incomplete[:9]), fit.predict(completed[:9]))
    assert loaded.pairs.is_imputed.sum() == incomplete.isna().sum().sum()
    assert "Imputed" in repr(loaded) and "marker's mean" in loaded.describe_method()


def test_format_5_keeps_the_means_of_the_logarithms():
    fit = jaxsel.load(SAMPLES / "sparse-group-lasso-format-5.nc")
    table = pd.read_csv(SAMPLES / "sparse-group-lasso-format-5.csv")
    assert table.isna().any(axis=None) and fit.schema.logged
    np.testing.assert_allclose(fit.predict(table)["estimate"], table["expected"])
