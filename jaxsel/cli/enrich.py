"""The command ``enrich``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import jaxsel
from jaxsel.cli import common
from jaxsel.cli.analysis import check_outputs
from jaxsel.errors import InputError, format_name_list

TABLE_FILE = "enrichment.csv"
PLOT_FILE = "enrichment.png"


def enrich(
    fit: Annotated[Path, Argument(help="A saved fit, or a command's output directory.")],
    pathways: Annotated[Path, Option(help="GMT file of gene sets.")],
    out: common.Out,
    targets: Annotated[Path | None, Option(help="Table of markers and their target genes.")] = None,
    ease: Annotated[
        bool, Option(help="Subtract one hit, so that one gene is not significant.")
    ] = True,
    term: Annotated[
        str | None, Option(help="For `jaxsel differential`: the term or contrast. Default: any.")
    ] = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Test pathways for enrichment among a fit's selected markers."""
    from jaxsel.results.base import RegressionResult

    outputs = check_outputs(out, (TABLE_FILE, PLOT_FILE), overwrite, [fit, pathways, targets])
    result = jaxsel.load(fit)
    if not isinstance(result, RegressionResult | jaxsel.DifferentialFit):
        raise InputError(f"{fit} is a sweep or a graph. Give a single fit that selects markers.")
    table = jaxsel.enrich(result, pathways, targets=targets, ease=ease, term=term)
    outputs.write(table.reset_index(), jaxsel.plot_enrichment(table))
    top_rows = table.drop(columns=["hit_genes", "unmatched"]).head(10)
    print(top_rows.to_string(float_format="{:.3g}".format))
    if unmatched := table.attrs["unmatched"]:
        names = format_name_list(unmatched)
        print(f"\n{len(unmatched):,} selected marker(s) are in no pathway: {names}.")
