"""Screening markers on some subjects, so that the best can be fitted on the others."""

import numpy as np
import pandas as pd

from jaxsel.data.design import Frame
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor
from jaxsel.screening.options import ScreenOptions
from jaxsel.screening.tabulation import compute_tests


def split_subjects(
    visits: LongitudinalData, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Flag a ``fraction`` of the subjects, stratified by response. Matched sets are not split."""
    units = np.arange(len(visits.subject_labels)) if visits.sets is None else visits.sets
    rows, counts = units[visits.subjects], np.bincount(units[visits.subjects])
    means = [np.bincount(rows, x) / counts for x in (visits.times, visits.response)]
    steps = np.floor(fraction * np.arange(counts.size + 1) + rng.random())
    return (np.diff(steps) > 0)[np.argsort(np.lexsort(means))][units]


def screen_visits(
    visits: LongitudinalData, frame: Frame, options: ModelOptions, backend: Backend
) -> pd.DataFrame:
    """Test each term on its own, by the likelihood ratio under the model's trend and process.

    That test has no random slopes or groups, so a model with them takes the robust test. A binary
    or count response takes the score test.
    """
    screened = Frame(
        schema=frame.schema,
        omissions=frame.omissions,
        rows=np.arange(visits.response.size),
        response=visits.response,
        covariates=np.hstack([visits.covariates, visits.evaluate_trend(visits.times)]),
        subjects=visits.subjects,
        subject_labels=visits.subject_labels,
        times=visits.process_times,
        offset=visits.offset,
    )
    codes = {group.name: np.unique(group.codes, return_inverse=True)[1] for group in visits.groups}
    if visits.set_group is not None and visits.sets is not None:
        codes[visits.set_group] = visits.sets[visits.subjects]
    if not options.is_gaussian:
        screen_options = ScreenOptions(family=options.likelihood.name)
    elif codes or visits.slope_indices:
        screen_options = ScreenOptions()
    elif visits.response.size == len(visits.subject_labels):
        screen_options = ScreenOptions("ols")
    else:
        screen_options = ScreenOptions(test="lrt", process=options.covariance.process or "none")

    def read_markers(indices: np.ndarray) -> np.ndarray:
        return visits.markers.get_column_block(visits.subjects, indices)

    tests, _ = Executor(backend).run_fit(
        compute_tests(screened, visits.marker_names, read_markers, screen_options, codes)
    )
    return tests[["estimate", "std_error", "statistic", "p_value", "p_bh"]]
