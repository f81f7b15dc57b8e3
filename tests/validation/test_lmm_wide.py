"""The default prior among 5,011 subject-level markers: a planted effect and its interval."""

import numpy as np
import pytest
from scipy.stats import chi2

import jaxsel
from tests.support.cohorts import PAPER_MODEL, dense_covariance
from tests.support.nuts import assert_same_distribution

pytestmark = [pytest.mark.validation, pytest.mark.filterwarnings("ignore::UserWarning")]

REPLICATES = 20
DESIGN = {
    **{"n_markers": 5011, "marker_level": "subject", "effects": [1.0]},
    **{"min_visits": 31, "max_visits": 122, "first_age": 0, "last_age": 12},
    **{"omega2": 1, "sigma2": 0.01, "tau2": 1},
}


def compute_standardized_error(trial):
    planted = trial.summary.loc["marker1"]
    return (planted["estimate"] - trial.truth["marker1"]) / planted["std_error"]


def compute_z_with_known_variances(trial):
    """The planted marker's evidence in this data set, by dense GLS. It averages about 9."""
    gram = 0
    for _, rows in trial.dataset().table[["id", "age", "marker1", "y"]].groupby("id"):
        ages, same = rows["age"].to_numpy(), np.zeros(len(rows))
        covariance = dense_covariance("integrated_brownian", same, ages, 1, 0.01, 1)
        columns = np.column_stack([same + 1, ages, rows["marker1"], rows["y"]])
        gram += columns.T @ np.linalg.solve(covariance, columns)
    return np.linalg.cholesky(gram)[3, 2]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_planted_marker_is_selected_with_a_calibrated_interval(tmp_path, dtype):
    study = jaxsel.Study(
        generator="cohort",
        parameters=DESIGN,
        # A clear effect mixes at once, so short chains serve.
        methods={"horseshoe": jaxsel.LMM(chains=2, draws=100, **PAPER_MODEL)},
        metrics=[
            "true_discoveries",
            "false_discoveries",
            compute_standardized_error,
            compute_z_with_known_variances,
        ],
        replicates=REPLICATES,
    )
    fits = jaxsel.sweep(study, out=tmp_path, dtype=dtype).replicates()
    errors = fits[compute_standardized_error.__name__]
    print(f"errors in posterior SDs: mean {errors.mean():.2f}, SD {errors.std():.2f}")
    clear = fits[fits[compute_z_with_known_variances.__name__] >= 8]
    assert len(clear) >= REPLICATES / 2 and (clear["true_discoveries"] == 1).all()
    assert fits["false_discoveries"].mean() < 0.5
    assert abs(errors.mean()) < 3.5 / np.sqrt(REPLICATES)
    assert 0.0005 < chi2(REPLICATES).cdf(np.sum(errors**2)) < 0.9995


@pytest.mark.parametrize("prior", ["elastic_net", "normal_gamma"])
def test_float32_gives_the_posterior_of_float64(prior):
    table = jaxsel.simulate_cohort(**DESIGN)
    roles = {"response": "y", "subject": "id", "time": "age", "prior": prior, "draws": 600}
    double, single = (
        jaxsel.fit_lmm(table, **roles, **PAPER_MODEL, dtype=x) for x in ("float64", "float32")
    )
    expected, actual = double.posterior.get_draws_by_name(), single.posterior.get_draws_by_name()
    for name in ("age", "marker1", "marker2", *double.posterior.others):
        assert_same_distribution(name, actual[name], expected[name])
    assert single.selected == double.selected
