"""Averages over all iterations, with Monte Carlo errors, in memory that does not grow."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

# Few, long batches, so that even a slowly mixing quantity's are nearly independent.
MAX_BATCHES = 8


class MonteCarloEstimate(NamedTuple):
    """Each quantity's mean, its standard error, and its mean in each chain."""

    mean: np.ndarray
    error: np.ndarray
    by_chain: np.ndarray


@dataclass
class BatchMeansAccumulator:
    """Sums ``(fits, chains, batches, quantities)`` over consecutive batches of iterations.

    Unused batches have length 0. ``sums`` is None if they are on a device, or none were added.
    """

    lengths: np.ndarray = field(default_factory=lambda: np.zeros(MAX_BATCHES))
    sums: np.ndarray | None = None

    def plan_merge(self, length: int) -> np.ndarray:
        """Append a batch's length, and merge the two shortest adjacent batches.

        Return the matrix that does the same to the sums in ``merge_sums``.
        """
        lengths = np.append(self.lengths, length)
        index = 0 if lengths[0] == 0 else int(np.argmin(lengths[:-1] + lengths[1:]))
        matrix = np.delete(np.eye(lengths.size), index, axis=0)
        matrix[index, index] = 1
        self.lengths = matrix @ lengths
        return matrix

    def add(self, sums: np.ndarray, length: int) -> None:
        """Append a batch's sums ``(fits, chains, quantities)``."""
        if self.sums is None:
            self.sums = np.zeros((*sums.shape[:2], self.lengths.size, sums.shape[2]))
        self.sums = merge_sums(self.plan_merge(length), self.sums, sums)

    def compute_estimate(self) -> MonteCarloEstimate | None:
        """Return each fit's averages."""
        return None if self.sums is None else compute_averages(self.sums, self.lengths)


def merge_sums(matrix: Any, sums: Any, new_sums: Any) -> Any:
    """Append ``new_sums`` to ``sums`` as a batch, and apply a matrix from ``plan_merge``."""
    return matrix[:, :-1] @ sums + matrix[:, -1:] * new_sums[..., None, :]


def compute_averages(sums: Any, lengths: Any) -> MonteCarloEstimate:
    """Average all chains. Batches are compared with that mean, so disagreeing chains count."""
    total, chains, is_used = lengths.sum(), sums.shape[1], lengths > 0
    by_chain = sums.sum(axis=2) / total
    mean = by_chain.mean(axis=1)
    deviations = sums - lengths[:, None] * mean[:, None, None]
    squares = (deviations**2 / (lengths + ~is_used)[:, None]).sum(axis=(1, 2))
    error = (squares / (chains * is_used.sum() - 1) / (chains * total)) ** 0.5
    return MonteCarloEstimate(mean, error, by_chain)
