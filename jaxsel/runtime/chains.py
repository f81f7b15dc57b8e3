"""What advances and diagnoses a batch's chains, as the loop in ``mcmc`` sees it."""

import abc
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jaxsel.runtime.algorithm import FinishedItems
from jaxsel.runtime.callback import RunState
from jaxsel.runtime.compilation import vmap_over_batch
from jaxsel.runtime.keys import wrap_sampler_key
from jaxsel_kernels.diagnostics import Diagnostics
from jaxsel_kernels.sampler import AbstractSampler


class FitScores(NamedTuple):
    """What a sweep stores of a fit: its selection, and its ``metrics`` and ``details`` by name."""

    is_selected: Any
    metrics: Mapping[str, Any]
    details: Mapping[str, Any]


class AbstractScorer(eqx.Module):
    """Reduces a finished fit's arrays where they are, with NumPy or JAX."""

    @abc.abstractmethod
    def score_fit(self, diagnostics: Diagnostics, averages: Any, summary: Any) -> FitScores:
        """Return the scores of one fit."""


class SamplingResult(NamedTuple):
    """One fit's output. All fields after ``diagnostics`` are None unless requested."""

    iterations: int
    thin: int
    diagnostics: Diagnostics
    averages: Any
    draws: Any
    summary: Any
    scores: FitScores | None = None

    def load_arrays(self) -> "SamplingResult":
        """Return the result with NumPy arrays, also where they were left on an accelerator."""
        return SamplingResult(self.iterations, self.thin, *jax.tree.map(np.asarray, self[2:]))


class SharedProblems(eqx.Module):
    """The problems of a batch, in which several fits may have one data set.

    Fit ``i`` has ``data[data_indices[i]]``, paired with ``arguments[i]`` unless those are None.
    With ``prepare``, the data sets are ``prepare(**data)``, which an accelerator computes in the
    program that starts the chains.
    """

    data: PyTree
    data_indices: Any
    arguments: PyTree = None
    prepare: Callable[..., PyTree] | None = eqx.field(static=True, default=None)

    def get_data(self, fit_index: ArrayLike) -> PyTree:
        """Return a fit's data set."""
        return take_entry(self.data, self.data_indices[fit_index])

    def map_fits(self, function: Callable[..., PyTree], *trees: PyTree) -> PyTree:
        """Apply ``function`` to each fit's problem and its entry of each of ``trees``."""

        def apply(fit_index: Array, *entries: PyTree) -> PyTree:
            arguments = take_entry(self.arguments, fit_index)
            return function(build_problem(self.get_data(fit_index), arguments), *entries)

        return vmap_over_batch(apply)(jnp.arange(len(self.data_indices)), *trees)


class AbstractChains(abc.ABC):
    """A batch's chains and draws. Methods update ``run``, and compute at least ``fit_indices``."""

    @abc.abstractmethod
    def init_state(self) -> RunState:
        """Return the state before the first iteration."""

    @abc.abstractmethod
    def tune(self, run: RunState) -> Array:
        """Tune for the next window, and return whether each fit's warm-up has succeeded."""

    @abc.abstractmethod
    def run_window(self, run: RunState, fit_indices: np.ndarray, iteration_count: int) -> None:
        """Run a window of warm-up."""

    @abc.abstractmethod
    def schedule_check(self, run: RunState) -> None:
        """Set ``run.check_at``, after thinning the stored draws if they fill their storage."""

    @abc.abstractmethod
    def sample_chunk(self, run: RunState, fit_indices: np.ndarray) -> None:
        """Store a bounded number of draws, not beyond ``run.check_at``."""

    @abc.abstractmethod
    def check_fits(self, run: RunState, fit_indices: np.ndarray) -> FinishedItems:
        """Return the results of the fits that have converged, failed or reached the limit."""


def get_scorer(item: Any) -> AbstractScorer | None:
    """Return an item's ``scorer``, which is optional."""
    return getattr(item, "scorer", None)


def build_problem(data: PyTree, arguments: PyTree) -> PyTree:
    """Return what the sampler takes for one fit of ``SharedProblems``."""
    return data if arguments is None else (data, arguments)


def find_distinct_data(
    items: Sequence[Any], get_data_key: Callable[[Any], Hashable]
) -> tuple[list[Any], np.ndarray]:
    """Return an item for each data set, and each item's index among those.

    A padded batch gets as many data sets as a full one, so that both use one compiled program.
    """
    distinct = {get_data_key(item): item for item in items}
    indices = {key: index for index, key in enumerate(distinct)}
    padded_count = math.ceil(len(distinct) * len(items) / len(set(map(id, items))))
    padding = [items[-1]] * (padded_count - len(distinct))
    data_indices = np.array([indices[get_data_key(item)] for item in items], np.int32)
    return [*distinct.values(), *padding], data_indices


def take_entry(tree: PyTree, index: ArrayLike) -> PyTree:
    """Index traced arrays along their first axis. A single entry stays unbatched under vmap."""
    return jax.tree.map(lambda x: x[0] if len(x) == 1 else x.at[index].get(mode="clip"), tree)


def copy_entry(tree: PyTree, index: Any) -> Any:
    """Index host arrays along their first axis. A view would keep the whole batch alive."""
    return jax.tree.map(lambda x: x[index].copy() if len(x) > 1 else x[index], tree)


def init_fit(sampler: AbstractSampler, problem: PyTree, keys: Array) -> tuple[PyTree, PyTree]:
    """Return the states of a fit's chains, and their statistics."""

    def init_chain(chain_keys: Array) -> tuple[PyTree, PyTree]:
        state, info = sampler.init(wrap_sampler_key(chain_keys[0]), problem)
        return state, sampler.extract_statistics(state, info)

    return vmap_over_batch(init_chain)(keys)


def tune_fits(
    sampler: AbstractSampler,
    problems: SharedProblems,
    totals: list[PyTree],
    iteration_count: Array,
    window: Array,
) -> tuple[PyTree, Array]:
    """``totals`` holds, for each group of chains, statistics summed over ``iteration_count``."""

    def tune_fit(problem: PyTree, fit_totals: list[PyTree]) -> tuple[PyTree, Array]:
        means = jax.tree.map(lambda *x: jnp.concatenate(x).mean(0) / iteration_count, *fit_totals)
        return sampler.tune(problem, means, window), sampler.is_warmup_successful(means)

    return problems.map_fits(tune_fit, totals)
