"""Penalized paths and grids against skglm, on one core, and whole PGS analyses.

`skglm` needs `pip install skglm`. `beijing` needs the study's two CSV files.
"""

import argparse
from functools import partial
from typing import Any

import jax
import numpy as np
from benchmarking import print_header, print_row, timed
from threadpoolctl import threadpool_limits

import jaxsel
from jaxsel.gee.options import resolve_penalty
from jaxsel_kernels.coordinate_descent import CoordinateDescent
from jaxsel_kernels.cpu import get_cpu_compiler_options
from jaxsel_kernels.gee.correlations import Independence
from jaxsel_kernels.gee.grid import TOLERANCE, Grid, solve_grid
from jaxsel_kernels.gee.quadratic import Quadratic
from jaxsel_kernels.gee.solve import Equations, solve_path
from jaxsel_kernels.likelihoods import Gaussian
from jaxsel_kernels.penalties import AbstractPenalty

CONFOUNDERS = "pm25 gender age bmi heat cigwear waytime workhr dewp temp".split()  # noqa: SIM905
PATH_TOLERANCE = 1e-6
compile_for_cpu = partial(jax.jit, compiler_options=get_cpu_compiler_options(uses_all_cores=False))


def create_whitened_problem(rows: int, markers: int) -> tuple[np.ndarray, np.ndarray]:
    """Return centred markers ``(markers, rows)``, best first, and a response of SD 1."""
    table = jaxsel.simulate_repeated(n_subjects=rows, n_visits=1, n_markers=markers, seed=rows)
    values = table.iloc[:, 2:].to_numpy().T
    values = (values - values.mean(axis=1, keepdims=True)) / values.std(axis=1, keepdims=True)
    return values[1:][np.argsort(-np.abs(values[1:] @ values[0]))], values[0]


def solve_skglm_path(
    markers: np.ndarray,
    response: np.ndarray,
    name: str,
    strengths: Any,
    tolerances: Any,
    gram: bool,
) -> np.ndarray:
    """Run skglm's working-set solver, or its Gram solver, with warm starts."""
    from skglm import datafits, penalties, solvers

    design, coef, path = markers.T, np.zeros(len(markers)), []
    penalty = penalties.SCAD(1.0, 3.7) if name == "scad" else penalties.L1(1.0)
    for strength, tolerance in zip(strengths, tolerances, strict=True):
        penalty.alpha = strength
        if gram:
            solver = solvers.GramCD(
                max_iter=10_000, tol=tolerance, fit_intercept=False, warm_start=True
            )
        else:
            solver = solvers.AndersonCD(tol=tolerance, fit_intercept=False, warm_start=True)
        datafit = None if gram else datafits.Quadratic()
        coef = solver.solve(design, response, datafit, penalty, coef.copy(), design @ coef)[0]
        path.append(coef)
    return np.array(path)


def solve_skglm_grid(
    markers: np.ndarray, response: np.ndarray, name: str, sizes: Any, strengths: Any, gram: bool
) -> np.ndarray:
    """Return the largest size's path, after solving every size."""
    tolerances = TOLERANCE * strengths
    return [
        solve_skglm_path(markers[:size], response, name, strengths, tolerances, gram)
        for size in sizes
    ][-1]


@compile_for_cpu
def solve_jaxsel_grid(
    markers: jax.Array, response: jax.Array, penalty: AbstractPenalty, sizes: Any, strengths: Any
) -> jax.Array:
    """Build the Gram matrix, and solve every size."""
    columns = jax.numpy.vstack([1 + 0 * response, markers, response]).T
    quadratic = Quadratic.from_whitened(columns, 1, jax.numpy.asarray(response.size))
    weights = jax.numpy.ones(len(markers))
    coef, _ = solve_grid(CoordinateDescent(), quadratic, weights, penalty, Grid(sizes, strengths))
    return coef[-1]


