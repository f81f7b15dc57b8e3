"""Count, without a GPU, what each paper's study would transfer, compile and launch on an H100.

A few replicates run on the CPU through the accelerator's code path, and their programs are then
compiled for an H100 (see gpu_programs.py for the plugin). Transfers are scaled to the whole study.
A sampler's useful fraction replays the observed run lengths in batches of the full size. The exit
status is 1 if a figure is past its limit.
"""

import argparse
import dataclasses
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import pandas as pd
from benchmarking import format_cell, print_row
from gpu_programs import Block, compile_program, initialize_backends, parse_program

import jaxsel
from jaxsel.runtime import accelerator_chains, backend
from jaxsel.runtime.accelerator_chains import SlotPlanner
from jaxsel.runtime.compilation import CompiledFunction, get_signature
from jaxsel.sweeps.method_groups import plan_threads
from jaxsel.sweeps.schedule import find_queues
from jaxsel.sweeps.sizing import Resources
from jaxsel.sweeps.store import Store
from jaxsel.sweeps.study_file import read_study
from jaxsel_kernels.graph import glasso
from jaxsel_kernels.loops import STEPS_PER_SYNCHRONIZATION, iterate_in_slots

STUDY_DIRECTORY = Path(__file__).parents[1] / "experiments"
STUDIES = ("lmm_table1", "paired_scenarios", "pgs_scenario_1", "network_gls")
# JAX reserves three quarters of the card.
H100 = Resources(device_count=1, free_bytes=59 * 2**30, is_accelerator=True, dtype="float64")
MAX_MEGABYTES, MAX_COMPILATIONS, MIN_USEFUL_FRACTION = 200, 15, 0.8
# Half of what commit 4de89aa launched per effective draw of one data set. docs/devices.md has it.
MAX_LAUNCHES_PER_DRAW = {"lmm_table1": 33, "paired_scenarios": 1250}


class Figure(NamedTuple):
    """A count and its limits."""

    name: str
    value: float
    minimum: float = -np.inf
    maximum: float = np.inf


class Program(NamedTuple):
    """A function as it was called."""

    function: Callable[..., Any]
    shapes: tuple
    backend: backend.Backend

    def compile(self) -> Block:
        """Return the loops of this program on an H100."""
        with self.backend.activate_settings():
            return parse_program(compile_program(self.function, self.shapes).as_text())


