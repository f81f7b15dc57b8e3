"""The solvers of the robust screen with ``random_groups``."""

import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsel.data.design import Frame
from jaxsel.runtime.algorithm import Cost
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import FitCoroutine, Request
from jaxsel.runtime.solver import AbstractSolver, SolverInput
from jaxsel.screening.blocks import BYTES_PER_ELEMENT, get_block_status
from jaxsel.screening.null_model import (
    AbstractNullModelScreen,
    FittedNullModel,
    GroupCodes,
    build_grouped_columns,
)
from jaxsel.screening.padding import pad_rows
from jaxsel.screening.reduction import build_shared_columns
from jaxsel.screening.solvers import get_block_steps
from jaxsel_kernels.screening.grouped import GroupVariances, fit_variances, screen_grouped
from jaxsel_kernels.screening.projection import GroupedColumns
from jaxsel_kernels.screening.tests import MarkerTest
from jaxsel_kernels.status import get_solver_status


class VarianceSolver(AbstractSolver):
    """Fits the variances of ``GroupedColumns``."""

    requires_float64: ClassVar[bool] = True
    block_steps: int = eqx.field(static=True, default=1)

    def configure(self, backend: Backend) -> Self:
        return dataclasses.replace(self, block_steps=get_block_steps(backend))

    def estimate_cost(self, item: SolverInput) -> Cost:
        element_count = item.data.columns.size
        return Cost(
            element_count,
            BYTES_PER_ELEMENT * element_count,
            description="The screen",
            remedy="Use fewer random groups",
        )

    def solve(self, data: GroupedColumns, arguments: None) -> tuple[GroupVariances, Array]:
        variances = fit_variances(data, self.block_steps)
        return variances, get_solver_status(jnp.where(variances.converged, 0, 1), 0)


class GroupedScreen(AbstractNullModelScreen):
    """Tests markers against ``GroupedColumns`` and their ``GroupVariances``."""

    def solve(self, data: Any, terms: Array) -> tuple[MarkerTest, Array]:
        columns, variances = data
        batch_size = self.compute_batch_size(len(terms), columns.columns.size)
        test = screen_grouped(columns, variances, terms, self.is_complete, batch_size)
        return test, get_block_status(test)


def fit_groups(frame: Frame, groups: GroupCodes) -> FitCoroutine[FittedNullModel]:
    """Fit the variances of the subjects and of ``groups``, for a continuous response."""
    shared, scale = build_shared_columns(frame, np.ones(frame.rows.size, bool), is_grouped=True)
    columns, names = build_grouped_columns(frame, groups, shared.covariates, shared.response)  # type: ignore[arg-type]
    columns = pad_rows(columns, frame)
    (solution,) = yield Request(VarianceSolver(), [SolverInput(columns)])
    noise = float(solution.value.noise_variance * scale**2)
    variances = dict(zip(names, (noise * solution.value.ratios).tolist(), strict=True))
    residual = noise + variances.pop(None, 0)
    settings = {"variances": [*map(list, variances.items()), ["residual", residual]]}
    return FittedNullModel(GroupedScreen, (columns, solution.value), float(scale), settings)
