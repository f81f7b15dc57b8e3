"""Probes: small records of what a user's generator, metrics and model parts compute.

A sweep stores them for each scenario, and a resumed one must reproduce them. They are computed on
the pool, as the fits are, so they see the workers' modules and files.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxsel.runtime.executor import FIT_ERRORS
from jaxsel.runtime.method_protocol import Dataset, Replicate
from jaxsel.runtime.model_parts import trace_user_parts
from jaxsel.sweeps.metrics import Trial
from jaxsel.sweeps.study import GENERATOR_LABEL, Study, label_method, label_metric
from jaxsel.sweeps.task import Case, Task, describe_error
from jaxsel.sweeps.worker import claim_backend

PROBED_REPLICATES = 2
TRIALS_PER_REPLICATE = 6
# Above the rounding differences between machines, in float32 too.
TOLERANCE = 1e-6

# By the part of the study, then by the case: a list of digests and numbers.
Probes = dict[str, dict[str, list[str | float]]]


def compute_probes(task: Task) -> tuple[Probes, list[str]]:
    """Return the probes of the task's replicates, and the errors of those that raised."""
    probes, errors = Probes(), []
    with claim_backend(task.device, task.dtype) as backend:
        for case in task.cases:
            try:
                _probe_replicate(task.study, case, task.create_replicate(case, backend), probes)
            except FIT_ERRORS as error:
                errors.append(describe_error(error))
    return probes, errors


def _probe_replicate(study: Study, case: Case, replicate: Replicate, probes: Probes) -> None:
    case_name, truth = f"replicate {case.replicate}", replicate.get_truth()
    if callable(study.generator):
        probes.setdefault(GENERATOR_LABEL, {})[case_name] = sketch_dataset(replicate.get_dataset())
    for name, options in study.options_with_user_parts.items():
        label = f"{label_method(name)} under JAX {jax.__version__}"
        probes.setdefault(label, {})[case_name] = [*trace_user_parts(options, truth.index.tolist())]
    for index in range(TRIALS_PER_REPLICATE if study.user_metrics else 0):
        summary = _simulate_summary(truth, index)
        trial = Trial(summary, truth, case.scenario.values, replicate.get_dataset)
        for name, metric in study.user_metrics.items():
            # The metric may need a column that only a real fit has. Refits then verify it.
            with suppress(Exception):
                score = float(metric(trial))
                # JSON has no NaN or infinity.
                entry = score if np.isfinite(score) else str(score)
                probes.setdefault(label_metric(name), {})[f"{case_name}, trial {index}"] = [entry]


def sketch_dataset(dataset: Dataset) -> list[str | float]:
    """Return a digest of a data set's labels, then random projections of its numbers.

    A digest of the numbers would change with their last bits, which differ between machines.
    """
    table, truth = dataset.table, pd.Series(dataset.truth, dtype=float)
    is_numeric = np.array([dtype.kind in "biuf" for dtype in table.dtypes], bool)
    matrices = [
        table.loc[:, is_numeric].to_numpy(float, na_value=np.nan),
        truth.to_numpy()[:, None],
    ]
    if dataset.covariance is not None:
        matrices.append(np.asarray(dataset.covariance, float).reshape(-1, 1))
    text = table.loc[:, ~is_numeric].astype(object)
    labels = [list(table.columns), list(truth.index), dict(dataset.roles), len(table)]
    labels.append(text.where(text.notna(), None).to_numpy().tolist())
    digest = hashlib.sha256(json.dumps(labels, default=_to_list_or_text, sort_keys=True).encode())
    projections = []
    for matrix in matrices:
        digest.update(np.packbits(is_finite := np.isfinite(matrix)).tobytes())
        projections += _project_matrix(np.where(is_finite, matrix, 0))
    return [digest.hexdigest()[:16], *projections]


def are_close(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Tell whether two probes have equal text, and numbers that differ only by rounding."""
    return len(first) == len(second) and all(
        x == y
        if isinstance(x, str) or isinstance(y, str)
        else np.isclose(x, y, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
        for x, y in zip(first, second, strict=True)
    )


def _project_matrix(matrix: np.ndarray) -> list[float]:
    """Reduce a matrix to six numbers of order 1, to which every column contributes equally."""
    row_count, column_count = matrix.shape
    # Unlike Generator, RandomState gives the same numbers in every release of NumPy.
    rng = np.random.RandomState(0)
    row_weights = rng.standard_normal((3, row_count))
    column_weights = rng.standard_normal((3, column_count)) / np.sqrt(max(column_count, 1))
    norms = np.linalg.norm(matrix, axis=0)
    norms[norms == 0] = 1
    directions = (row_weights @ matrix / norms * column_weights).sum(axis=1)
    return [*directions.tolist(), *(column_weights @ np.log(norms)).tolist()]


def _simulate_summary(truth: pd.Series, seed: int) -> pd.DataFrame:
    """Return a plausible fit. A real one would be slow, and might differ on another device."""
    rng = np.random.RandomState(seed)
    std_error = rng.uniform(0.5, 1.5, truth.size) * 0.02 * 2.5**seed
    z_scores = truth.to_numpy() / std_error + (1 + seed / 3) * rng.standard_normal(truth.size)
    estimate, p_value = z_scores * std_error, np.exp(-np.abs(z_scores) * 1.5)
    columns = {
        "estimate": estimate,
        "std_error": std_error,
        "lower": estimate - 2 * std_error,
        "upper": estimate + 2 * std_error,
        "p_value": p_value,
        "selected": np.abs(z_scores) > 2,
    }
    return pd.DataFrame(columns, truth.index)


def _to_list_or_text(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
