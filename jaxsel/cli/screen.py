"""The command ``screen``."""

from functools import partial
from typing import Annotated

from typer import Option

import jaxsel
from jaxsel.cli import common
from jaxsel.cli.execution import FitInputs, run_command
from jaxsel.cli.gee import Time, Trend


def screen(
    file: common.File,
    response: common.Response,
    out: common.Out,
    subject: Annotated[str | None, Option(help="Column that identifies the subject.")] = None,
    time: Time = None,
    trend: Trend = "spline",
    markers: common.Markers = None,
    covariates: common.Covariates = None,
    marker_file: common.MarkerFile = None,
    on: common.On = None,
    random_groups: Annotated[
        list[str] | None, Option(help="Columns with random intercepts, such as site,plate.")
    ] = None,
    family: common.Family = None,
    offset: common.Offset = None,
    case: common.Case = None,
    time_interactions: Annotated[
        bool, Option(help="Also test every marker's effect on the rate of change.")
    ] = False,
    log2: common.Log2 = False,
    method: Annotated[
        str | None,
        Option(help="robust, lmm, gee or ols. Default: robust, or lmm with --test or --process."),
    ] = None,
    test: Annotated[str | None, Option(help="For lmm: wald or lrt.")] = None,
    process: Annotated[
        str, Option(help="For lmm: none, integrated_brownian, brownian or exponential.")
    ] = "none",
    origin: Annotated[str | None, Option(help="Start of the process: a number or a date.")] = None,
    correlation: Annotated[
        str, Option(help="For gee: exchangeable or independence.")
    ] = "exchangeable",
    small_sample: Annotated[bool, Option(help="Correct the tests for few subjects.")] = True,
    adjust: Annotated[str, Option(help="bh, storey, bonferroni or none.")] = "bh",
    alpha: Annotated[float, Option(help="Select at this adjusted p-value.")] = 0.05,
    level: common.Level = 0.95,
    dtype: common.Dtype = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Test each marker on its own, adjusted for covariates."""
    run_command(
        partial(
            jaxsel.screen,
            family=family,
            case=case,
            trend=trend,
            time_interactions=time_interactions,
            log2=log2,
            method=method,
            test=test,
            process=process,
            origin=origin,
            correlation=correlation,
            small_sample=small_sample,
            adjust=adjust,
            alpha=alpha,
            level=level,
            dtype=dtype,
        ),
        FitInputs(
            file=file,
            response=response,
            out=out,
            subject=subject,
            time=time,
            markers=markers,
            covariates=covariates,
            random_groups=random_groups,
            offset=offset,
            marker_file=marker_file,
            on=on,
            device=device,
            overwrite=overwrite,
        ),
    )
