"""The solvers of the screen of a binary or count response."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsel.data.design import Frame
from jaxsel.runtime.algorithm import Cost
from jaxsel.runtime.executor import FitCoroutine, Request
from jaxsel.runtime.solver import SolverInput
from jaxsel.screening.blocks import BYTES_PER_ELEMENT, get_block_status
from jaxsel.screening.null_model import (
    AbstractNullModelScreen,
    FittedNullModel,
    GroupCodes,
    build_grouped_columns,
    get_subject_factor,
)
from jaxsel.screening.padding import pad_rows
from jaxsel.screening.reduction import compute_centred_basis
from jaxsel.screening.solvers import SCORE_MODEL, AbstractModelSolver
from jaxsel_kernels.likelihoods import Binomial, Poisson
from jaxsel_kernels.screening.score import (
    NullModel,
    compute_score_tests,
    fit_null_model,
    refit_slopes,
)
from jaxsel_kernels.screening.tests import MarkerTest
from jaxsel_kernels.screening.working_model import DiscreteColumns
from jaxsel_kernels.status import get_solver_status

# In matched sets the number of cases has under this fraction of the binomial variance.
MAX_MATCHED_VARIANCE = 0.25


class DiscreteNullSolver(AbstractModelSolver):
    """Fits ``DiscreteColumns`` without markers."""

    requires_float64: ClassVar[bool] = True

    def estimate_cost(self, item: SolverInput) -> Cost:
        element_count = count_null_elements(item.data)
        return Cost(
            element_count,
            BYTES_PER_ELEMENT * element_count,
            description="The screen",
            remedy="Use fewer random groups, or fewer rows for each subject",
        )

    def solve(self, data: DiscreteColumns, arguments: None) -> tuple[NullModel, Array]:
        null = fit_null_model(data, data.groups.used, self.block_steps)
        return null, get_solver_status(jnp.where(null.converged, 0, 1), 0)


class ScoreScreen(AbstractNullModelScreen):
    """Tests markers against ``DiscreteColumns`` and their ``NullModel``."""

    def solve(self, data: Any, terms: Array) -> tuple[MarkerTest, Array]:
        columns, null = data
        design_batch_size = self.compute_batch_size(len(terms), columns.groups.columns.size)
        batch_size = self.compute_batch_size(len(terms), count_null_elements(columns))
        if self.is_complete:
            batch_size = self.compute_batch_size(len(terms), terms[0].size)
        scores = compute_score_tests(columns, null, terms, self.is_complete, batch_size)
        test = refit_slopes(columns, null, terms, scores, design_batch_size, self.block_steps)
        return test, get_block_status(test)


def count_null_elements(data: DiscreteColumns) -> int:
    """Return the number of elements in the largest arrays of a null fit."""
    return data.groups.columns.size + data.offset.size * data.groups.max_cluster_size


def build_discrete_columns(frame: Frame, family: str, groups: GroupCodes) -> DiscreteColumns:
    """Return the arrays of the model without markers.

    The count families share one model, whose overdispersion is near 0 for Poisson counts.
    """
    row_count, subjects = frame.rows.size, frame.subjects
    basis = compute_centred_basis(frame.covariates, np.ones(row_count, bool)) * row_count**0.5
    covariates = np.column_stack([np.ones(row_count), basis])
    columns, names = build_grouped_columns(frame, groups, covariates, frame.response)

    is_repeat = np.diff(subjects) == 0
    # Rows at one time are sorted by their values, so their subject has no serial order.
    is_unordered = np.isin(subjects, subjects[1:][is_repeat & (np.diff(frame.times) == 0)])
    time_sd = frame.times.std() if np.ptp(frame.times) else 1
    arrays: dict[str, Any] = {
        "offset": np.zeros(row_count) if frame.offset is None else frame.offset,
        "times": (frame.times - frame.times.mean()) / time_sd,
        "series": np.where(is_unordered, -1 - np.arange(row_count), subjects),
    }
    return DiscreteColumns(
        Binomial() if family == Binomial.name else Poisson(),
        columns,
        **arrays,
        subject_factor=names.index(get_subject_factor(frame)),
    )


def fit_discrete_model(
    frame: Frame, family: str, groups: GroupCodes
) -> FitCoroutine[FittedNullModel]:
    """Fit the covariates, the subjects and ``groups`` to a response of a discrete ``family``."""
    columns = pad_rows(build_discrete_columns(frame, family, groups), frame)
    (solution,) = yield Request(DiscreteNullSolver(SCORE_MODEL), [SolverInput(columns)])
    settings = {
        "matched_sets": family == Binomial.name and _resembles_matched_sets(frame),
        "null_converged": bool(solution.value.converged),
        "null_separated": bool(solution.value.is_separated),
    }
    return FittedNullModel(ScoreScreen, (columns, solution.value), 1.0, settings)


def _resembles_matched_sets(frame: Frame) -> bool:
    """Tell whether the subjects' numbers of cases vary far less than independent rows' would."""
    rate = frame.response.mean()
    totals = np.bincount(frame.subjects, frame.response - rate)
    return bool(totals @ totals < MAX_MATCHED_VARIANCE * frame.rows.size * rate * (1 - rate))
