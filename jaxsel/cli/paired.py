"""The commands ``paired`` and ``sparse-group-lasso``."""

from functools import partial
from typing import Annotated

from typer import Option

import jaxsel
from jaxsel.cli import common
from jaxsel.cli.execution import FitInputs, run_command

Primary = Annotated[
    list[str] | None,
    Option(
        help="Primary markers: a quoted glob, or names, comma-separated or repeated. "
        "Default: those of --marker-file, or else every numeric column with no other role."
    ),
]
Secondary = Annotated[
    list[str] | None, Option(help="Their secondary markers: a glob, or names in the same order.")
]


def paired(
    file: common.File,
    response: common.Response,
    out: common.Out,
    primary: Primary = None,
    secondary: Secondary = None,
    covariates: common.Covariates = None,
    marker_file: common.MarkerFile = None,
    on: common.On = None,
    case: common.Case = None,
    log2: common.Log2 = False,
    max_size: Annotated[int, Option(help="Maximum number of clusters in a model.")] = 100,
    primary_scale: Annotated[float, Option(help="Prior scale of a primary's effect.")] = 1.0,
    secondary_scale: Annotated[float, Option(help="Prior scale of a secondary's effect.")] = 1.0,
    scale_shape: Annotated[float, Option(help="Shape of the prior on those scales.")] = 1.0,
    secondary_prior: Annotated[
        tuple[float, float] | None,
        Option(help="Beta prior on the fraction of pairs with a secondary. Default: fixed at ½."),
    ] = None,
    standardize: common.Standardize = True,
    fdr: Annotated[float | None, Option(help="Select at this Bayesian FDR.")] = None,
    level: common.Level = 0.95,
    folds: Annotated[int | None, Option(help="Also cross-validate with this many folds.")] = None,
    chains: common.Chains = 4,
    draws: common.Draws = None,
    max_error: Annotated[float, Option(help="Largest Monte Carlo error of a probability.")] = 0.02,
    max_iterations: common.MaxIterations = 500_000,
    seed: common.Seed = 0,
    checkpoint: common.Checkpoint = None,
    progress: common.Progress = None,
    dtype: common.Dtype = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Select marker pairs that separate cases from controls, by Bayesian logistic regression."""
    run_command(
        partial(
            jaxsel.fit_paired,
            case=case,
            log2=log2,
            max_size=max_size,
            primary_scale=primary_scale,
            secondary_scale=secondary_scale,
            scale_shape=scale_shape,
            secondary_prior=secondary_prior,
            standardize=standardize,
            fdr=fdr,
            level=level,
            folds=folds,
            chains=chains,
            draws=draws,
            max_error=max_error,
            max_iterations=max_iterations,
            seed=seed,
            progress=progress,
            dtype=dtype,
        ),
        FitInputs(
            file=file,
            response=response,
            out=out,
            primary=primary,
            secondary=secondary,
            covariates=covariates,
            marker_file=marker_file,
            on=on,
            checkpoint=checkpoint,
            device=device,
            overwrite=overwrite,
        ),
    )


def sparse_group_lasso(
    file: common.File,
    response: common.Response,
    out: common.Out,
    primary: Primary = None,
    secondary: Secondary = None,
    covariates: common.Covariates = None,
    marker_file: common.MarkerFile = None,
    on: common.On = None,
    case: common.Case = None,
    log2: common.Log2 = False,
    mix: Annotated[float, Option(help="1 is the lasso, and 0 the group lasso.")] = 0.95,
    strength: Annotated[float | None, Option(help="The penalty. Default: cross-validated.")] = None,
    folds: Annotated[int, Option(help="Number of folds, and so of subsamples.")] = 10,
    threshold: Annotated[float, Option(help="Minimum selection frequency over subsamples.")] = 0.5,
    standardize: common.Standardize = True,
    seed: common.Seed = 0,
    dtype: common.Dtype = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Select marker pairs by a logistic sparse-group lasso with stability selection."""
    run_command(
        partial(
            jaxsel.fit_sparse_group_lasso,
            case=case,
            log2=log2,
            mix=mix,
            strength=strength,
            folds=folds,
            threshold=threshold,
            standardize=standardize,
            seed=seed,
            dtype=dtype,
        ),
        FitInputs(
            file=file,
            response=response,
            out=out,
            primary=primary,
            secondary=secondary,
            covariates=covariates,
            marker_file=marker_file,
            on=on,
            device=device,
            overwrite=overwrite,
        ),
    )
