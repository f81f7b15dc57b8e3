"""``estimate_power``: how many subjects a study needs."""

import math
import os
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.differential.result import DifferentialFit
from jaxsel.errors import InputError, check_between, check_integer
from jaxsel.files import PathLike
from jaxsel.lmm.method import LMM
from jaxsel.lmm.result import LMMFit
from jaxsel.loading import load
from jaxsel.power.differential_pilot import DifferentialPilot
from jaxsel.power.lmm_pilot import LMMPilot
from jaxsel.power.pilot import REPLICATE_NAMES, REPLICATES_PER_DATASET, AbstractPilot
from jaxsel.power.result import PowerResult
from jaxsel.runtime.method_protocol import FitStatus
from jaxsel.screening.method import Screen
from jaxsel.sweeps.custom import get_code_name
from jaxsel.sweeps.run import sweep
from jaxsel.sweeps.study import Study

MIN_SUBJECTS = 4
METHOD_TEXTS: dict[type, str] = {
    LMM: "a Bayesian shrinkage mixed model of all markers",
    Screen: "a test of each marker",
}


def estimate_power(
    pilot_fit: LMMFit | DifferentialFit | PathLike,
    effects: Mapping[str, float],
    n_subjects: int | Iterable[int],
    method: Any = None,
    replicates: int = 500,
    *,
    n_visits: int | Iterable[int] | None = None,
    dropout: float | Iterable[float] | None = None,
    coefficient: str | None = None,
    alpha: float | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    scheduler: Any = None,
    progress: bool | None = None,
    dtype: Any = None,
    device: Any = None,
) -> PowerResult:
    """Estimate the power to select the markers in ``effects``, by simulating studies like a pilot.

    Parameters
    ----------
    pilot_fit
        A fit of ``fit_lmm`` or ``fit_differential``, or its path. It supplies the variances, the
        visit schedules, the covariates and the markers, but no marker's effect.
    effects
        The true coefficients by marker, in the units of the pilot's summary. The others are 0.
    n_subjects, n_visits, dropout
        One or several total numbers of subjects; numbers of evenly spaced visits, instead of the
        pilot's; and fractions of the subjects who leave before their last visit.
    method
        The analysis, as for a ``Study``. By default that of a differential pilot. For ``fit_lmm``
        it is ``Screen``, or the mixed model's t test given one marker, a Gaussian response and no
        process.
    replicates
        The number of simulated studies of each design.
    coefficient
        For a differential pilot, the coefficient that ``effects`` are of. By default the last.
    alpha
        The default method's level or false discovery rate: 0.05, or that of a differential pilot.
    out
        A directory for the sweep, which resumes when it is run again.
    seed, scheduler, progress, dtype, device
        As for ``Study`` and ``sweep``.
    """
    check_integer("replicates", replicates, 2)
    if alpha is not None:
        check_between("alpha", alpha, 0, 1)
        if method is not None:
            raise InputError("`alpha` applies to the default method. Give it to `method` instead.")
    fit = load(pilot_fit) if isinstance(pilot_fit, str | os.PathLike) else pilot_fit
    pilot: AbstractPilot
    if isinstance(fit, DifferentialFit):
        pilot = DifferentialPilot(fit, effects, method, coefficient, alpha)
    elif not isinstance(fit, LMMFit):
        raise InputError(
            f"The pilot is a {type(fit).__name__}. Give a fit of fit_lmm or fit_differential."
        )
    elif coefficient is not None:
        raise InputError("`coefficient` applies to a pilot of fit_differential. Leave it out.")
    else:
        pilot = LMMPilot(fit, effects, method, alpha)
    grid = _build_grid(pilot, n_subjects, n_visits, dropout)
    study = Study(
        generator=pilot,
        methods={"analysis": pilot.method},
        replicates=math.ceil(replicates / (REPLICATES_PER_DATASET if pilot.is_replicated else 1)),
        grid=grid,
        metrics=["true_positive_rate"],
        seed=seed,
    )
    with tempfile.TemporaryDirectory() as directory:
        result = sweep(
            study,
            out=directory if out is None else out,
            scheduler=scheduler,
            progress=progress,
            dtype=dtype,
            device=device,
        )
        fits = result.replicates()
    # A resumed directory may hold other designs and further replicates.
    fits = fits[fits["replicate"] < study.replicates]
    rows = [
        scenario.point
        | _score_fits(
            fits[fits[list(grid)].eq(pd.Series(scenario.point)).all(axis=1)],
            pilot,
            effects,
            replicates,
        )
        for scenario in study.scenarios
    ]
    method_text = pilot.method_text
    if method is not None and not pilot.is_replicated:
        method_text = METHOD_TEXTS.get(type(method), f"the method {get_code_name(method)}")
    return PowerResult(
        table=pd.DataFrame(rows),
        effects={name: float(effect) for name, effect in effects.items()},
        marker_count=pilot.truth.size,
        pilot_subject_count=pilot.schedule.counts.size,
        model_text=pilot.model_text,
        method_text=method_text,
        is_pilot_converged=fit.converged,
    )


def _build_grid(
    pilot: AbstractPilot, n_subjects: Any, n_visits: Any, dropout: Any
) -> dict[str, list]:
    axes = {"n_subjects": n_subjects, "n_visits": n_visits, "dropout": dropout}
    grid = {
        name: np.array(list(x) if isinstance(x, Iterable) else [x], object).tolist()
        for name, x in axes.items()
        if x is not None or name == "n_subjects"
    }
    for name, minimum in {"n_subjects": MIN_SUBJECTS, "n_visits": 2}.items():
        for value in grid.get(name, ()):
            check_integer(name, value, minimum)
    for value in grid.get("dropout", ()):
        if value != 0:
            check_between("dropout", value, 0, 1)
    if "n_visits" in grid and not (pilot.has_time and pilot.schedule.counts.max() > 1):
        raise InputError("n_visits needs a pilot with visits at numeric times. Leave it out.")
    return {name: list(map(float if name == "dropout" else int, x)) for name, x in grid.items()}


def _score_fits(
    fits: pd.DataFrame, pilot: AbstractPilot, effects: Mapping[str, float], replicates: int
) -> dict[str, float]:
    """Return one design's row of the summary. A fit that failed has selected nothing."""
    selections, size = list(map(set, fits["selected"])), 1
    if pilot.is_replicated:
        size, names = REPLICATES_PER_DATASET, set(effects)
        selections = [names if x in s else set() for s in selections for x in REPLICATE_NAMES]
    signals = {name for name, effect in effects.items() if effect}
    scores = pd.DataFrame(
        [
            (len(x & effects.keys()) / len(effects), len(x - signals) / max(len(x), 1))
            for x in selections[:replicates]
        ],
        columns=["power", "fdr"],
    )
    # Replicates of one data set share its design, so their means may vary by more than chance.
    errors = np.fmax(scores.sem(), scores.groupby(scores.index // size).mean().sem())
    statuses = np.repeat(fits["status"].to_numpy(), size)[:replicates]
    return {
        "power": scores["power"].mean(),
        "power_mcse": errors["power"],
        "fdr": scores["fdr"].mean(),
        "fdr_mcse": errors["fdr"],
        "replicates": len(scores),
        "unconverged": int((statuses == FitStatus.UNCONVERGED).sum()),
        "failed": int((statuses == FitStatus.FAILED).sum()),
    }
