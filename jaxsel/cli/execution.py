"""Running a command's fit and writing its results."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Required, TypedDict

import typer

from jaxsel.cli.common import split_names
from jaxsel.cli.jax_setup import set_up_jax
from jaxsel.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from jaxsel.results.base import Result

UNCONVERGED_EXIT = 3
# The roles that a marker file's columns take by default. Each command has one of them.
MARKER_ROLES = ("markers", "primary", "responses")
LIST_ROLES = (
    *MARKER_ROLES,
    "secondary",
    "terms",
    "covariates",
    "predictors",
    "random_slopes",
    "random_groups",
)


class FitInputs(TypedDict, total=False):
    """A fitting command's files, column roles and device, which ``run_command`` must inspect."""

    file: Required[Path]
    marker_file: Required[Path | None]
    on: Required[list[str] | None]
    out: Required[Path]
    overwrite: Required[bool]
    device: Required[str | None]
    groups: Path | None
    checkpoint: Path | None
    response: str
    subject: str | None
    time: str | None
    matched: str | None
    offset: str | None
    markers: list[str] | None
    primary: list[str] | None
    secondary: list[str] | None
    responses: list[str] | None
    terms: list[str]
    covariates: list[str] | None
    predictors: list[str] | None
    random_slopes: list[str] | None
    random_groups: list[str] | None


def run_command(fit_function: Callable[..., "Result"], inputs: FitInputs) -> None:
    """Call a fitting function on the command's table, with the roles and device in ``inputs``."""
    file, marker_file, keys = inputs["file"], inputs["marker_file"], split_names(inputs["on"])
    if keys and marker_file is None:
        raise InputError("--on names the keys of a join. Give --marker-file too.")
    keywords: dict[str, Any] = {
        name: split_names(value) if isinstance(value, list) else value
        for name, value in inputs.items()
        if value is not None and name not in ("file", "marker_file", "on", "out", "overwrite")
    }

    def fit() -> "Result":
        if marker_file is None:
            return fit_function(file, **keywords)
        from jaxsel.data.groups import list_group_columns

        text = [keywords.get(role) for role in ("subject", "matched")]
        text += list_group_columns(keywords.get("random_groups"))
        names = [keywords.get(role) for role in (*LIST_ROLES, "response", "time", "offset")]
        table, marker_table = join_files(file, marker_file, keys or [], text, names)
        if "secondary" not in keywords:
            marker_role = next(role for role in MARKER_ROLES if role in inputs)
            keywords.setdefault(marker_role, _find_default_markers(table, marker_table, keywords))
        return fit_function(table, **keywords)

    paths = [file, marker_file, inputs.get("groups"), inputs.get("checkpoint")]
    fit_and_write(fit, inputs["out"], inputs["overwrite"], inputs["device"], inputs=paths)


def join_files(
    file: Path, marker_file: Path, keys: list[str], text: Any, names: Any
) -> tuple["pd.DataFrame", "pd.DataFrame"]:
    """Join on keys that are each a name, or ``clinical=marker`` for two names."""
    from jaxsel.data.joining import join_with_marker_names

    on = {key.partition("=")[0]: key.rpartition("=")[2] for key in keys}
    return join_with_marker_names(file, marker_file, on, text, names)


def _find_default_markers(
    table: "pd.DataFrame", marker_table: "pd.DataFrame", roles: Mapping[str, Any]
) -> list[str]:
    """Return the numeric columns of ``marker_table`` that have none of the ``roles``."""
    from jaxsel.data.offsets import parse_offset
    from jaxsel.data.roles import find_numeric_columns, match_terms

    term_roles = "covariates", "predictors", "random_slopes", "random_groups"
    terms = [term for role in term_roles for term in roles.get(role, ())]
    if "terms" in roles:
        from jaxsel.differential.design import parse_covariates

        columns = parse_covariates(table, terms + roles["terms"])
    else:
        columns = match_terms(table, terms, set(), "covariate")
    assigned = {name for term in columns for name in term}
    assigned.update(roles.get(role, "") for role in ("response", "subject", "time", "matched"))
    if "offset" in roles:
        assigned.add(parse_offset(table, roles["offset"]).column)
    return [name for name in find_numeric_columns(marker_table) if name not in assigned]


def fit_and_write(
    fit: Callable[[], "Result"],
    out: Path,
    overwrite: bool,
    device: str | None = None,
    *,
    inputs: Sequence[Path | None] = (),
    tables: Mapping[str, "pd.DataFrame"] | None = None,
) -> None:
    """Check the directory ``out``, fit, write the results and print a summary.

    No output may replace one of the ``inputs``. ``tables`` are further CSV files, by file name.
    """
    from jaxsel.cli.outputs import REPORT_FILE, check_output_directory, write_results

    check_output_directory(out, overwrite=overwrite, inputs=inputs, table_names=list(tables or ()))
    set_up_jax(device)
    result = fit()
    write_results(result, out, overwrite=overwrite, tables=tables)
    print(f"{result!r}\n\nReport: {out / REPORT_FILE}")
    if not result.converged:
        raise typer.Exit(UNCONVERGED_EXIT)
