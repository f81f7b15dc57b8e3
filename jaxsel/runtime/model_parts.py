"""Digests of what a user's prior, process or penalty computes.

These are pure JAX functions, so their traced programs hold every value, helper and file that
affects them, and do not depend on the machine or the device.
"""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel.runtime.compilation import clear_compiled_programs
from jaxsel.runtime.keys import wrap_sampler_key
from jaxsel_kernels.penalties import AbstractPenalty
from jaxsel_kernels.priors.base import (
    AbstractGlobalPrior,
    AbstractShrinkagePrior,
    AbstractSparsePrior,
)
from jaxsel_kernels.processes import AbstractProcess

ModelPart = AbstractShrinkagePrior | AbstractProcess | AbstractPenalty

# It only sets a prior's start values.
_SUBJECT_COUNT = 100
_last_programs: dict[Any, str] = {}


def find_user_parts(options: Any) -> list[ModelPart]:
    """Return the user-defined model parts in a dataclass of options, at any depth."""
    if isinstance(options, ModelPart):
        return [] if type(options).__module__.startswith("jaxsel_kernels.") else [options]
    if not dataclasses.is_dataclass(options) or isinstance(options, type):
        return []
    values = (getattr(options, field.name) for field in dataclasses.fields(options))
    return [part for value in values for part in find_user_parts(value)]


def trace_user_parts(options: Any, marker_names: Sequence[str]) -> list[str]:
    """Return a digest of each user-defined part. Another release of JAX may give other digests.

    JAX caches a kernel by the part's class, and would go on using a global's previous value. So its
    caches are cleared if a part's program has changed since the last call.
    """
    digests = []
    for part in find_user_parts(options):
        if isinstance(part, AbstractShrinkagePrior):
            part = part.for_markers(marker_names)
        leaves, structure = jax.tree.flatten(part)
        leaves = [np.asarray(leaf) for leaf in leaves]
        program = _trace_part(jax.tree.unflatten(structure, leaves), len(marker_names))
        signature = structure, len(marker_names), *((x.shape, x.dtype) for x in leaves)
        if _last_programs.setdefault(signature, program) != program:
            clear_compiled_programs()
            _last_programs[signature] = program
        values = [f"{value:.10g}" for leaf in leaves for value in leaf.ravel().tolist()]
        digests.append(hashlib.sha256(repr((program, values)).encode()).hexdigest()[:16])
    return digests


def _trace_part(part: ModelPart, marker_count: int) -> str:
    # A new function each time, so that JAX cannot reuse an earlier trace.
    def evaluate_part(part: ModelPart, key_data: jax.Array, *vectors: jax.Array) -> list[Any]:
        return _evaluate_methods(part, wrap_sampler_key(key_data), *vectors)

    vectors = [jax.ShapeDtypeStruct((marker_count,), np.float64)] * 2
    with jax.enable_x64(True):
        traced = jax.jit(evaluate_part).trace(part, jax.ShapeDtypeStruct((2,), np.uint32), *vectors)
        return traced.lower(lowering_platforms=("cpu",)).as_text()


def _evaluate_methods(
    part: ModelPart, key: jax.Array, first: jax.Array, second: jax.Array
) -> list[Any]:
    """Call each method that affects a fit, with arbitrary arguments of valid shapes."""
    if isinstance(part, AbstractPenalty):
        return [part.compute_derivative(first, second[0]), part.compute_ridge_weight(second[0])]
    if isinstance(part, AbstractProcess):
        parameters = part.parameters(jnp.resize(first, (len(part.parameter_names),)), second[0])
        return [parameters, part.covariance(first[:, None], second[None, :], parameters)]
    initial_scales = part.init(first.size, _SUBJECT_COUNT, first.dtype)
    scales = part.update(key, initial_scales, first)
    outputs: list[Any] = [initial_scales, scales, part.report(scales)]
    if isinstance(part, AbstractGlobalPrior):
        outputs.append(part.compute_log_global_density(scales))
    if isinstance(part, AbstractSparsePrior):
        outputs.append(part.propose_local(scales, first, second, first))
        outputs += [
            part.compute_log_local_weight(scales, first, second),
            part.compute_inclusion_weight(first, second),
        ]
    return outputs
