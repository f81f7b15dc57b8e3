"""The prior of a model without markers."""

from typing import ClassVar

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from jaxsel_kernels.priors.base import AbstractShrinkagePrior, Scalar, Scales, Vector


class EmptyPrior(AbstractShrinkagePrior):
    """A prior on no coefficients, so without hyperparameters."""

    name: ClassVar[str] = "empty"
    reported: ClassVar[tuple[str, ...]] = ()

    def init(self, n_markers: int, n_subjects: int, dtype: DTypeLike) -> Scales:
        return Scales(jnp.ones(0, dtype), jnp.zeros((), dtype), jnp.zeros((), dtype))

    def update(self, key: PRNGKeyArray, scales: Scales, coef: Vector) -> Scales:
        return scales

    def report(self, scales: Scales) -> tuple[Scalar, ...]:
        return ()
