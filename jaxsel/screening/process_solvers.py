"""The solvers of the screen with a longitudinal process."""

import dataclasses
from collections import defaultdict
from functools import partial
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsel.data.design import Frame
from jaxsel.errors import InputError
from jaxsel.runtime.algorithm import Cost, Solution
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import FitCoroutine, Request
from jaxsel.runtime.solver import AbstractSolver, SolverInput
from jaxsel.screening.blocks import (
    BYTES_PER_ELEMENT,
    AbstractBlockScreen,
    BlockInput,
    BlockReader,
    compute_block_size,
    create_block_inputs,
    get_block_status,
    split_indices,
)
from jaxsel.screening.padding import count_padded_rows
from jaxsel.screening.reduction import compute_centred_basis
from jaxsel.screening.solvers import create_term_request, get_block_steps
from jaxsel_kernels.lmm.covariance import CovarianceSpec
from jaxsel_kernels.lmm.layout import PaddedLayout, build_padded_layout
from jaxsel_kernels.lmm.model import Model
from jaxsel_kernels.lmm.prepare import Cohort, PreprocessingConfig, prepare
from jaxsel_kernels.processes import AbstractProcess
from jaxsel_kernels.screening.processes import NullFit, fit_null, screen_process
from jaxsel_kernels.screening.tests import MarkerTest
from jaxsel_kernels.status import get_solver_status

# Markers of one block whose mixed models an accelerator fits at once.
ACCELERATOR_BATCH_SIZE = 64


class NullModel(NamedTuple):
    """A cohort without markers, each row's index in its layout and, once solved, its fit."""

    cohort: Cohort
    row_indices: np.ndarray
    fit: NullFit | None = None


class AbstractProcessSolver(AbstractSolver):
    """Fits a random intercept and ``process``, to ``batch_size`` markers at a time or singly."""

    requires_float64: ClassVar[bool] = True
    process: AbstractProcess | None
    batch_size: int | None = eqx.field(static=True, default=None)
    block_steps: int = eqx.field(static=True, default=1)

    def configure(self, backend: Backend) -> Self:
        batch_size = ACCELERATOR_BATCH_SIZE if backend.is_accelerator else None
        return dataclasses.replace(
            self, batch_size=batch_size, block_steps=get_block_steps(backend)
        )

    def prepare_model(self, cohort: Cohort) -> Model:
        """Standardize the cohort, and build its covariance."""
        config = PreprocessingConfig(
            covariance=CovarianceSpec(self.process, random_intercept=True, uniform_prior=False),
            standardize=True,
            row_space=False,
            panels=False,
            sequential=self.batch_size is None,
        )
        return prepare(config, cohort)


class NullModelSolver(AbstractProcessSolver):
    """Fits a ``NullModel``."""

    def estimate_cost(self, item: SolverInput) -> Cost:
        element_count = item.data.cohort.covariates.size + 2 * item.data.cohort.times.size
        return Cost(element_count, BYTES_PER_ELEMENT * element_count, description="The screen")

    def solve(self, data: NullModel, arguments: None) -> tuple[NullFit, Array]:
        fit = fit_null(self.prepare_model(data.cohort), self.block_steps)
        return fit, get_solver_status(jnp.where(fit.converged, 0, 1), 0)


class ProcessScreen(AbstractProcessSolver, AbstractBlockScreen):
    """Tests ``(markers, rows)`` against a fitted ``NullModel`` by the likelihood ratio."""

    def solve(self, data: NullModel, markers: Array) -> tuple[MarkerTest, Array]:
        assert data.fit is not None
        padded = jnp.zeros((data.cohort.times.size, len(markers)))
        padded = padded.at[data.row_indices].set(markers.T)
        model = self.prepare_model(data.cohort._replace(visit_markers=padded))
        test = screen_process(model, data.fit, self.batch_size, self.block_steps)
        units = model.scaling.response_scale / model.scaling.scales[model.n_fixed :]
        return test.rescale(units), get_block_status(test)


