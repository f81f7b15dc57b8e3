"""A normal approximation of the markers' likelihood, from which their proposals are built."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsel_kernels.glmm.model import GLMM, Position, Rows
from jaxsel_kernels.glmm.transport import Noise, Transport
from jaxsel_kernels.linalg import cholesky, factor_gram, orthonormalize, solve_lower
from jaxsel_kernels.lmm.pair_moves import PROMINENT_SHARE
from jaxsel_kernels.random import sample_noise

STRATUM_COUNT = 32
# The rank of the correlations in the mass matrix. A sparse prior leaves few of them in effect.
SPARSE_RANK, DENSE_RANK = 8, 128
POWER_ITERATIONS = 3
# The least fraction of a marker's information that the mass matrix keeps on its diagonal.
MIN_DIAGONAL_FRACTION = 1e-3

Vector = Float[Array, " markers"]


class MarkerApproximation(NamedTuple):
    """The markers' likelihood as a normal density, with all other effects integrated out.

    Attributes
    ----------
    root, information
        ``root @ root.T`` is the information matrix, and ``information`` its diagonal.
    centre, centre_predictor
        The coefficients around which it is taken, and their part of the predictor.
    scores
        Each marker's score at zero, with the others at the centre.
    factors, remainder
        The information is about ``factors.T @ factors + diag(remainder)``.
    probe
        A random combination of the markers with the information 1, which tracks how all of their
        information changes with the variances.
    strata, priorities
        The markers in a table with a column for each stratum, and the weight with which each is
        selected while it is out of the model. That is 0 on padding.
    """

    root: Float[Array, "markers width"]
    information: Vector
    centre: Vector
    centre_predictor: Rows
    scores: Vector
    factors: Float[Array, "rank markers"]
    remainder: Vector
    probe: Rows
    strata: Int[Array, "depth strata"] | None = None
    priorities: Float[Array, "depth strata"] | None = None

    @classmethod
    def build(
        cls, model: GLMM, transport: Transport, position: Position, centre: Vector, is_sparse: bool
    ) -> Self:
        """Approximate the likelihood around the coefficients ``centre``."""
        root = compute_information_root(model, transport, position)
        squares = jnp.sum(root**2, axis=1)
        information = squares + model.slab_precisions
        normalized = root * jax.lax.rsqrt(information)[:, None]
        factors = (root @ _find_principal_axes(normalized, is_sparse)).T
        remainder = information - jnp.sum(factors**2, axis=0)
        remainder = jnp.maximum(remainder, MIN_DIAGONAL_FRACTION * information)
        normals, _ = sample_noise(jax.random.key(1), root.dtype, normal=information.shape)
        weights = normals * jax.lax.rsqrt(information)
        probe = model.compute_marker_predictor(weights) / jnp.linalg.norm(weights @ root)
        centre_predictor = model.compute_marker_predictor(centre)
        noise = Noise.create_zeros(model)
        effects = transport.apply(model, position, model.offset + centre_predictor, noise)
        scores = model.compute_marker_scores(transport.compute_scores(effects.predictor))
        scores += squares * centre
        approximation = cls(
            root.astype(jnp.float32),
            information,
            centre,
            centre_predictor,
            scores,
            factors,
            remainder,
            probe,
        )
        if not is_sparse or model.marker_count < 2:
            return approximation
        strata, priorities = _stratify(normalized, scores**2 / information)
        return approximation._replace(strata=strata, priorities=priorities)

    def compute_predictor(self, model: GLMM, coef: Vector) -> Rows:
        """Return the markers' part of the predictor, to about 1e-7 of its posterior SD."""
        change = model.compute_marker_predictor(coef - self.centre, rounds=True)
        return self.centre_predictor + change

    def build_preconditioner(self, variance: Vector) -> Callable[[Vector], Vector]:
        """Return a square root of the coefficients' approximate covariance, given ``variance``."""
        sds = jax.lax.rsqrt(self.remainder + 1 / variance)
        scaled, identity = self.factors * sds, jnp.eye(len(self.factors), dtype=sds.dtype)
        factor = cholesky(identity + scaled @ scaled.T)
        # I - BᵀL⁻ᵀ(L + I)⁻¹B is a root of (I + BᵀB)⁻¹, for LLᵀ = I + BBᵀ.
        core = solve_lower(factor, solve_lower(factor + identity, identity), transpose=True)
        return lambda vector: sds * (vector - (core @ (scaled @ vector)) @ scaled)

    def compute_gain(self, model: GLMM, transport: Transport, position: Position) -> Array:
        """Return the factor that adapts ``root`` to the variances at ``position``."""
        gain = jnp.linalg.norm(transport.adjust_column(model, position, self.probe)[1])
        # Markers that the covariates determine have no information, and so no finite probe.
        return jnp.where(gain < jnp.inf, gain, 1)


