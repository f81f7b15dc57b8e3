"""What the benchmarks share: timing compilation apart, naming the machine, printing tables."""

import multiprocessing
import platform
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxsel.runtime.backend import count_cores


class Timed(NamedTuple):
    """A call's result and its wall-clock seconds."""

    result: Any
    seconds: float


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Timed:
    """Call a function and wait for its arrays."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **kwargs))
    return Timed(result, time.perf_counter() - start)


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function where nothing is compiled yet, and the peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def describe_machine() -> str:
    """Name the processor, the cores in use and the version of JAX."""
    name, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists():
        lines = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        name = lines[0].split(": ")[1] if lines else name
    return f"{name}, {count_cores()} cores, {jax.devices()[0].device_kind}, JAX {jax.__version__}"


def print_header(columns: Sequence[str]) -> None:
    """Start a Markdown table."""
    print(describe_machine(), end="\n\n")
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Sequence[Any]) -> None:
    """Add a row."""
    print("| " + " | ".join(map(format_cell, cells)) + " |", flush=True)


def format_cell(cell: Any) -> str:
    """Write a number with three significant digits."""
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
