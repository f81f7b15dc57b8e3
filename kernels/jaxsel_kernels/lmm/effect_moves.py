"""The update of the variances of the trend and of the random groups.

Given its effects, a variance near zero barely moves. So the variances are updated with those
effects and the unpenalized coefficients integrated out, which takes their Gram matrix alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsel_kernels.linalg import cholesky, solve_lower
from jaxsel_kernels.lmm.coefficient_samplers.fixed_gram import Surrogate
from jaxsel_kernels.lmm.covariance import compute_ratio_log_prior
from jaxsel_kernels.lmm.model import Model
from jaxsel_kernels.lmm.state import LMMState
from jaxsel_kernels.log_sum import sum_term_differences
from jaxsel_kernels.metropolis import StudentTProposal, run_metropolis_steps
from jaxsel_kernels.random import sample_noise


class _Evaluation(NamedTuple):
    """Terms of the log density; the precision's Cholesky factor L, and Lᵀ times the mean."""

    log_terms: tuple[Array, ...]
    factor: Float[Array, "k k"]
    whitened_mean: Float[Array, " k"]


def update_effect_ratios(
    key: PRNGKeyArray,
    model: Model,
    statistics: tuple[Float[Array, "k k"], Float[Array, " k"]],
    reference: StudentTProposal,
    surrogate: Surrogate | None,
    state: LMMState,
) -> tuple[LMMState, Float[Array, ""]]:
    """Update ``state.effect_position``, and return the acceptance of its first proposal.

    ``statistics`` are the Gram matrix and the score of the coefficients that precede the markers.
    Those coefficients keep their standardized deviation from their conditional mean. If the
    statistics are a ``surrogate``'s, the move is corrected once by the exact likelihood.
    """
    assert state.effect_position is not None and state.effect_log_step is not None
    position_key, correction_key = jax.random.split(key)
    (gram, score), size = statistics, model.first_marker
    # Unpenalized coefficients count from their current values, which keeps the sums small.
    current = jnp.pad(state.coef[model.n_fixed : size], (model.n_fixed, 0))
    rhs = (score + gram @ current)[:, None]
    # With the right-hand side as a last row, the factorization also solves for it.
    corner = jnp.full((1, 1), jnp.finfo(gram.dtype).max ** 0.5, gram.dtype)
    bordered = jnp.block([[gram, rhs], [rhs.T, corner]])

    def evaluate(position: Array) -> _Evaluation:
        log_variances = model.expand_to_effects(position)
        precision = jnp.pad(jnp.exp(-log_variances), (model.n_fixed, 1))
        root = cholesky(bordered + precision * np.eye(size + 1, dtype=gram.dtype))
        whitened_mean = root[-1, :-1]
        log_terms = (
            whitened_mean**2 / (2 * state.noise_var),
            -jnp.log(jnp.diag(root)[:-1]),
            -log_variances / 2,
            compute_ratio_log_prior(position)[None],
        )
        return _Evaluation(log_terms, root[:-1, :-1], whitened_mean)

    start = evaluate(state.effect_position)
    position, end, acceptance = run_metropolis_steps(
        position_key,
        evaluate,
        lambda new, old: sum_term_differences(new.log_terms, old.log_terms),
        state.effect_position,
        reference,
        state.effect_log_step,
        start,
    )
    deviation = current @ start.factor - start.whitened_mean
    change = solve_lower(end.factor, end.whitened_mean + deviation, transpose=True) - current
    columns = model.columns[:size] if surrogate is None else surrogate.effect_columns
    assert columns is not None
    updated = state._replace(
        coef=state.coef.at[:size].add(change),
        residual=state.residual - change @ columns,
        effect_position=position,
    )
    if surrogate is None:
        return updated, acceptance
    compute_squares = model.covariance.factorize_at(state.position).compute_squares
    exact = sum_term_differences(*map(compute_squares, (state.residual, updated.residual))) / 2
    log_ratio = (exact - change @ (score - gram @ change / 2)) / state.noise_var
    _, uniform = sample_noise(correction_key, change.dtype, uniform=())
    is_accepted = surrogate.is_accepted(log_ratio, uniform)
    return jax.tree.map(
        lambda new, old: jnp.where(is_accepted, new, old), updated, state
    ), acceptance
