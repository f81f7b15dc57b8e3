"""Arranging the design for the kernel.

One factor's levels become the kernel's units, and take in the factors that are nested in it. The
other factors become columns of indicators. The choice affects speed only.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsel.differential.design import DifferentialDesign, RandomTerm, compute_within_deviations
from jaxsel.errors import InputError, format_name_list
from jaxsel_kernels.differential.likelihood import VarianceModel
from jaxsel_kernels.differential.reduction import Layout
from jaxsel_kernels.padding import round_up_to_size_class

MAX_CROSSED_LEVELS = 1000
SIZES_PER_DOUBLING = 8
COARSE_SIZE = 256
# Units are split into chunks if padding each to the largest would multiply the rows by more.
MAX_PADDING_RATIO = 2


class Parameter(NamedTuple):
    """An entry of a random term's covariance matrix, whose index 0 is the intercept."""

    term_index: int
    row: int
    column: int


class ModelArrays(NamedTuple):
    """The kernel's data, and the index of the design's row in each padded row."""

    layout: Layout
    model: VarianceModel | None
    row_indices: np.ndarray


def list_parameters(terms: Sequence[RandomTerm]) -> list[Parameter]:
    """Return the variances and covariances, in the kernel's order."""
    return [
        Parameter(index, row, column)
        for index, term in enumerate(terms)
        for row in range(1 + len(term.slope_names))
        for column in range(row + 1)
    ]


def compute_standardization(term: RandomTerm) -> np.ndarray:
    """Return the matrix that maps ``[1, slopes]`` to the kernel's centred and scaled columns."""
    scales = [compute_within_deviations(x, term.codes).std() for x in term.slopes.T]
    matrix = np.eye(1 + len(scales))
    matrix[0, 1:] = -term.slopes.mean(axis=0)
    return matrix / [1, *scales]


def compute_random_columns(term: RandomTerm) -> np.ndarray:
    """Return the columns that one level's random effects multiply in the kernel."""
    return np.column_stack([np.ones(term.codes.size), term.slopes]) @ compute_standardization(term)


def build_arrays(design: DifferentialDesign, *, pads_coarsely: bool = False) -> ModelArrays:
    """Return the kernel's data. With ``pads_coarsely``, very different sizes share a shape."""
    fixed, terms = design.orthogonal_basis[0], design.random_terms
    row_count, p = fixed.shape
    units, children = _choose_units(terms, p) if terms else (np.arange(row_count), {})
    random = crossed = fixed[:, :0]
    # Each term's first column among the unit's random effects, or among all columns.
    starts = []
    for index, term in enumerate(terms):
        starts.append(random.shape[1] if index in children else p + crossed.shape[1])
        if index in children:
            indicators = np.eye(children[index].max() + 1)[children[index], :, None]
            products = indicators * compute_random_columns(term)[:, None]
            random = np.hstack([random, products.reshape(row_count, -1)])
        elif crossed.shape[1] + term.level_count <= MAX_CROSSED_LEVELS:
            crossed = np.hstack([crossed, np.eye(term.level_count)[term.codes]])
        else:
            raise InputError(
                f"The random terms {format_name_list(x.name for x in terms)} cross each other with "
                f"more than {MAX_CROSSED_LEVELS:,} levels. Remove one of the random_groups."
            )
    row_indices, row_mask, chunk_units = _split_into_chunks(units, pads_coarsely)
    columns = fixed, crossed, random, _build_dispersion(terms, row_count)
    column_count = p + crossed.shape[1] + 1
    arrays: list[Any] = [x[row_indices] * row_mask[..., None] for x in columns]
    arrays += [row_mask, chunk_units, _find_classes(units, random, len(row_mask), column_count)]
    model = _build_model(terms, children, starts, random.shape[1], column_count) if terms else None
    return ModelArrays(Layout(*arrays), model, row_indices.ravel())


def _build_model(
    terms: Sequence[RandomTerm],
    children: dict[int, np.ndarray],
    starts: list[int],
    q: int,
    column_count: int,
) -> VarianceModel:
    parameters = list_parameters(terms)
    widths = np.array([1 + len(term.slope_names) for term in terms])
    shapes = (q, q), (column_count,), (widths.sum(), widths.sum())
    arrays: list[Any] = [np.zeros((len(parameters), *shape)) for shape in shapes]
    unit_basis, masks, matrix_basis = arrays
    for k, (index, row, column) in enumerate(parameters):
        entries = np.array([[row, column], [column, row]])
        matrix_basis[k, *entries + widths[:index].sum()] = 1
        if index in children:
            for child in range(children[index].max() + 1):
                unit_basis[k, *entries + starts[index] + child * widths[index]] = 1
        else:
            masks[k, starts[index] : starts[index] + terms[index].level_count] = 1
    return VarianceModel(unit_basis, masks if masks.any() else None, matrix_basis)


