"""Each subject's q random effects, and the intercept that a matched set shares.

The Woodbury update of rank q is kept in product form, as q updates of rank one with the intercept
last. It needs no q × q factorization per subject, and holds for a singular covariance too.
"""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsel_kernels.lmm.blocks import Rows
from jaxsel_kernels.lmm.layout import Layout
from jaxsel_kernels.log_sum import Terms

BySubject = Float[Array, "*columns subjects"]


@dataclass
class RandomEffects:
    """Algebra with ``V = A + ratio * zzᵀ + set_ratio * zzᵀ``, the last term across a matched set.

    A is the identity plus the other q - 1 terms, ``inner``. ``direction`` is z whitened by A, and
    ``precisions`` are each subject's zᵀA⁻¹z. ``sets`` holds the index of each subject's set.
    """

    layout: Layout
    inner: "RandomEffects | None"
    direction: Float[Array, " rows"]
    precisions: Float[Array, " subjects"]
    ratio: Array | float
    sets: Int[Array, " subjects"] | None
    set_ratio: Array | float

    def __post_init__(self) -> None:
        self._inflation = 1 + self.ratio * self.precisions
        # Those of the outermost term: one per subject, then one per set.
        self.outer_log_dets = jnp.log(self._inflation)
        if self.sets is not None:
            set_precisions = self._sum_by_set(self.precisions / self._inflation)
            self._set_inflation = 1 + self.set_ratio * set_precisions
            self.outer_log_dets = jnp.append(self.outer_log_dets, jnp.log(self._set_inflation))

    @classmethod
    def from_design(
        cls,
        layout: Layout,
        design: Float[Array, "q rows"],
        ratio: Array | float = 1.0,
        sets: Int[Array, " subjects"] | None = None,
        set_ratio: Array | float = 0.0,
    ) -> Self:
        """Give ``design[0]`` the variance ``ratio``, and each other row the variance 1."""
        inner = cls.from_design(layout, design[1:]) if len(design) > 1 else None
        direction = design[0] if inner is None else inner.whiten(design[0])
        precisions = layout.sum_by_subject(direction**2)
        return cls(layout, inner, direction, precisions, ratio, sets, set_ratio)

    @property
    def log_dets(self) -> Terms:
        """Terms that sum to the log determinant of V. Each array starts with one per subject."""
        return self.outer_log_dets, *(() if self.inner is None else self.inner.log_dets)

    def project(self, rows: Rows) -> tuple[Rows, BySubject]:
        """Return x whitened by A, and each subject's score zᵀA⁻¹x."""
        rows = rows if self.inner is None else self.inner.whiten(rows)
        return rows, self.layout.sum_by_subject(self.direction * rows)

    def compute_correction(self, scores: BySubject) -> Array:
        """Return b, ordered like ``outer_log_dets``, with xᵀV⁻¹x = xᵀA⁻¹x - |b|²."""
        subject_term = jnp.sqrt(self.ratio / self._inflation) * scores
        if self.sets is None:
            return subject_term
        set_scores = self._sum_by_set(scores / self._inflation)
        set_term = jnp.sqrt(self.set_ratio / self._set_inflation) * set_scores
        return jnp.concatenate([subject_term, set_term], axis=-1)

    def whiten(self, rows: Rows, across_sets: bool = True) -> Rows:
        """Apply a matrix W with WᵀW = V⁻¹; unless ``across_sets``, V omits the sets' term."""
        rows, scores = self.project(rows)
        root = jnp.sqrt(self._inflation)
        shifts = self.ratio / (self._inflation + root) * scores
        if self.sets is not None and across_sets:
            shifts += self._compute_set_shifts(scores / self._inflation) / root
        return rows - self.direction * self.layout.broadcast_to_rows(shifts)

    def whiten_sets(self, coordinates: BySubject) -> BySubject:
        """Apply the sets' factor of W to ``coordinates`` along each subject's whitened unit z."""
        if self.sets is None:
            return coordinates
        norms = jnp.sqrt(self.precisions / self._inflation)
        return coordinates - norms * self._compute_set_shifts(norms * coordinates)

    def _sum_by_set(self, values: BySubject) -> Array:
        assert self.sets is not None
        by_set = jax.ops.segment_sum(jnp.moveaxis(values, -1, 0), self.sets, values.shape[-1])
        return jnp.moveaxis(by_set, 0, -1)

    def _compute_set_shifts(self, scores: BySubject) -> BySubject:
        shrinkage = self.set_ratio / (self._set_inflation + jnp.sqrt(self._set_inflation))
        return (shrinkage * self._sum_by_set(scores))[..., self.sets]
