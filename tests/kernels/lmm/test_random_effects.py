"""Correlated random intercepts and slopes against the dense covariance."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel_kernels.cpu import get_cpu_compiler_options
from jaxsel_kernels.lmm.blocks import CholeskyBlocks, MarkovBlocks, SpectralBlocks
from jaxsel_kernels.lmm.covariance import CovarianceSpec, VarianceRatios
from jaxsel_kernels.lmm.layout import build_padded_layout
from jaxsel_kernels.lmm.prepare import Cohort, PreprocessingConfig, prepare
from jaxsel_kernels.processes import Brownian, Exponential
from tests.support.cohorts import dense_kernel

pytestmark = pytest.mark.usefixtures("x64")

# Some subjects have fewer visits than random effects.
VISIT_COUNTS = np.array([1, 4, 2, 4, 3, 4, 1])
SUBJECTS = np.repeat(np.arange(VISIT_COUNTS.size), VISIT_COUNTS)
SETS = np.array([0, 1, 0, 2, 1, 0, 3])
PROCESS_RATIO, PROCESS_RANGE, SET_RATIO = 0.7, 1.3, 0.9
compile_quickly = partial(jax.jit, compiler_options=get_cpu_compiler_options(uses_all_cores=False))


def split_covariance(effect_covariance):
    """Return φ₁ and F such that ``effect_covariance`` is FᵀF, plus φ₁ for the intercept."""
    factor = np.linalg.cholesky(effect_covariance[::-1, ::-1])[::-1, ::-1].T
    return factor[0, 0] ** 2, factor[1:]


@pytest.fixture(
    scope="module",
    params=[
        (SpectralBlocks, Brownian(), True),
        (MarkovBlocks, Exponential(), True),
        (CholeskyBlocks, Exponential(), False),
    ],
    ids=lambda parameters: parameters[0].__name__,
)
def prepared(request):
    """A model with two slopes and matched sets, and its data as dense arrays."""
    block_class, process, sequential = request.param
    rng, padded_layout = np.random.default_rng(0), build_padded_layout(VISIT_COUNTS)
    times = np.concatenate([np.sort(rng.uniform(0, 3, count)) for count in VISIT_COUNTS])
    design = np.column_stack([np.ones_like(times), times, rng.normal(size=times.size)])
    markers = rng.normal(size=(times.size, 3))
    loadings = rng.normal(size=(1, VISIT_COUNTS.size, 2))
    cohort = Cohort(
        layout=padded_layout.layout,
        buckets=padded_layout.buckets,
        times=padded_layout.pad(times),
        response=padded_layout.pad(rng.normal(size=times.size)),
        covariates=padded_layout.pad(times[:, None]),
        visit_markers=padded_layout.pad(markers),
        loadings=loadings,
        slope_basis=padded_layout.pad(markers[:, :0]),
        sets=SETS,
        slope_design=padded_layout.pad(design[:, 1:]),
    )
    spec = CovarianceSpec(process, random_intercept=True, uniform_prior=False, matched=True)
    config = PreprocessingConfig(spec, False, row_space=False, panels=False, sequential=sequential)
    with jax.enable_x64(True):
        model = compile_quickly(prepare)(config, cohort)
    assert isinstance(model.covariance.blocks, block_class)
    columns = np.column_stack([markers, loadings[0][SUBJECTS]])
    kernel = dense_kernel(process.name, times, times, PROCESS_RANGE)
    return model, design, columns - columns.mean(axis=0), kernel


@compile_quickly
def evaluate_covariance(model, intercept_ratio, slope_factor):
    ratios = VarianceRatios(
        intercept_ratio, jnp.array(PROCESS_RATIO), jnp.array([PROCESS_RANGE]), SET_RATIO
    )
    if slope_factor is not None:
        slope_factor = model.covariance.slope_design.from_user_units(slope_factor)
    whitening = model.covariance.factorize(ratios._replace(slope_factor=slope_factor))
    columns = model.get_marker_columns(jnp.arange(model.n_markers))
    whitened = whitening.whiten(columns)
    reduction = model.subspace.reduce(model.covariance.layout, whitening, columns)
    return {
        "log_det": whitening.log_det,
        "subject_log_dets": whitening.compute_subject_log_dets(),
        "norm": whitening.compute_squared_norm(columns),
        "gram": whitening.compute_gram(columns),
        "solve": columns @ whitening.solve(columns).T,
        "whiten": whitened @ whitened.T,
        "subspace": reduction.transform(model.subspace.loadings) @ reduction.projected.T,
    }


@pytest.mark.parametrize(
    ("rank", "is_matched"),
    [(2, False), (3, True)]
    + [
        pytest.param(rank, is_matched, marks=pytest.mark.validation)
        for rank, is_matched in [(1, False), (1, True), (2, True), (3, False)]
    ],
)
def test_algebra_matches_dense_covariance(prepared, rank, is_matched):
    model, design, columns, kernel = prepared
    if not is_matched:
        model = eqx.tree_at(lambda model: model.covariance.sets, model, None)
    root = np.random.default_rng(rank).normal(size=(rank, rank + 1))
    effect_covariance, design = root @ root.T, design[:, :rank]
    intercept_ratio, slope_factor = split_covariance(effect_covariance)
    slope_factor = np.pad(slope_factor, [(0, 0), (0, 3 - rank)]) if rank > 1 else None
    actual = evaluate_covariance(model, intercept_ratio, slope_factor)

    within = design @ effect_covariance @ design.T + PROCESS_RATIO * kernel
    within = (SUBJECTS[:, None] == SUBJECTS) * within + np.eye(SUBJECTS.size)
    dense = within + is_matched * SET_RATIO * (SETS[SUBJECTS, None] == SETS[SUBJECTS])
    gram = columns.T @ np.linalg.solve(dense, columns)
    masks = np.arange(VISIT_COUNTS.size)[:, None] == SUBJECTS
    expected = {
        "log_det": np.linalg.slogdet(dense)[1],
        "subject_log_dets": [np.linalg.slogdet(within[mask][:, mask])[1] for mask in masks],
        "norm": np.diag(gram),
        "gram": gram,
        "solve": gram,
        "whiten": gram,
        "subspace": gram[3:],
    }
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-9, atol=1e-11, err_msg=name)


@pytest.mark.validation
def test_slopes_of_variance_zero_have_no_effect(prepared):
    model, intercept_ratio = prepared[0], np.float64(0.4)
    actual = evaluate_covariance(model, intercept_ratio, np.zeros((2, 3)))
    for name, expected in evaluate_covariance(model, intercept_ratio, None).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-11, err_msg=name)
