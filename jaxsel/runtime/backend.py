"""Where, and in what precision, kernels run. No setting outlives a call."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
import scipy.linalg  # noqa: F401  (loads the BLAS that XLA calls, so that it can be limited)
from jaxtyping import PyTree
from threadpoolctl import threadpool_limits

from jaxsel.errors import InputError, check_choice
from jaxsel.limits import count_cores
from jaxsel.runtime.process_wide import share_between_threads

Result = TypeVar("Result")
ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

# Below this `Cost.workload`, an accelerator takes longer to compile than it saves.
MIN_ACCELERATOR_WORKLOAD = 2e7


def find_devices(device: Any) -> list[jax.Device]:
    """Resolve the ``device`` option: a platform's name, a device, or None for JAX's default."""
    if isinstance(device, jax.Device):
        return [device]
    if device is not None:
        check_choice("device", device, ("cpu", "gpu", "tpu"))
    try:
        return jax.local_devices(backend=device)
    except RuntimeError as error:
        remedy = f"Install jaxsel[{'cuda' if device == 'gpu' else 'tpu'}], or use device='cpu'"
        if device in ("cpu", None):
            remedy = "Unset JAX_PLATFORMS, or add cpu to it"
        raise InputError(f"JAX finds no {device or 'device'} here. {remedy}.") from error


def is_accelerator_device(device: jax.Device) -> bool:
    """Tell whether a device needs large batches and matrix products rather than scalar loops."""
    return device.platform != "cpu"


@dataclass(frozen=True)
class Backend:
    """A device, the precision to compute in, and the host's threads that work for it.

    ``cpu_fallback`` takes an accelerator's small workloads, unless the user named the device.
    """

    device: jax.Device
    dtype: str
    threads: int
    is_accelerator: bool = False
    cpu_fallback: "Backend | None" = None

    @classmethod
    def choose(cls, device: Any = None, dtype: Any = None, threads: int | None = None) -> "Backend":
        """Resolve the options of a fit."""
        jax_device = find_devices(device)[0]
        name = "float32" if jax_device.platform == "tpu" else "float64"
        if dtype is not None:
            name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
        check_choice("dtype", name, ("float64", "float32"))
        if jax_device.platform == "tpu" and name == "float64":
            raise InputError("A TPU has no float64. Leave out dtype, or use device='cpu'.")
        is_accelerator = is_accelerator_device(jax_device)
        cpu_fallback = (
            cls.choose("cpu", dtype, threads) if is_accelerator and device is None else None
        )
        return cls(jax_device, name, threads or count_cores(), is_accelerator, cpu_fallback)

    def select_for_workload(self, workload: float) -> "Backend":
        """Return ``cpu_fallback`` if it is set and the workload is small, else this backend."""
        if workload < MIN_ACCELERATOR_WORKLOAD and self.cpu_fallback is not None:
            return self.cpu_fallback
        return dataclasses.replace(self, cpu_fallback=None)

    @property
    def host(self) -> "Backend":
        """The CPU, in the same precision."""
        return (
            Backend(find_devices("cpu")[0], self.dtype, self.threads)
            if self.is_accelerator
            else self
        )

    @property
    def float64_backend(self) -> "Backend":
        """Where ill-conditioned set-up runs, in float64: under float32, on the host."""
        return self if self.dtype == "float64" else dataclasses.replace(self.host, dtype="float64")

    def transfer_to_device(self, tree: PyTree, *, skips_numpy: bool = False) -> PyTree:
        """Copy arrays to the device, rounded to its precision. ``skips_numpy`` leaves NumPy's."""
        leaves, structure = jax.tree.flatten(tree)
        host_indices = [
            index
            for index, x in enumerate(leaves)
            if not self._is_on_device(x) and (isinstance(x, jax.Array) or not skips_numpy)
        ]
        if not host_indices:
            return tree
        with jax.enable_x64(self.dtype == "float64"):
            transferred = jax.device_put(
                jax.device_get([leaves[index] for index in host_indices]), self.device
            )
        for index, leaf in zip(host_indices, transferred, strict=True):
            leaves[index] = leaf
        return jax.tree.unflatten(structure, leaves)

    def transfer_to_host(self, tree: PyTree) -> PyTree:
        """Return NumPy arrays. On a CPU they are views, which cost far less than ``device_get``."""
        return jax.device_get(tree) if self.is_accelerator else jax.tree.map(np.asarray, tree)

    def _is_on_device(self, leaf: Any) -> bool:
        is_committed = isinstance(leaf, jax.Array) and leaf.committed and leaf.device == self.device
        return is_committed and leaf.dtype.itemsize <= np.dtype(self.dtype).itemsize

    @contextmanager
    def activate_settings(self) -> Iterator[None]:
        """Apply the settings to the current thread."""
        with (
            jax.enable_x64(self.dtype == "float64"),
            jax.default_device(self.device),
            jax.default_matmul_precision("highest"),
            # The other value gives different simulated data for the same seed.
            jax.threefry_partitionable(True),
            np.errstate(invalid="ignore", divide="ignore"),
        ):
            yield

    def call_with_settings(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return ``function(*arguments)``, called under ``activate_settings``."""
        with self.activate_settings():
            return function(*arguments)

    @contextmanager
    def start_threads(self) -> Iterator[ParallelMap]:
        """Yield a ``map`` that distributes calls over the backend's threads, under its settings."""
        if self.threads <= 1:
            yield lambda function, items: map(partial(self.call_with_settings, function), items)
            return
        pool = ThreadPoolExecutor(self.threads)
        try:
            with limit_blas_threads():
                yield lambda function, items: list(
                    pool.map(partial(self.call_with_settings, function), items)
                )
        finally:
            # Work is still running only after an error or Ctrl-C, which should not wait.
            pool.shutdown(wait=False, cancel_futures=True)


@share_between_threads
def limit_blas_threads() -> Any:
    """Limit BLAS to one thread while jaxsel's threads occupy every core."""
    return threadpool_limits(1, user_api="blas")