def screen_complete_with_process(
    frame: Frame, process: AbstractProcess | None, indices: np.ndarray, read: BlockReader
) -> FitCoroutine[list[Solution]]:
    """Test markers that have no missing cell and are not products, which share one null fit."""
    if not frame.times.any():
        raise InputError("Every visit is at one time, so a process is not identified. Omit it.")
    layout = build_padded_layout(np.bincount(frame.subjects))
    null_model = _build_null_model(frame, layout, np.ones(frame.rows.size, bool), frame.covariates)
    # A scatter drops the padding rows, whose index is out of bounds.
    row_indices = np.full(count_padded_rows(frame), layout.layout.mask.size)
    row_indices[: frame.rows.size] = null_model.row_indices
    null_model = null_model._replace(row_indices=row_indices)
    (null_model,) = yield from _fit_null_models(process, [null_model])
    items = create_block_inputs(null_model, 1.0, indices, row_indices.shape, read)
    return (yield Request(ProcessScreen(process), items))


def screen_terms_with_process(
    frame: Frame,
    process: AbstractProcess | None,
    indices: np.ndarray,
    term_count: int,
    read: BlockReader,
) -> FitCoroutine[list[Solution]]:
    """Test markers that each have their own rows or main effects, and so their own null fit."""
    layout = build_padded_layout(np.bincount(frame.subjects))
    elements_per_marker = frame.rows.size * (frame.covariates.shape[1] + term_count + 4)
    solutions, single_row_indices = [], []
    for block_indices in split_indices(
        indices, compute_block_size(len(indices), elements_per_marker)
    ):
        null_models_by_rank, markers = defaultdict[int, dict[int, NullModel]](dict), {}
        for index, terms in zip(*read(block_indices), strict=True):
            row_mask = ~np.isnan(terms).any(axis=0)
            if np.bincount(frame.subjects, row_mask).max() <= 1:
                single_row_indices.append(index)
                continue
            terms = np.nan_to_num(terms)
            columns = np.column_stack([frame.covariates, terms[:-1].T])
            basis = compute_centred_basis(columns, row_mask)
            basis, markers[index] = basis[:, basis.any(axis=0)], terms[-1:] * row_mask
            null_model = _build_null_model(frame, layout, row_mask, basis)
            null_models_by_rank[basis.shape[1]][index] = null_model
        for null_models in null_models_by_rank.values():
            fitted_models = yield from _fit_null_models(process, list(null_models.values()))
            items = [
                BlockInput(model, 1.0, markers[index].shape, partial(_get_marker, markers, index))
                for index, model in zip(null_models, fitted_models, strict=True)
            ]
            solutions += yield Request(ProcessScreen(process), items)
    if single_row_indices:
        # With one row per subject, no covariance parameter is identified.
        ols_indices = np.array(single_row_indices)
        solutions += yield create_term_request(frame, "ols", ols_indices, term_count, read)
    return solutions


def _get_marker(markers: dict[int, np.ndarray], index: int) -> tuple[np.ndarray, np.ndarray]:
    return np.array([index]), markers[index]


def _fit_null_models(
    process: AbstractProcess | None, models: list[NullModel]
) -> FitCoroutine[list[NullModel]]:
    return (
        yield Request(
            NullModelSolver(process),
            [SolverInput(model) for model in models],
            reduce_solution=lambda solution, item: item.data._replace(fit=solution.value),
        )
    )


def _build_null_model(
    frame: Frame, padded_layout: PaddedLayout, row_mask: np.ndarray, covariates: np.ndarray
) -> NullModel:
    """Put the rows in ``row_mask`` in the layout of all rows, so that no shape changes.

    A subject's missing rows become padding after their observed ones, which stay consecutive.
    """
    layout, padded_count = padded_layout.layout, padded_layout.layout.mask.size
    row_indices = padded_layout.rows[np.argsort(np.lexsort([~row_mask, frame.subjects]))]
    mask = np.zeros(padded_count + 1, bool)
    mask[row_indices] = row_mask

    def pad_rows(values: np.ndarray) -> Array:
        padded = np.zeros((padded_count, *values.shape[1:]))
        padded[row_indices[row_mask]] = values[row_mask]
        return padded  # type: ignore[return-value]

    cohort = Cohort(
        layout=dataclasses.replace(layout, mask=mask[:-1]),  # type: ignore[arg-type]
        buckets=tuple(np.where(mask[x], x, np.int32(padded_count)) for x in padded_layout.buckets),  # type: ignore[misc]
        times=pad_rows(frame.times),
        response=pad_rows(frame.response),
        covariates=pad_rows(covariates),
        visit_markers=pad_rows(covariates[:, :0]),
        loadings=np.zeros((1, layout.n_subjects, 0)),  # type: ignore[arg-type]
        slope_basis=pad_rows(covariates[:, :0]),
    )
    return NullModel(cohort, row_indices)
