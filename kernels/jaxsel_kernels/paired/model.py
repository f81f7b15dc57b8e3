"""One case-control data set, the prior over models, and a chain's state.

A cluster's ``level`` is how many of its markers are in the model: 0, 1 for the primary alone,
or 2 for both. ``width`` in a shape is the number of markers per cluster, 1 without secondaries.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.likelihoods import Binomial

# The prior SD of the intercept, and of the coefficient of a covariate scaled to SD 1.
FIXED_SD = 10.0


class CaseControl(NamedTuple):
    """Centred columns. ``signs`` is 1 for a case, -1 for a control and 0 for a held-out row."""

    signs: Float[Array, " rows"]
    fixed: Float[Array, "fixed rows"]
    markers: Float[Array, "clusters width rows"]
    likelihood: Binomial = Binomial()

    @property
    def response(self) -> Float[Array, " rows"]:
        """1 for a case and 0 for a control."""
        return (self.signs + 1) / 2

    @property
    def row_mask(self) -> Float[Array, " rows"]:
        """1 for a training row and 0 for a held-out row."""
        return jnp.abs(self.signs)

    def compute_log_densities(self, predictor: Float[Array, " rows"]) -> Float[Array, " rows"]:
        """Return each training row's log likelihood, and 0 for the other rows."""
        return self.row_mask * self.likelihood.compute_log_density(self.response, predictor)

    def compute_derivatives(self, predictor: Float[Array, " rows"]) -> tuple[Array, Array]:
        """Return each row's score and information, in the precision of ``predictor``."""
        response, row_mask = (x.astype(predictor.dtype) for x in (self.response, self.row_mask))
        residual = row_mask * self.likelihood.compute_residual(response, predictor)
        return residual, jnp.abs(residual) - residual**2

    def get_columns(self, clusters: Int[Array, " k"]) -> Float[Array, "k*width rows"]:
        """Return the columns of some clusters."""
        return jnp.take(self.markers, clusters, axis=0, mode="clip").reshape(-1, self.signs.size)


class Problem(NamedTuple):
    """The data, which markers vary in them, and how to undo their scaling.

    A secondary that never varies does not affect the likelihood, so it is sampled like any other
    and reported as absent.
    """

    data: CaseControl
    fixed_means: Float[Array, " fixed"]
    fixed_units: Float[Array, " fixed"]
    marker_means: Float[Array, "clusters width"]
    marker_units: Float[Array, "clusters width"]

    @property
    def has_secondary(self) -> Bool[Array, " clusters"]:
        """Whether each cluster's last marker varies."""
        return self.marker_units[:, -1] > 0

    def to_user_units(
        self,
        fixed: Float[Array, " fixed"],
        members: Int[Array, " k"],
        coef: Float[Array, "k width"],
    ) -> tuple[Float[Array, " fixed"], Float[Array, "k width"]]:
        """Express a model's coefficients in the units of the original data."""
        fixed, coef = fixed * self.fixed_units, coef * self.marker_units[members]
        shift = fixed @ self.fixed_means + jnp.sum(coef * self.marker_means[members])
        return fixed.at[0].add(-shift), coef


class PairedPrior(eqx.Module):
    """The number of clusters is uniform up to ``max_size``, and so is the set given its size.

    The fraction that include their secondary is Beta with mean ``secondary_fraction`` and ``a + b``
    equal to ``1 / secondary_dispersion``; a spread of 0 fixes it. A marker's coefficient is
    ``Normal(0, scale² / s)``, where each position has its ``scale`` and its
    ``s ~ Gamma(scale_shape, scale_shape)``.
    """

    scales: Float[Array, " width"]
    scale_shape: Float[Array, ""]
    secondary_fraction: Float[Array, ""]
    secondary_dispersion: Float[Array, ""]
    max_size: int = eqx.field(static=True)

    def compute_log_odds_of_adding(
        self, size: Array, n_both: Array, n_clusters: int
    ) -> Float[Array, " width"]:
        """Return the log prior odds of adding a cluster, at each level, to a model of ``size``."""
        odds = jnp.where(size < self.max_size, (size + 1) / (n_clusters - size), 0)[None]
        if self.scales.size == 2:
            both = (self.secondary_fraction + self.secondary_dispersion * n_both) / (
                1 + self.secondary_dispersion * size
            )
            odds *= jnp.stack([1 - both, both])
        return jnp.log(odds)


def get_inclusion_mask(
    levels: Int[Array, " k"], markers_per_cluster: int
) -> Bool[Array, "k width"]:
    """Return which markers of each cluster are in the model."""
    return levels[:, None] > jnp.arange(markers_per_cluster)


class PairedState(NamedTuple):
    """The model as a list of its clusters, which come first; the rest is padding at level 0."""

    members: Int[Array, " capacity"]
    levels: Int[Array, " capacity"]
    coef: Float[Array, "capacity width"]
    fixed: Float[Array, " fixed"]
    predictor: Float[Array, " rows"]
    prior_sd: Float[Array, " width"]


class PairedInfo(NamedTuple):
    """One iteration's conditional probabilities of each cluster's levels above 0.

    They average to the posterior probabilities, with less variance than the levels themselves.
    ``acceptance`` is that of the trajectories, whose step size was ``exp(log_step)``.
    """

    inclusion: Float[Array, "clusters width"]
    acceptance: Float[Array, ""]
    log_step: Float[Array, ""]
