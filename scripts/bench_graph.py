"""Precision paths against glassoFast, huge and scikit-learn, network GLS fits, and its study.

Run `paths` and `study` under `taskset -c 0`. The R packages are on conda-forge, where
r-glassofast needs an environment of its own.
"""

import argparse
import multiprocessing
import resource
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from benchmarking import print_header, print_row, timed

import jaxsel
from jaxsel.network.correlations import compute_correlations
from jaxsel.network.options import PathOptions
from jaxsel.network.paths import PathContext, request_paths
from jaxsel.runtime.backend import Backend, limit_blas_threads
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel.runtime.executor import Executor
from jaxsel.sweeps.study_file import read_study
from jaxsel.sweeps.task import Case, Task
from jaxsel.sweeps.worker import run_task

STUDY = Path(__file__).parents[1] / "experiments" / "network_gls.toml"
STUDY_FILTER = {"shape": [40, 60]}
# Each defines path(), which returns a list of matrices. The script prints its best time.
R_PEERS = {
    "glassoFast": """library(glassoFast)
path <- function() { fit <- NULL; lapply(strengths, function(strength) {
  rho <- matrix(strength, p, p); diag(rho) <- 0
  fit <<- if (is.null(fit)) glassoFast(S, rho) else
    glassoFast(S, rho, start = "warm", w.init = fit$w, wi.init = fit$wi)
  fit$wi }) }""",
    "huge": """library(huge)
path <- function() huge(S, lambda = strengths, method = "glasso", verbose = FALSE)$icov""",
    "huge mb": """library(huge)
path <- function() huge(S, lambda = strengths, method = "mb", verbose = FALSE)$beta""",
}
R_SCRIPT = """
a <- commandArgs(TRUE); p <- as.integer(a[2]); strengths <- as.numeric(a[-(1:3)])
S <- matrix(readBin(a[1], "double", p * p), p)
%s
cat(min(replicate(as.integer(a[3]), system.time(found <<- path(), FALSE)[["elapsed"]])))
writeBin(unlist(lapply(found, function(x) c(as.matrix(x)))), a[1])
"""


def sample_chain_graph(node_count: int, seed: int) -> np.ndarray:
    """Draw 100 centred rows from a chain whose precision has 0.4 beside the diagonal."""
    precision = np.eye(node_count) + 0.4 * (np.eye(node_count, k=1) + np.eye(node_count, k=-1))
    root = np.linalg.cholesky(np.linalg.inv(precision))
    rows = np.random.default_rng(seed).standard_normal((100, node_count)) @ root.T
    return rows - rows.mean(axis=0)


def compute_max_residual(
    peer: str, sample: np.ndarray, found: np.ndarray, strengths: np.ndarray
) -> float:
    """Return the largest violation of a KKT condition along a path, for the peer's own problem."""
    max_residual, off = 0.0, 1 - np.eye(len(sample))
    for matrix, strength in zip(found, strengths, strict=True):
        if peer == "huge mb":
            excess, bound = off * (sample - matrix @ sample), strength
        else:
            excess, bound = (
                np.linalg.inv(matrix) - sample,
                strength * (1 if peer == "huge" else off),
            )
        violations = np.abs(excess - bound * np.sign(matrix)) - bound * (matrix == 0)
        max_residual = max(max_residual, violations.max())
    return max_residual


def run_r(
    peer: str, rscript: str, sample: np.ndarray, strengths: np.ndarray, repeats: int, timeout: float
) -> tuple[float, np.ndarray]:
    """Return an R package's seconds and its matrices."""
    with tempfile.TemporaryDirectory() as directory:
        sample.tofile(path := Path(directory) / "matrices")
        arguments = map(str, (path, len(sample), repeats, *strengths))
        command = [rscript, "-e", R_SCRIPT % R_PEERS[peer], *arguments]
        seconds = float(subprocess.check_output(command, text=True, timeout=timeout))
        return seconds, np.fromfile(path).reshape(-1, *sample.shape)


def run_scikit_learn(sample: np.ndarray, strengths: np.ndarray) -> tuple[float, np.ndarray]:
    """Return its seconds and its matrices. It has no public warm start."""
    from sklearn.covariance import graphical_lasso

    warnings.simplefilter("ignore")
    found, seconds = timed(lambda: [graphical_lasso(sample, x)[1] for x in strengths])
    return seconds, np.array(found)


