"""Simulated graphs, and responses that follow them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.errors import InputError, check_between, check_choice, check_integer
from jaxsel.network.graph_result import build_edge_names
from jaxsel.network.paths import MAX_NODES
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import AbstractSimulator, Dataset

GRAPHS = ("band", "block", "cluster", "random")
# All replicates of these graphs have the same matrices, which are kept if they are small.
FIXED_GRAPHS = ("band", "block")
MAX_CACHED_NODES = 256
# As in the R package huge, which the paper used: the precision's entries, its minimum eigenvalue,
# the size of a group, and the probability of an edge within a cluster.
EDGE_VALUE = 0.3
MIN_EIGENVALUE = 0.2
GROUP_SIZE = 20
CLUSTER_DENSITY = 0.3
RANDOM_DEGREE = 3
# Matrices of shape (n_responses, n_responses) at a simulation's peak, and bytes per edge's label.
MATRIX_COUNT = 8
BYTES_PER_EDGE = 150


@dataclass(frozen=True)
class GraphSimulator(AbstractSimulator):
    """Standard normal variables ``y1``, ``y2``, ... The truth is each pair's partial correlation.

    ``shape``, if given, is ``(n_subjects, n_responses)``, for a grid in which they vary together.
    """

    graph: str = "band"
    n_subjects: int = 100
    n_responses: int = 50
    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        check_choice("graph", self.graph, GRAPHS)
        if self.shape is not None:
            if np.shape(self.shape) != (2,):
                raise InputError(f"shape must be [subjects, responses], not {self.shape!r}.")
            for name, value in zip(("n_subjects", "n_responses"), self.shape, strict=True):
                object.__setattr__(self, name, value)
        check_integer("n_subjects", self.n_subjects, 5)
        check_integer("n_responses", self.n_responses, 2)
        check_between("n_responses", self.n_responses, 1, MAX_NODES + 1)

    @property
    def table_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self.n_subjects, self.n_responses

    def estimate_bytes(self) -> float:
        # The truth labels every pair of nodes, unless it is the covariates' slopes.
        label_bytes = BYTES_PER_EDGE / 2 if self.true_effects is None else 0
        return super().estimate_bytes() + (8 * MATRIX_COUNT + label_bytes) * self.n_responses**2.0

    @cached_property
    def names(self) -> list[str]:
        """Labels of the variables."""
        return [f"y{index + 1}" for index in range(self.n_responses)]

    def sample_errors(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a precision matrix, its inverse, which has a unit diagonal, and a sample."""
        self.check_size()
        is_edge = rng.random((self.n_responses,) * 2) < self._edge_probabilities
        is_reused = self.graph in FIXED_GRAPHS and self.n_responses <= MAX_CACHED_NODES
        precision, correlation, root = (
            self._fixed_matrices if is_reused else _build_matrices(is_edge)
        )
        sample = rng.standard_normal((self.n_subjects, self.n_responses)) @ root.T
        return precision, correlation, sample

    @property
    def _edge_probabilities(self) -> np.ndarray | float:
        size, nodes = self.n_responses, np.arange(self.n_responses)
        if self.graph == "random":
            return RANDOM_DEGREE / size
        if self.graph == "band":
            return nodes[:, None] + 1 == nodes
        groups = nodes * max(2, round(size / GROUP_SIZE)) // size
        return (CLUSTER_DENSITY if self.graph == "cluster" else 1) * (groups[:, None] == groups)

    @cached_property
    def _fixed_matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return _build_matrices(np.equal(self._edge_probabilities, 1))

    def dataset(self, key: np.ndarray, backend: Backend | None = None) -> Dataset:
        """Simulate the table of one key."""
        precision, covariance, sample = self.sample_errors(np.random.default_rng(key))
        (first, second), diagonal = np.triu_indices(self.n_responses, 1), np.diag(precision)
        partial = -precision[first, second] / np.sqrt(diagonal[first] * diagonal[second])
        truth = pd.Series(partial, build_edge_names(self.names, first, second))
        table = pd.DataFrame(sample, columns=self.names)
        return Dataset(table, truth, {"markers": self.names}, covariance.copy())


@dataclass(frozen=True)
class NetworkSimulator(GraphSimulator):
    """Responses that share the ``slopes`` of independent standard normal ``x1``, ``x2``, ...

    Errors follow the graph, with SD ``noise``. By default that gives the responses SD 1, so the
    slopes are also the standardized ones.
    """

    slopes: Sequence[float] = (0.5, -0.4, 0.3, 0.0, 0.0)
    noise: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.ndim(self.slopes) != 1 or not len(self.slopes):
            raise InputError(f"slopes must be a list of numbers, not {self.slopes!r}.")
        for slope in self.slopes:
            check_between("Each of slopes", slope, -np.inf)
        if self.noise is not None:
            check_between("noise", self.noise, 0)
        elif np.dot(self.slopes, self.slopes) >= 1:
            raise InputError("These slopes alone give the responses an SD above 1. Give `noise`.")

    @property
    def table_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self.n_subjects, len(self.slopes) + self.n_responses

    @cached_property
    def true_effects(self) -> pd.Series:
        """The slope of each covariate, by name."""
        return pd.Series(self.slopes, [f"x{index + 1}" for index in range(len(self.slopes))], float)

    @cached_property
    def _columns(self) -> pd.Index:
        return pd.Index([*self.true_effects.index, *self.names])

    def dataset(self, key: np.ndarray, backend: Backend | None = None) -> Dataset:
        rng, slopes = np.random.default_rng(key), np.array(self.slopes, float)
        _, correlation, errors = self.sample_errors(rng)
        noise = self.noise or np.sqrt(1 - slopes @ slopes)
        covariates = rng.standard_normal((self.n_subjects, slopes.size))
        values = np.hstack([covariates, (covariates @ slopes)[:, None] + noise * errors])
        table, truth = (
            pd.DataFrame(values, columns=self._columns.copy(), copy=False),
            self.true_effects,
        )
        return Dataset(table, truth, {"responses": self.names}, noise**2 * correlation)


def _build_matrices(is_edge: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the precision of the edges above the diagonal, its inverse, and a root of that."""
    upper = np.triu(is_edge, 1)
    precision = EDGE_VALUE * (upper + upper.T)
    np.fill_diagonal(precision, MIN_EIGENVALUE - np.linalg.eigvalsh(precision)[0])
    covariance = np.linalg.inv(precision)
    scales = np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    correlation = covariance / scales
    return precision * scales, correlation, np.linalg.cholesky(correlation)


def simulate_network(*, seed: int = 0, **parameters: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Simulate a table of ``x1``, ... and ``y1``, ...; also return the errors' precision matrix.

    Keywords are the fields of ``NetworkSimulator``, such as ``graph`` and ``n_responses``.
    """
    check_integer("seed", seed, 0)
    network = NetworkSimulator(**parameters)
    dataset = network.dataset(derive_key(seed, "data"))
    precision = np.linalg.inv(dataset.covariance)
    precision[np.abs(precision) < 1e-10 * precision.max()] = 0
    return dataset.table, pd.DataFrame(precision, network.names, network.names)