def _build_dispersion(terms: Sequence[RandomTerm], row_count: int) -> np.ndarray:
    """Return a basis of the slopes' columns and their squares."""
    slopes = np.hstack(
        [np.zeros((row_count, 0)), *(compute_random_columns(x)[:, 1:] for x in terms)]
    )
    columns = np.hstack([slopes, slopes**2])
    basis, values, _ = np.linalg.svd(columns - columns.mean(axis=0), full_matrices=False)
    return basis[:, values > 1e-8 * values.max(initial=0)] * np.sqrt(row_count)


def _choose_units(terms: Sequence[RandomTerm], p: int) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Return each row's unit and, by nested term, the index of each row's level in its unit."""
    choices = []
    for index, outer in enumerate(terms):
        nested = {
            i: x
            for i, term in enumerate(terms)
            if (x := _index_within_units(term.codes, outer.codes)) is not None
        }
        for children in (nested, {index: nested[index]}):
            crossed = [term for i, term in enumerate(terms) if i not in children]
            if not any(term.slope_names for term in crossed):
                q = sum(
                    (x.max() + 1.0) * (1 + len(terms[i].slope_names)) for i, x in children.items()
                )
                columns = p + 1.0 + sum(term.level_count for term in crossed)
                cost = outer.level_count * (2 * (q * columns) ** 2 + 3 * q**4) + 6 * columns**3
                choices.append((cost, outer.codes, children))
    return min(choices, key=lambda choice: choice[0])[1:]


def _index_within_units(codes: np.ndarray, units: np.ndarray) -> np.ndarray | None:
    """Number the levels within each unit, or return None if a level is in two units."""
    level_units = np.zeros(codes.max() + 1, int)
    level_units[codes] = units
    return rank_within(level_units)[codes] if (level_units[codes] == units).all() else None


def rank_within(codes: np.ndarray) -> np.ndarray:
    """Return the number of earlier entries that have the same code."""
    order, ranks = np.argsort(codes, kind="stable"), np.empty_like(codes)
    ranks[order] = np.arange(codes.size) - np.searchsorted(codes[order], codes[order])
    return ranks


def _split_into_chunks(
    units: np.ndarray, pads_coarsely: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return each padded row's index in the design, its mask, and each chunk's unit if needed."""
    counts = np.bincount(units)
    is_split = counts.max() > MAX_PADDING_RATIO * counts.mean()
    size = int(np.ceil(counts.mean())) if is_split else counts.max()
    chunk_counts = -(-counts // size)
    chunk_count = round_up_to_size_class(chunk_counts.sum(), SIZES_PER_DOUBLING)
    if pads_coarsely:
        chunk_count = COARSE_SIZE * 4 ** max(0, math.ceil(math.log2(chunk_count / COARSE_SIZE) / 2))
    slots = (np.cumsum(chunk_counts) - chunk_counts)[units] * size + rank_within(units)
    indices = np.full((chunk_count, size), -1)
    indices.flat[slots] = np.arange(units.size)
    chunk_units = np.resize(np.repeat(np.arange(counts.size), chunk_counts), chunk_count)
    return indices.clip(0), indices >= 0, chunk_units if is_split else None


def _find_classes(
    units: np.ndarray, random: np.ndarray, padded_count: int, column_count: int
) -> np.ndarray:
    """Flag the units that have equal cross-products. With too many classes to gain, return none."""
    if not (q := random.shape[1]):
        return np.zeros((0, padded_count))
    products = np.zeros((units.max() + 1, q, q))
    np.add.at(products, units, random[:, :, None] * random[:, None])
    _, classes = np.unique(products.reshape(-1, q * q).round(10) + 0, axis=0, return_inverse=True)
    class_count = classes.max() + 1
    if 2 * class_count * q * column_count > padded_count:
        class_count = 0
    indicators = np.zeros((class_count, padded_count))
    indicators[:, : classes.size] = classes == np.arange(class_count)[:, None]
    return indicators
