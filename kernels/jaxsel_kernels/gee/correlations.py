"""Working correlations within subject. Every estimate gives a positive definite matrix.

Rows are sorted by subject and time. Folds leave out whole subjects, so they can be masked before
or after whitening.
"""

import abc
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.linalg import cholesky, eigh, solve_lower

MAX_CORRELATION = 0.999
# A negative correlation is clipped to this fraction of the value at which the matrix is singular.
NEGATIVE_LIMIT = -0.95
# An estimate this close to a bound is at it, in either precision.
BOUND_TOLERANCE = 1e-5
# The smallest eigenvalue that an unstructured estimate is given.
MIN_EIGENVALUE = 0.02
# An autoregression is fitted to pairs of visits up to this many rows apart.
MAX_SHIFT = 20

Columns = Float[Array, "rows k"]


class AbstractCorrelation(eqx.Module):
    """A correlation structure on one data set's visits."""

    name: eqx.AbstractClassVar[str]
    needs_time: ClassVar[bool] = False

    @classmethod
    @abc.abstractmethod
    def from_visits(
        cls, subjects: Int[np.ndarray, " rows"], times: Float[np.ndarray, " rows"]
    ) -> Self:
        """Index the visits. Runs on the host."""

    @abc.abstractmethod
    def estimate(self, residuals: Float[Array, " rows"], used: Float[Array, " rows"]) -> Array:
        """Fit the parameters to Pearson residuals of mean square 1, or give 0 for zeros."""

    @abc.abstractmethod
    def whiten(self, parameters: Array, columns: Columns) -> Columns:
        """Multiply by a matrix W for which WᵀW is the inverse of the correlation."""

    def is_clipped(self, parameters: np.ndarray) -> bool:
        """Tell whether an estimate was moved to keep the matrix positive definite. On the host."""
        return False

    def count_unidentified(self) -> int:
        """Return the number of parameters that no pair of visits informs. Runs on the host."""
        return 0

    def fit(self, residuals: Float[Array, " rows"], used: Float[Array, " rows"]) -> Array:
        """Fit the parameters to Pearson residuals on the rows that are used."""
        residuals = residuals * used
        dispersion = residuals @ residuals / jnp.sum(used) + jnp.finfo(used.dtype).tiny
        return self.estimate(residuals * jax.lax.rsqrt(dispersion), used)


class Independence(AbstractCorrelation):
    """No correlation."""

    name: ClassVar[str] = "independence"

    @classmethod
    def from_visits(cls, subjects: np.ndarray, times: np.ndarray) -> Self:
        return cls()

    def estimate(self, residuals: Array, used: Array) -> Array:
        return jnp.zeros((), used.dtype)

    def whiten(self, parameters: Array, columns: Columns) -> Columns:
        return columns


class Exchangeable(AbstractCorrelation):
    """One correlation between any two visits."""

    name: ClassVar[str] = "exchangeable"
    subjects: Int[Array | np.ndarray, " rows"]
    visits: Int[Array | np.ndarray, " subjects"]

    @classmethod
    def from_visits(cls, subjects: np.ndarray, times: np.ndarray) -> Self:
        return cls(subjects, np.bincount(subjects))

    def estimate(self, residuals: Array, used: Array) -> Array:
        sums, visits = self._sum_by_subject(jnp.stack([residuals, used], axis=1)).T
        alpha = (sums @ sums - residuals @ residuals) / jnp.maximum(visits @ (visits - 1), 1)
        min_alpha = NEGATIVE_LIMIT / jnp.maximum(jnp.max(self.visits) - 1, 1).astype(used.dtype)
        return jnp.clip(alpha, min_alpha, MAX_CORRELATION)

    def whiten(self, parameters: Array, columns: Columns) -> Columns:
        visits = jnp.asarray(self.visits, columns.dtype)[:, None]
        within, between = (jax.lax.rsqrt(1 + (size - 1) * parameters) for size in (0, visits))
        return (
            within * columns
            + ((between - within) / visits * self._sum_by_subject(columns))[self.subjects]
        )

    def is_clipped(self, parameters: np.ndarray) -> bool:
        return _is_at_bound(parameters, NEGATIVE_LIMIT / max(int(self.visits.max()) - 1, 1))

    def count_unidentified(self) -> int:
        return int(self.visits.max() == 1)

    def _sum_by_subject(self, columns: Columns) -> Float[Array, "subjects k"]:
        return jax.ops.segment_sum(
            columns, self.subjects, self.visits.size, indices_are_sorted=True
        )


