"""Ranking markers by differential expression before a fit, as Gecili et al. do."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jaxsel.data.columns import check_column
from jaxsel.data.design import Schema
from jaxsel.data.identifiers import normalize_labels
from jaxsel.data.options import LIMITS
from jaxsel.differential.fit import run_differential
from jaxsel.differential.options import DifferentialOptions
from jaxsel.errors import InputError
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor


def rank_markers(
    table: pd.DataFrame, schema: Schema, subject_labels: list[str], rank_by: str, backend: Backend
) -> pd.DataFrame:
    """Test each marker of ``schema`` for a difference by the column ``rank_by``, in some subjects.

    ``statistic`` is the normal score of the p-value. If ``rank_by`` describes subjects, their means
    are tested, so a marker may be measured once or at every visit.
    """
    check_column(table, rank_by, "rank_by")
    names, subject = schema.marker_names, str(schema.subject)
    if rank_by in (subject, *names):
        raise InputError(
            f"rank_by={rank_by!r} is the subject or a marker. Give a column of groups, such as "
            "disease severity."
        )
    labels = normalize_labels(table[subject])
    rows = table[labels.isin(subject_labels).to_numpy()]
    values = schema.encode(rows, schema.markers, complete=False)
    samples = pd.DataFrame(values, rows.index, names).assign(**rows[[subject, rank_by]])
    subjects = samples.groupby(normalize_labels(rows[subject]).to_numpy())
    columns = {"terms": [rank_by], "markers": names, "subject": subject}
    if subjects[rank_by].nunique().max() == 1:
        samples = subjects[names].mean().assign(**{rank_by: subjects[rank_by].first()})
        del columns["subject"]
    samples.attrs = table.attrs | {LIMITS: {}}
    fit = Executor(backend).run_fit(run_differential(samples, DifferentialOptions(), **columns))
    tests = fit.tests().droplevel("term").rename_axis("term")
    # A marker that is absent from a group has only the p-value of its detection.
    p_values = tests["p_value"].fillna(tests.get("p_detection", np.nan))
    statistics = -ndtri(np.maximum(p_values, 1e-300) / 2)
    return pd.DataFrame({"statistic": statistics, "p_value": p_values, "p_bh": tests["p_bh"]})
