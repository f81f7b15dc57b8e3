"""The commands that work on saved fits, such as ``predict`` and ``compare``."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import jaxsel
from jaxsel.cli import common
from jaxsel.cli.execution import UNCONVERGED_EXIT, join_files
from jaxsel.cli.jax_setup import set_up_jax
from jaxsel.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from jaxsel.output_files import OutputFiles

Fit = Annotated[Path, Argument(help="A saved fit, or a command's output directory.")]
History = Annotated[Path | None, Option(help="Table of further visits, with their responses.")]
Level = Annotated[float | None, Option(help="Level of the intervals. Default: the fit's.")]
Values = Annotated[list[str] | None, Option(help="Values of this setting, such as 1,2,4.")]


def predict(
    fit: Fit,
    rows: Annotated[Path, Argument(help="Table of the rows to predict.")],
    out: common.Out,
    marker_file: common.MarkerFile = None,
    on: common.On = None,
    history: History = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Predict the response at new rows, from a saved fit."""
    outputs = check_outputs(out, ["predictions.csv"], overwrite, [fit, rows, marker_file, history])
    result = _load_fit(fit, "predict" if history is None else "rates")
    table = _read_rows(result, rows, marker_file, on)
    predicted = result.predict(table, **({} if history is None else {"history": history}))
    _write_table(_prepend_row_labels(result, table, predicted), outputs)


def rates(
    fit: Fit,
    out: common.Out,
    rows: Annotated[
        Path | None, Option(help="Table of visits. Default: each subject's last in the fit.")
    ] = None,
    threshold: Annotated[
        float | None, Option(help="Add the probability of a rate below this.")
    ] = None,
    window: Annotated[
        float | None, Option(help="Average the rate over a future interval of this length.")
    ] = None,
    marker_file: common.MarkerFile = None,
    on: common.On = None,
    history: History = None,
    level: Level = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Estimate each subject's rate of change, and their risk of rapid decline."""
    outputs = check_outputs(out, ["rates.csv"], overwrite, [fit, rows, marker_file, history])
    result = _load_fit(fit, "rates")
    table = None if rows is None else _read_rows(result, rows, marker_file, on)
    estimates = result.rates(
        table, threshold=threshold, window=window, level=level, history=history
    )
    _write_table(
        estimates.reset_index() if table is None else _prepend_row_labels(result, table, estimates),
        outputs,
    )


def credible_sets(
    fit: Fit,
    out: common.Out,
    fdr: Annotated[float, Option(help="Bayesian false discovery rate of the sets.")] = 0.05,
    min_correlation: Annotated[
        float, Option(help="Least absolute correlation between two markers of a set.")
    ] = 0.5,
    overwrite: common.Overwrite = False,
) -> None:
    """Find groups of correlated markers of which at least one has an effect, from a saved fit."""
    from jaxsel.cli.outputs import SETS_FILE, tabulate_sets

    outputs = check_outputs(out, [SETS_FILE], overwrite, [fit])
    result = _load_fit(fit, "credible_sets")
    _write_table(tabulate_sets(result.credible_sets(fdr, min_correlation=min_correlation)), outputs)
    if not result.converged:
        print(f"NOT CONVERGED. {result.describe_convergence()}")
        raise typer.Exit(UNCONVERGED_EXIT)


def compare(
    fits: Annotated[list[Path], Argument(help="Saved longitudinal fits of the same visits.")],
    out: common.Out,
    folds: Annotated[int, Option(help="Maximum number of refits per fit; 0 for none.")] = 5,
    integrate: Annotated[bool, Option(help="Integrate the coefficients out.")] = True,
    seed: common.Seed = 0,
    progress: common.Progress = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Rank longitudinal fits by how well they predict a subject who was held out."""
    outputs = check_outputs(out, ["comparison.csv"], overwrite, fits)
    loaded = {str(fit): _load_fit(fit, "rates", device) for fit in fits}
    table = jaxsel.compare(
        loaded,
        folds=folds or None,
        integrate=integrate,
        seed=seed,
        progress=progress,
        device=device,
    )
    _write_table(table.reset_index(), outputs)
    if not table["reliable"].all():
        raise typer.Exit(UNCONVERGED_EXIT)


def sensitivity(
    fit: Fit,
    out: common.Out,
    r: Values = None,
    delta: Values = None,
    expected_signals: Values = None,
    shape: Values = None,
    seed: common.Seed = 0,
    progress: common.Progress = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Refit a longitudinal fit under other settings of its prior."""
    settings = {"r": r, "delta": delta, "expected_signals": expected_signals, "shape": shape}
    grid: dict[str, Any] = {
        name: common.parse_numbers(name, x, float) for name, x in settings.items() if x
    }
    names = "sensitivity.csv", "sensitivity_estimates.csv", "sensitivity.png"
    outputs = check_outputs(out, names, overwrite, [fit])
    result = jaxsel.sensitivity(
        _load_fit(fit, "rates", device), seed=seed, progress=progress, device=device, **grid
    )
    summary = result.summary().reset_index()
    outputs.write(summary, result.estimates().reset_index(), result.plot())
    _print_table(summary, out / names[0])
    if not all(refit.converged for refit in result.fits):
        raise typer.Exit(UNCONVERGED_EXIT)


def check_outputs(
    directory: Path, names: Sequence[str], overwrite: bool, inputs: Sequence[Path | None]
) -> "OutputFiles":
    """Return a command's output files, or raise now if they could not be written."""
    from jaxsel.output_files import OutputFiles

    outputs = OutputFiles(directory, names, overwrite, inputs)
    outputs.check()
    return outputs


def _load_fit(path: Path, method: str, device: str | None = "cpu") -> Any:
    """Load a fit, and raise unless it has the method named ``method``."""
    set_up_jax(device)
    if not hasattr(result := jaxsel.load(path), method):
        expected = {
            "predict": "a fit that predicts",
            "rates": "a fit of `jaxsel lmm`",
            "credible_sets": "a fit of `jaxsel lmm` or `jaxsel paired`",
        }[method]
        raise InputError(f"{path} holds a {type(result).__name__}. Give {expected}.")
    return result


def _read_rows(
    fit: Any, rows: Path, marker_file: Path | None, on: list[str] | None
) -> "pd.DataFrame":
    if marker_file is None:
        return fit.schema.read(rows)
    text = [fit.schema.subject, fit.schema.matched]
    return fit.schema.read(join_files(rows, marker_file, common.split_names(on) or [], text, ())[0])


def _prepend_row_labels(
    fit: Any, table: "pd.DataFrame", estimates: "pd.DataFrame"
) -> "pd.DataFrame":
    """Prepend each row's index, subject and time to its estimates."""
    schema = fit.schema
    names = [x for x in (schema.subject, schema.time and schema.time.column) if x in table]
    estimates = estimates.rename(columns={name: f"{name}_predicted" for name in names})
    return table[names].join(estimates).rename_axis("row").reset_index()


def _write_table(table: "pd.DataFrame", outputs: "OutputFiles") -> None:
    outputs.write(table)
    _print_table(table, outputs.directory / outputs.names[0])


def _print_table(table: "pd.DataFrame", path: Path) -> None:
    print(table.to_string(index=False, float_format="{:.4g}".format, max_rows=20, max_colwidth=50))
    print(f"\nTable: {path}")
