import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxsel_kernels
from jaxsel_kernels import linalg


def test_batches_match_numpy(x64):
    roots = np.random.default_rng(0).normal(size=(5, 6, 9))
    matrices, rhs = roots @ roots.mT, roots[..., 0]
    factors = jax.vmap(linalg.cholesky)(matrices)
    np.testing.assert_allclose(factors, np.linalg.cholesky(matrices), atol=1e-12)
    np.testing.assert_allclose(jax.vmap(linalg.eigh)(matrices)[0], np.linalg.eigvalsh(matrices))
    solved = jax.vmap(linalg.solve_lower)(factors, rhs)
    np.testing.assert_allclose(np.einsum("bij,bj->bi", factors, solved), rhs)


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.eigh])
def test_lapack_never_gets_a_batch(function):
    lowered = (
        jax.jit(jax.vmap(function)).trace(np.ones((7, 5, 5))).lower(lowering_platforms=("cpu",))
    )
    calls = [line for line in lowered.as_text().splitlines() if "@lapack" in line]
    assert calls
    assert not any("7x5x5" in call for call in calls)


def test_no_kernel_calls_lapack_directly():
    direct = re.compile(r"linalg\.(cholesky|eigh|solve|inv|qr|svd|cho_|lstsq|slogdet)")
    sources = Path(jaxsel_kernels.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if direct.search(path.read_text())] == ["linalg.py"]


@pytest.mark.validation
def test_derivatives_match_jax():
    base = np.eye(3) + 0.3

    def compose_with(factor, solve):
        def function(x):
            lower = factor(base + jax.numpy.outer(x, x))
            return solve(lower, x, True) @ solve(lower, x**2, False)

        return jax.jacfwd(jax.jacfwd(function))(np.arange(3.0))

    actual = compose_with(
        linalg.cholesky, lambda a, b, flip: linalg.solve_lower(a, b, transpose=flip)
    )
    expected = compose_with(
        jax.numpy.linalg.cholesky, lambda a, b, flip: jax.numpy.linalg.solve(a.T if flip else a, b)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)
