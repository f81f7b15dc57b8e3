"""Every workaround for XLA's CPU compiler: its options, and fusing a loop into one kernel.

The options and attributes are XLA internals, so only this module names them. Setting the
environment variable ``JAXSEL_PLAIN_XLA=1`` switches off those that only gain speed.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

Result = TypeVar("Result")

# Restricts YNNPACK to single matrix products. By default it takes reductions too, and jaxlib 0.10.2
# then returns wrong values for a product followed by a reduction (jax-ml/jax#39103).
# `fuse_on_cpu` also requires that reductions are not library calls.
FUSION_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
# The other options affect speed only.
# For a call that runs once per core: also parallelizing each operation takes 1.5 times as long.
ONE_THREAD = {"xla_cpu_multi_thread_eigen": False}
# XLA's older code generator compiles in half the time, and its code is about 10% slower.
QUICK_COMPILE = {"xla_cpu_use_fusion_emitters": False}
WIDEST_VECTORS = {"xla_cpu_prefer_vector_width": 512}
USE_SPEED_WORKAROUNDS = os.environ.get("JAXSEL_PLAIN_XLA") != "1"


def get_cpu_compiler_options(uses_all_cores: bool) -> dict[str, Any]:
    """Return the ``compiler_options`` for a CPU. ``uses_all_cores`` parallelizes each operation."""
    options: dict[str, Any] = dict(FUSION_OPTIONS)
    if USE_SPEED_WORKAROUNDS:
        options |= WIDEST_VECTORS | QUICK_COMPILE | ({} if uses_all_cores else ONE_THREAD)
    return {name: value for name, value in options.items() if _is_supported(name, value)}


@functools.cache
def _is_supported(option: str, value: Any) -> bool:
    """XLA removes options between releases, and raises an error for an unknown one."""
    try:
        jax.jit(lambda: (), compiler_options={option: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def compute_rsqrt(values: jax.Array) -> jax.Array:
    """Return ``1 / sqrt(values)`` to a relative error of 1e-13, for values in float32's range.

    XLA's float64 form takes several times as long as a Newton step from the float32 result.
    """
    if values.dtype != jnp.float64 or not USE_SPEED_WORKAROUNDS:
        return jax.lax.rsqrt(values)
    estimate = jax.lax.rsqrt(values.astype(jnp.float32)).astype(values.dtype)
    return estimate * (1.5 - 0.5 * values * estimate**2)


@jax.custom_jvp
def compute_log1p(values: jax.Array) -> jax.Array:
    """Return ``log(1 + values)`` to an absolute 1e-15, for nonnegative values in float32's range.

    XLA vectorizes the float64 exponential but not the logarithm, so this refines float32's.
    """
    if values.dtype != jnp.float64 or not USE_SPEED_WORKAROUNDS:
        return jnp.log1p(values)
    estimate = jnp.log(1 + values.astype(jnp.float32)).astype(values.dtype)
    error = (1 + values) * jnp.exp(-estimate) - 1
    return estimate + error * (1 - error / 2)


compute_log1p.defjvps(lambda tangent, _, values: tangent / (1 + values))


def fuse_on_cpu(
    function: Callable[..., Result], *arguments: Any, has_products: bool = False
) -> Result:
    """Return ``function(*arguments)``, compiled as one kernel on a CPU.

    XLA's CPU runtime dispatches each operation separately, which costs more than a small
    operation's arithmetic. ``function`` must call no library: no product of two matrices,
    factorization, scatter or sort. With ``has_products`` it may multiply matrices by vectors, since
    a batch then runs one call at a time.
    """
    # Where the device is known not to be a CPU, the fused form would only slow tracing down.
    platform = getattr(jax.config.values["jax_default_device"], "platform", "cpu")
    if not USE_SPEED_WORKAROUNDS or platform != "cpu":
        return function(*arguments)
    traced, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()

    def call_plain(inputs: list[jax.Array]) -> list[jax.Array]:
        return jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, inputs))()

    # JAX 0.10 aborts on such a kernel if simplification leaves one of its inputs unread.
    @jax.jit
    def call_reading_all_inputs(inputs: list[jax.Array]) -> tuple:
        return call_plain(inputs), [jnp.ravel(x)[0] for x in inputs if x.size]

    def call_fused(inputs: list[jax.Array]) -> list[jax.Array]:
        outputs = set_xla_metadata(
            call_reading_all_inputs(inputs), xla_cpu_small_call="true", inlineable="false"
        )
        # The barrier stops JAX from pruning those reads.
        return jax.lax.optimization_barrier(outputs)[0]

    call_on_cpu = sequential_vmap(call_fused) if has_products else call_fused
    results = jax.lax.platform_dependent(list(traced.consts), cpu=call_on_cpu, default=call_plain)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