def compare_with_peer(
    peer: str, node_count: int, ratio: float, arguments: argparse.Namespace
) -> None:
    """Print a row, with jaxsel's tolerance set to the peer's residual, or at most 0.001."""
    rows, repeats = sample_chain_graph(node_count, arguments.seed), 5 if node_count < 500 else 1
    sample = compute_correlations(rows)
    strengths = np.abs(sample - np.eye(node_count)).max() * np.geomspace(1, ratio, 10)
    try:
        if peer == "scikit-learn":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                job = pool.apply_async(run_scikit_learn, (sample, strengths))
                peer_seconds, found = job.get(arguments.limit)
        else:
            rscript = arguments.glassofast if peer == "glassoFast" else arguments.huge
            peer_seconds, found = run_r(peer, rscript, sample, strengths, repeats, arguments.limit)
    except (subprocess.TimeoutExpired, multiprocessing.TimeoutError, FloatingPointError) as error:
        print_row([node_count, ratio, peer, type(error).__name__, *[""] * 5])
        return
    residual = compute_max_residual(peer, sample, found, strengths)
    options = PathOptions(
        method="mb" if peer == "huge mb" else "glasso",
        penalize_diagonal=peer == "huge",
        tolerance=min(residual, 1e-3),
    )
    executor = Executor(Backend.choose("cpu"))
    first, *runs = (
        timed(
            executor.run_fit, request_paths({"all rows": rows}, strengths, options, PathContext())
        )
        for _ in range(repeats + 1)
    )
    (path,), _ = first.result
    seconds, jaxsel_residual = min(x.seconds for x in runs), path.residuals.max()
    print_row(
        [
            node_count,
            ratio,
            peer,
            peer_seconds,
            residual,
            seconds,
            jaxsel_residual,
            peer_seconds / seconds,
            first.seconds,
        ]
    )


def time_fits(n_responses: list[int]) -> None:
    """Print the time and memory of default fits to 100 subjects with five covariates."""
    print_header(["Responses", "Variance", "First s", "Warm s", "Peak GB"])
    for count in n_responses:
        table, _ = jaxsel.simulate_network(graph="random", n_responses=count, seed=5)
        for variance in ("cross_fit", "plug_in"):
            options = {"responses": "y*", "covariates": "x*", "variance": variance}
            first, *runs = (
                timed(jaxsel.fit_network_gls, table, **options).seconds
                for _ in range(4 if count < 1000 else 1)
            )
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print_row([count, variance, first, min(runs, default=""), memory])


def measure_cpu_time(replicates: int) -> tuple[int, float, float]:
    """Return the study's fit count, and the CPU seconds outside and inside compiled functions.

    The first includes simulating, transferring arrays to the device and scoring.
    """
    study, compiled_seconds, get_jitted = read_study(STUDY), [], CompiledFunction.get_jitted
    scenarios, methods = study.filter_fits(STUDY_FILTER)

    def get_timed_function(*arguments: Any, **static: Any) -> Any:
        def call(*arrays: Any) -> Any:
            start_time = time.process_time()
            result = jax.block_until_ready(function(*arrays))
            compiled_seconds.append(time.process_time() - start_time)
            return result

        function = get_jitted(*arguments, **static)
        return call

    tasks = [
        Task(study, [Case(x, i) for i in range(replicates)], methods, device="cpu", dtype=None)
        for x in scenarios
    ]
    # As in a sweep. Idle BLAS threads would spin, and count as CPU time.
    with (
        limit_blas_threads(),
        mock.patch.object(CompiledFunction, "get_jitted", get_timed_function),
    ):
        start_time = time.process_time()
        fit_count = sum(len(run_task(task).rows) for task in tasks)
        seconds = time.process_time() - start_time
    return fit_count, seconds - sum(compiled_seconds), sum(compiled_seconds)


def time_study(replicates: int) -> None:
    """Print the times of network_gls.toml at 40 × 60: two sweeps, then the split of a third run."""
    sweep_seconds = []
    for _ in range(2):
        with tempfile.TemporaryDirectory() as directory:
            output = timed(
                jaxsel.sweep,
                STUDY,
                out=directory,
                replicates=replicates,
                where=STUDY_FILTER,
                device="cpu",
            )
            sweep_seconds.append(output.seconds)
    fit_count, *cpu_seconds = measure_cpu_time(replicates)
    print_header(["Fits", "First s", "Warm s", "Host ms per fit", "Compiled ms per fit"])
    print_row([fit_count, *sweep_seconds, *(1e3 * x / fit_count for x in cpu_seconds)])


def main() -> None:
    """Run one of the benchmarks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["paths", "fits", "study"])
    parser.add_argument("--nodes", type=int, nargs="+", default=[200, 1000])
    parser.add_argument("--ratios", type=float, nargs="+", default=[0.1, 0.01])
    parser.add_argument("--peers", nargs="+", default=[*R_PEERS, "scikit-learn"])
    parser.add_argument("--glassofast", default="Rscript", help="An Rscript that has it.")
    parser.add_argument("--huge", default="Rscript", help="An Rscript that has it.")
    parser.add_argument("--limit", type=float, default=300, help="Seconds allowed to a peer.")
    parser.add_argument("--replicates", type=int, default=100, help="For `study`.")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.benchmark == "study":
        time_study(arguments.replicates)
        return
    if arguments.benchmark == "fits":
        time_fits(arguments.nodes)
        return
    columns = ["p", "λ ratio", "Peer", "Its s", "Its residual", "jaxsel s", "Residual", "jaxsel is"]
    print_header([*columns, "First call s"])
    for node_count in arguments.nodes:
        for ratio in arguments.ratios:
            for peer in arguments.peers:
                compare_with_peer(peer, node_count, ratio, arguments)


if __name__ == "__main__":
    main()
