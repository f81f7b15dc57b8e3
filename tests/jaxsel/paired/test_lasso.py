import cvxpy as cp
import numpy as np
import pytest
from scipy.special import expit

import jaxsel
from jaxsel.paired import lasso as lasso_module
from jaxsel.paired.lasso_solver import SparseGroupSolver
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor

ROLES = {"response": "y", "primary": "u*", "secondary": "v*", "covariates": "age", "folds": 3}


@pytest.fixture(scope="module")
def wide_table():
    table = jaxsel.simulate_pairs(
        n_subjects=50, n_pairs=40, effects=[[3, 1, 1], [9, -1, 0]], rho=0.7
    )
    return table.assign(age=np.random.default_rng(0).normal(60, 10, 50))


@pytest.mark.parametrize(("mix", "strength"), [(0.95, 0.02), (0.5, 0.06), (0, 0.01), (1, 0.1)])
def test_solutions_meet_the_kkt_conditions_and_match_a_conic_solver(
    wide_table, monkeypatch, mix, strength, dtype
):
    monkeypatch.setattr(lasso_module, "FIRST_CAPACITY", 10)
    fit = jaxsel.fit_sparse_group_lasso(
        wide_table, **ROLES, mix=mix, strength=strength, dtype=dtype
    )
    tolerance = {"float64": 1e-3, "float32": 3e-3}[dtype] * strength
    markers, cases = wide_table.filter(regex="^[uv]"), wide_table["y"].to_numpy()
    scaled = ((markers - markers.mean()) / markers.std()).to_numpy()
    actual = (fit.summary()["estimate"][markers.columns] * markers.std()).to_numpy().reshape(2, -1)

    residual = (cases - fit.predict(wide_table)["estimate"].to_numpy()) / 50
    score, norms = (residual @ scaled).reshape(2, -1), np.linalg.norm(actual, axis=0)
    group, excess = strength * (1 - mix) * 2**0.5, np.maximum(abs(score) - strength * mix, 0)
    penalty_gradient = strength * mix * np.sign(actual) + group * actual / np.maximum(norms, 1e-300)
    assert abs(score - penalty_gradient)[actual != 0].max() < tolerance
    assert (np.linalg.norm(excess * (actual == 0), axis=0) < group * (norms == 0) + tolerance).all()

    coef, fixed = cp.Variable((2, 40)), cp.Variable(2)
    log_odds = fixed[0] + fixed[1] * wide_table["age"].to_numpy() + scaled @ cp.vec(coef, order="C")
    penalty = strength * mix * cp.sum(cp.abs(coef)) + group * cp.sum(cp.norm(coef, 2, axis=0))
    cp.Problem(
        cp.Minimize((cp.sum(cp.logistic(log_odds)) - cases @ log_odds) / 50 + penalty)
    ).solve("CLARABEL")
    np.testing.assert_allclose(actual, coef.value, atol=0.01)
    np.testing.assert_allclose(
        fit.predict(wide_table)["estimate"], expit(log_odds.value), atol=2e-3
    )


def test_the_folds_start_at_the_capacity_of_the_first_path(wide_table, monkeypatch):
    attempts, run_chunks = [], SparseGroupSolver.run_chunks

    def record_attempt(solver, batch):
        attempts.append((batch.items[0].arguments.training_mask.all(), solver.capacity))
        return run_chunks(solver, batch)

    monkeypatch.setattr(lasso_module, "FIRST_CAPACITY", 10)
    monkeypatch.setattr(SparseGroupSolver, "run_chunks", record_attempt)
    assert jaxsel.fit_sparse_group_lasso(wide_table, **ROLES, strength=0.02).converged
    first_capacities = [capacity for is_first, capacity in attempts if is_first]
    assert first_capacities in ([10, 20], [10, 20, 40])
    assert min(capacity for is_first, capacity in attempts if not is_first) == first_capacities[-1]


def test_a_subsample_is_independent_of_its_held_out_responses(study, lasso, monkeypatch):
    folds, pairs = lasso.cross_validation.folds, lasso.pairs
    monkeypatch.setattr(lasso_module, "assign_stratified_folds", lambda *_, **__: folds)
    flipped = pairs.sample._replace(cases=pairs.cases ^ (folds == 0))
    changed = type(pairs)(pairs.names, flipped, pairs.index)
    refit = Executor(Backend.choose()).run_fit(
        lasso_module.fit_pairs(
            lasso.schema, lasso.omissions, changed, lasso_module.LassoOptions(folds=4), seed=0
        )
    )
    # Only the grid of strengths, which all subsamples share, has moved.
    before, after = (fit.cross_validation.probabilities[folds == 0] for fit in (lasso, refit))
    np.testing.assert_allclose(after, before, atol=0.05)
    assert abs(refit.coef[0] - lasso.coef[0]).max() > 0.1


def test_stability_counts_the_subsamples(lasso, paired):
    chosen, table = lasso.coef[1:] != 0, lasso.stability()
    np.testing.assert_allclose(table["any"], chosen.any(axis=2).mean(axis=0))
    np.testing.assert_allclose(table.iloc[:, 1:].sum(axis=1), table["any"])
    assert {"u1", "u2"} & set(lasso.selected)
    sizes = lasso.size_percentiles(paired)
    assert sizes.loc["lasso", "min"] == chosen.any(axis=2).sum(axis=1).min()
    assert sizes.loc["bayesian", "90%"] == 3
    assert len(lasso.plot(paired).axes) == 2
