"""Markers that span few directions among the rows, stored as ``basis @ loadings``.

Whitened, the basis has an orthonormal version Q with ``W @ basis = Q @ T``. Projecting the
data on Q leaves an ordinary regression with one row for each direction and design
``T @ loadings``; what lies outside Q has no information on these markers.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.lmm.covariance import Whitening
from jaxsel_kernels.lmm.layout import Layout

Directions = Float[Array, "*batch directions"]


class Reduction(NamedTuple):
    """The linear map T, other columns projected on Q, and those columns' Gram matrix."""

    transform: Callable[[Directions], Directions]
    projected: Float[Array, "columns directions"]
    gram: Float[Array, "columns columns"]


class AbstractSubspace(eqx.Module):
    """A set of markers, and the directions that they span."""

    loadings: eqx.AbstractVar[Float[Array, "markers directions"]]

    def combine_loadings(self, coef: Float[Array, " markers"]) -> Directions:
        """Return ``coef @ loadings``."""
        return coef @ self.loadings

    def compute_kernel(
        self, variances: Float[Array, " markers"]
    ) -> Float[Array, "directions directions"]:
        """Return the covariance of ``combine_loadings`` for independent coefficients."""
        return (self.loadings.T * variances) @ self.loadings

    @abc.abstractmethod
    def expand_to_rows(self, layout: Layout, weights: Directions) -> Float[Array, "*batch rows"]:
        """Return ``basis @ weights``."""

    @abc.abstractmethod
    def reduce(
        self, layout: Layout, whitening: Whitening, columns: Float[Array, "columns rows"]
    ) -> Reduction:
        """Project other columns on the whitened basis."""


class SubjectSubspace(AbstractSubspace):
    """Markers that are constant, or linear in time, within each subject.

    Each subject has one direction for each row of ``basis``. Directions are ordered by
    basis row and then subject.
    """

    loadings: Float[Array, "markers directions"]
    basis: Float[Array, "rank rows"]

    def expand_to_rows(self, layout: Layout, weights: Directions) -> Float[Array, "*batch rows"]:
        return jnp.sum(
            self.basis * layout.broadcast_to_rows(self._split_by_subject(weights)), axis=-2
        )

    def reduce(
        self, layout: Layout, whitening: Whitening, columns: Float[Array, "columns rows"]
    ) -> Reduction:
        rank = len(self.basis)
        basis, columns = whitening.whiten(self.basis, across_sets=False), whitening.whiten(columns)
        # Gram-Schmidt, for all subjects at once. A subject observed at one time has no slope.
        orthonormal, triangular_rows = [], []
        for index in range(rank):
            norm = jnp.sqrt(layout.sum_by_subject(basis[index] ** 2))
            unit = basis[index] * layout.broadcast_to_rows(1 / jnp.where(norm > 0, norm, 1))
            projections = layout.sum_by_subject(unit * basis)
            basis = basis - unit * layout.broadcast_to_rows(projections)
            orthonormal.append(unit)
            triangular_rows.append(projections)

        def transform(weights: Directions) -> Directions:
            by_subject = self._split_by_subject(weights)
            parts = [
                sum(row[k] * by_subject[..., k, :] for k in range(rank)) for row in triangular_rows
            ]
            parts[0] = whitening.effects.whiten_sets(jnp.asarray(parts[0]))
            return jnp.concatenate(parts, axis=-1)

        projected = [layout.sum_by_subject(unit * columns) for unit in orthonormal]
        return Reduction(transform, jnp.concatenate(projected, axis=-1), columns @ columns.T)

    def _split_by_subject(self, weights: Directions) -> Float[Array, "*batch rank subjects"]:
        return weights.reshape(*weights.shape[:-1], len(self.basis), -1)


class CompactSubspace(SubjectSubspace):
    """Constant markers, then products of such markers with time, with one value per subject each.

    A product's loadings are its value times the subject's ``profile`` of time. In this form the
    kernel takes a quarter of the operations, in the layout that multiplies fastest.
    """

    constants: Float[Array, "subjects constant_markers"]
    products: Float[Array, "subjects product_markers"]
    profile: Float[Array, "rank subjects"]

    def combine_loadings(self, coef: Float[Array, " markers"]) -> Directions:
        constants, products = jnp.split(coef, [self.constants.shape[1]])
        return (
            (self.profile * (self.products @ products))
            .at[0]
            .add(self.constants @ constants)
            .ravel()
        )

    def compute_kernel(
        self, variances: Float[Array, " markers"]
    ) -> Float[Array, "directions directions"]:
        weights = jnp.split(variances, [self.constants.shape[1]])
        constants, products = (
            (x * w) @ x.T for x, w in zip((self.constants, self.products), weights, strict=True)
        )
        rank, profile = len(self.profile), self.profile.ravel()
        product_kernel = jnp.tile(products, (rank, rank)) * jnp.outer(profile, profile)
        return product_kernel + jnp.pad(constants, (0, profile.size - len(constants)))


class RowSubspace(AbstractSubspace):
    """Markers that vary freely but outnumber the rows: every row is a direction."""

    loadings: Float[Array, "markers rows"]

    def expand_to_rows(self, layout: Layout, weights: Directions) -> Float[Array, "*batch rows"]:
        return weights

    def reduce(
        self, layout: Layout, whitening: Whitening, columns: Float[Array, "columns rows"]
    ) -> Reduction:
        columns = whitening.whiten(columns)
        return Reduction(whitening.whiten, columns, columns @ columns.T)
