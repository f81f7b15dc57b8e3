"""Compiling a function for a backend. Every kernel is called through here."""

import functools
import gc
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxsel.limits import count_free_mappings
from jaxsel.runtime.backend import Backend
from jaxsel_kernels.cpu import get_cpu_compiler_options

# Enough for the programs that several threads compile between two counts.
MIN_FREE_MAPPINGS = 16_000

_jit_lock, _trace_lock = threading.Lock(), threading.Lock()
_compiler_pool = ThreadPoolExecutor(thread_name_prefix="jaxsel-compiler")
# What `compile_ahead` started, by jitted function and then by the signature of its arguments.
_programs: dict[Any, dict[Hashable, "_Program"]] = {}


class _Program(NamedTuple):
    executable: Future
    result_shapes: PyTree


class _ProgramEvictor:
    """Discards the compiled programs before the process runs out of memory mappings.

    A CPU program maps each of its kernels, so one shape of ``fit_lmm`` takes over 1,000 of Linux's
    65,530 mappings. XLA crashes when none is left.
    """

    def __init__(self) -> None:
        self.has_new_program = False
        self.min_free_count = MIN_FREE_MAPPINGS

    def evict_if_needed(self) -> None:
        """Counting takes milliseconds, so it happens only after a function was traced."""
        if not self.has_new_program:
            return
        self.has_new_program = False
        if count_free_mappings() < self.min_free_count:
            # Unlike `clear_compiled_programs`, this keeps the programs of the user's own JAX code.
            _programs.clear()
            _jit.cache_clear()
            gc.collect()
            # Mappings that other code holds must not cause an eviction after every compilation.
            self.min_free_count = int(min(MIN_FREE_MAPPINGS, count_free_mappings() / 2))


_evictor = _ProgramEvictor()


@dataclass(frozen=True)
class CompiledFunction:
    """A JAX function, called as ``compiled(backend, *arrays, **static)``.

    ``donate_argnum`` is the index of an argument whose buffers an accelerator may reuse.
    ``uses_all_cores`` is for a call that usually has the CPU to itself.
    """

    function: Callable[..., PyTree]
    donate_argnum: int | None = None
    uses_all_cores: bool = False

    def __call__(self, backend: Backend, *arrays: PyTree, **static: Any) -> PyTree:
        """Start the call. Its results stay on the device."""
        function = self.get_jitted(backend, **static)
        with backend.activate_settings():
            # On a CPU `jit` takes NumPy arrays much faster than `device_put`.
            arrays = backend.transfer_to_device(arrays, skips_numpy=not backend.is_accelerator)
            programs = _programs.get(function)
            program = programs.get(get_signature(arrays)) if programs else None
            # After a failure, such as a passing lack of memory, `jit` compiles again.
            if program is not None and program.executable.exception() is None:
                function = program.executable.result()
            if backend.is_accelerator:
                return function(*arrays)
            with jax.transfer_guard_host_to_device("allow"):
                return function(*arrays)

    def compile_ahead(self, backend: Backend, *arrays: PyTree, **static: Any) -> PyTree:
        """Start compiling on another thread, for a later call; return the shapes of its results.

        ``arrays`` may hold such shapes.
        """
        function = self.get_jitted(backend, **static)
        sharding = jax.sharding.SingleDeviceSharding(backend.device)
        # Tracing holds the GIL, so the lock delays no thread, and none repeats another's work.
        with backend.activate_settings(), _trace_lock:
            programs, signature = _programs.setdefault(function, {}), get_signature(arrays)
            if signature not in programs:
                shapes = jax.eval_shape(lambda x: x, arrays)
                traced = function.trace(
                    *jax.tree.map(lambda x: x.update(sharding=sharding), shapes)
                )
                executable = _compiler_pool.submit(
                    backend.call_with_settings, traced.lower().compile
                )
                programs[signature] = _Program(executable, traced.out_info)
        return programs[signature].result_shapes

    def get_jitted(self, backend: Backend, **static: Any) -> Any:
        """Return the function as JAX compiles it for a backend."""
        # Two threads that each created the jitted function would each compile it.
        with _jit_lock:
            _evictor.evict_if_needed()
            return _jit(self, backend.device, backend.is_accelerator, tuple(static.items()))


@functools.cache
def _jit(
    compiled: CompiledFunction, device: jax.Device, is_accelerator: bool, static: tuple
) -> Any:
    @functools.wraps(compiled.function)
    def function(*arrays: PyTree) -> PyTree:
        # This runs only while JAX traces it.
        _evictor.has_new_program = True
        return compiled.function(*arrays, **dict(static))

    options = (
        get_cpu_compiler_options(compiled.uses_all_cores) if device.platform == "cpu" else None
    )
    if is_accelerator:
        return jax.jit(function, donate_argnums=compiled.donate_argnum, compiler_options=options)
    sharding = jax.sharding.SingleDeviceSharding(device)
    return jax.jit(
        function, in_shardings=sharding, out_shardings=sharding, compiler_options=options
    )


def clear_compiled_programs() -> None:
    """Discard every traced and compiled program, JAX's own included."""
    _programs.clear()
    jax.clear_caches()


def get_signature(arrays: PyTree) -> Hashable:
    """Return a value that is equal for the arguments that share a compiled program."""
    leaves, structure = jax.tree.flatten(arrays)
    return structure, tuple((x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, leaves))


def vmap_over_batch(function: Callable[..., Any]) -> Callable[..., Any]:
    """``jax.vmap``, except that a batch of one runs unbatched, which traces and runs faster."""

    @functools.wraps(function)
    def mapped(*batches: PyTree, **static: Any) -> PyTree:
        single = functools.partial(function, **static)
        if len(jax.tree.leaves(batches)[0]) > 1:
            return jax.vmap(single)(*batches)
        result = single(*jax.tree.map(lambda x: jnp.squeeze(x, 0), batches))
        return jax.tree.map(lambda x: jnp.expand_dims(x, 0), result)

    return mapped


def stack_pytrees(trees: Sequence[PyTree]) -> PyTree:
    """Stack host arrays along a new first axis. A batch of one is not copied."""
    return jax.tree.map(lambda *x: np.asarray(x[0])[None] if len(x) == 1 else np.stack(x), *trees)


def concatenate_pytrees(trees: Sequence[PyTree]) -> PyTree:
    """Concatenate host arrays along their first axis. A single tree is not copied."""
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *trees)
