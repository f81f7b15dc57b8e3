"""The stages of check_accelerator.py. Each runs in its own process and yields rows of the table."""

import shutil
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from benchmarking import timed
from jobs import JOBS

import jaxsel
from jaxsel.runtime import backend
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel.runtime.method_protocol import Replicate
from jaxsel.sweeps import batch_rows

STUDY_DIRECTORY = Path(__file__).parents[1] / "experiments"
# The part of each study that a rehearsal runs.
STUDIES = {
    "lmm_table1": {"n_markers": 20, "rho": 0.1, "method": "ridge"},
    "paired_scenarios": {"effects": 1, "method": "half"},
    "pgs_scenario_1": {"method": "screen_gee"},
    "network_gls": {"shape": [[40, 60]], "graph": "band"},
}
# Jobs and their sizes. Samplers run until they converge.
LARGE_FITS = {
    "lmm": "tenfold",
    "lmm, wide": "paper",
    "paired": "paper",
    "pgs": "tenfold",
    "network_gls": "tenfold",
}
NUTS_MODEL = {"prior": "lasso", "process": "integrated_brownian", "trend": "linear"}
# One for each kind of comparison.
REHEARSED_JOBS = ["lmm, lasso", "paired", "pgee", "graph"]
PASSED = "passed"


def compute_difference(actual: Any, expected: Any) -> tuple[float, float, str]:
    """Return the largest difference between two fits, its limit, and their unit.

    Monte Carlo errors are the reference's alone, or a stuck chain's own would excuse it.
    """
    if isinstance(actual, jaxsel.GraphFit):
        return np.abs(actual.precision - expected.precision).max(), 0.01, "in a precision entry"
    if isinstance(actual, jaxsel.PairedFit):
        reference = expected.inclusion()
        differences = (actual.inclusion()["any"] - reference["any"]).abs()
        errors = 2**0.5 * reference["any_mcse"] + 0.002
        return (differences / errors).max(skipna=False), 5, "Monte Carlo errors"
    reference = expected.summary()
    differences = (actual.summary()["estimate"] - reference["estimate"]).abs()
    if isinstance(actual, jaxsel.LMMFit):
        errors = reference["std_error"] * (2 / reference["ess"]) ** 0.5
        return (differences / errors).max(skipna=False), 5, "Monte Carlo errors"
    return (
        differences.max(skipna=False) / reference["estimate"].abs().max(),
        0.02,
        "of the largest estimate",
    )


def check_methods(is_smoke_test: bool) -> Iterator[list]:
    """Yield a row for each method and precision."""
    names = REHEARSED_JOBS if is_smoke_test else list(JOBS)
    tables = {name: JOBS[name].simulate_table("small") for name in names}
    has_float64 = jax.default_backend() != "tpu" and not is_smoke_test
    dtypes = ["float64"] * has_float64 + ["float32"]

    def fit(name: str, **backend_options: Any) -> Any:
        job = JOBS[name]
        if "draws" in job.options:
            job = job._replace(options=job.options | {"draws": 1000})
        return job.fit(tables[name], **backend_options)

    def check(case: tuple[str, str]) -> list:
        name, dtype = case
        actual = fit(name, device=jax.devices()[0], dtype=dtype)
        # A fit whose route fails in warm-up takes another, and is right all the same.
        if (route := actual.settings.get("route")) != expected[name].settings.get("route"):
            return [f"{name} in {dtype}", f"FAILED: it fell back to the {route} route"]
        difference, limit, unit = compute_difference(actual, expected[name])
        verdict = PASSED if difference <= limit else "FAILED"
        return [f"{name} in {dtype}", f"{verdict}: {difference:.2g} {unit}; the limit is {limit}"]

    # Compiling is nearly all of this, and threads do it side by side.
    with ThreadPoolExecutor(backend.count_cores()) as pool:
        expected = dict(zip(names, pool.map(lambda x: fit(x, device="cpu"), names), strict=True))
        emulate_accelerator(is_smoke_test)
        yield from pool.map(check, [(name, dtype) for dtype in dtypes for name in names])


def time_study(name: str, directory: Path, device: str, timeout: float, is_smoke_test: bool) -> str:
    """Describe a sweep's time, or its progress at ``timeout``."""
    options: dict = {"replicates": 2, "where": STUDIES[name]} if is_smoke_test else {}
    if device != "cpu":
        emulate_accelerator(is_smoke_test)
        device = jax.default_backend()
    stage_seconds = record_stages()
    sweep = threading.Thread(
        target=jaxsel.sweep,
        args=[STUDY_DIRECTORY / f"{name}.toml"],
        kwargs=options | {"out": directory, "device": device},
        daemon=True,
    )
    with sample_utilization() as percentages:
        sweep.start()
        _, seconds = timed(sweep.join, timeout)
    paths = directory.glob("batches/[!.]*.parquet")
    counts = Counter(x for path in paths for x in pd.read_parquet(path)["status"])
    text = f"{'stopped at ' * sweep.is_alive()}{seconds:.1f} s: " + (
        ", ".join(f"{n:,} {x.replace('failed', 'FAILED')}" for x, n in counts.items())
        or ("no fit" if sweep.is_alive() else "FAILED")
    )
    if percentages and device != "cpu":
        text += f"; {np.mean(percentages):.0f}% busy"
    stages = (f"{stage} {x:.1f}" for stage, x in stage_seconds.most_common(9))
    return f"{text}; thread-seconds: {', '.join(stages)}"


