"""The command ``differential``."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Annotated, Any

from typer import Option

import jaxsel
from jaxsel.cli import common
from jaxsel.cli.execution import FitInputs, run_command

WRITER_MODULES = ("xarray", "h5netcdf", "matplotlib.figure", "matplotlib.backends.backend_agg")


def _fit_while_importing(data: Any, **options: Any) -> Any:
    """Import the writers' libraries while parsing and compiling leave a core and the GIL idle."""
    fit = jaxsel.fit_differential
    with ThreadPoolExecutor(1) as pool:
        pool.map(import_module, WRITER_MODULES)
        return fit(data, **options)


def differential(
    file: common.File,
    terms: Annotated[
        list[str], Option(help="Effects to test: columns, a:b, or 'a*b' for a, b and a:b.")
    ],
    out: common.Out,
    markers: Annotated[
        list[str] | None,
        Option(
            help="The outcomes: names or quoted globs, comma-separated or repeated. Default: those "
            "of --marker-file, or else every numeric column with no other role."
        ),
    ] = None,
    covariates: Annotated[list[str] | None, Option(help="Effects to adjust for.")] = None,
    subject: Annotated[str | None, Option(help="Column that gets a random intercept.")] = None,
    random_slopes: Annotated[
        list[str] | None, Option(help="Columns whose slopes vary by subject.")
    ] = None,
    random_groups: Annotated[
        list[str] | None, Option(help="Further factors with random intercepts, such as plates.")
    ] = None,
    marker_file: common.MarkerFile = None,
    on: common.On = None,
    contrasts: Annotated[
        list[str] | None,
        Option(help="A contrast such as 'group[C] - group[B]'; repeatable. Default: all pairs."),
    ] = None,
    moderate: Annotated[bool, Option(help="Share information between markers.")] = True,
    counts: Annotated[bool, Option(help="The markers are sequencing counts.")] = False,
    log2: common.Log2 = False,
    detection_limit: Annotated[
        str | None, Option(help="Censor missing values at a number, 'minimum' or 'none'.")
    ] = None,
    auto_slopes: Annotated[
        bool | None, Option(help="Add random slopes where needed. Default: if moderated.")
    ] = None,
    df_method: Annotated[str | None, Option(help="satterthwaite or kenward_roger.")] = None,
    normalization: Annotated[str, Option(help="For counts: auto, total or tmm.")] = "auto",
    min_count: Annotated[
        float | None, Option(help="Skip markers with lower counts. Default: 10 if depth differs.")
    ] = None,
    alpha: Annotated[float, Option(help="False discovery rate of each term.")] = 0.05,
    level: common.Level = 0.95,
    dtype: common.Dtype = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Test which markers differ by group or change over time, by one mixed model per marker."""
    limit: float | str | None = detection_limit
    # Other text is passed on, to be accepted or refused by name.
    with suppress(ValueError):
        limit = None if detection_limit is None else float(detection_limit)
    run_command(
        partial(
            _fit_while_importing,
            contrasts=contrasts or None,
            moderate=moderate,
            counts=counts,
            log2=log2,
            detection_limit=limit,
            auto_slopes=auto_slopes,
            df_method=df_method,
            normalization=normalization,
            min_count=min_count,
            alpha=alpha,
            level=level,
            dtype=dtype,
        ),
        FitInputs(
            file=file,
            terms=terms,
            out=out,
            markers=markers,
            covariates=covariates,
            subject=subject,
            random_slopes=random_slopes,
            random_groups=random_groups,
            marker_file=marker_file,
            on=on,
            device=device,
            overwrite=overwrite,
        ),
    )
