"""Hamiltonian Monte Carlo over a working set's coefficients and levels together.

Each marker's axis is cut at zero and a gap is inserted. In the gap the marker is out of the model,
the density is constant, and the width makes its mass the prior odds against the marker. So the
density is continuous, and a trajectory adds and removes many markers while all other coefficients
follow. That is how large, almost separating models change their size.

Lists hold the primaries, the secondaries if there are any, and last the fixed coefficients.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.paired.submodel import Submodel, SubmodelState

# The force on a marker rises from 0 to its full value over this many steps, around the edge of the
# gap. Any force gives an exact chain, and this one has a smaller energy error than a sudden one.
RAMP_STEPS = 1.4
# Step sizes are multiplied by a uniform factor within this distance of 1.
STEP_JITTER = 0.3
# A wider gap would round the coefficients beside it. The acceptance ratio corrects for this bound.
MIN_LOG_ODDS = -6.0


def run_trajectories(
    normals: Float[Array, "trajectories columns"],
    uniforms: Float[Array, "trajectories 2+slots*width"],
    submodel: Submodel,
    state: SubmodelState,
    prior_log_odds: Sequence[Float[Array, ""]],
    step_sizes: Float[Array, " columns"],
    step_count: int,
) -> tuple[SubmodelState, Float[Array, ""]]:
    """Run one trajectory per row of random numbers. Also return the fraction accepted.

    ``prior_log_odds`` is that of each level against the one below, for independent clusters.
    """
    data, width, dtype = submodel.data, submodel.markers_per_cluster, state.coef.dtype
    split_columns = submodel.split_columns
    log_odds = [prior_log_odds[0] + submodel.log_odds, *prior_log_odds[1:]]
    # The standard normal prior has its density at zero over a width of √(2π).
    half_widths = [
        math.sqrt(math.pi / 2) * jnp.exp(-jnp.maximum(x, MIN_LOG_ODDS)) for x in log_odds
    ]

    # Forces need not be accurate, and float32 halves the memory that each step reads.
    blocks = [x.astype(jnp.float32) for x in split_columns(submodel.columns)]
    offset = submodel.offset.astype(jnp.float32)

    def run_step(index: Array, carry: tuple) -> tuple:
        positions, momenta, steps = carry
        coefs = _get_coefficients(positions, half_widths)
        terms = (x.astype(jnp.float32) @ block for x, block in zip(coefs, blocks, strict=True))
        residual, _ = data.compute_derivatives(sum(terms, offset))
        fractions = _compute_force_fractions(positions, half_widths, steps)
        duration = jnp.where((index == 0) | (index == step_count), 0.5, 1).astype(dtype)
        momenta = [
            momenta[i] + duration * steps[i] * fractions[i] * (blocks[i] @ residual - coefs[i])
            for i in range(width + 1)
        ]
        distances = [(index < step_count) * x * y for x, y in zip(steps, momenta, strict=True)]
        return _shift_positions(positions, half_widths, distances), momenta, steps

    def run_trajectory(carry: tuple, noise: tuple[Array, Array]) -> tuple[tuple, Array]:
        (state, log_densities), (normal, uniform) = carry, noise
        positions, gap_positions = split_columns(state.coef), 2 * uniform[2:].reshape(width, -1) - 1
        for i in range(width):
            side = jnp.where(state.levels > i, jnp.sign(positions[i]), gap_positions[i])
            positions[i] += side * half_widths[i]
        steps = split_columns(step_sizes * (1 + STEP_JITTER * (2 * uniform[0] - 1)))
        positions, momenta, _ = jax.lax.fori_loop(
            0, step_count + 1, run_step, (positions, split_columns(normal), steps)
        )

        *marker_coefs, fixed = _get_coefficients(positions, half_widths)
        marker_coef = jnp.stack(marker_coefs, axis=1)
        levels = jnp.sum(marker_coef != 0, axis=1, dtype=state.levels.dtype)
        coef = jnp.append(marker_coef, fixed)
        predictor = submodel.offset + coef @ submodel.columns
        proposal = SubmodelState(levels, coef, predictor), data.compute_log_densities(predictor)
        squares = state.coef**2 - coef**2 + normal**2 - jnp.concatenate(momenta) ** 2
        bound_correction = sum(
            jnp.minimum(x - MIN_LOG_ODDS, 0) * ((levels > i).astype(dtype) - (state.levels > i))
            for i, x in enumerate(log_odds)
        )
        log_ratio = (
            jnp.sum(proposal[1] - log_densities) + jnp.sum(squares) / 2 + jnp.sum(bound_correction)
        )
        # Rounding can put a primary exactly at zero while its secondary is in.
        is_nested = jnp.all((levels == 0) | (marker_coef[:, 0] != 0))
        is_allowed = is_nested & (submodel.count_markers(levels)[0] <= submodel.prior.max_size)
        is_accepted = is_allowed & (jnp.log(uniform[1]) < log_ratio)
        carry = jax.tree.map(lambda a, b: jnp.where(is_accepted, a, b), proposal, carry)
        return carry, is_accepted.astype(dtype)

    start = state, data.compute_log_densities(state.predictor)
    (state, _), acceptances = jax.lax.scan(run_trajectory, start, (normals, uniforms))
    return state, jnp.mean(acceptances)


def _get_coefficients(positions: list[Array], half_widths: list[Array]) -> list[Array]:
    """Close the gaps."""
    markers = [x - jnp.clip(x, -y, y) for x, y in zip(positions, half_widths, strict=False)]
    return [*markers, positions[-1]]


def _shift_positions(
    positions: list[Array], half_widths: list[Array], distances: list[Array]
) -> list[Array]:
    """Move every position, keeping each secondary out unless its primary is in."""
    if len(half_widths) == 1:
        return [x + y for x, y in zip(positions, distances, strict=True)]
    primary, secondary, fixed = positions

    def shift_secondary(secondary: Array, primary: Array) -> Array:
        return secondary + jnp.where(jnp.abs(primary) > half_widths[0], distances[1] / 2, 0)

    # The symmetric order makes the shift reversible.
    secondary = shift_secondary(secondary, primary)
    # While its secondary is in, a primary skips its gap.
    coef = primary - jnp.sign(primary) * half_widths[0] + distances[0]
    primary = jnp.where(
        jnp.abs(secondary) > half_widths[1],
        coef + jnp.sign(coef) * half_widths[0],
        primary + distances[0],
    )
    return [primary, shift_secondary(secondary, primary), fixed + distances[2]]


def _compute_force_fractions(
    positions: list[Array], half_widths: list[Array], steps: list[Array]
) -> list[Array | int]:
    """Return the fraction of each force to apply."""
    excess = [jnp.abs(x) - y for x, y in zip(positions, half_widths, strict=False)]
    ramps = [
        jnp.clip(0.5 + x / (RAMP_STEPS * y), 0, 1) for x, y in zip(excess, steps, strict=False)
    ]
    if len(ramps) == 2:
        ramps = [jnp.where(excess[1] > 0, 1, ramps[0]), jnp.where(excess[0] > 0, ramps[1], 0)]
    return [*ramps, 1]