def record_stages() -> Counter[str]:
    """Return a counter of the seconds by stage from now on. A call includes its compilation."""
    seconds: Any = Counter()

    def wrap(function: Callable[..., Any], get_stage: Callable[[Any], str]) -> Callable[..., Any]:
        def call(first: Any, *arguments: Any, **options: Any) -> Any:
            result, duration = timed(function, first, *arguments, **options)
            seconds[get_stage(first)] += duration
            return result

        return call

    def record_event(event: str, duration: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            seconds["compiling"] += duration

    CompiledFunction.__call__ = wrap(CompiledFunction.__call__, lambda x: x.function.__name__)
    CompiledFunction.compile_ahead = wrap(CompiledFunction.compile_ahead, lambda _: "tracing ahead")
    Replicate.get_dataset = wrap(Replicate.get_dataset, lambda _: "tables")
    batch_rows._score_result = wrap(batch_rows._score_result, lambda _: "scoring")
    jax.monitoring.register_event_duration_secs_listener(record_event)
    return seconds


@contextmanager
def sample_utilization() -> Iterator[list[int]]:
    """Yield a list that afterwards holds the first GPU's utilization, in percent, every 0.1 s."""
    percentages: list[int] = []
    if not shutil.which("nvidia-smi"):
        yield percentages
        return
    query = [
        "--id=0",
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "--loop-ms=100",
    ]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield percentages
        finally:
            process.terminate()
        percentages += [int(x) for x in process.communicate()[0].split() if x.isdigit()]


def time_default_fit(name: str, size: str, device: str) -> tuple[Any, float, bool]:
    """Return a fit that runs until it converges, its seconds, and if the default is the CPU."""
    job = JOBS[name].without_draws()
    table, workloads, select = job.simulate_table(size), [], backend.Backend.select_for_workload
    backend.Backend.select_for_workload = lambda x, size: workloads.append(size) or select(x, size)
    fit, seconds = timed(job.fit, table, device=device)
    return fit, seconds, max(workloads) < backend.MIN_ACCELERATOR_WORKLOAD


def time_large_fit(name: str, device: str, is_smoke_test: bool) -> str:
    """Describe the time of one default fit, with compilation, and if the default would use it."""
    if device != "cpu":
        emulate_accelerator(is_smoke_test)
        device = jax.default_backend()
    size = "small" if is_smoke_test else LARGE_FITS[name]
    fit, seconds, is_cpu_default = time_default_fit(name, size, device)
    is_default = is_cpu_default == (device == "cpu")
    return f"{seconds:.1f} s{', unconverged' * (not fit.converged)}{', the default' * is_default}"


def benchmark_nuts(directory: Path, is_smoke_test: bool) -> Iterator[list]:
    """Yield effective draws per second under the lasso, for a batch of data sets with 4 chains.

    NUTS is vectorized over both, and gets the first data set's posterior covariance for free.
    Both times include warm-up and leave out compilation.
    """
    import nuts_peer
    from numpyro.infer import MCMC

    emulate_accelerator(is_smoke_test)
    count, design = (
        (2, {"n_markers": 5, "n_subjects": 20}) if is_smoke_test else (32, {"n_markers": 100})
    )
    study = jaxsel.Study(
        generator="cohort",
        parameters=design,
        methods={"lasso": jaxsel.LMM(**NUTS_MODEL, draws=1000)},
        metrics=["true_discoveries"],
        replicates=count,
    )
    device = jax.default_backend()
    runs = [
        timed(jaxsel.sweep, study, out=directory / x, device=device) for x in ("first", "timed")
    ]
    jaxsel_rate = runs[1].result.replicates()["min_ess"].sum() / runs[1].seconds
    yield ["jaxsel", f"{jaxsel_rate:,.0f} effective draws per second"]

    tables = [jaxsel.simulate_cohort(**design, seed=seed) for seed in range(count)]
    fit = jaxsel.fit_lmm(tables[0], **JOBS["lmm"].roles, **NUTS_MODEL, draws=2000, device="cpu")
    problems = list(map(nuts_peer.prepare, tables))
    mass = nuts_peer.unconstrained_covariance(fit, tables[0])
    kernel = nuts_peer.tuned_nuts(problems[0], "lasso", nuts_peer.rotated_terms, mass)

    def sample(key: jax.Array, data: nuts_peer.Problem) -> jax.Array:
        lengths = {"num_warmup": 100, "num_samples": 200, "num_chains": 4}
        mcmc = MCMC(kernel, **lengths, chain_method="vectorized", progress_bar=False)
        mcmc.run(key, data)
        return mcmc.get_samples(group_by_chain=True)["tracked"]

    with backend.Backend.choose(jax.devices()[0]).activate_settings():
        batch = jax.device_put(jax.tree.map(lambda *x: np.stack(x), *problems))
        keys = jax.random.split(jax.random.key(0), count)
        draws, seconds = timed(jax.jit(jax.vmap(sample)).lower(keys, batch).compile(), keys, batch)
    reference = (
        sum(nuts_peer.smallest_ess(x.transpose(2, 0, 1)) for x in np.asarray(draws)) / seconds
    )
    yield [
        "NumPyro's NUTS",
        f"{reference:,.0f} per second, so jaxsel is {jaxsel_rate / reference:.1f}× as fast",
    ]


def emulate_accelerator(is_smoke_test: bool) -> None:
    """In a smoke test, make the CPU take the accelerator's code path from now on."""
    if is_smoke_test:
        backend.is_accelerator_device, backend.MIN_ACCELERATOR_WORKLOAD = lambda device: True, 0
