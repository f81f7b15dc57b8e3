"""The commands ``pgee`` and ``pgs``."""

from functools import partial
from typing import Annotated

from typer import Option

import jaxsel
from jaxsel.cli import common
from jaxsel.cli.execution import FitInputs, run_command

Time = Annotated[str | None, Option(help="Column with the time of each visit.")]
Trend = Annotated[str, Option(help="The adjustment for time: spline, linear or none.")]
Folds = Annotated[int, Option(help="Number of folds.")]
Penalty = Annotated[str, Option(help="scad, mcp, lasso or elastic_net.")]
Correlation = Annotated[str, Option(help="independence, exchangeable, ar1 or unstructured.")]


def pgee(
    file: common.File,
    response: common.Response,
    subject: common.Subject,
    out: common.Out,
    strength: Annotated[
        float | None, Option(help="The penalty λ; 0 is plain GEE. Default: by cross-validation.")
    ] = None,
    time: Time = None,
    trend: Trend = "spline",
    markers: common.Markers = None,
    covariates: common.Covariates = None,
    marker_file: common.MarkerFile = None,
    on: common.On = None,
    penalty: Penalty = "scad",
    correlation: Correlation = "exchangeable",
    family: common.Family = None,
    offset: common.Offset = None,
    case: common.Case = None,
    standardize: common.Standardize = True,
    folds: Folds = 10,
    cautious: Annotated[
        bool, Option(help="Tune only among the penalties that noise rarely passes.")
    ] = True,
    level: common.Level = 0.95,
    seed: common.Seed = 0,
    dtype: common.Dtype = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Select markers for repeated measures by penalized GEE."""
    run_command(
        partial(
            jaxsel.fit_pgee,
            strength=strength,
            trend=trend,
            penalty=penalty,
            correlation=correlation,
            family=family,
            case=case,
            standardize=standardize,
            folds=folds,
            cautious=cautious,
            level=level,
            seed=seed,
            dtype=dtype,
        ),
        FitInputs(
            file=file,
            response=response,
            subject=subject,
            out=out,
            time=time,
            markers=markers,
            covariates=covariates,
            offset=offset,
            marker_file=marker_file,
            on=on,
            device=device,
            overwrite=overwrite,
        ),
    )


def pgs(
    file: common.File,
    response: common.Response,
    subject: common.Subject,
    out: common.Out,
    time: Time = None,
    trend: Trend = "spline",
    markers: common.Markers = None,
    covariates: common.Covariates = None,
    marker_file: common.MarkerFile = None,
    on: common.On = None,
    family: common.Family = None,
    offset: common.Offset = None,
    case: common.Case = None,
    sizes: Annotated[
        list[str] | None, Option(help="Numbers of screened markers, such as 10,30,50.")
    ] = None,
    strengths: Annotated[list[str] | None, Option(help="Penalties, such as 0.2,0.1,0.05.")] = None,
    screen_method: Annotated[str, Option(help="lmm, robust, gee or ols.")] = "lmm",
    correlation: Correlation = "exchangeable",
    penalty: Penalty = "scad",
    folds: Folds = 10,
    repeats: Annotated[int, Option(help="Number of repeats of cross-validation.")] = 5,
    nested: Annotated[bool, Option(help="Estimate the error on outer folds.")] = True,
    screen_once: Annotated[bool, Option(help="Rank on all the data, as the paper does.")] = False,
    cautious: Annotated[
        bool, Option(help="Select only if markers clearly improve prediction.")
    ] = True,
    level: common.Level = 0.95,
    seed: common.Seed = 0,
    dtype: common.Dtype = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Select markers for repeated measures by screening and penalized GEE, with a grid search."""
    run_command(
        partial(
            jaxsel.fit_pgs,
            trend=trend,
            family=family,
            case=case,
            sizes=common.parse_numbers("sizes", sizes, int),
            strengths=common.parse_numbers("strengths", strengths, float),
            screen_method=screen_method,
            correlation=correlation,
            penalty=penalty,
            folds=folds,
            repeats=repeats,
            nested=nested,
            screen_once=screen_once,
            cautious=cautious,
            level=level,
            seed=seed,
            dtype=dtype,
        ),
        FitInputs(
            file=file,
            response=response,
            subject=subject,
            out=out,
            time=time,
            markers=markers,
            covariates=covariates,
            offset=offset,
            marker_file=marker_file,
            on=on,
            device=device,
            overwrite=overwrite,
        ),
    )
