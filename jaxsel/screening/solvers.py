"""The solvers of the screens that have no process."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxsel.data.design import Frame
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Request
from jaxsel.runtime.solver import AbstractSolver
from jaxsel.screening.blocks import (
    AbstractBlockScreen,
    BlockInput,
    BlockReader,
    centre_observed,
    create_block_inputs,
    get_block_status,
)
from jaxsel.screening.options import ScreenOptions
from jaxsel.screening.padding import pad_rows
from jaxsel.screening.reduction import (
    build_shared_columns,
    is_constant_within_subject,
    reduce_frame,
)
from jaxsel_kernels.loops import STEPS_PER_SYNCHRONIZATION
from jaxsel_kernels.scaling import standardize_rows
from jaxsel_kernels.screening.columns import SharedColumns
from jaxsel_kernels.screening.intercepts import Reduction, screen_gee, screen_mixed, screen_ols
from jaxsel_kernels.screening.per_marker import screen_between_subjects, screen_per_marker
from jaxsel_kernels.screening.robust import screen_robust
from jaxsel_kernels.screening.tests import MarkerTest

# The elements of the largest array in one step over a block. A CPU is fastest within its cache.
CPU_STEP_ELEMENTS = 50_000
ACCELERATOR_STEP_ELEMENTS = 2_000_000
# Fewer markers with their own design are padded to this many, and share one compilation.
MIN_TERM_MARKERS = 16
# The model of a binary or count response.
SCORE_MODEL = "score"


def select_model(frame: Frame, options: ScreenOptions) -> str:
    """Return the key of the model to fit.

    If the response is constant within subject, the noise variance is 0 and no estimate of a
    covariance is valid. The subjects' means then hold all the information.
    """
    if options.chosen_family != "gaussian":
        return SCORE_MODEL
    if options.random_groups:
        return "robust"
    if options.chosen_method == "ols":
        return "ols"
    if options.correlation == "independence":
        return "independence"
    if is_constant_within_subject(frame):
        return "between"
    if options.has_process:
        return "process"
    mixed_model = "ml" if options.chosen_test == "lrt" else "reml"
    return {"robust": "robust", "gee": "exchangeable", "lmm": mixed_model}[options.chosen_method]


def get_block_steps(backend: Backend) -> int:
    """Return an optimizer's steps between checks of its convergence."""
    return STEPS_PER_SYNCHRONIZATION if backend.is_accelerator else 1


def build_model_data(
    frame: Frame, row_mask: np.ndarray, model: str
) -> tuple[SharedColumns | Reduction, Any]:
    """Return what complete markers share on the rows in ``row_mask``, and the response's scale.

    Every array gets the leading axes of ``row_mask``.
    """
    build = build_shared_columns if model in ("robust", "between") else reduce_frame
    return build(frame, row_mask, is_grouped=model != "ols")


class AbstractModelSolver(AbstractSolver):
    """Fits the ``model`` of ``select_model`` to each marker."""

    model: str = eqx.field(static=True)
    step_elements: int = eqx.field(static=True, default=CPU_STEP_ELEMENTS)
    block_steps: int = eqx.field(static=True, default=1)

    def configure(self, backend: Backend) -> Self:
        if backend.is_accelerator:
            return dataclasses.replace(
                self, step_elements=ACCELERATOR_STEP_ELEMENTS, block_steps=get_block_steps(backend)
            )
        return self

    def compute_batch_size(self, marker_count: int, elements_per_marker: int) -> int:
        """Return the markers per step: the largest power of two within ``step_elements``."""
        max_size = max(self.step_elements // elements_per_marker, 1)
        return min(1 << max_size.bit_length() - 1, marker_count)

    def screen_complete_markers(
        self, data: SharedColumns | Reduction, markers: Float[Array, "markers rows"]
    ) -> MarkerTest:
        """Test markers without missing cells against the result of ``build_model_data``."""
        values, _, units = standardize_rows(markers, data.used > 0)
        inverse_norm = (data.used.sum() - 1) ** -0.5
        batch_size = self.compute_batch_size(len(markers), data.covariates.size)
        mixed = partial(screen_mixed, block_steps=self.block_steps)
        gee = partial(screen_gee, batch_size=batch_size, block_steps=self.block_steps)
        kernels: dict[str, Callable[..., MarkerTest]] = {
            "robust": partial(screen_robust, batch_size=batch_size),
            "between": partial(screen_between_subjects, batch_size=batch_size),
            "ols": screen_ols,
            "reml": partial(mixed, wald=True),
            "ml": partial(mixed, wald=False),
            "exchangeable": partial(gee, exchangeable=True),
            "independence": partial(gee, exchangeable=False),
        }
        test = kernels[self.model](data, values * inverse_norm * data.used)
        return test.rescale(units * inverse_norm)


class CompleteScreen(AbstractModelSolver, AbstractBlockScreen):
    """Tests ``(markers, rows)`` without missing cells, which share one design."""

    def scale_values(self, values: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        if dtype == "float64":
            return super().scale_values(values, dtype)
        # Values must be centred before they are rounded.
        values, _, units = standardize_rows(values, np.ones(values.shape[1], bool))
        return values, units

    def solve(self, data: SharedColumns | Reduction, markers: Array) -> tuple[MarkerTest, Array]:
        test = self.screen_complete_markers(data, markers)
        return test, get_block_status(test)


class TermScreen(AbstractModelSolver, AbstractBlockScreen):
    """Tests the last of ``(markers, terms, rows)`` beside the others, where no term is NaN."""

    def scale_values(self, values: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        is_observed = ~np.isnan(values).any(axis=1, keepdims=True)
        terms = centre_observed(values, is_observed)
        scales = np.sqrt(np.einsum("mtr,mtr->mt", terms, terms) / is_observed.sum(axis=2))
        scales = np.where(scales > 0, scales, 1)
        terms *= np.where(is_observed, 1, np.nan) / scales[..., None]
        return terms, 1 / scales[:, -1]

    def solve(self, data: SharedColumns, terms: Array) -> tuple[MarkerTest, Array]:
        batch_size = self.compute_batch_size(len(terms), data.covariates.size)
        test = screen_per_marker(data, terms, self.model, batch_size, self.block_steps)
        return test, get_block_status(test)


def create_complete_request(
    frame: Frame, model: str, indices: np.ndarray, read: BlockReader
) -> Request:
    """Request the tests of markers that have no missing cell and are not products."""
    data, response_scale = build_model_data(frame, np.ones(frame.rows.size, bool), model)
    data = pad_rows(data, frame)
    items = create_block_inputs(data, response_scale, indices, data.used.shape, read)
    return Request(CompleteScreen(model), items)


def create_term_request(
    frame: Frame,
    model: str,
    indices: np.ndarray,
    term_count: int,
    read: BlockReader,
    earlier: BlockInput | None = None,
) -> Request:
    """Request the tests of markers that each have their own rows or ``term_count`` terms.

    The data of an ``earlier`` block of the same model are reused if they suit.
    """
    if earlier is not None and isinstance(earlier.data, SharedColumns):
        data, response_scale = earlier.data, earlier.response_scale
    else:
        row_mask = np.ones(frame.rows.size, bool)
        data, response_scale = build_shared_columns(frame, row_mask, is_grouped=model != "ols")
        data = pad_rows(data, frame)
    marker_shape = term_count, data.used.size
    items = create_block_inputs(data, response_scale, indices, marker_shape, read, MIN_TERM_MARKERS)
    return Request(TermScreen(model), items)
