"""JAX configuration for commands, and repair of its compilation cache."""

import re
import warnings
from contextlib import suppress
from pathlib import Path

CACHE_ERROR = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '(\w+)")


def set_up_jax(device: str | None) -> None:
    """Cache compiled kernels in the user's cache directory, and start only the devices needed."""
    import jax

    from jaxsel.runtime.compilation_cache import enable_compilation_cache

    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    enable_compilation_cache()
    warnings.filterwarnings("always", CACHE_ERROR.pattern)


def discard_damaged_cache_entries(warning_message: str) -> bool:
    """Delete the entries that a warning from JAX's cache refers to. False for any other warning.

    JAX neither writes an entry atomically nor overwrites one, so a kill or a full disk would leave
    it unreadable permanently. The warning names only the function, and precedes recompilation.
    """
    if not (match := CACHE_ERROR.match(warning_message)):
        return False
    import jax

    with suppress(OSError):
        for path in Path(jax.config.values["jax_compilation_cache_dir"]).glob(f"{match[1]}-*"):
            path.unlink(missing_ok=True)
    return True
