"""Reading the markers of a design, one block at a time."""

import enum
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsel.data.columns import describe_row, parse_numbers
from jaxsel.data.options import LIMITS
from jaxsel.data.terms import encode
from jaxsel.differential.counts import CountModel, compute_log_cpm, flag_low_counts
from jaxsel.differential.design import DifferentialDesign
from jaxsel.differential.options import DifferentialOptions
from jaxsel.differential.unmeasured import find_unmeasured_rows
from jaxsel.errors import InputError

MIN_DETECTED_VALUES = 3
# A sample of markers has about this many cells, counting the design's columns.
SAMPLE_CELLS = 600_000
MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 32, 1000
# The cells that are inspected for rows that were not measured.
PATTERN_CELLS = 2_000_000
# A limit more than this many SDs below the mean does not explain up to this fraction of gaps.
MAX_LIMIT_DEPTH, MAX_FAILED_FRACTION = 4, 0.2


class MarkerStatus(enum.IntEnum):
    """Whether a marker was tested, or why not. Saved fits store these numbers."""

    OK = 0
    TOO_FEW_VALUES = 1
    INFINITE_VALUES = 2
    CONSTANT = 3
    NO_RESIDUAL_VARIANCE = 4
    NOT_CONVERGED = 5
    NOT_ESTIMABLE = 6
    TOO_FEW_COUNTS = 7

    @property
    def label(self) -> str:
        """The text in a result's ``status`` column."""
        return self.name.lower().replace("_", " ")


class MarkerBlock(NamedTuple):
    """Markers on the scale of the model, ``(markers, rows)``.

    Attributes
    ----------
    values
        NaN where missing, and the detection limit where censored.
    is_undetected
        The cells of ``is_missing`` that were measured, as far as is known.
    weights
        The precision weights of counts.
    limits
        Minus infinity for a marker without one, or None if no marker has one.
    detected_counts
        The numbers of values that are neither missing nor censored.
    """

    values: np.ndarray
    is_missing: np.ndarray
    is_undetected: np.ndarray
    weights: np.ndarray | None
    limits: np.ndarray | None
    detected_counts: np.ndarray
    statuses: np.ndarray