class AR1(AbstractCorrelation):
    """``alpha ** lag``, fitted to pairs at all lags by least squares, as in geepack.

    ``lags`` are the distinct ones, in steps of time, and ``pairs[s, i]`` is that between row i
    and the row s + 1 before it. The first lag denotes no pair.
    """

    name: ClassVar[str] = "ar1"
    needs_time: ClassVar[bool] = True
    lags: Float[Array | np.ndarray, " lags"]
    pairs: Int[Array | np.ndarray, "shifts rows"]

    @staticmethod
    def compute_time_step(subjects: np.ndarray, times: np.ndarray) -> float:
        """Return the shortest gap if visits follow a schedule in its multiples, else the median."""
        gaps = np.diff(times)[np.diff(subjects) == 0]
        if not gaps.size:
            return 1.0
        steps = gaps / gaps.min()
        is_scheduled = np.allclose(steps, steps.round(), rtol=1e-6) and np.median(steps) < 10.5
        return float(gaps.min() if is_scheduled else np.median(gaps))

    @classmethod
    def from_visits(cls, subjects: np.ndarray, times: np.ndarray) -> Self:
        shifts = range(1, 1 + np.clip(np.bincount(subjects).max() - 1, 1, MAX_SHIFT))
        previous = np.array([np.roll(np.arange(times.size), shift) for shift in shifts])
        gaps = np.maximum(times - times[previous], 0) * (subjects == subjects[previous])
        steps = (gaps / cls.compute_time_step(subjects, times)).astype(np.float32)
        steps = np.where(np.isclose(steps, steps.round(), atol=0), steps.round(), steps)
        lags, pairs = np.unique(steps, return_inverse=True)
        return cls(lags, pairs.reshape(gaps.shape))

    def estimate(self, residuals: Array, used: Array) -> Array:
        previous = jnp.stack([jnp.roll(residuals, 1 + shift) for shift in range(len(self.pairs))])
        values = jnp.stack([previous * residuals, jnp.broadcast_to(used, previous.shape)], axis=-1)
        totals = jax.ops.segment_sum(values.reshape(-1, 2), self.pairs.ravel(), self.lags.size)
        (products, counts), lags = totals[1:].T, jnp.asarray(self.lags[1:], used.dtype)

        def compute_loss(alpha: Array) -> Array:
            expected = _compute_power(alpha, lags)
            return expected @ (counts * expected - 2 * products)

        def bisect(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bracket[0] + bracket[1]) / 2
            is_increasing = jax.grad(compute_loss)(middle) > 0
            return jnp.where(is_increasing, bracket[0], middle), jnp.where(
                is_increasing, middle, bracket[1]
            )

        # A negative correlation has no fractional power.
        min_alpha = jnp.where(jnp.all(lags == jnp.round(lags)), NEGATIVE_LIMIT, 0)
        grid = jnp.linspace(min_alpha, MAX_CORRELATION, 24, dtype=used.dtype)
        best = jnp.argmin(jax.vmap(compute_loss)(grid))
        bracket = grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 1, grid.size - 1)]
        return jnp.where(jnp.any(products != 0), jax.lax.fori_loop(0, 36, bisect, bracket)[0], 0)

    def whiten(self, parameters: Array, columns: Columns) -> Columns:
        lags = jnp.asarray(self.lags, columns.dtype)
        decay = (
            jnp.minimum(_compute_power(parameters, lags), 1 - 1e-6)
            .at[0]
            .set(0)[self.pairs[0], None]
        )
        return (columns - decay * jnp.roll(columns, 1, axis=0)) * jax.lax.rsqrt(1 - decay**2)

    def is_clipped(self, parameters: np.ndarray) -> bool:
        return _is_at_bound(parameters, NEGATIVE_LIMIT)

    def count_unidentified(self) -> int:
        return int(self.lags.size == 1)


