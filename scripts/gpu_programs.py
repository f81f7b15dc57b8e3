"""Compile a kernel for an H100 without one, and read its loops and launches from the result.

This needs JAX's CUDA plugin, of jaxlib's version, on ``PYTHONPATH``:

    pip install --no-deps --target DIRECTORY jax-cuda12-pjrt==VERSION jax-cuda12-plugin==VERSION \
        nvidia-cuda-nvcc-cu12 nvidia-cuda-runtime-cu12
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jax
from jax.experimental import topologies

H100_PROPERTIES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3352 * 10**9,
}
KERNEL_OPCODES = (
    "fusion",
    "custom-call",
    "copy",
    "sort",
    "scatter",
    "cholesky",
    "triangular-solve",
)


@dataclass
class Block:
    """A loop's body, a branch or a whole program.

    ``trip_count`` is None if the host must wait for the device to learn whether the block runs.
    """

    trip_count: int | None
    is_loop: bool = False
    own_launches: int = 0
    children: list["Block"] = field(default_factory=list)

    def count_launches(self) -> int:
        """Return the launches of one trip, counting one trip of each dynamic child."""
        return self.own_launches + sum(
            (child.trip_count or 1) * child.count_launches() for child in self.children
        )

    def count_static_steps(self) -> int:
        """Return the largest number of trips that nested static loops make in one trip."""
        steps = (x.trip_count * x.count_static_steps() for x in self.children if x.trip_count)
        return max(steps, default=1)

    def iterate_dynamic_blocks(self) -> Iterator["Block"]:
        """Yield the descendants that synchronize with the host, outermost first."""
        for child in self.children:
            if child.trip_count is None:
                yield child
            yield from child.iterate_dynamic_blocks()


@cache
def get_h100() -> Any:
    """Return a device that can be compiled for, but runs nothing."""
    properties = " ".join(f"{name}: {value}" for name, value in H100_PROPERTIES.items())
    config = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100" '
        f"dnn_version_info {{ major: 9 }} "
        f"gpu_device_info {{ {properties} cuda_compute_capability {{ major: 9 }} }}"
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


def initialize_backends() -> None:
    """Make the CPU run programs, and load the plugin that compiles for an H100."""
    jax.config.update("jax_platforms", "cpu")
    jax.devices()
    get_h100()


def compile_program(function: Callable[..., Any], shapes: tuple) -> Any:
    """Compile ``function`` for arguments with these ``ShapeDtypeStruct`` leaves."""
    sharding = jax.sharding.SingleDeviceSharding(get_h100())
    traced = jax.jit(function).trace(*jax.tree.map(lambda x: x.update(sharding=sharding), shapes))
    # Autotuning would run kernels.
    return traced.lower(lowering_platforms=("cuda",)).compile({"xla_gpu_autotune_level": 0})


def parse_program(text: str) -> Block:
    """Return the entry block of an optimized HLO module."""
    instructions: dict[str, list[str]] = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?(%\S+) \(.*\{$", line):
            current = instructions["entry" if header[1] else header[2]] = []
        elif line.startswith("  ") and instructions:
            current.append(line)

    def parse_block(name: str, block: Block) -> Block:
        for line in instructions[name]:
            match = re.search(r"[\]})] ([\w-]+)\([^)]*\)(.*)", line)
            opcode, attributes = match.groups() if match else ("", "")
            block.own_launches += opcode in KERNEL_OPCODES
            if opcode == "while":
                count = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
                loop = Block(int(count[1]) if count else None, is_loop=True)
                block.children.append(parse_block(re.findall(r"body=(%[\w.-]+)", line)[0], loop))
            elif opcode in ("call", "conditional"):
                for callee in re.findall(r"%[\w.-]+", attributes.partition("metadata=")[0]):
                    if callee in instructions:
                        trip_count = 1 if opcode == "call" else None
                        block.children.append(parse_block(callee, Block(trip_count)))
        return block

    return parse_block("entry", Block(1))
