"""Splitting a graphical lasso into the independent problems of its connected components."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

# Each size of block is compiled, so there are few: this one, and its multiples by powers of 4.
MIN_BLOCK_SIZE = 128
MIN_NODES_TO_SPLIT = 513


def get_padded_size(size: int) -> int:
    """Round up, but not to a large power of two, whose columns all share a few cache lines."""
    size = max(64, size + -size % 16)
    return size + 8 * (size % 256 == 0)


def find_blocks(sample: np.ndarray, strength: float) -> list[tuple[np.ndarray, int]] | None:
    """Return groups of whole components with their padded sizes, or None if one is too large.

    The solution's components are those of the correlations that exceed the strength (Witten et al.,
    2011; Mazumder and Hastie, 2012). An isolated node is in no group.
    """
    if len(sample) < MIN_NODES_TO_SPLIT:
        return None
    _, labels = connected_components(csr_array(np.abs(sample) > strength), directed=False)
    sizes, groups = np.bincount(labels), list[tuple[list[int], int]]()
    capacity = 0
    for label in np.argsort(-sizes, kind="stable")[: np.sum(sizes > 1)]:
        if sizes[label] > capacity:
            capacity = MIN_BLOCK_SIZE
            while capacity < sizes[label]:
                capacity *= 4
            if 2 * capacity > len(sample):
                return None
            groups.append(([], get_padded_size(capacity)))
        groups[-1][0].append(label)
        capacity -= sizes[label]
    return [(np.flatnonzero(np.isin(labels, members)), size) for members, size in groups]
