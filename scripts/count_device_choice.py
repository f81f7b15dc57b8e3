"""Compare single fits' times on this CPU with what an H100 would have to compile and launch.

It needs no GPU, but the plugin of gpu_programs.py. A job's programs are those of its small size.
They are traced and compiled for an H100 on this machine's cores, which takes a part of any first
fit on that card. A sampler's launches assume that its 40 chains share the iterations of the CPU's
four. The last column is the time per launch at which both devices would take equally long.
"""

import argparse
import warnings
from concurrent.futures import ThreadPoolExecutor

from accelerator_stages import LARGE_FITS, time_default_fit
from benchmarking import in_fresh_process, print_header, print_row, timed
from count_launches import Program, record_accelerator
from gpu_programs import initialize_backends
from jobs import JOBS, SIZES

from jaxsel.runtime.backend import count_cores
from jaxsel.runtime.compilation import clear_compiled_programs
from jaxsel.runtime.draw_buffer import MAX_SUBCHAINS
from jaxsel_kernels.sampler import CHUNK_DRAWS


def time_on_cpu(name: str, size: str) -> tuple[float, int, bool]:
    """Return a first fit's seconds, its iterations after warm-up, and if the CPU is the default."""
    initialize_backends()
    warnings.simplefilter("ignore")
    fit, seconds, is_cpu_default = time_default_fit(name, size, "cpu")
    return seconds, fit.posterior.iterations if hasattr(fit, "posterior") else 0, is_cpu_default


def compile_for_h100(name: str) -> tuple[float, int, int]:
    """Return the seconds to compile, and a sampler's launches per iteration and warm-up length."""
    initialize_backends()
    warnings.simplefilter("ignore")
    job = JOBS[name]
    if "draws" in job.options:
        job = job._replace(
            options=job.without_draws().options | {"max_iterations": 2 * CHUNK_DRAWS}
        )
    table = job.simulate_table("small")
    with record_accelerator() as recording:
        job.fit(table)
    programs = list(recording.programs.values())
    clear_compiled_programs()
    with ThreadPoolExecutor(count_cores()) as pool:
        blocks, seconds = timed(list, pool.map(Program.compile, programs))
    for program, block in zip(programs, blocks, strict=True):
        if program.function.func.__name__ == "advance_slots":
            iteration = next(block.iterate_dynamic_blocks())
            return seconds, iteration.count_launches(), sum(program.shapes[0].windows)
    return seconds, 0, 0


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=list(LARGE_FITS), choices=JOBS)
    parser.add_argument("--sizes", nargs="+", default=SIZES[:2], choices=SIZES)
    arguments = parser.parse_args()
    initialize_backends()
    columns = ["CPU, s", "Compiling for an H100, s", "Launches", "Break-even, µs"]
    print_header(["Job", "Size", "Default", *columns])
    for name in arguments.jobs:
        compile_seconds, launch_count, warmup_length = in_fresh_process(compile_for_h100, name)
        for size in arguments.sizes:
            seconds, iteration_count, is_cpu_default = in_fresh_process(time_on_cpu, name, size)
            cells: list = ["", ""]
            if total := launch_count * (warmup_length + iteration_count / MAX_SUBCHAINS):
                cells = [total, max(1e6 * (seconds - compile_seconds) / total, 0)]
            default = "CPU" if is_cpu_default else "GPU"
            print_row([name, size, default, seconds, compile_seconds, *cells])


if __name__ == "__main__":
    main()