@dataclasses.dataclass
class Recording:
    """The distinct programs of a sweep, and the sizes of its transfers."""

    programs: dict[Any, Program] = dataclasses.field(default_factory=dict)
    byte_counts: list[int] = dataclasses.field(default_factory=list)
    # For each block of steps that a slot computed, whether its path was unfinished.
    useful_blocks: list[bool] = dataclasses.field(default_factory=list)

    def wrap_program(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Record the programs that a method of ``CompiledFunction`` is given."""

        def call(compiled: CompiledFunction, backend: Any, *arrays: Any, **static: Any) -> Any:
            if backend.is_accelerator:
                with backend.activate_settings():
                    shapes = jax.eval_shape(lambda x: x, arrays)
                key = compiled.get_jitted(backend, **static), get_signature(shapes)
                self.programs[key] = Program(partial(compiled.function, **static), shapes, backend)
            return method(compiled, backend, *arrays, **static)

        return call

    def wrap_transfer(self, function: Callable[..., Any], counts_host: bool) -> Callable[..., Any]:
        """Record the bytes of either the host arrays or the device arrays given to ``function``."""

        def call(tree: Any, *arguments: Any) -> Any:
            leaves = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) != counts_host]
            self.byte_counts.append(sum(getattr(x, "nbytes", 8) for x in leaves))
            return function(tree, *arguments)

        return call

    def iterate_in_slots(self, count_remaining: Any, run_block: Any, *arguments: Any) -> Any:
        """Call the function of this name, and record each block."""

        def run_recorded_block(problem: Any, state: Any) -> Any:
            is_useful = count_remaining(problem, state) > 0
            jax.debug.callback(lambda x: self.useful_blocks.append(bool(x)), is_useful)
            return run_block(problem, state)

        return iterate_in_slots(count_remaining, run_recorded_block, *arguments)


@contextmanager
def record_accelerator() -> Iterator[Recording]:
    """Make the CPU take the accelerator's code path, and yield a record of what it does."""
    recording = Recording()
    patches = [
        (backend, "is_accelerator_device", lambda device: True),
        (backend, "MIN_ACCELERATOR_WORKLOAD", 0),
        # Like a full batch, a short one then has its second program.
        (accelerator_chains, "MIN_SMALL_CALL_SIZE", 1),
        (CompiledFunction, "__call__", recording.wrap_program(CompiledFunction.__call__)),
        (CompiledFunction, "compile_ahead", recording.wrap_program(CompiledFunction.compile_ahead)),
        (glasso, "iterate_in_slots", recording.iterate_in_slots),
        (jax, "device_put", recording.wrap_transfer(jax.device_put, counts_host=True)),
        (jax, "device_get", recording.wrap_transfer(jax.device_get, counts_host=False)),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield recording


def replay_batches(study: jaxsel.Study, rows: pd.DataFrame, warmup_length: int) -> float:
    """Return the fraction of the computed fit-iterations that belong to unfinished fits."""
    with tempfile.TemporaryDirectory() as directory:
        queues = find_queues(
            study,
            Store(Path(directory)),
            where={},
            resources=H100,
            batch_size=None,
            retry_failed=False,
        )
    rng, useful, computed = np.random.default_rng(0), 0, 0
    for queue in queues:
        points = pd.DataFrame([x.scenario.point for x in queue.cases]).drop_duplicates()
        queue_rows, size = rows.merge(points), queue.size.batch_size
        for groups in plan_threads(study, queue.methods, is_accelerator=True):
            for names in groups * int(np.ceil(len(queue.cases) / size)):
                observed = queue_rows["iterations"][queue_rows["method"].isin(names)]
                lengths = warmup_length + rng.choice(observed, size * len(names))
                planner = SlotPlanner(np.arange(lengths.size) // len(names), lengths > 0, size)
                ends = np.unique(lengths)
                for end, duration in zip(ends, np.diff(ends, prepend=0), strict=True):
                    calls = planner.plan_calls(np.flatnonzero(lengths >= end))
                    computed += duration * sum(slots.size for slots in calls)
                useful += lengths.sum()
    return useful / computed


def count_sampler(
    name: str, study: jaxsel.Study, rows: pd.DataFrame, programs: list[Program]
) -> Iterator[Figure]:
    """Yield the figures of the programs that advance chains."""
    warmup_length = sum(programs[0].shapes[0].windows)
    yield Figure("Useful fraction", replay_batches(study, rows, warmup_length), MIN_USEFUL_FRACTION)
    launch_counts, dynamic_count = [], 0
    for program in programs:
        iteration, *dynamic_blocks = program.compile().iterate_dynamic_blocks()
        dynamic_count += len(dynamic_blocks)
        launch_counts.append(iteration.count_launches())
    yield Figure("Dynamic loops and branches in an iteration", dynamic_count, maximum=0)
    yield Figure("Launches per iteration", max(launch_counts))
    fits_per_data_set = max(program.shapes[5].shape[1] for program in programs)
    draws_per_iteration = fits_per_data_set * (rows["min_ess"] / rows["iterations"]).median()
    yield Figure(
        "Launches per effective draw of one data set",
        max(launch_counts) / draws_per_iteration,
        maximum=MAX_LAUNCHES_PER_DRAW[name],
    )


def count_solver(programs: list[Program]) -> Iterator[Figure]:
    """Yield the fewest steps in one trip of an innermost dynamic loop."""
    step_counts = [
        block.count_static_steps()
        for program in programs
        for block in program.compile().iterate_dynamic_blocks()
        if block.is_loop and not any(x.is_loop for x in block.iterate_dynamic_blocks())
    ]
    yield Figure(
        "Steps per synchronization", min(step_counts, default=np.inf), STEPS_PER_SYNCHRONIZATION
    )


def count_study(name: str, replicates: int) -> Iterator[Figure]:
    """Yield a study's figures. The limits on transfers and compilations are Table 1's."""
    study = read_study(STUDY_DIRECTORY / f"{name}.toml")
    with record_accelerator() as recording, tempfile.TemporaryDirectory() as directory:
        rows = jaxsel.sweep(study, out=directory, replicates=replicates).replicates()
    scale = 1 if name == "lmm_table1" else np.inf
    megabytes = sum(recording.byte_counts) / 1e6 * study.replicates / replicates
    yield Figure("Converged fraction", (rows["status"] == "converged").mean())
    yield Figure("Megabytes transferred", megabytes, maximum=scale * MAX_MEGABYTES)
    programs = list(recording.programs.values())
    yield Figure("Compilations", len(programs), maximum=scale * MAX_COMPILATIONS)
    if samplers := [x for x in programs if x.function.func.__name__ == "advance_slots"]:
        yield from count_sampler(name, study, rows, samplers)
    else:
        yield from count_solver(programs)
    if recording.useful_blocks:
        yield Figure("Useful fraction", np.mean(recording.useful_blocks), MIN_USEFUL_FRACTION)


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=STUDIES)
    parser.add_argument("--replicates", type=int, default=2, help="to run of each scenario")
    arguments = parser.parse_args()
    initialize_backends()
    print("| Study | Figure | Value | Limit |\n| --- | --- | --- | --- |")
    has_failed = False
    for name in arguments.studies:
        for figure, value, minimum, maximum in count_study(name, arguments.replicates):
            bounds = [("at least", minimum), ("at most", maximum)]
            limit = "".join(f"{word} {format_cell(x)}" for word, x in bounds if np.isfinite(x))
            is_past_limit = not minimum <= value <= maximum
            print_row([name, figure, value, limit + ": FAILED" * is_past_limit])
            has_failed |= is_past_limit
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