class MarkerReader:
    """Reads markers by index. Set ``count_model`` before reading a block of counts.

    ``detection_limit`` is the option of ``fit_differential``, with None for the table's limits.
    """

    def __init__(
        self, table: pd.DataFrame, design: DifferentialDesign, options: DifferentialOptions
    ) -> None:
        self.table, self.design, self.options = table, design, options
        self.names = design.schema.marker_names
        self.count_model: CountModel | None = None
        self.detection_limit = "none" if options.counts else options.detection_limit
        self._limits = np.full(len(self.names), np.nan)
        if self.detection_limit is None and (stated := table.attrs.get(LIMITS)):
            self._limits[:] = [stated.get(name, np.nan) for name in self.names]
        elif not isinstance(self.detection_limit, str | None):
            self._limits[:] = self.detection_limit
        if options.log2:
            self._limits = np.log2(np.where(self._limits > 0, self._limits, np.nan))
        self._has_limits = bool(np.isfinite(self._limits).any())
        is_missing = np.isnan(
            self.read_values(self._space_evenly(PATTERN_CELLS // design.rows.size))
        )
        self.unmeasured = find_unmeasured_rows(design, is_missing, has_limits=self.is_censored)

    @property
    def is_censored(self) -> bool:
        """Whether any marker has a detection limit."""
        return self._has_limits or self.detection_limit == "minimum"

    def read_sample(self) -> MarkerBlock:
        """Return evenly spaced markers, from which to choose the model of all."""
        size = min(SAMPLE_CELLS // self.design.fixed.size, MAX_SAMPLE_SIZE)
        return self.read_block(self._space_evenly(size))

    def _space_evenly(self, size: int) -> np.ndarray:
        size = min(max(size, MIN_SAMPLE_SIZE), len(self.names))
        return np.arange(size) * len(self.names) // size

    def describe_row(self, mask: np.ndarray) -> str:
        """Describe the first of the design's rows in ``mask``."""
        return describe_row(self.table.index[self.design.rows], mask)

    def read_values(self, indices: np.ndarray) -> np.ndarray:
        """Return the markers as the table has them, but for ``log2``."""
        names, rows = [self.names[index] for index in indices.tolist()], self.design.rows
        values = parse_numbers(self.table, names, finite=False).T.take(rows, axis=1)
        if self.options.counts and (is_invalid := (values < 0) | (values == np.inf)).any():
            index = is_invalid.any(axis=1).argmax()
            raise InputError(
                f"Column {names[index]!r} is {values[index, is_invalid[index]][0]:g} in "
                f"{self.describe_row(is_invalid[index])}, which is not a count. Give raw counts, "
                "or leave out counts=True."
            )
        if not self.options.log2:
            return values
        if self.options.detection_limit not in (None, "none"):
            values[values == 0] = np.nan
        if (values <= 0).any():
            # This raises the error that names the cell.
            features = [self.design.schema.markers[index] for index in indices]
            encode(self.table.iloc[rows], features, {}, None, finite=False, logged=names)
        return np.log2(values, out=values)

    def read_block(self, indices: np.ndarray) -> MarkerBlock:
        """Return the markers on the scale of the model, and flag those that cannot be fitted."""
        values, limits = self.read_values(indices), None
        is_missing = np.isnan(values)
        detected_counts = values.shape[1] - np.count_nonzero(is_missing, axis=1)
        is_undetected = is_missing
        if self.unmeasured is not None:
            is_undetected = is_missing & ~self.unmeasured.flag_cells(is_missing)
        if self.is_censored:
            limits = self._get_limits(indices, values, is_undetected)
            detected_counts = (values > limits[:, None]).sum(axis=1)
            is_censored = is_undetected & _flag_plausible_limits(values, limits)[:, None]
            values = np.where(is_censored | (values < limits[:, None]), limits[:, None], values)
            is_missing, is_undetected = is_missing & ~is_censored, is_undetected & ~is_censored
        low, high = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
        conditions = {
            MarkerStatus.INFINITE_VALUES: np.isinf(low) | np.isinf(high),
            MarkerStatus.TOO_FEW_VALUES: detected_counts < MIN_DETECTED_VALUES,
            MarkerStatus.CONSTANT: high <= low + 1e-14 * np.abs(high),
        }
        statuses = np.select(list(conditions.values()), list(conditions)).astype(np.int8)
        weights = None
        if (model := self.count_model) is not None:
            is_low = flag_low_counts(values, model.basis, model.min_count)
            statuses[is_low & (statuses == MarkerStatus.OK)] = MarkerStatus.TOO_FEW_COUNTS
            values = compute_log_cpm(values, model.log_sizes)
            weights = model.compute_weights(values)
        return MarkerBlock(
            values, is_missing, is_undetected, weights, limits, detected_counts, statuses
        )

    def _get_limits(
        self, indices: np.ndarray, values: np.ndarray, is_undetected: np.ndarray
    ) -> np.ndarray:
        limits = self._limits[indices]
        if self.detection_limit == "minimum":
            lowest = np.where(values > -np.inf, values, np.inf).min(axis=1)
            is_incomplete = (is_undetected | (values == -np.inf)).any(axis=1) & np.isfinite(lowest)
            limits = np.where(is_incomplete, np.nextafter(lowest, -np.inf), np.nan)
        return np.where(np.isfinite(limits), limits, -np.inf)


def _flag_plausible_limits(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Tell for which markers the missing values can lie below the limit.

    A few gaps in a marker that is far above its limit are failed measurements. Censoring them would
    add extreme outliers.
    """
    is_observed = np.isfinite(values)
    counts, has_limit = np.maximum(is_observed.sum(axis=1), 1), np.isfinite(limits)
    heights = (
        np.where(is_observed, values, 0) - is_observed * np.where(has_limit, limits, 0)[:, None]
    )
    means, squares = heights.sum(axis=1) / counts, np.einsum("mr,mr->m", heights, heights) / counts
    is_far = means > MAX_LIMIT_DEPTH * np.sqrt(np.maximum(squares - means**2, 0))
    return has_limit & ~(is_far & (counts > (1 - MAX_FAILED_FRACTION) * values.shape[1]))
