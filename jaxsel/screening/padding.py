"""Padding a screen's arrays, so that cohorts of similar sizes share one compiled program.

With unequal numbers of visits, nearly every replicate of a simulation has its own number of rows.
A padding row is an unused row of the last subject.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxsel.data.design import Frame
from jaxsel.screening.blocks import BLOCK_ELEMENTS
from jaxsel_kernels.padding import round_up_to_size_class
from jaxsel_kernels.screening.columns import SharedColumns
from jaxsel_kernels.screening.intercepts import Reduction
from jaxsel_kernels.screening.projection import GroupedColumns
from jaxsel_kernels.screening.working_model import DiscreteColumns

# The size classes per doubling. One block takes far less time to test than to compile.
COARSE_CLASS_COUNT, FINE_CLASS_COUNT = 4, 16


def count_padded_rows(frame: Frame) -> int:
    """Return the number of rows after padding, which equal numbers of visits do not need."""
    row_count = frame.rows.size
    if _is_balanced(frame):
        return row_count
    is_small = row_count * len(frame.schema.markers) <= BLOCK_ELEMENTS
    return round_up_to_size_class(row_count, COARSE_CLASS_COUNT if is_small else FINE_CLASS_COUNT)


def pad_rows(data: Any, frame: Frame) -> Any:
    """Return a kernel's ``data``, which were built from ``frame``, with the padded sizes."""
    if _is_balanced(frame):
        return data
    row_count = count_padded_rows(frame)

    def pad_fields(*names: str) -> dict[str, Any]:
        return {name: _pad_to_shape(getattr(data, name), row_count) for name in names}

    match data:
        case SharedColumns():
            fields = pad_fields("used", "subjects", "covariates", "response")
            return dataclasses.replace(data, **fields, max_visits=_round_up(data.max_visits))
        case GroupedColumns():
            return dataclasses.replace(
                data,
                **pad_fields("used", "columns", "response"),
                nested=_pad_to_shape(data.nested, len(data.nested), row_count),
                max_cluster_size=_round_up(data.max_cluster_size),
            )
        case DiscreteColumns():
            fields = pad_fields("offset", "times", "series")
            return dataclasses.replace(data, **fields, groups=pad_rows(data.groups, frame))
    return _pad_strata(data._replace(**pad_fields("used", "subjects", "basis", "covariates")))


def _pad_strata(data: Reduction) -> Reduction:
    """Add empty strata and zero basis vectors, whose numbers depend on the numbers of visits."""
    vector_count = len(data.rotation)
    basis_size, stratum_count = _round_up(vector_count), _round_up(data.sizes.size)

    def pad_coordinates(values: Any) -> Any:
        rotated, remainders = np.split(values, [vector_count])
        return np.append(
            _pad_to_shape(rotated, basis_size), _pad_to_shape(remainders, stratum_count)
        )

    return data._replace(
        subject_strata=_pad_to_shape(data.subject_strata, data.visits.size, stratum_count),
        sizes=_pad_to_shape(data.sizes, stratum_count),
        basis=_pad_to_shape(data.basis, data.used.size, basis_size),
        basis_strata=_pad_to_shape(data.basis_strata, basis_size, stratum_count),
        rotation=_pad_to_shape(data.rotation, basis_size, basis_size),
        spectrum=pad_coordinates(data.spectrum),
        counts=pad_coordinates(data.counts),
        response=pad_coordinates(data.response),
    )


def _is_balanced(frame: Frame) -> bool:
    return bool(np.ptp(np.bincount(frame.subjects)) == 0)


def _round_up(size: int) -> int:
    return round_up_to_size_class(size, COARSE_CLASS_COUNT)


def _pad_to_shape(values: Any, *leading_shape: int) -> Any:
    """Pad numbers with 0, and indices with the last index."""
    shape = leading_shape + values.shape[len(leading_shape) :]
    widths = [(0, new - old) for old, new in zip(values.shape, shape, strict=True)]
    return np.pad(values, widths, "edge" if values.dtype.kind in "iu" else "constant")
