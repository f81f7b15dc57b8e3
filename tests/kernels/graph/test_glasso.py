"""Each graphical lasso method alone. In a fit, the dual method takes over if the other fails."""

import numpy as np
import pytest
from sklearn.covariance import graphical_lasso

from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel_kernels.graph import glasso
from jaxsel_kernels.graph.path import PathProblem

STRENGTH, TOLERANCE = 0.15, 1e-7


@pytest.mark.parametrize(
    "method", [glasso.solve_block_coordinate_descent, glasso.solve_dual_projected_gradient]
)
def test_each_method_converges_to_scikit_learns_solution(method):
    rng = np.random.default_rng(0)
    sample = np.corrcoef(rng.normal(size=(16, 60)) + 0.5 * rng.normal(size=60))
    problem = PathProblem(sample, np.array([1, STRENGTH]), TOLERANCE)
    start = glasso.PrimalDualState(np.eye(16), np.eye(16), tolerance_ratio=np.inf)
    _, solution = CompiledFunction(glasso.solve)(
        Backend.choose("cpu"), problem, start, False, method=method
    )
    _, expected = graphical_lasso(sample, STRENGTH, tol=1e-10, enet_tol=1e-10)
    assert float(solution.residual) <= TOLERANCE
    np.testing.assert_allclose(solution.precision, expected, atol=1e-5)
