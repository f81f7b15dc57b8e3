"""Ranking the markers on each of many training sets."""

from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsel.data.design import Frame
from jaxsel.runtime.algorithm import Cost, get_shape_key
from jaxsel.runtime.executor import FitCoroutine
from jaxsel.screening.blocks import BYTES_PER_ELEMENT, compute_block_size, get_block_status
from jaxsel.screening.discrete import build_discrete_columns, count_null_elements
from jaxsel.screening.options import ScreenOptions
from jaxsel.screening.solvers import (
    SCORE_MODEL,
    AbstractModelSolver,
    build_model_data,
    select_model,
)
from jaxsel.screening.splits import AbstractSplitSolver, SplitInput
from jaxsel.screening.tabulation import compute_p_values, is_collinear
from jaxsel_kernels.scaling import impute_row_means
from jaxsel_kernels.screening.score import compute_score_tests, fit_null_model
from jaxsel_kernels.screening.tests import MarkerTest
from jaxsel_kernels.screening.working_model import DiscreteColumns


class TrainingSets(NamedTuple):
    """The arrays that all sets share as ``data``, and a mask of whole subjects' rows for each set.

    ``data`` is the markers and, for a binary or count response, the model's other columns. The
    ``max_count`` best of the first ``marker_count`` markers are kept.
    """

    frame: Frame
    data: tuple[Float[np.ndarray, "blocks markers rows"], DiscreteColumns | None]
    row_masks: Bool[np.ndarray, "sets rows"]
    marker_count: int
    max_count: int


class TrainingSetScreen(AbstractModelSolver, AbstractSplitSolver):
    """Ranks all markers on each of some ``TrainingSets``.

    If ``has_missing``, a missing cell takes its marker's mean in the training set.
    """

    has_missing: bool = eqx.field(static=True, default=False)

    def get_batch_key(self, item: SplitInput) -> Hashable:
        # These determine every shape of `build_model_data`.
        frame = item.problem.frame
        visit_counts = np.sort(np.bincount(frame.subjects))
        return get_shape_key(item.problem.data), frame.covariates.shape, visit_counts.tobytes()

    def estimate_cost(self, item: SplitInput) -> Cost:
        blocks, columns = item.problem.data
        block_count, block_size, row_count = blocks.shape
        element_count = block_size * (row_count + block_count)
        element_count += 0 if columns is None else count_null_elements(columns)
        peak_bytes = BYTES_PER_ELEMENT * element_count + blocks.nbytes
        return Cost(blocks.size, peak_bytes, description="The screen")

    def build_arguments(self, problem: TrainingSets, indices: np.ndarray) -> Any:
        return build_model_data(problem.frame, problem.row_masks[indices], self.model)[0]

    def reduce_values(
        self, problem: TrainingSets, indices: np.ndarray, values: MarkerTest
    ) -> np.ndarray:
        test = jax.tree.map(lambda x: x.reshape(len(x), -1)[:, : problem.marker_count], values)
        keys = [np.where(is_collinear(test), np.nan, -np.abs(test.corrected_statistic))]
        if self.ranks_by_p_value:
            is_first_row = np.diff(problem.frame.subjects, prepend=-1) > 0
            subject_counts = (problem.row_masks[indices] & is_first_row).sum(axis=1, keepdims=True)
            keys.append(0 * keys[0] + compute_p_values(test, self.model, subject_counts))
        return np.lexsort(keys)[:, : problem.max_count].copy()

    @property
    def ranks_by_p_value(self) -> bool:
        """Whether the statistic's degrees of freedom differ widely between markers."""
        return self.model in ("robust", "exchangeable", SCORE_MODEL)

    def select_sort_keys(self, tests: MarkerTest) -> MarkerTest:
        """Set the fields that ``reduce_values`` ignores to None, which is not transferred."""
        names = ["corrected_statistic", "unique"]
        names += ["df", "sign_flip_statistic"] * self.ranks_by_p_value
        ignored: dict[str, Any] = {name: None for name in tests._fields if name not in names}
        return tests._replace(**ignored)

    def fill_markers(self, markers: Array, used: Array) -> Array:
        """Return ``markers`` without missing cells, given the rows that are ``used``."""
        return impute_row_means(markers, used > 0) if self.has_missing else markers

    def solve(self, data: Any, arguments: Any) -> tuple[MarkerTest, Array]:
        def test_block(markers: Array) -> MarkerTest:
            filled = self.fill_markers(markers, arguments.used)
            return self.screen_complete_markers(arguments, filled)

        tests = jax.lax.map(test_block, data[0])
        return self.select_sort_keys(tests), get_block_status(tests)


class TrainingSetScoreScreen(TrainingSetScreen):
    """The same for a binary or count response, with one null model for each training set."""

    requires_float64: ClassVar[bool] = True

    def build_arguments(self, problem: TrainingSets, indices: np.ndarray) -> np.ndarray:
        return 1.0 * problem.row_masks[indices]

    def solve(self, data: Any, used: Array) -> tuple[MarkerTest, Array]:
        blocks, columns = data
        null = fit_null_model(columns, used, self.block_steps)
        batch_size = self.compute_batch_size(*blocks.shape[1:])

        def test_block(markers: Array) -> MarkerTest:
            terms = self.fill_markers(markers, used)[:, None]
            return compute_score_tests(columns, null, terms, True, batch_size).test

        tests = jax.lax.map(test_block, blocks)
        return self.select_sort_keys(tests), get_block_status(tests)


def rank_markers(
    frame: Frame,
    markers: np.ndarray,
    training_masks: np.ndarray,
    method: str,
    max_count: int,
    family: str = "gaussian",
) -> FitCoroutine[np.ndarray]:
    """Return, for each training set, the ``max_count`` markers with the strongest tests.

    ``markers`` are standardized, may hold NaN, and have the shape ``(markers, rows)``. A binary or
    count ``family`` has only the score test, whatever the ``method``.
    """
    marker_count, row_count = markers.shape
    size = compute_block_size(marker_count, row_count)
    blocks = np.pad(markers, [(0, -marker_count % size), (0, 0)]).reshape(-1, size, row_count)
    has_missing = bool(np.isnan(markers).any())
    if family == "gaussian":
        model = select_model(frame, ScreenOptions(method))
        solver, columns = TrainingSetScreen(model, has_missing=has_missing), None
    else:
        solver = TrainingSetScoreScreen(SCORE_MODEL, has_missing=has_missing)
        columns = build_discrete_columns(frame, family, {})
    problem = TrainingSets(frame, (blocks, columns), training_masks, marker_count, max_count)
    return (yield from solver.solve_splits(problem, len(training_masks)))
