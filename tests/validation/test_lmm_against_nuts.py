"""Every prior, process and coefficient sampler against NUTS on the dense model."""

from dataclasses import replace

import pandas as pd
import pytest

import jaxsel
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.stopping import StoppingRule
from jaxsel_kernels.lmm import sampler
from jaxsel_kernels.lmm.sampler import get_quantity_names
from tests.support import nuts
from tests.support.cohorts import PAPER_MODEL, ROLES, SAMPLER_CONFIGS, sample_with_config

pytestmark = pytest.mark.validation

COVERING = [
    ("lasso", "brownian", True, "uniform", ["direct", "collapsed-rows"]),
    ("horseshoe", "integrated_brownian", True, "inverse_square", ["frozen", "collapsed-slopes"]),
    ("elastic_net", "exponential", True, "inverse_square", ["collapsed-levels"]),
    ("adaptive_lasso", "none", True, "inverse_square", ["direct-slopes"]),
    ("normal_gamma", "none", True, "inverse_square", ["frozen", "collapsed-slopes"]),
    ("group_lasso", "none", True, "inverse_square", ["direct", "collapsed-levels"]),
    # Five sets are too few for the fixed-Gram sampler, which the last test covers.
    (
        "lasso",
        "brownian",
        "matched",
        "inverse_square",
        [x for x in SAMPLER_CONFIGS if x != "frozen"],
    ),
    ("horseshoe", "none", "matched", "inverse_square", ["collapsed-slopes"]),
    ("ridge", "brownian", False, "inverse_square", ["direct-levels"]),
]
# Longer runs of every coefficient sampler, under a prior with a global scale and one without.
FULL = [
    ("horseshoe", "exponential", True, "inverse_square", list(SAMPLER_CONFIGS)),
    ("adaptive_lasso", "brownian", True, "inverse_square", list(SAMPLER_CONFIGS)),
]


@pytest.mark.parametrize(
    ("prior", "process", "random_intercept", "variance_prior", "sampler_configs", "draws"),
    [pytest.param(*case, 3000, id="-".join(case[:2])) for case in COVERING]
    + [pytest.param(*case, 8000, id="-".join(case[:2]) + "-all") for case in FULL],
)
def test_posterior(
    cohort, monkeypatch, prior, process, random_intercept, variance_prior, sampler_configs, draws
):
    # On so little data the fixed-Gram sampler accepts rarely, which tests its correction hardest.
    monkeypatch.setattr(sampler, "MIN_COEF_ACCEPTANCE", 0.0)
    roles, sets = ROLES, None
    if random_intercept == "matched":
        sets = cohort["id"].str[1:].astype(int).to_numpy() // 3
        roles = ROLES | {"matched": "set"}
    expected, coefficients = nuts.sample_dense(
        cohort, prior, process, bool(random_intercept), variance_prior, draws, sets
    )
    settings = {"normal_gamma": {"shape": nuts.SHAPE}, "group_lasso": {"groups": nuts.GROUPS}}
    options = ModelOptions.resolve(
        prior=prior,
        process=process,
        trend="linear",
        random_intercept=bool(random_intercept),
        variance_prior=variance_prior,
        **({} if prior == "horseshoe" else {"r": nuts.R, "delta": nuts.DELTA}),
        **settings.get(prior, {}),
    )
    table = cohort if sets is None else cohort.assign(set=sets)
    schema, _, visits, *_ = preprocess_table(table, options, **roles)
    options = options.for_schema(schema)
    # The last configuration runs again as a TPU would run it.
    runs = [(name, Backend.choose()) for name in sampler_configs]
    for name, backend in [
        *runs,
        (sampler_configs[-1], replace(Backend.choose(dtype="float32"), is_accelerator=True)),
    ]:
        rule = StoppingRule(draws=draws * (4 if name == "frozen" else 1))
        all_draws = sample_with_config(visits, options, SAMPLER_CONFIGS[name], rule, backend)
        other_names = get_quantity_names(options.covariance, options.prior)
        references = [*coefficients, *(expected[other] for other in other_names)]
        quantities = schema.terms + other_names
        for quantity, actual, reference_draws in zip(
            quantities, all_draws, references, strict=True
        ):
            nuts.assert_same_distribution(
                f"{quantity} by {name} in {backend.dtype}", actual, reference_draws[None]
            )


@pytest.mark.parametrize("prior", ["lasso", "horseshoe"])
def test_fixed_gram_sampler_matches_cholesky_at_the_minimum_set_count(prior):
    table = jaxsel.simulate_cohort(n_subjects=54, min_visits=4, max_visits=12, n_markers=30)
    table["set"] = pd.factorize(table["id"])[0] // 2
    options = ModelOptions.resolve(prior=prior, **PAPER_MODEL)
    roles = {"response": "y", "subject": "id", "time": "age", "matched": "set"}
    schema, _, visits, *_ = preprocess_table(table, options, **roles)
    options, sampler_configs = options.for_schema(schema), visits.select_sampler_configs()
    assert [sampler_config.coefficient_sampler.name for sampler_config in sampler_configs] == [
        "frozen",
        "direct",
    ]
    frozen, direct = (
        sample_with_config(
            visits, options, sampler_config, StoppingRule(draws=8000), Backend.choose()
        )
        for sampler_config in sampler_configs
    )
    names = schema.terms + get_quantity_names(options.covariance, options.prior)
    for quantity in zip(names, frozen, direct, strict=True):
        nuts.assert_same_distribution(*quantity)
