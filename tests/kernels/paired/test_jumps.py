import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal

from jaxsel_kernels.cpu import fuse_on_cpu
from jaxsel_kernels.paired.collapsed_jumps import (
    RESPONSE,
    compute_log_evidence,
    sweep_by_factorization,
    sweep_columns,
    sweep_model,
)


@pytest.mark.parametrize("seed", range(3))
def test_sweeps_match_the_dense_marginal_likelihood_and_mean(x64, seed):
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(15, 12))
    design, response = table[:, :-2], table[:, RESPONSE]
    matrix = table.T @ table + np.eye(12)

    def compute_log_marginal(columns):
        return multivariate_normal(
            cov=np.eye(15) + design[:, columns] @ design[:, columns].T
        ).logpdf(response)

    swept = sweep_model(matrix, jax.numpy.array([2, 2, 0, 1]), 2)
    swept, model = sweep_columns(swept, 2, 2, 2, -1), [0, 1, 6, 8, 9]
    at_once = jax.jit(sweep_by_factorization)(matrix, np.isin(np.arange(10), model))
    np.testing.assert_allclose(at_once, swept, atol=1e-11)
    expected = [
        [
            compute_log_marginal([*model, *new]) - compute_log_marginal(model)
            for new in ([j], [j, j + 1])
        ]
        for j in (2, 4)
    ]
    np.testing.assert_allclose(compute_log_evidence(swept, 4, 2)[1:3], expected, atol=1e-10)
    mean = np.linalg.solve(matrix[np.ix_(model, model)], matrix[model, RESPONSE])
    np.testing.assert_allclose(np.asarray(swept)[model, RESPONSE], mean, atol=1e-12)


def test_fusion_preserves_results_with_an_unused_input():
    def iterate(values, index):
        return jax.lax.fori_loop(0, 5, lambda _, x: x[::-1] * 2 + values[None][index], values)

    def run(values, index):
        return jax.lax.fori_loop(0, 2, lambda _, x: fuse_on_cpu(iterate, x, index), values)

    values = np.arange(300, dtype="float32")
    expected = iterate(iterate(jax.numpy.asarray(values), 0), 0)
    np.testing.assert_array_equal(jax.jit(run)(values, 0), expected)