def compute_information_root(
    model: GLMM, transport: Transport, position: Position
) -> Float[Array, "markers width"]:
    """Return a root of the markers' information, with as few columns as is cheap."""

    def compute_root(columns: Array) -> Array:
        return _compress_root(
            jax.vmap(partial(transport.adjust_column, model, position))(columns)[1]
        )

    if model.subspace is None:
        return compute_root(model.markers)
    loadings, layout = model.subspace.loadings, model.covariance.layout
    if len(loadings) <= loadings.shape[1]:
        columns = model.subspace.expand_to_rows(layout, loadings)
        return compute_root(jnp.vstack([model.markers, columns]))
    basis = model.subspace.expand_to_rows(layout, jnp.eye(loadings.shape[1], dtype=loadings.dtype))
    dense, directions = jnp.split(
        compute_root(jnp.vstack([model.markers, basis])), [len(model.markers)]
    )
    return jnp.vstack([dense, loadings @ directions])


def _compress_root(root: Float[Array, "k width"]) -> Float[Array, "k _"]:
    if len(root) >= root.shape[1]:
        return root
    gram = root @ root.T
    # The jitter must exceed the rounding errors of many collinear columns.
    jitter = 100 * jnp.finfo(root.dtype).eps * jnp.diag(gram)
    return factor_gram(gram + jnp.diag(jitter)) * (jnp.diag(gram) > 0)[:, None]


def _find_principal_axes(rows: Float[Array, "markers width"], is_sparse: bool) -> Array:
    """Return orthonormal columns that nearly span the leading right singular vectors."""
    width, rank = rows.shape[1], SPARSE_RANK if is_sparse else DENSE_RANK
    if width <= rank:
        return jnp.eye(width, dtype=rows.dtype)
    start, _ = sample_noise(jax.random.key(0), rows.dtype, normal=(width, rank))

    def iterate(_: Array, axes: Array) -> Array:
        # Adding the axes keeps their rank full where that of the rows is lower.
        return orthonormalize(rows.T @ (rows @ axes) + 0.1 * axes)

    return jax.lax.fori_loop(0, POWER_ITERATIONS, iterate, start)


def _stratify(normalized: Float[Array, "markers width"], z_squares: Vector) -> tuple[Array, Array]:
    """Assign the markers to strata in order of evidence, so that the strongest do not compete."""
    marker_count = z_squares.size
    stratum_count = min(STRATUM_COUNT, marker_count - marker_count % 2)
    evidence = jax.nn.sigmoid(z_squares / 2 - jnp.log(marker_count / 16))
    _, top = jax.lax.top_k(evidence.astype(jnp.float32), stratum_count)
    # A marker that could replace a strong one has little evidence while that one is in.
    shared = evidence[top, None] * (normalized[top] @ normalized.T) ** 4
    evidence = jnp.maximum(evidence, jnp.max(shared, axis=0))
    order = jnp.argsort(-evidence)
    priorities = 1 + PROMINENT_SHARE * marker_count * evidence[order]
    strata, priorities = (
        jnp.pad(x, (0, -marker_count % stratum_count)).reshape(-1, stratum_count)
        for x in (order, priorities)
    )
    return strata, priorities
