"""The rows of each subject's visits, in padded arrays of a few standard sizes.

Rows form a ``(rows_per_tile, tiles)`` grid, stored flat. A tile is a column of that grid and
belongs to one subject, who takes as many consecutive tiles as their visits need. So a sum by
subject is mostly a vectorized sum, and one long series adds no padding to other subjects.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.padding import round_up_to_size_class

ROW_MULTIPLE = 32


class Layout(eqx.Module):
    """The grid of rows. ``mask`` is false on padding, where data are always zero."""

    mask: Bool[Array, " rows"]
    tile_subject: Int[Array, " tiles"]
    n_subjects: int = eqx.field(static=True)

    def reshape_to_grid(
        self, values: Float[Array, "*batch rows"]
    ) -> Float[Array, "*batch rows_per_tile tiles"]:
        """View flat rows as the grid."""
        return values.reshape(*values.shape[:-1], -1, self.tile_subject.size)

    def reduce_tiles(
        self, combine: Callable[[Array, Array], Array], values: Float[Array, "*batch rows"]
    ) -> Float[Array, "*batch tiles"]:
        """Combine each tile's rows. Unrolled, this fuses with the producer of ``values``."""
        rows_per_tile = self.mask.size // self.tile_subject.size
        return functools.reduce(combine, jax.numpy.split(values, rows_per_tile, axis=-1))

    def sum_by_subject(
        self, values: Float[Array, "*batch rows"]
    ) -> Float[Array, "*batch subjects"]:
        """Sum each subject's rows."""
        by_tile = jax.numpy.moveaxis(self.reduce_tiles(operator.add, values), -1, 0)
        sums = jax.ops.segment_sum(
            by_tile,
            self.tile_subject,
            self.n_subjects,
            indices_are_sorted=True,
            mode="promise_in_bounds",
        )
        return jax.numpy.moveaxis(sums, 0, -1)

    def broadcast_to_rows(
        self, values: Float[Array, "*batch subjects"]
    ) -> Float[Array, "*batch rows"]:
        """Repeat each subject's value over their rows, padding included."""
        by_tile = values.at[..., self.tile_subject].get(mode="promise_in_bounds")
        return jax.numpy.tile(by_tile, self.mask.size // self.tile_subject.size)

    def to_sequence(self, values: Float[Array, "*batch rows"]) -> Float[Array, "*batch rows"]:
        """Reorder rows by subject and then visit."""
        return self.reshape_to_grid(values).swapaxes(-1, -2).reshape(values.shape)

    def from_sequence(self, values: Float[Array, "*batch rows"]) -> Float[Array, "*batch rows"]:
        """Undo ``to_sequence``."""
        by_tile = values.reshape(*values.shape[:-1], self.tile_subject.size, -1)
        return by_tile.swapaxes(-1, -2).reshape(values.shape)


class SingleTileLayout(Layout):
    """A layout in which tile ``i`` is all of subject ``i``, so that it needs no scatter."""

    def sum_by_subject(
        self, values: Float[Array, "*batch rows"]
    ) -> Float[Array, "*batch subjects"]:
        return jax.numpy.sum(self.reshape_to_grid(values), axis=-2)[..., : self.n_subjects]

    def broadcast_to_rows(
        self, values: Float[Array, "*batch subjects"]
    ) -> Float[Array, "*batch rows"]:
        padding = [(0, 0)] * (values.ndim - 1) + [(0, self.tile_subject.size - self.n_subjects)]
        by_tile = jax.numpy.pad(values, padding)
        return jax.numpy.tile(by_tile, self.mask.size // self.tile_subject.size)


# For subjects with similar numbers of visits, the row of each visit. Padding points past
# the last row, so that it reads as a fill value and writes nowhere.
Buckets = tuple[Int[Array, "members length"], ...]


class PaddedLayout(NamedTuple):
    """A layout, its buckets, and the row of each visit when sorted by subject and time."""

    layout: Layout
    buckets: Buckets
    rows: Int[np.ndarray, " visits"]

    def pad(self, values: Float[np.ndarray, "visits *columns"]) -> Any:
        """Move sorted visits to their rows, with zeros between. Runs on the host."""
        result = np.zeros((self.layout.mask.size, *values.shape[1:]))
        result[self.rows] = values
        return result


def group_by_length(counts: Int[np.ndarray, " subjects"]) -> dict[int, np.ndarray]:
    """Return the subjects that share each padded length."""
    lengths = np.array(
        [round_up_to_size_class(max(n, 4), 1 if n <= 32 else 2) for n in counts.tolist()]
    )
    return {int(length): np.flatnonzero(lengths == length) for length in np.unique(lengths)}


def build_padded_layout(
    counts: Int[np.ndarray, " subjects"], tile_sizes: Sequence[int] = (1, 2, 4, 8)
) -> PaddedLayout:
    """Lay out subjects with the given numbers of visits. Runs on the host.

    The rows are a multiple of ``ROW_MULTIPLE`` if the best of the ``tile_sizes`` divides it.
    """
    # Handling a tile costs about as much as three rows.
    rows_per_tile = min(tile_sizes, key=lambda w: (w + 3) * np.ceil(counts / w).sum())
    tile_counts = -(-counts // rows_per_tile)
    multiple = ROW_MULTIPLE // rows_per_tile
    n_tiles = multiple * round_up_to_size_class(math.ceil(tile_counts.sum() / multiple), 16)
    tile_subject = np.full(n_tiles, counts.size - 1, np.int32)
    tile_subject[: tile_counts.sum()] = np.repeat(np.arange(counts.size), tile_counts)

    first_visit = np.cumsum(counts) - counts
    visit = np.arange(counts.sum()) - np.repeat(first_visit, counts)
    first_tile = np.repeat(np.cumsum(tile_counts) - tile_counts, counts)
    rows = visit % rows_per_tile * n_tiles + first_tile + visit // rows_per_tile
    mask = np.zeros(rows_per_tile * n_tiles, bool)
    mask[rows] = True

    buckets = []
    for length, members in group_by_length(counts).items():
        bucket = np.full((round_up_to_size_class(members.size, 2), length), mask.size, np.int32)
        member, slot = np.nonzero(np.arange(length) < counts[members, None])
        bucket[member, slot] = rows[first_visit[members[member]] + slot]
        buckets.append(bucket)
    return PaddedLayout(Layout(mask, tile_subject, counts.size), tuple(buckets), rows)  # type: ignore[arg-type]
