"""A family or an inner solver from outside the package is one class and one registry entry."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxsel
from jaxsel_kernels.coordinate_descent import (
    QUADRATIC_SOLVERS,
    AbstractQuadraticSolver,
    SolverState,
)
from jaxsel_kernels.likelihoods import LIKELIHOODS, AbstractLikelihood
from jaxsel_kernels.penalties import soft_threshold
from tests.support.repeated import ROLES, fixed_columns, gappy_visits


class HyperbolicSecant(AbstractLikelihood):
    """The family whose cumulant function is ``-log(cos(predictor))``."""

    name = "hyperbolic_secant"
    max_predictor_change = 0.1

    def apply_link(self, mean):
        return jnp.arctan(mean)

    def compute_mean(self, predictor):
        return jnp.tan(predictor)

    def compute_standard_deviation(self, predictor):
        return 1 / jnp.cos(predictor)


class ProximalGradient(AbstractQuadraticSolver):
    """Steps of a constant length, for a penalty without a ridge part."""

    traced_sizes = []  # noqa: RUF012

    def run_passes(self, problem, start, max_passes=5000):
        self.traced_sizes.append(len(problem.gram))
        step_length = 1 / jnp.max(jnp.sum(jnp.abs(problem.gram), axis=1))

        def step(_, state):
            slopes = problem.penalty.compute_derivative(jnp.abs(state.coef), problem.strength)
            coef = soft_threshold(state.coef + step_length * state.score, step_length * slopes)
            return SolverState(coef, start.score - (coef - start.coef) @ problem.gram)

        state = jax.lax.fori_loop(0, max_passes, step, start)
        return state, jnp.max(problem.compute_residuals(state))


def test_new_family_and_solver_minimize_the_penalized_likelihood(monkeypatch):
    monkeypatch.setitem(LIKELIHOODS, HyperbolicSecant.name, HyperbolicSecant)
    monkeypatch.setitem(QUADRATIC_SOLVERS, "cpu", ProximalGradient)
    table, strength = gappy_visits().eval("y = (y - 10) / 4"), 0.1
    options = {"family": HyperbolicSecant.name, "penalty": "lasso", "correlation": "independence"}
    fit = jaxsel.fit_pgee(table, **ROLES, **options, strength=strength)
    assert ProximalGradient.traced_sizes

    markers, response = table.filter(regex=r"^m\d"), table["y"].to_numpy()
    columns = np.column_stack([fixed_columns(table), markers])
    penalties = strength * np.append(np.zeros(4), markers.std())

    def compute_objective(coef):
        predictor = columns @ coef
        return -np.sum(response * predictor + np.log(np.cos(predictor))) / 40 + penalties @ abs(
            coef
        )

    # The objective is convex, so its minimum is where no one-sided difference is negative.
    estimate = fit.summary()["estimate"].to_numpy()
    for sign in (1, -1):
        steps = sign * 1e-7 / np.abs(columns).max(axis=0)
        slopes = optimize.approx_fprime(estimate, compute_objective, steps)
        assert (slopes * steps > -1e-13).all()
    assert {"m0", "m1"} <= set(fit.selected) < set(markers)
    np.testing.assert_allclose(fit.predict(table)["estimate"], np.tan(columns @ estimate))
