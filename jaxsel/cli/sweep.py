"""The command ``sweep``."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import jaxsel
from jaxsel.cli import common
from jaxsel.cli.execution import UNCONVERGED_EXIT, fit_and_write
from jaxsel.cli.jax_setup import set_up_jax
from jaxsel.errors import InputError


def sweep(
    study: Annotated[Path, Argument(help="The study, as a TOML file.")],
    out: Annotated[Path | None, Option(help="Output directory; run again to resume.")] = None,
    replicates: Annotated[int | None, Option(help="Overrides the study's number.")] = None,
    where: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUE", help="Run only this value of the grid, or method. Repeatable."
        ),
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="Replicates in one compiled call. Default: from the device.")
    ] = None,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Run failed fits again.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the number of fits and their memory, and stop.")
    ] = False,
    rebuild: Annotated[
        int | None,
        Option(
            metavar="REPLICATE", help="Rerun the one fit that --where matches, in full, into --out."
        ),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Let --rebuild replace results.")
    ] = False,
    progress: common.Progress = None,
    dtype: common.Dtype = None,
    device: common.Device = None,
) -> None:
    """Run a simulation study: every scenario, replicate and method."""
    filters = parse_where(where or [])
    if dry_run:
        plan = jaxsel.plan_sweep(
            study,
            out=out,
            replicates=replicates,
            where=filters,
            batch_size=batch_size,
            retry_failed=retry_failed,
            dtype=dtype,
            device=device,
        )
        if not plan.empty:
            print(plan.to_string(index=False, float_format="{:.2f}".format), end="\n\n")
        memory = 0 if plan.empty else plan["memory_gb"].max()
        print(f"{plan['fits'].sum():,} fits to run, in about {memory:.2f} GB beside JAX's own.")
    elif out is None:
        raise InputError("Give --out, the output directory.")
    elif rebuild is not None:
        from jaxsel.sweeps.study_file import list_input_files

        fit = partial(
            jaxsel.rebuild, study, replicate=rebuild, where=filters, dtype=dtype, device=device
        )
        fit_and_write(fit, out, overwrite, device, inputs=list_input_files(study))
    else:
        set_up_jax(device)
        result = jaxsel.sweep(
            study,
            out=out,
            scheduler=scheduler,
            replicates=replicates,
            where=filters,
            batch_size=batch_size,
            retry_failed=retry_failed,
            progress=progress,
            dtype=dtype,
            device=device,
        )
        print(f"{result!r}\n\nReport: {out / 'report.html'}")
        if not result.converged:
            raise typer.Exit(UNCONVERGED_EXIT)


def parse_where(conditions: list[str]) -> dict[str, list[Any]]:
    """Group NAME=VALUE pairs by name. A value is a number, a list or otherwise text."""
    where: dict[str, list[Any]] = {}
    for condition in conditions:
        name, equals, text = (part.strip() for part in condition.partition("="))
        if not equals:
            raise InputError(f"--where takes NAME=VALUE, such as rho=0.6, not {condition!r}.")
        try:
            value = text if name == "method" else json.loads(text)
        except ValueError:
            value = text
        where.setdefault(name, []).append(value)
    return where
