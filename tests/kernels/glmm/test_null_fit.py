"""The start of the chains, against SciPy's optimum of the same posterior."""

import jax
import numpy as np
import pytest
from scipy import optimize

from jaxsel.lmm.glmm_sampling import create_algorithm
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from jaxsel.lmm.sampling import LMMSamplingInput
from jaxsel.runtime.stopping import StoppingRule
from jaxsel_kernels.glmm.model import SLAB_SD, GLMMConfig, prepare_glmm
from jaxsel_kernels.glmm.null_fit import fit_null_predictor
from tests.support.outcomes import ROLES, compute_log_pmf, simulate_visits


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_the_predictor_is_at_the_mode_of_the_covariates_and_the_offset(family, x64):
    table = simulate_visits(family)
    options = ModelOptions.resolve(family=family, process="none", trend="linear")
    roles = ROLES | {"markers": [], "covariates": ["m0", "m1"], "offset": "log(days)"}
    data = preprocess_table(table, options, **roles)
    options = data.options.for_schema(data.schema)
    algorithm = create_algorithm(StoppingRule(), options, data.visits)
    cohort = algorithm.build_cohort(LMMSamplingInput(data.visits, None))
    config = GLMMConfig(options.likelihood, options.covariance, True)
    predictor = jax.jit(lambda x: fit_null_predictor(prepare_glmm(config, x)))(cohort)

    columns = table[["t", "m0", "m1"]]
    design = ((columns - columns.mean()) / columns.std()).assign(intercept=1).to_numpy()
    offset = np.log(table["days"].to_numpy())

    def compute_loss(coef):
        log_pmf = compute_log_pmf(family, table["y"], offset + design @ coef)
        return np.sum((coef[:-1] / SLAB_SD) ** 2) / 2 - np.sum(log_pmf)

    expected = offset + design @ optimize.minimize(compute_loss, np.zeros(4)).x
    actual = np.asarray(predictor)[cohort.cohort.layout.mask]
    np.testing.assert_allclose(np.sort(actual), np.sort(expected), atol=0.01)
