"""A model without markers, which is fitted once and against which every marker is tested."""

import itertools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxsel.data.design import Frame
from jaxsel.errors import InputError, format_name_list
from jaxsel.runtime.algorithm import Cost
from jaxsel.runtime.executor import Request
from jaxsel.screening.blocks import (
    BYTES_PER_ELEMENT,
    AbstractBlockScreen,
    BlockInput,
    BlockReader,
    create_block_inputs,
)
from jaxsel.screening.solvers import MIN_TERM_MARKERS, AbstractModelSolver
from jaxsel_kernels.screening.projection import GroupedColumns

# A factor that holds whole subjects and has this many levels replaces them as the clusters. With
# fewer levels, a sandwich over them would lose power for markers that vary within a level.
MIN_CLUSTER_COUNT = 50
# A marker's cost grows with the square of the number of levels of the other factors.
MAX_CROSSED_LEVELS = 500

# Each row's level, from 0, by the name of the factor.
GroupCodes = Mapping[str, np.ndarray]


class AbstractNullModelScreen(AbstractModelSolver, AbstractBlockScreen):
    """Tests the last of ``(markers, terms, rows)`` against a null model.

    Unless ``is_complete``, each marker is tested on the rows where it is not NaN.
    """

    requires_float64: ClassVar[bool] = True
    is_complete: bool = eqx.field(static=True, default=True)

    def estimate_cost(self, item: BlockInput) -> Cost:
        cost = super().estimate_cost(item)
        design_bytes = BYTES_PER_ELEMENT * max(map(np.size, jax.tree.leaves(item.data)))
        return cost._replace(peak_bytes=cost.peak_bytes + design_bytes)


class FittedNullModel(NamedTuple):
    """The ``data`` of a ``solver_type``, whose response was divided by ``response_scale``.

    ``settings`` are what the result keeps of the model.
    """

    solver_type: type[AbstractNullModelScreen]
    data: PyTree
    response_scale: float
    settings: dict[str, Any]

    def create_request(
        self,
        model: str,
        indices: np.ndarray,
        marker_shape: tuple[int, ...],
        read: BlockReader,
        is_complete: bool,
    ) -> Request:
        """Request the tests of markers of the padded shape ``(terms, rows)``."""
        items = create_block_inputs(
            self.data, self.response_scale, indices, marker_shape, read, MIN_TERM_MARKERS
        )
        return Request(self.solver_type(model, is_complete=is_complete), items)


def build_grouped_columns(
    frame: Frame, groups: GroupCodes, covariates: np.ndarray, response: np.ndarray
) -> tuple[GroupedColumns, list[str | None]]:
    """Divide the subjects and ``groups`` into nested and crossed factors, and return their names.

    The name of subjects who have one row each is None.
    """
    factors: dict[str | None, np.ndarray] = {**groups}  # type: ignore[dict-item]
    subject = get_subject_factor(frame)
    factors[subject] = frame.subjects
    counts = {name: int(codes.max()) + 1 for name, codes in factors.items()}
    nested, crossed = [subject], []
    for name in sorted(groups, key=lambda name: -counts[name]):
        finer = [x for x in nested if counts[x] > counts[name]]
        is_large = counts[name] >= MIN_CLUSTER_COUNT or len(finer) < len(nested)
        chain = [*finer, name, *nested[len(finer) :]]
        if is_large and all(
            _is_nested(factors[a], factors[b]) for a, b in itertools.pairwise(chain)
        ):
            nested = chain
        else:
            crossed.append(name)
    crossed_counts = tuple(counts[name] for name in crossed)
    if sum(crossed_counts) > MAX_CROSSED_LEVELS:
        raise InputError(
            f"The random groups {format_name_list(crossed)} have {sum(crossed_counts):,} levels, "
            f"and the screen allows {MAX_CROSSED_LEVELS} that are not nested with the subjects. "
            "Merge levels, or remove one of them from random_groups."
        )
    indicators = [np.eye(counts[name])[factors[name]] for name in crossed]
    arrays: dict[str, Any] = {
        "used": np.ones(len(response)),
        "columns": np.hstack([*indicators, covariates]),
        "response": response,
        "nested": np.array([factors[name] for name in nested]),
    }
    nested_counts = tuple(counts[name] for name in nested)
    columns = GroupedColumns(
        **arrays,
        nested_counts=nested_counts,
        crossed_counts=crossed_counts,
        max_cluster_size=int(np.bincount(arrays["nested"][-1]).max()),
    )
    return columns, [*nested, *crossed]


def get_subject_factor(frame: Frame) -> str | None:
    """Return the name of the subjects' factor, or None if each subject has one row."""
    return frame.schema.subject if frame.subjects[-1] + 1 < frame.rows.size else None


def _is_nested(fine: np.ndarray, coarse: np.ndarray) -> bool:
    """Tell whether each level of ``fine`` is within one level of ``coarse``."""
    parents = np.zeros(fine.max() + 1, coarse.dtype)
    parents[fine] = coarse
    return bool((parents[fine] == coarse).all())
