"""One data set, standardized and rotated, for the samplers.

Coefficients are ordered: the intercept, covariates, the effects of the trend and of the random
groups, markers stored as dense columns, then markers stored in a subspace.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsel_kernels.likelihoods import Gaussian
from jaxsel_kernels.lmm.covariance import Covariance, Whitening
from jaxsel_kernels.lmm.subspace import AbstractSubspace

Coefficients = Float[Array, " coefficients"]
Residual = Float[Array, " rows"]


class Scaling(eqx.Module):
    """What was subtracted from, and then divided into, the response and each column."""

    response_mean: Float[Array, ""]
    response_scale: Float[Array, ""]
    means: Coefficients
    scales: Coefficients

    def to_user_units(self, coef: Coefficients) -> Coefficients:
        """Express coefficients in the units of the original data."""
        coef = coef * self.response_scale / self.scales
        return coef.at[0].add(self.response_mean - coef @ self.means)

    def from_user_units(self, coef: Coefficients) -> Coefficients:
        """Undo ``to_user_units``."""
        centred = coef.at[0].add(coef @ self.means - self.response_mean)
        return centred * self.scales / self.response_scale


class Model(eqx.Module):
    """``response ~ Normal(design @ coef, τ²V)``; the first ``n_fixed`` columns are unpenalized.

    The next are effects, in terms of ``term_sizes``. A term's are independent, with one variance.
    ``panels``, which only the fixed-Gram sampler has, are the dense columns again in float32, split
    into blocks of rows. A product with them is up to ten times faster.
    """

    likelihood: Gaussian
    covariance: Covariance
    response: Residual
    columns: Float[Array, "dense rows"]
    panels: Float[Array, "panels dense panel_rows"] | None
    subspace: AbstractSubspace | None
    scaling: Scaling
    n_visits: Float[Array, ""]
    n_fixed: int = eqx.field(static=True)
    term_sizes: tuple[int, ...] = eqx.field(static=True, default=())

    @property
    def first_marker(self) -> int:
        """Index of the first marker among the coefficients."""
        return self.n_fixed + sum(self.term_sizes)

    @property
    def n_dense(self) -> int:
        """Number of columns, of any role, that are stored in full."""
        return len(self.columns)

    @property
    def n_markers(self) -> int:
        """Number of columns under the shrinkage prior."""
        return self.scaling.means.size - self.first_marker

    def stack_columns_and_response(self) -> Float[Array, "dense+1 rows"]:
        """Return the dense columns with the response appended."""
        return jnp.concatenate([self.columns, self.response[None]])

    def expand_to_effects(self, values: Float[Array, " terms"]) -> Float[Array, " effects"]:
        """Repeat each term's value for its effects."""
        return jnp.concatenate(
            [jnp.full(n, x) for n, x in zip(self.term_sizes, values, strict=True)]
        )

    def compute_prior_precision(
        self, variance: Float[Array, " markers"], effect_position: Float[Array, " terms"] | None
    ) -> Coefficients:
        """Return every coefficient's prior precision, given the variances of the penalized ones."""
        precision = 1 / variance
        if effect_position is not None:
            precision = jnp.append(self.expand_to_effects(jnp.exp(-effect_position)), precision)
        return jnp.pad(precision, (self.n_fixed, 0))

    def compute_predictor(self, coef: Coefficients) -> Residual:
        """Return ``design @ coef``."""
        predictor = coef[: self.n_dense] @ self.columns
        if self.subspace is not None:
            weights = self.subspace.combine_loadings(coef[self.n_dense :])
            predictor += self.subspace.expand_to_rows(self.covariance.layout, weights)
        return predictor

    def compute_predictor_change(self, change: Coefficients) -> Residual:
        """Return ``design @ change`` in float32, which suffices for a few posterior SDs."""
        if self.panels is None:
            return self.compute_predictor(change)
        repeated = jnp.broadcast_to(change.astype(self.panels.dtype), self.panels.shape[:2])
        return jnp.einsum("tp,tpw->tw", repeated, self.panels).ravel().astype(change.dtype)

    def compute_score(self, whitening: Whitening, residual: Residual) -> Coefficients:
        """Return ``design.T @ V⁻¹ @ residual``."""
        _, transpose = jax.vjp(self.compute_predictor, self.scaling.means)
        return transpose(whitening.solve(residual))[0]

    def get_marker_columns(self, markers: Int[Array, " k"]) -> Float[Array, "k rows"]:
        """Return the columns of the given markers."""
        index = self.first_marker + markers
        dense = jnp.take(self.columns, index, axis=0, mode="clip")
        if self.subspace is None:
            return dense
        loadings = jnp.take(self.subspace.loadings, index - self.n_dense, axis=0, mode="clip")
        expanded = self.subspace.expand_to_rows(self.covariance.layout, loadings)
        if self.n_dense == self.first_marker:
            return expanded
        return jnp.where((index < self.n_dense)[:, None], dense, expanded)

    def compute_marker_statistics(
        self, whitening: Whitening, markers: Int[Array, " k"], residual: Residual
    ) -> tuple[Float[Array, "k k"], Float[Array, " k"]]:
        """Return XᵀV⁻¹X and XᵀV⁻¹r for the columns X of the given markers."""
        if self.subspace is None or self.n_dense > self.first_marker:
            columns = self.get_marker_columns(markers)
            return whitening.compute_gram(columns), columns @ whitening.solve(residual)
        reduction = self.subspace.reduce(self.covariance.layout, whitening, residual[None])
        columns = reduction.transform(self.subspace.loadings[markers])
        return columns @ columns.T, columns @ reduction.projected[0]

    def compute_marker_predictor(
        self, markers: Int[Array, " k"], coef: Float[Array, " k"]
    ) -> Residual:
        """Return the columns of the given markers times their coefficients."""
        if self.subspace is None or self.n_dense > self.first_marker:
            return coef @ self.get_marker_columns(markers)
        return self.subspace.expand_to_rows(
            self.covariance.layout, coef @ self.subspace.loadings[markers]
        )

    def compute_marker_information(self, whitening: Whitening) -> Float[Array, " markers"]:
        """Return the diagonal of ``markers.T @ V⁻¹ @ markers``."""
        information = whitening.compute_squared_norm(self.columns)[self.first_marker :]
        if self.subspace is None:
            return information
        reduction = self.subspace.reduce(self.covariance.layout, whitening, self.response[None])
        reduced = reduction.transform(self.subspace.loadings)
        return jnp.concatenate([information, jnp.sum(reduced**2, axis=-1)])