@partial(compile_for_cpu, static_argnames="capacity")
def solve_jaxsel_path(
    markers: jax.Array,
    response: jax.Array,
    penalty: AbstractPenalty,
    strengths: jax.Array,
    capacity: int,
) -> jax.Array:
    """Solve down a geometric path from the largest useful strength."""
    ones = jax.numpy.ones(len(markers))
    data = Equations(
        response=response,
        fixed=1 + 0 * response[None],
        markers=markers,
        weights=ones,
        subject_count=jax.numpy.asarray(1.0 * response.size),
        family=Gaussian(),
        correlation=Independence(),
        penalty=penalty,
    )
    fractions = jax.numpy.linspace(0, 1, strengths.size)
    tolerances = PATH_TOLERANCE + 0 * fractions
    path = solve_path(CoordinateDescent(), data, fractions, strengths[-1], tolerances, capacity)
    scatter = jax.vmap(lambda indices, coef: (0 * ones).at[indices].set(coef))
    return scatter(path.working_set, path.coef)[1:]


def compare_solvers(label: str, name: str, run_jaxsel: Any, peer: Any) -> None:
    """Print warm times, with the peer's better solver."""
    compile_seconds = timed(run_jaxsel).seconds
    runs = [run_jaxsel, *(partial(peer, gram) for gram in (False, True)[: 1 + ("grid" in label)])]
    results = [min((timed(run) for _ in range(4)), key=lambda x: x.seconds) for run in runs]
    jaxsel_run, peer_run = results[0], min(results[1:], key=lambda x: x.seconds)
    gap = float(np.median(np.abs(jaxsel_run.result - peer_run.result).max(axis=1)))
    print_row(
        [
            label,
            name,
            1e3 * jaxsel_run.seconds,
            1e3 * peer_run.seconds,
            peer_run.seconds / jaxsel_run.seconds,
            gap,
            compile_seconds,
        ]
    )


def benchmark_against_skglm() -> None:
    """Both get the same design, strengths and KKT tolerance."""
    print_header(
        ["Problem", "Penalty", "jaxsel ms", "skglm ms", "Ratio", "Median gap", "Compile s"]
    )
    for rows, count, capacity in (
        (216, 128, 0),
        (1000, 512, 0),
        (240, 2000, 256),
        (2000, 5000, 256),
    ):
        markers, response = create_whitened_problem(rows, count)
        strengths = np.abs(markers @ response).max() / rows * np.geomspace(1, 0.05, 30)
        sizes, data = (
            np.linspace(count / 12, count, 12).astype(int),
            jax.device_put((markers, response)),
        )
        for name in ("scad", "lasso"):
            penalty, problem = resolve_penalty(name), (markers, response, name)
            if capacity:
                run_jaxsel = partial(solve_jaxsel_path, *data, penalty, strengths, capacity)
                peer = partial(
                    solve_skglm_path, *problem, strengths, PATH_TOLERANCE + 0 * strengths
                )
            else:
                run_jaxsel = partial(solve_jaxsel_grid, *data, penalty, sizes, strengths)
                peer = partial(solve_skglm_grid, *problem, sizes, strengths)
            compare_solvers(
                f"{'path' if capacity else 'grid'}, {rows:,} × {count:,}", name, run_jaxsel, peer
            )


def benchmark_beijing(lung: str, mirna: str) -> None:
    """Time one pass over the R package's documented grid, and the default analysis."""
    table = jaxsel.join_tables(lung, mirna, on=["SID", "WD"])
    roles: dict[str, Any] = {
        "response": "FEV1",
        "subject": "SID",
        "time": "WD",
        "trend": "none",
        "covariates": CONFOUNDERS,
    }
    grid = {"sizes": range(10, 121, 10), "strengths": np.exp(-np.linspace(3, 5, 30))}
    print_header(["Analysis", "First s", "Warm s"])
    for name, options in (("default", {}), ("one pass", grid | {"repeats": 1, "nested": False})):
        print_row([name, *(timed(jaxsel.fit_pgs, table, **roles, **options).seconds for _ in "12")])


def main() -> None:
    """Print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["skglm", "beijing"])
    parser.add_argument("files", nargs="*")
    arguments = parser.parse_args()
    if arguments.job == "beijing":
        return benchmark_beijing(*arguments.files)
    with jax.enable_x64(True), threadpool_limits(1):
        return benchmark_against_skglm()


if __name__ == "__main__":
    main()
