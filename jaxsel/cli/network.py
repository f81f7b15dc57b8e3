"""The commands ``graph`` and ``network-gls``."""

from functools import partial
from typing import Annotated

from typer import Option

import jaxsel
from jaxsel.cli import common
from jaxsel.cli.execution import FitInputs, run_command
from jaxsel.errors import InputError

Method = Annotated[str, Option(help="glasso, mb, lasso or elastic_net.")]
Strengths = Annotated[
    list[str] | None, Option(help="Penalties, such as 0.3,0.2,0.1. Default: a path of 10.")
]
PenalizeDiagonal = Annotated[bool, Option(help="For glasso: penalize the diagonal too.")]
Mix = Annotated[float, Option(help="For elastic_net: the fraction of the penalty that is lasso.")]
Folds = Annotated[int, Option(help="Number of folds.")]
Tolerance = Annotated[float | None, Option(help="Limit on the KKT residual.")]


def graph(
    file: common.File,
    out: common.Out,
    markers: Annotated[
        list[str] | None,
        Option(help="The nodes: names or quoted globs. Default: every other numeric column."),
    ] = None,
    covariates: Annotated[
        list[str] | None, Option(help="Columns whose effects are removed first.")
    ] = None,
    marker_file: common.MarkerFile = None,
    on: common.On = None,
    method: Method = "glasso",
    strengths: Strengths = None,
    criterion: Annotated[str, Option(help="aic, bic, ebic, cv or stability.")] = "bic",
    penalize_diagonal: PenalizeDiagonal = False,
    mix: Mix = 0.5,
    gamma: Annotated[float, Option(help="For ebic: the weight of its extra term.")] = 0.5,
    folds: Folds = 5,
    subsamples: Annotated[int, Option(help="For stability: number of subsamples.")] = 20,
    instability: Annotated[float, Option(help="For stability: the maximum instability.")] = 0.05,
    tolerance: Tolerance = None,
    seed: common.Seed = 0,
    dtype: common.Dtype = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Estimate a sparse graph of which markers depend on each other."""
    run_command(
        partial(
            jaxsel.fit_graph,
            method=method,
            strengths=common.parse_numbers("strengths", strengths, float),
            criterion=criterion,
            penalize_diagonal=penalize_diagonal,
            mix=mix,
            gamma=gamma,
            folds=folds,
            subsamples=subsamples,
            instability=instability,
            tolerance=tolerance,
            seed=seed,
            dtype=dtype,
        ),
        FitInputs(
            file=file,
            out=out,
            markers=markers,
            covariates=covariates,
            marker_file=marker_file,
            on=on,
            device=device,
            overwrite=overwrite,
        ),
    )


def network_gls(
    file: common.File,
    out: common.Out,
    responses: Annotated[
        list[str] | None,
        Option(help="The responses: names or quoted globs. Default: those of --marker-file."),
    ] = None,
    covariates: Annotated[
        list[str] | None, Option(help="Exposures and confounders: names, globs or a:b terms.")
    ] = None,
    predictors: Annotated[
        list[str] | None, Option(help="Columns that enter as principal components.")
    ] = None,
    components: Annotated[
        float | None, Option(help="Number of components, or fraction of variance. Default: 0.8.")
    ] = None,
    marker_file: common.MarkerFile = None,
    on: common.On = None,
    method: Method = "glasso",
    strengths: Strengths = None,
    variance: Annotated[str, Option(help="cross_fit, or the paper's plug_in.")] = "cross_fit",
    criterion: Annotated[str | None, Option(help="For plug_in: bic, aic or variance.")] = None,
    power: Annotated[int | None, Option(help="For plug_in: the adjacency matrix's power.")] = None,
    standardize: Annotated[bool, Option(help="Report slopes in SD units.")] = False,
    penalize_diagonal: PenalizeDiagonal = False,
    mix: Mix = 0.5,
    folds: Folds = 5,
    tolerance: Tolerance = None,
    level: common.Level = 0.95,
    seed: common.Seed = 0,
    dtype: common.Dtype = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Estimate how exposures move a whole network of responses."""
    if not responses and marker_file is None:
        raise InputError("Name the --responses, or give them in a --marker-file.")
    run_command(
        partial(
            jaxsel.fit_network_gls,
            components=components,
            method=method,
            strengths=common.parse_numbers("strengths", strengths, float),
            variance=variance,
            criterion=criterion,
            power=power,
            standardize=standardize,
            penalize_diagonal=penalize_diagonal,
            mix=mix,
            folds=folds,
            tolerance=tolerance,
            level=level,
            seed=seed,
            dtype=dtype,
        ),
        FitInputs(
            file=file,
            out=out,
            responses=responses,
            covariates=covariates,
            predictors=predictors,
            marker_file=marker_file,
            on=on,
            device=device,
            overwrite=overwrite,
        ),
    )
