"""The command ``power``."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import jaxsel
from jaxsel.cli import common
from jaxsel.cli.analysis import check_outputs
from jaxsel.cli.execution import UNCONVERGED_EXIT
from jaxsel.cli.jax_setup import set_up_jax
from jaxsel.errors import InputError, check_between, check_choice

FILES = ("power.csv", "power.png", "power.html")
SWEEP_DIRECTORY = "sweep"


def power(
    fit: Annotated[Path, Argument(help="A pilot fit of `jaxsel lmm` or `jaxsel differential`.")],
    effects: Annotated[
        list[str], Option(metavar="MARKER=VALUE", help="True effects, comma-separated or repeated.")
    ],
    n_subjects: Annotated[list[str], Option(help="Total numbers of subjects, such as 40,60,90.")],
    out: Annotated[Path, Option(help="Output directory; run again to resume or to add sizes.")],
    n_visits: Annotated[
        list[str] | None, Option(help="Numbers of evenly spaced visits. Default: the pilot's.")
    ] = None,
    dropout: Annotated[
        list[str] | None, Option(help="Fractions of subjects who leave before their last visit.")
    ] = None,
    method: Annotated[
        str | None,
        Option(help="For a pilot of `jaxsel lmm`: screen, or lmm for the joint Bayesian model."),
    ] = None,
    replicates: Annotated[int, Option(help="Simulated studies of each design.")] = 500,
    coefficient: Annotated[
        str | None, Option(help="For a differential pilot: the effects' coefficient.")
    ] = None,
    alpha: Annotated[float | None, Option(help="The default method's level or FDR.")] = None,
    target: Annotated[float, Option("--power", help="The power to find a sample size for.")] = 0.8,
    seed: common.Seed = 0,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler.")
    ] = None,
    progress: common.Progress = None,
    dtype: common.Dtype = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Estimate power and sample size, by simulating studies like a pilot."""
    from jaxsel.files import write_csv, write_png
    from jaxsel.sweeps.layout import is_sweep_directory

    check_between("--power", target, 0, 1)
    # The sweep refuses a different study, so these files can only be this study's.
    outputs = check_outputs(
        out, FILES, overwrite or is_sweep_directory(out / SWEEP_DIRECTORY), [fit]
    )
    set_up_jax(device)
    pilot, analysis = jaxsel.load(fit), None
    if method is not None:
        check_choice("method", method, ("screen", "lmm"))
        if not isinstance(pilot, jaxsel.LMMFit):
            raise InputError("--method applies to a pilot of `jaxsel lmm`. Leave it out.")
        analysis = (jaxsel.LMM if method == "lmm" else jaxsel.Screen)(
            family=pilot.settings.get("family")
        )
    result = jaxsel.estimate_power(
        pilot,  # type: ignore[arg-type]
        _parse_effects(effects),
        common.parse_numbers("n-subjects", n_subjects, int) or [],
        analysis,
        replicates,
        n_visits=common.parse_numbers("n-visits", n_visits, int),
        dropout=common.parse_numbers("dropout", dropout, float),
        coefficient=coefficient,
        alpha=alpha,
        seed=seed,
        out=out / SWEEP_DIRECTORY,
        scheduler=scheduler,
        progress=progress,
        dtype=dtype,
        device=device,
    )
    with outputs.stage() as directory:
        table_path, plot_path, report_path = (directory / name for name in FILES)
        write_csv(result.summary(), table_path)
        write_png(result.plot(target), plot_path)
        result.write_report(report_path, power=target)
    table = result.summary().to_string(**result.table_style)
    text = "\n".join([result.describe_protocol(target), *result.notes()[1:]])
    print(f"{table}\n\n{text}\n\nReport: {out / FILES[-1]}")
    if not result.converged:
        raise typer.Exit(UNCONVERGED_EXIT)


def _parse_effects(values: list[str]) -> dict[str, float]:
    effects = {}
    for text in common.split_names(values) or ():
        name, _, number = text.rpartition("=")
        try:
            effects[name.strip()] = float(number)
        except ValueError as error:
            raise InputError(
                f"--effects takes MARKER=VALUE, such as IL6=0.3, not {text!r}."
            ) from error
    return effects
