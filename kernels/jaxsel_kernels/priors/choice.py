"""Several priors as one, so that fits under different priors can be vmapped together."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from jaxsel_kernels.priors.base import AbstractShrinkagePrior, Scalar, Scales, Vector
from jaxsel_kernels.priors.laplace import AdaptiveLasso, ElasticNet, Lasso, Ridge

# Under a conditional coefficient sampler, these differ only in `init`, `update` and `report`.
INTERCHANGEABLE_PRIORS = (Lasso, AdaptiveLasso, Ridge, ElasticNet)


class PriorChoice(AbstractShrinkagePrior):
    """The prior ``options[index]``. Every option is computed, which is cheap."""

    name: ClassVar[str] = "choice"
    reported: ClassVar[tuple[str, ...]] = ()
    options: tuple[AbstractShrinkagePrior, ...]
    index: Any

    def init(self, n_markers: int, n_subjects: int, dtype: DTypeLike) -> Scales:
        return self._select([x.init(n_markers, n_subjects, dtype) for x in self.options])

    def update(self, key: PRNGKeyArray, scales: Scales, coef: Vector) -> Scales:
        return self._select([x.update(key, scales, coef) for x in self.options])

    def report(self, scales: Scales) -> tuple[Scalar, ...]:
        """Repeat a prior's last value up to the longest report, which changes no diagnosis."""
        reports = [x.report(scales) for x in self.options]
        length = max(map(len, reports))
        return self._select([(*x, *[x[-1]] * (length - len(x))) for x in reports])

    def _select(self, results: Sequence[Any]) -> Any:
        return jax.tree.map(partial(jax.lax.select_n, self.index), *results)


def unify_priors(priors: Sequence[AbstractShrinkagePrior]) -> list[AbstractShrinkagePrior]:
    """Return equivalent priors that have one pytree structure. Runs on the host."""
    structures: list[Any] = list(map(jax.tree.structure, priors))
    templates = dict(zip(structures, priors, strict=True))
    if len(templates) == 1:
        return list(priors)
    return [
        PriorChoice(
            tuple((templates | {key: prior}).values()), np.int32(list(templates).index(key))
        )
        for key, prior in zip(structures, priors, strict=True)
    ]
