"""Refusing a job that cannot fit in memory."""

from typing import Any

from jaxsel.errors import InputError
from jaxsel.limits import get_available_bytes

# The remainder of the free memory covers errors in the estimates, and other processes.
USABLE_FRACTION = 0.6
# Reading the free memory takes a millisecond, as long as a small fit's work.
MIN_CHECKED_BYTES = 2**26


def get_free_bytes(device: Any = None) -> int:
    """Return the memory that is free on a JAX device, or else on the host."""
    stats = {} if device is None or device.platform == "cpu" else device.memory_stats() or {}
    # An allocator that does not preallocate reports a bytes_limit of 0.
    if stats.get("bytes_limit"):
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return get_available_bytes()


def check_memory(
    job: str, required_bytes: float, remedy: str, free_bytes: float | None = None
) -> None:
    """Raise, with the estimate, unless ``required_bytes`` are free."""
    if free_bytes is None:
        free_bytes = get_free_bytes() if required_bytes > MIN_CHECKED_BYTES else required_bytes
    if required_bytes > free_bytes:
        raise InputError(
            f"{job} needs about {required_bytes / 2**30:,.1f} GB, and "
            f"{free_bytes / 2**30:,.1f} GB are free. {remedy}, or use a larger machine."
        )
