"""The command ``devices``."""

from jaxsel.cli import common
from jaxsel.cli.jax_setup import set_up_jax


def devices(dtype: common.Dtype = None, device: common.Device = None) -> None:
    """Show the devices that JAX finds, and what fits and sweeps will use."""
    set_up_jax(device)
    import jax

    from jaxsel.memory import get_free_bytes
    from jaxsel.runtime.backend import Backend, find_devices

    backend, local_devices = Backend.choose(device, dtype), find_devices(device)
    print(f"JAX {jax.__version__} finds:")
    for local_device in local_devices:
        free_gb = get_free_bytes(local_device) / 2**30
        print(f"  {local_device}: {local_device.device_kind}, {free_gb:,.1f} GB free")
    if not backend.is_accelerator:
        print(f"Fits and sweeps use {backend.threads} CPU core(s), in {backend.dtype}.")
        if device is None:
            print("For an accelerator, install jaxsel with its `cuda` or `tpu` extra.")
        return
    print(f"A fit uses {backend.device}, and a sweep all {len(local_devices)}, in {backend.dtype}.")
    if cpu_backend := backend.cpu_fallback:
        print(f"A small job stays on the CPU, in {cpu_backend.dtype}, unless you name the device.")