def _is_at_bound(alpha: np.ndarray, min_alpha: float) -> bool:
    return not min_alpha + BOUND_TOLERANCE < alpha < MAX_CORRELATION - BOUND_TOLERANCE


def _compute_power(alpha: Array, lags: Array) -> Array:
    return jnp.abs(alpha) ** lags * jnp.where((alpha < 0) & (lags % 2 == 1), -1, 1)


class Unstructured(AbstractCorrelation):
    """A correlation for each pair of the distinct times.

    ``cells`` is each row's index in a grid of subjects by times, and ``patterns`` are the distinct
    sets of times at which a subject was observed.
    """

    name: ClassVar[str] = "unstructured"
    needs_time: ClassVar[bool] = True
    cells: Int[Array | np.ndarray, " rows"]
    patterns: Bool[Array | np.ndarray, "patterns times"]
    subject_patterns: Int[Array | np.ndarray, " subjects"]

    @classmethod
    def from_visits(cls, subjects: np.ndarray, times: np.ndarray) -> Self:
        distinct, time_indices = np.unique(times, return_inverse=True)
        is_observed = np.zeros((subjects.max() + 1, distinct.size), bool)
        is_observed[subjects, time_indices] = True
        patterns, subject_patterns = np.unique(is_observed, axis=0, return_inverse=True)
        return cls(subjects * distinct.size + time_indices, patterns, subject_patterns.ravel())

    def estimate(self, residuals: Array, used: Array) -> Array:
        values, is_observed = jnp.moveaxis(
            self._scatter_to_grid(jnp.stack([residuals, used], axis=1)), -1, 0
        )
        identity = jnp.eye(values.shape[1], dtype=used.dtype)
        moments = (1 - identity) * (values.T @ values) / jnp.maximum(is_observed.T @ is_observed, 1)
        # Pairwise moments need not form a correlation matrix; shrunk far enough, they do.
        return (
            moments * (1 - MIN_EIGENVALUE) / jnp.maximum(-eigh(moments)[0][0], 1 - MIN_EIGENVALUE)
        )

    def whiten(self, parameters: Array, columns: Columns) -> Columns:
        identity = jnp.eye(len(parameters), dtype=columns.dtype)

        def compute_inverse_factor(
            is_observed: Bool[Array, " times"],
        ) -> Float[Array, "times times"]:
            return solve_lower(
                cholesky(identity + parameters * is_observed * is_observed[:, None]), identity
            )

        whitened = jax.vmap(compute_inverse_factor)(jnp.asarray(self.patterns))[
            self.subject_patterns
        ] @ self._scatter_to_grid(columns)
        return whitened.reshape(-1, columns.shape[1])[self.cells]

    def is_clipped(self, parameters: np.ndarray) -> bool:
        if not np.isfinite(parameters).all():
            return True
        return bool(1 + np.linalg.eigvalsh(parameters)[0] < MIN_EIGENVALUE + BOUND_TOLERANCE)

    def count_unidentified(self) -> int:
        return int((~(self.patterns.T @ self.patterns)).sum() // 2)

    def _scatter_to_grid(self, columns: Columns) -> Float[Array, "subjects times k"]:
        shape = self.subject_patterns.size, self.patterns.shape[1], columns.shape[1]
        flat = jnp.zeros((shape[0] * shape[1], shape[2]), columns.dtype)
        return flat.at[self.cells].set(columns, unique_indices=True).reshape(shape)


CORRELATIONS: dict[str, type[AbstractCorrelation]] = {
    x.name: x for x in (Independence, Exchangeable, AR1, Unstructured)
}
