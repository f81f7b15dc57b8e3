"""The padded, rotated likelihood against dense formulas and against lmenssp."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

from jaxsel.lmm.options import MarkerOptions, ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from jaxsel.lmm.sampler_selection import SamplerConfig
from jaxsel.lmm.sampling import configure_preprocessing
from jaxsel.runtime.backend import Backend
from jaxsel_kernels.lmm.blocks import CholeskyBlocks, MarkovBlocks, SpectralBlocks
from jaxsel_kernels.lmm.coefficient_samplers.cholesky import CholeskySampler
from jaxsel_kernels.lmm.covariance import VarianceRatios
from jaxsel_kernels.lmm.layout import build_padded_layout
from jaxsel_kernels.lmm.prepare import prepare
from jaxsel_kernels.processes import Brownian, IntegratedBrownian
from tests.support.cohorts import (
    PAPER_MODEL,
    ROLES,
    dense_covariance,
    design_matrix,
    mixed_cohort,
    shared_file,
)

pytestmark = pytest.mark.usefixtures("x64")


class UnrotatedIntegratedBrownian(IntegratedBrownian):
    """A parameter that does nothing sends the same process down the Cholesky path."""

    parameter_names = ("unused",)


class UnrotatedBrownian(Brownian):
    parameter_names = ("unused",)


def build_model(table, roles, process, sequential=True, rank=0):
    options = ModelOptions.resolve(process=process, trend="linear", origin=0)
    schema, _, visits, *_ = preprocess_table(table, options, **roles)
    sampler_config = SamplerConfig(CholeskySampler(), rank)
    cohort, coefficient_indices = (
        visits.to_cohort(sampler_config),
        visits.get_coefficient_indices(sampler_config),
    )
    marker_options = dataclasses.replace(
        configure_preprocessing(options, sampler_config, Backend.choose()), sequential=sequential
    )
    return jax.jit(prepare)(marker_options, cohort), schema, coefficient_indices


@jax.jit
def compute_log_likelihood(model, coef, omega2, sigma2, tau2, process_range):
    """The density of the response in its own unit, for coefficients in theirs."""
    scaling = model.scaling
    centred = coef.at[0].add(coef @ scaling.means - scaling.response_mean)
    residual = model.response * scaling.response_scale - model.compute_predictor(
        centred * scaling.scales
    )
    ratios = VarianceRatios(omega2 / tau2, sigma2 / tau2, jnp.array([process_range]))
    whitening = model.covariance.factorize(ratios)
    constant = model.n_visits * jnp.log(2 * jnp.pi * tau2)
    squares = jnp.stack(
        [
            whitening.compute_squared_norm(residual),
            jnp.sum(whitening.whiten(residual) ** 2),
            whitening.compute_gram(residual[None])[0, 0],
            residual @ whitening.solve(residual),
        ]
    )
    return -(constant + whitening.log_det + squares / tau2) / 2


@pytest.mark.parametrize(
    ("name", "process", "sequential", "blocks", "rank"),
    [
        ("integrated_brownian", "integrated_brownian", True, SpectralBlocks, 2),
        ("integrated_brownian", UnrotatedIntegratedBrownian(), True, CholeskyBlocks, 0),
        ("brownian", "brownian", True, SpectralBlocks, 1),
        ("brownian", UnrotatedBrownian(), True, CholeskyBlocks, 0),
        ("exponential", "exponential", True, MarkovBlocks, 2),
        ("exponential", "exponential", False, CholeskyBlocks, 1),
        ("none", "none", True, SpectralBlocks, 0),
    ],
)
def test_likelihood_matches_dense_normal(name, process, sequential, blocks, rank):
    table = mixed_cohort(counts=(1, 2, 3, 4, 1, 70, 3, 16, 11)).sample(frac=1, random_state=0)
    model, _, coefficient_indices = build_model(table, ROLES, process, sequential, rank)
    assert isinstance(model.covariance.blocks, blocks)
    design, rng = design_matrix(table), np.random.default_rng(0)
    for _ in range(5):
        coef, variances = rng.normal(size=design.shape[1]), np.exp(2 * rng.normal(size=4))
        dense = dense_covariance(name, pd.factorize(table["id"])[0], table["t"].values, *variances)
        expected = multivariate_normal(design @ coef, dense).logpdf(table["y"])
        actual = compute_log_likelihood(model, coef[np.argsort(coefficient_indices)], *variances)
        np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("group", "index"),
    [("fits", i) for i in range(4)]
    + [("constrained_fits", i) for i in range(3)]
    + [("nlme_fits", 0)],
)
def test_likelihood_matches_lmenssp(group, index):
    reference = json.loads(shared_file("reference/lmm_lmenssp.json").read_text())[group][index]
    table = pd.read_csv(shared_file(f"data/{reference['data']}"))
    if reference.get("rows") == "id <= 100":
        table = table[table["id"] <= 100]
    time, variance = reference["time"], reference["variance"]
    roles = {"response": reference["formula"].split()[0], "subject": "id", "time": time}
    roles["markers"] = [term for term in reference["terms"][1:] if term != time]
    process = {"ibm": "integrated_brownian", "bm": "brownian"}.get(
        reference["process"], "exponential"
    )
    model, schema, coefficient_indices = build_model(table, roles, process)
    by_name = dict(zip(["Intercept", *reference["terms"][1:]], reference["coef"], strict=True))
    coef = np.array([by_name[term] for term in schema.terms])[np.argsort(coefficient_indices)]
    variances = [float(variance.get(name, 1)) for name in ("omegasq", "sigmasq", "tausq", "phi")]
    np.testing.assert_allclose(
        compute_log_likelihood(model, coef, *variances), reference["loglik"], rtol=1e-9
    )


@pytest.mark.parametrize("seed", range(20))
def test_padded_layout_holds_each_visit_once_with_little_padding(seed):
    rng = np.random.default_rng(seed)
    counts = np.append(rng.integers(1, rng.integers(2, 60), rng.integers(1, 200)), 2000)
    layout, buckets, rows = build_padded_layout(rng.permutation(counts))
    in_buckets = np.concatenate([bucket[bucket < layout.mask.size] for bucket in buckets])
    assert sorted(rows) == sorted(in_buckets) == list(np.flatnonzero(layout.mask))
    assert (np.diff(rows % layout.tile_subject.size) >= 0).all()
    assert sorted(np.bincount(layout.tile_subject[rows % layout.tile_subject.size])) == sorted(
        counts
    )
    assert layout.mask.size < 1.6 * counts.sum()


@pytest.mark.validation
def test_products_with_time_are_stored_compactly_and_fit_the_same():
    table = mixed_cohort(counts=(1, 2, 3, 4, 1, 9))
    table.loc[0, "t"] = 0
    options, marker_options = (
        ModelOptions.resolve(**PAPER_MODEL),
        MarkerOptions(time_interactions=True),
    )
    visits = preprocess_table(table, options, marker_options, **ROLES, markers="level*").visits
    assert visits.markers.has_only_products(visits.subjects, visits.covariates[:, 0])
    mixed = preprocess_table(table, options, marker_options, **ROLES).visits
    assert not mixed.markers.has_only_products(mixed.subjects, mixed.covariates[:, 0])

    sampler_configs = (
        SamplerConfig(CholeskySampler(), 2),
        SamplerConfig(CholeskySampler(), 2, time_constant_marker_count=2),
    )
    plain, compact = (
        jax.jit(prepare)(
            configure_preprocessing(options, sampler_config, Backend.choose()),
            visits.to_cohort(sampler_config),
        )
        for sampler_config in sampler_configs
    )
    coef, loadings = np.random.default_rng(0).normal(size=7), compact.subspace.loadings
    values = [compute_log_likelihood(model, coef, 0.5, 0.3, 2.0, 1.0) for model in (plain, compact)]
    np.testing.assert_allclose(*values, rtol=1e-10)
    np.testing.assert_allclose(
        compact.subspace.compute_kernel(coef[3:] ** 2),
        loadings.T * coef[3:] ** 2 @ loadings,
        atol=1e-10,
    )
