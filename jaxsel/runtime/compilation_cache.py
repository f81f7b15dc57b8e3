"""JAX's persistent cache of compiled programs, in the user's cache directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxsel.runtime.process_wide import share_between_threads

DIRECTORY_OPTION = "jax_compilation_cache_dir"
MIN_SECONDS_OPTION = "jax_persistent_cache_min_compile_time_secs"


def enable_compilation_cache() -> None:
    """Cache every program from now on, in jaxsel's directory unless JAX has one."""
    if jax.config.values[DIRECTORY_OPTION] is None:
        # Path.home raises RuntimeError in a container whose user has no home directory.
        with suppress(RuntimeError, OSError):
            directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxsel"
            directory.mkdir(parents=True, exist_ok=True)
            jax.config.update(DIRECTORY_OPTION, str(directory))
    jax.config.update(MIN_SECONDS_OPTION, 0)


@share_between_threads
@contextmanager
def use_compilation_cache() -> Iterator[None]:
    """Enable the cache for the duration of a call, unless the user has configured JAX's own."""
    if jax.config.values[DIRECTORY_OPTION] is not None:
        yield
        return
    min_seconds = jax.config.values[MIN_SECONDS_OPTION]
    enable_compilation_cache()
    try:
        yield
    finally:
        jax.config.update(DIRECTORY_OPTION, None)
        jax.config.update(MIN_SECONDS_OPTION, min_seconds)
        compilation_cache.reset_cache()
