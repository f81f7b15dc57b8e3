"""The interface of a Markov chain sampler, and the loop that advances chains."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

CHUNK_DRAWS = 50


class AbstractSampler(eqx.Module):
    """One chain on one problem. Warm-up runs in windows, with all chains pooled after each.

    A state holds what the next iteration needs. An info describes one iteration, such as its
    acceptance rate, and is only ever averaged.
    """

    @property
    @abc.abstractmethod
    def windows(self) -> tuple[int, ...]:
        """Lengths of the warm-up windows, in iterations."""

    @property
    def prefers_vmap(self) -> bool:
        """Whether chains run faster vmapped than one after another, on a CPU."""
        return False

    @property
    def undiagnosed_count(self) -> int:
        """The number of quantities at the end of a draw that are stored but not diagnosed."""
        return 0

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray, problem: Any) -> tuple[Any, Any]:
        """Return an overdispersed state, and an info for the first tuning."""

    @abc.abstractmethod
    def step(self, key: PRNGKeyArray, problem: Any, tuning: Any, state: Any) -> tuple[Any, Any]:
        """Run one iteration, and return the new state and its info."""

    @abc.abstractmethod
    def extract_draw(self, problem: Any, state: Any) -> Float[Array, " quantities"]:
        """Return the quantities to store and to diagnose."""

    @abc.abstractmethod
    def extract_statistics(self, state: Any, info: Any) -> PyTree:
        """Return what ``tune`` needs averaged over a window's iterations and chains."""

    @abc.abstractmethod
    def tune(self, problem: Any, statistics: PyTree, window: Int[Array, ""]) -> Any:
        """Return the tuning for a window. Window 0 gets the statistics of the initial states.

        From window ``len(windows)`` on, draws are stored and ``step`` must be exact.
        """

    def is_warmup_successful(self, statistics: PyTree) -> Bool[Array, ""]:
        """Tell from the last window's statistics whether this sampler suits the problem."""
        return jnp.array(True)

    def extract_running_sums(self, totals: PyTree) -> Any:
        """Select, from summed statistics, what is averaged over all iterations and never stored."""
        return None


class Chunk(NamedTuple):
    """Consecutive iterations, at most ``CHUNK_DRAWS * thin`` of them."""

    first_iteration: ArrayLike
    iteration_count: ArrayLike
    thin: ArrayLike


def run_iteration(
    sampler: AbstractSampler,
    iteration: Int[Array, ""],
    problem: Any,
    tuning: Any,
    key: PRNGKeyArray,
    state: Any,
) -> tuple[Any, Float[Array, " quantities"], PyTree]:
    """Return one chain's next state, its draw and its statistics.

    The key comes from the iteration's number, so the chain does not depend on chunk boundaries.
    """
    state, info = sampler.step(jax.random.fold_in(key, iteration), problem, tuning, state)
    return state, sampler.extract_draw(problem, state), sampler.extract_statistics(state, info)


def run_chunk(
    step: Callable[[Array, Any], tuple[Any, Array, PyTree]], state: Any, chunk: Chunk
) -> tuple[Any, Float[Array, "*batch quantities draws"], PyTree]:
    """Return the state after a chunk, every ``chunk.thin``-th draw and the summed statistics.

    ``step`` is ``run_iteration``, vmapped. Vmapping this loop would trace it several times over.
    """

    def advance(index: Array, carry: tuple) -> tuple:
        state, draws, totals = carry
        state, draw, statistics = step(index + chunk.first_iteration, state)
        draws = draws.at[index // chunk.thin].set(draw)
        return state, draws, jax.tree.map(jnp.add, totals, statistics)

    # The loop reuses the trace that finds the shapes.
    step = jax.jit(step, inline=True)
    _, draw, statistics = step.eval_shape(chunk.first_iteration + chunk.iteration_count, state)
    draws = jnp.zeros((CHUNK_DRAWS, *draw.shape), draw.dtype)
    totals = jax.tree.map(jnp.zeros_like, statistics)
    state, draws, totals = jax.lax.fori_loop(
        0, chunk.iteration_count, advance, (state, draws, totals)
    )
    return state, jnp.moveaxis(draws, 0, -1), totals
