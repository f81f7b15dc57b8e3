"""From isotope peaks to each cluster's intensity and shape (the paper's equations 1 and 2)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import softmax

from jaxsel.data.columns import check_column, describe_row, normalize_labels, parse_numbers
from jaxsel.data.reading import Data, read_table
from jaxsel.errors import InputError, check_flag


def summarize_isotopes(
    peaks: Data,
    *,
    sample: str,
    cluster: str,
    peak: str,
    intensity: str,
    logged: bool = False,
    reference: Data | None = None,
) -> pd.DataFrame:
    """Return one row per sample, with the columns ``intensity_<cluster>`` and ``shape_<cluster>``.

    The intensity is the sum of a cluster's log peaks. A peak's residual is its height over its
    geometric mean across samples, and the shape is the mean of the peaks' ranks 1, ..., J,
    weighted by their residuals. A typical pattern has the shape (J + 1) / 2, however intense.

    Parameters
    ----------
    peaks
        A table with one row for each peak in each sample.
    sample, cluster, peak, intensity
        Its columns. ``peak`` is any number that orders a cluster's peaks, the same in every
        sample, such as the isotope's number.
    logged
        Whether the intensities are natural logarithms already.
    reference
        The table whose samples define the typical pattern: for new samples, the one that the
        model was fitted to. By default, ``peaks``.
    """
    check_flag("logged", logged)
    roles = {"sample": sample, "cluster": cluster, "peak": peak, "intensity": intensity}
    logs = _read_log_peaks(peaks, roles, logged)
    mean_logs = (logs if reference is None else _read_log_peaks(reference, roles, logged)).mean()
    for name, peak_number in logs.columns.symmetric_difference(mean_logs.index)[:1]:
        raise InputError(
            f"Peak {peak_number:g} of cluster {name!r} is in only one of `peaks` and `reference`. "
            "Give both the same peaks."
        )
    residuals = logs.to_numpy() - mean_logs[logs.columns].to_numpy()
    codes, names = pd.factorize(logs.columns.get_level_values(0))
    split_indices = np.flatnonzero(np.diff(codes)) + 1
    intensities = [block.sum(axis=1) for block in np.split(logs.to_numpy(), split_indices, axis=1)]
    shapes = [
        _compute_centre_of_gravity(block) for block in np.split(residuals, split_indices, axis=1)
    ]
    columns = [f"{kind}_{name}" for kind in ("intensity", "shape") for name in names]
    return pd.DataFrame(np.column_stack(intensities + shapes), logs.index.rename(sample), columns)


def _compute_centre_of_gravity(log_residuals: np.ndarray) -> np.ndarray:
    return softmax(log_residuals, axis=1) @ np.arange(1, log_residuals.shape[1] + 1)


def _read_log_peaks(data: Data, roles: dict[str, str], logged: bool) -> pd.DataFrame:
    """Return samples by (cluster, peak). Samples and clusters keep their first order."""
    table = read_table(data, text=[roles["sample"], roles["cluster"]], names=roles.values())
    for role, name in roles.items():
        check_column(table, name, f"the {role}")
        _raise_if_any(table, table[name].isna(), f"has no {name!r}. Fill it in")
    peak_numbers, values = parse_numbers(table, [roles["peak"], roles["intensity"]]).T
    if not logged:
        remedy = "Replace it by the detection limit, or pass logged=True if these are logs"
        _raise_if_any(
            table, values <= 0, f"has a {roles['intensity']!r} with no logarithm. {remedy}"
        )
        values = np.log(values)
    samples, sample_names = pd.factorize(normalize_labels(table[roles["sample"]]))
    clusters, cluster_names = pd.factorize(normalize_labels(table[roles["cluster"]]))
    is_blank = (samples < 0) | (clusters < 0)
    _raise_if_any(table, is_blank, "has a blank sample or cluster. Fill it in")
    index = pd.MultiIndex.from_arrays([samples, clusters, peak_numbers])
    _raise_if_any(table, index.duplicated(), "repeats a sample, cluster and peak. Keep one of them")

    logs = pd.Series(values, index).unstack([1, 2]).sort_index(axis=1)
    columns = [cluster_names[logs.columns.get_level_values(0)], logs.columns.get_level_values(1)]
    logs.index, logs.columns = sample_names[logs.index], pd.MultiIndex.from_arrays(columns)
    for row, column in np.argwhere(logs.isna().to_numpy())[:1]:
        name, peak_number = logs.columns[column]
        raise InputError(
            f"Sample {logs.index[row]!r} lacks peak {peak_number:g} of cluster {name!r}, which "
            "others have. Add it, at the detection limit if it was not seen, or drop that peak "
            "for all."
        )
    return logs


def _raise_if_any(table: pd.DataFrame, row_mask: Sequence[bool] | np.ndarray, problem: str) -> None:
    if np.any(row_mask):
        raise InputError(f"In the table of peaks, {describe_row(table.index, row_mask)} {problem}.")
