"""The lasso of one node on all the others, by cyclic coordinate descent.

A pass visits a list of coordinates, so its work follows the graph's density while every shape
stays fixed. It updates a few at a time, which saves most loads and stores of the score. Call these
functions within ``fuse_on_cpu``.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, DTypeLike, Float, UInt

from jaxsel_kernels.coordinate_descent import SolverState
from jaxsel_kernels.penalties import soft_threshold

Vector = Float[Array, " p"]
Matrix = Float[Array, "p p"]
Scalar = Float[Array, ""]
Index = UInt[Array, ""]

WORD_BITS = 32
# In multiples of a pass's change. A longer step would magnify the score's rounding error.
MAX_LINE_SEARCH_STEP = 10
# A larger Gram matrix is read from beyond a core's cache, so passes in float32 are twice as fast.
MIN_LARGE_NODES = 513
# Each pass takes its list in steps of another of these primes. In a fixed order, variables that
# share a factor would need hundreds of times more passes (Lee and Wright, 2019).
STRIDES = np.array(
    [n for n in range(50_001, 64_000, 26) if all(n % d for d in range(3, 253, 2))], np.uint32
)


class ActiveSet(NamedTuple):
    """The first ``length`` of ``indices`` are coordinates to visit."""

    indices: UInt[Array, " p"]
    length: Index

    def get_group(
        self, first: Index, size: int, node: Index, stride: Index | None = None
    ) -> list[Index]:
        """Return a group of coordinates, padded with the node, whose coefficient is zero."""
        positions = [first + offset for offset in range(size)]
        permuted = positions if stride is None else [x * stride % self.length for x in positions]
        return [
            jnp.where(position < self.length, self.indices[entry], node)
            for position, entry in zip(positions, permuted, strict=True)
        ]


def build_active_set(flags: Bool[Array, " p"], node: Index) -> ActiveSet:
    """List the flagged coordinates but the node. Packed as bits, the others cost little."""
    flags &= jnp.arange(flags.size, dtype=jnp.uint32) != node
    bit_values = jnp.uint32(1) << jnp.arange(WORD_BITS, dtype=jnp.uint32)
    grid = jnp.pad(flags, (0, -flags.size % WORD_BITS)).reshape(-1, WORD_BITS)
    words = jnp.sum(jnp.where(grid, bit_values, 0), axis=1, dtype=jnp.uint32)

    def add_word(word: Index, active: ActiveSet) -> ActiveSet:
        def add_lowest(carry: tuple[Index, ActiveSet]) -> tuple[Index, ActiveSet]:
            bits, (indices, count) = carry
            index = word * WORD_BITS + jax.lax.population_count(~bits & (bits - 1))
            return bits & (bits - 1), ActiveSet(set_at_index(indices, count, index), count + 1)

        return jax.lax.while_loop(lambda carry: carry[0] != 0, add_lowest, (words[word], active))[1]

    empty = ActiveSet(jnp.zeros(flags.size, jnp.uint32), jnp.uint32(0))
    return jax.lax.fori_loop(jnp.uint32(0), jnp.uint32(words.size), add_word, empty)


def set_at_index(array: Array, index: Index, value: Array, axis: int = 0) -> Array:
    """``array.at[index].set(value)`` without a scatter, which one kernel cannot hold."""
    return jax.lax.dynamic_update_index_in_dim(array, value, index, axis)


def limit_tolerance(tolerance: Scalar, dtype: DTypeLike) -> Scalar:
    """Return ``tolerance`` in ``dtype``, or more if rounding errors could keep a pass above it."""
    return jnp.maximum(tolerance, 16 * jnp.finfo(dtype).eps).astype(dtype)


def _get_group_size(gram: Matrix) -> int:
    """A larger group takes longer to compile, and runs about 10% faster on a large matrix."""
    return 8 if len(gram) >= MIN_LARGE_NODES and gram.dtype == jnp.float32 else 4


def _init_state(gram: Matrix, target: Vector, coef: Vector, node: Index) -> SolverState:
    """Return the coefficients with their score, ``target - gram @ coef``."""
    active, group_size = build_active_set(coef != 0, node), _get_group_size(gram)

    def subtract_group(carry: tuple[Index, Vector]) -> tuple[Index, Vector]:
        first, score = carry
        return first + group_size, score - sum(
            coef[i] * gram[i] for i in active.get_group(first, group_size, node)
        )

    carry = jax.lax.while_loop(
        lambda c: c[0] < active.length, subtract_group, (jnp.uint32(0), target)
    )
    return SolverState(coef, carry[1])


def _run_pass(
    gram: Matrix,
    node: Index,
    start: SolverState,
    strength: Scalar,
    ridge: Scalar,
    stride_index: Array,
) -> tuple[SolverState, Scalar, ActiveSet]:
    """Pass over what is not zero or violates its KKT condition.

    Also return the largest change, and the coordinates. The diagonal of ``gram`` must be constant.
    """
    active = build_active_set((start.coef != 0) | (jnp.abs(start.score) > strength), node)
    stride, curvature = (
        jnp.asarray(STRIDES)[stride_index % STRIDES.size] % active.length,
        gram[0, 0],
    )
    inverse, group_size = 1 / (curvature + ridge), _get_group_size(gram)

    def compute_updates(first: Index, state: SolverState) -> list[tuple[Index, Scalar, Scalar]]:
        updates: list[tuple[Index, Scalar, Scalar]] = []
        for index in active.get_group(first, group_size, node, stride):
            old = state.coef[index]
            target = curvature * old + state.score[index]
            target -= sum(change * gram[earlier, index] for earlier, _, change in updates)
            new = soft_threshold(target, strength) * inverse
            new = jnp.where(index == node, 0, new)
            updates.append((index, new, new - old))
        return updates

    # Updates are computed one step early. XLA copies a vector that one step reads and then writes.
    def apply_updates(carry: tuple) -> tuple:
        first, (coef, score), updates, max_change = carry
        for index, new, change in updates:
            coef, max_change = (
                set_at_index(coef, index, new),
                jnp.maximum(max_change, jnp.abs(change)),
            )
        state = SolverState(coef, score - sum(change * gram[index] for index, _, change in updates))
        return first + group_size, state, compute_updates(first + group_size, state), max_change

    initial = jnp.uint32(0), start, compute_updates(jnp.uint32(0), start), jnp.zeros_like(strength)
    _, state, _, max_change = jax.lax.while_loop(
        lambda c: c[0] < active.length, apply_updates, initial
    )
    return state, max_change, active


def _search_line(
    start: SolverState, end: SolverState, active: ActiveSet, strength: Scalar, ridge: Scalar
) -> SolverState:
    """Continue from ``start`` past ``end`` to the objective's minimum, or until a sign changes.

    The score is affine in the coefficients, so this reads no row of the Gram matrix. With nearly
    as many non-zero coefficients as samples, it halves the number of passes.
    """

    def add_coordinate(position: Index, carry: tuple) -> tuple:
        (slope, curvature, limit), index = carry, active.indices[position]
        coef, score = end.coef[index], end.score[index]
        change = coef - start.coef[index]
        return (
            slope + change * (score - jnp.copysign(strength, coef) - ridge * coef),
            curvature + change * (start.score[index] - score + ridge * change),
            jnp.where(
                (change != 0) & (change * coef <= 0), jnp.minimum(limit, -coef / change), limit
            ),
        )

    zero = jnp.zeros_like(strength)
    slope, curvature, limit = jax.lax.fori_loop(
        jnp.uint32(0), active.length, add_coordinate, (zero, zero, zero + MAX_LINE_SEARCH_STEP)
    )
    step = jnp.where((slope > 0) & (curvature > 0), jnp.minimum(slope / curvature, limit), 0)
    return jax.tree.map(lambda old, new: new + step * (new - old), start, end)


def regress_node(
    gram: Matrix,
    target: Vector,
    coef: Vector,
    node: Index,
    strength: Scalar,
    ridge: Scalar,
    tolerance: Scalar,
    max_passes: int,
    stride_index: Array | int,
    uses_line_search: bool = False,
) -> SolverState:
    """Descend from ``coef`` until no update of a pass exceeds the tolerance.

    ``stride_index`` picks the order of the first pass. A line search pays only after many passes.
    """

    def run_pass(carry: tuple) -> tuple:
        count, start, _ = carry
        state, max_change, active = _run_pass(
            gram, node, start, strength, ridge, stride_index + count
        )
        if uses_line_search:
            # The result comes from a pass, which leaves exact zeros.
            active = active._replace(length=jnp.where(max_change > tolerance, active.length, 0))
            state = _search_line(start, state, active, strength, ridge)
        return count + 1, state, max_change

    def is_unfinished(carry: tuple) -> Bool[Array, ""]:
        return (carry[0] < max_passes) & (carry[2] > tolerance)

    initial = 0, _init_state(gram, target, coef, node), tolerance + jnp.inf
    return jax.lax.while_loop(is_unfinished, run_pass, initial)[1]
