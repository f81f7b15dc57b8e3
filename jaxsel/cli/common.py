"""The options that several commands share, and the parsing of list options."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxsel.errors import InputError

File = Annotated[
    Path,
    Argument(
        help="One row per visit or person: CSV, TSV, Excel, Parquet, .rds, .rda or .h5ad. "
        "Any table's path can carry a sheet and read options, as in 'a.xlsx::visits::header=3'."
    ),
]
Out = Annotated[Path, Option(help="Output directory.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace results in the output directory.")]
Response = Annotated[str, Option(help="Column of the outcome.")]
Subject = Annotated[str, Option(help="Column that identifies the subject.")]
Time = Annotated[str, Option(help="Column of times: numbers, or year-month-day dates.")]
Markers = Annotated[
    list[str] | None,
    Option(
        help="Columns under selection: names or quoted globs, comma-separated or repeated. "
        "Default: those of --marker-file, or else every numeric column with no other role."
    ),
]
Covariates = Annotated[
    list[str] | None, Option(help="Unpenalized columns or a:b terms, comma-separated or repeated.")
]
MarkerFile = Annotated[
    Path | None,
    Option(help="A second table to join with --on. Its markers may be columns or rows."),
]
On = Annotated[
    list[str] | None,
    Option(help="The key columns that the tables share; id=sample if named differently."),
]
Case = Annotated[
    str | None,
    Option(help="The response's class to model. Required unless it is 1, true, yes or case."),
]
Family = Annotated[
    str | None,
    Option(help="gaussian, binomial, poisson or negative_binomial. Default: gaussian."),
]
Offset = Annotated[
    str | None,
    Option(help="Column added to the linear predictor; for an exposure, 'log(COLUMN)'."),
]
Level = Annotated[float, Option(help="Level of the intervals.")]
Log2 = Annotated[bool, Option(help="Take the markers' logarithms to base 2.")]
Standardize = Annotated[bool, Option(help="Penalize markers as if scaled to SD 1.")]
Chains = Annotated[int, Option(help="Number of chains.")]
Draws = Annotated[int | None, Option(help="Draws per chain. Default: until converged.")]
MaxIterations = Annotated[int, Option(help="Maximum number of iterations per chain.")]
Seed = Annotated[int, Option(help="Random seed.")]
Checkpoint = Annotated[
    Path | None, Option(help="File that stores the chains, so that a killed fit resumes.")
]
Progress = Annotated[bool | None, Option(help="Show a progress bar. Default: in a terminal.")]
Dtype = Annotated[str | None, Option(help="float64 or float32.")]
Device = Annotated[str | None, Option(help="cpu, gpu or tpu. Default: see `jaxsel devices`.")]


def split_names(values: list[str] | None) -> list[str] | None:
    """Split repeated, comma-separated names. A name in double quotes may hold a comma."""
    if not values:
        return None
    return [name for row in csv.reader(values, skipinitialspace=True) for name in row if name]


def parse_numbers(
    option: str, values: list[str] | None, number_type: Callable[[str], Any]
) -> list[Any] | None:
    """Split repeated, comma-separated numbers. ``option`` is named in an error."""
    try:
        return [number_type(item) for item in split_names(values) or ()] if values else None
    except ValueError as error:
        raise InputError(f"--{option} must be comma-separated numbers: {error}.") from error
