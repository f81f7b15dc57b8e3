"""The commands ``lmm`` and ``demo``."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

import jaxsel
from jaxsel.cli import common
from jaxsel.cli.execution import FitInputs, fit_and_write, run_command
from jaxsel.cli.jax_setup import set_up_jax


def lmm(
    file: common.File,
    response: common.Response,
    subject: common.Subject,
    out: common.Out,
    time: Annotated[
        str | None, Option(help="Column of times: numbers or dates. Omit it for clustered data.")
    ] = None,
    markers: common.Markers = None,
    covariates: common.Covariates = None,
    marker_file: common.MarkerFile = None,
    on: common.On = None,
    random_slopes: Annotated[
        list[str] | None, Option(help="Time or other columns on which each subject has a slope.")
    ] = None,
    random_groups: Annotated[
        list[str] | None, Option(help="Columns such as site or plate, with random intercepts.")
    ] = None,
    matched: Annotated[str | None, Option(help="Column of each subject's matched set.")] = None,
    family: common.Family = None,
    offset: common.Offset = None,
    case: common.Case = None,
    time_interactions: Annotated[
        bool, Option(help="Add every marker's effect on the rate of change.")
    ] = False,
    log2: common.Log2 = False,
    imputations: Annotated[
        int | None, Option(help="Impute missing markers this many times, and pool the fits.")
    ] = None,
    max_missing: Annotated[
        float, Option(help="With --imputations: drop markers with a larger missing fraction.")
    ] = 0.2,
    top: Annotated[int | None, Option(help="Screen first, and fit this many top markers.")] = None,
    rank_by: Annotated[
        str | None, Option(help="With --top: rank by differential expression in this column.")
    ] = None,
    screen_share: Annotated[
        float, Option(help="With --top: the fraction of subjects for screening.")
    ] = 0.5,
    exploratory: Annotated[
        bool, Option(help="With --top: screen and fit on all subjects. Intervals are then invalid.")
    ] = False,
    prior: Annotated[
        str,
        Option(
            help="horseshoe, spike_and_slab, normal_gamma, lasso, adaptive_lasso, ridge, "
            "elastic_net or group_lasso."
        ),
    ] = "horseshoe",
    r: Annotated[float | None, Option(help="Shape of the Gamma hyperprior.")] = None,
    delta: Annotated[float | None, Option(help="Rate of the Gamma hyperprior.")] = None,
    expected_signals: Annotated[
        float | None, Option(help="For a sparse prior: the expected number of effects.")
    ] = None,
    shape: Annotated[float | None, Option(help="Shape of the normal_gamma prior.")] = None,
    groups: Annotated[Path | None, Option(help="GMT file of the group_lasso's groups.")] = None,
    process: Annotated[
        str, Option(help="auto, integrated_brownian, brownian, exponential or none.")
    ] = "auto",
    trend: Annotated[str, Option(help="The mean in time: spline or linear.")] = "spline",
    random_intercept: Annotated[
        bool, Option(help="Include a random intercept per subject.")
    ] = True,
    variance_prior: Annotated[
        str, Option(help="Prior on the variance ratios: inverse_square or uniform.")
    ] = "inverse_square",
    origin: Annotated[
        str | None,
        Option(help="Start of the process: a number, a date or first_visit."),
    ] = None,
    standardize: common.Standardize = True,
    level: common.Level = 0.95,
    chains: common.Chains = 4,
    draws: common.Draws = None,
    max_iterations: common.MaxIterations = 50_000,
    seed: common.Seed = 0,
    checkpoint: common.Checkpoint = None,
    progress: common.Progress = None,
    dtype: common.Dtype = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Select markers for a longitudinal outcome, by a Bayesian shrinkage mixed model."""
    run_command(
        partial(
            jaxsel.fit_lmm,
            family=family,
            case=case,
            time_interactions=time_interactions,
            log2=log2,
            imputations=imputations,
            max_missing=max_missing,
            top=top,
            rank_by=rank_by,
            screen_share=screen_share,
            exploratory=exploratory,
            prior=prior,
            r=r,
            delta=delta,
            expected_signals=expected_signals,
            shape=shape,
            process=process,
            trend=trend,
            random_intercept=random_intercept,
            variance_prior=variance_prior,
            origin=origin,
            standardize=standardize,
            level=level,
            chains=chains,
            draws=draws,
            max_iterations=max_iterations,
            seed=seed,
            progress=progress,
            dtype=dtype,
        ),
        FitInputs(
            file=file,
            response=response,
            subject=subject,
            time=time,
            out=out,
            markers=markers,
            covariates=covariates,
            marker_file=marker_file,
            on=on,
            random_slopes=random_slopes,
            random_groups=random_groups,
            matched=matched,
            offset=offset,
            groups=groups,
            checkpoint=checkpoint,
            device=device,
            overwrite=overwrite,
        ),
    )


def demo(
    out: common.Out = Path("jaxsel-demo"),
    seed: common.Seed = 0,
    overwrite: common.Overwrite = False,
) -> None:
    """Simulate a cohort with five real markers among 100, and fit it."""
    set_up_jax(None)
    path, cohort = out / "cohort.csv", jaxsel.simulate_cohort(n_markers=100, seed=seed)

    def fit() -> jaxsel.LMMFit:
        print(
            "Simulated 88 subjects; marker1 to marker5 have the effects 3, 2, 2, 1 and 1. Running"
        )
        print(f"  jaxsel lmm {path} --response y --subject id --time age --out {out}\n", flush=True)
        return jaxsel.fit_lmm(cohort, response="y", subject="id", time="age", seed=seed)

    fit_and_write(fit, out, overwrite, tables={path.name: cohort})
