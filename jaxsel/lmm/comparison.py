"""Comparing longitudinal fits by their predictive density for held-out subjects."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from jaxsel.errors import (
    ConvergenceWarning,
    InputError,
    check_flag,
    check_integer,
    format_name_list,
)
from jaxsel.lmm.likelihood import DRAW_COUNT
from jaxsel.lmm.posteriors import LMMSamplingOutput
from jaxsel.lmm.refits import RefitVariant, refit_variants
from jaxsel.lmm.result import LMMFit
from jaxsel.results.storage import convert_to_arviz
from jaxsel.runtime.backend import Backend


def compute_max_pareto_k(draw_count: int) -> float:
    """Return the shape above which importance sampling is unreliable (Vehtari et al., 2024)."""
    return min(1 - 1 / math.log10(draw_count), 0.7)


def compare(
    fits: Mapping[str, LMMFit],
    *,
    folds: int | None = 5,
    integrate: bool = True,
    seed: int = 0,
    progress: bool | None = None,
    device: Any = None,
) -> pd.DataFrame:
    """Rank fits of the same visits by leave-one-subject-out cross-validation, best first.

    Parameters
    ----------
    fits
        Results of ``fit_lmm``, by name. They may differ in prior, process and predictors.
    folds
        Subjects for whom importance sampling is unreliable are left out in at most this many
        refits. With None nothing is refitted, and such subjects cause a warning.
    integrate
        Whether the coefficients are integrated out of each subject's density. Without that,
        ``lppd`` and ``waic`` are the paper's, and far more subjects need refits. A binary or count
        response always holds them at their draws.
    seed, progress, device
        As for ``fit_lmm``.

    Returns
    -------
    DataFrame
        ``elpd_loo``, ``elpd_waic`` and ``lppd`` are sums of log densities, so higher is better;
        ``waic`` is -2 ``elpd_waic``. ``loo_diff`` and ``waic_diff`` are differences of the elpd
        from the first row's, with their standard errors. ``attrs["pointwise"]`` has each
        subject's ``elpd_loo``.
    """
    check_flag("integrate", integrate)
    check_integer("seed", seed, 0)
    if folds is not None:
        check_integer("folds", folds, 2)
    _check_comparable(fits)
    backend = Backend.choose(device)
    scores_by_fit = {
        name: _score_subjects(name, x, folds, integrate, seed, backend, progress)
        for name, x in fits.items()
    }
    ranked_names = sorted(scores_by_fit, key=lambda name: -scores_by_fit[name]["elpd_loo"].sum())

    def compute_standard_error(values: pd.Series) -> float:
        return values.std(ddof=1) * len(values) ** 0.5

    rows = {}
    for name in ranked_names:
        scores, best_scores = scores_by_fit[name], scores_by_fit[ranked_names[0]]
        loo, waic = (scores[column] - best_scores[column] for column in ("elpd_loo", "elpd_waic"))
        rows[name] = {
            "elpd_loo": scores["elpd_loo"].sum(),
            "loo_se": compute_standard_error(scores["elpd_loo"]),
            "loo_diff": loo.sum(),
            "loo_diff_se": compute_standard_error(loo),
            "elpd_waic": scores["elpd_waic"].sum(),
            "waic_diff": waic.sum(),
            "waic_diff_se": compute_standard_error(waic),
            "waic": -2 * scores["elpd_waic"].sum(),
            "lppd": scores["lppd"].sum(),
            "max_pareto_k": scores["pareto_k"].max(),
            "refitted": int(scores["refitted"].sum()),
            "reliable": bool(scores["reliable"].all()),
        }
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("name")
    table.attrs["pointwise"] = {
        name: scores_by_fit[name]["elpd_loo"].to_dict() for name in ranked_names
    }
    if names := table.index[~table["reliable"]].tolist():
        warnings.warn(
            f"The comparison is unreliable for {format_name_list(names)}: a fit or a refit has not "
            "converged, or subjects that need refits were not refitted. Fit to convergence, and "
            "give `folds`.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return table


def _check_comparable(fits: Mapping[str, LMMFit]) -> None:
    if (
        not isinstance(fits, Mapping)
        or not fits
        or not all(isinstance(x, LMMFit) for x in fits.values())
    ):
        raise InputError("compare takes results of fit_lmm by name, such as {'lasso': fit}.")

    def get_response_key(fit: LMMFit) -> tuple:
        visits = fit.visits
        ordered = visits.response[np.lexsort([visits.response, visits.subjects])]
        return visits.subject_labels, visits.subjects.tobytes(), ordered.tobytes()

    (first, fit), *other_fits = fits.items()
    for name, other in other_fits:
        if other.options.is_gaussian != fit.options.is_gaussian:
            raise InputError(
                f"One of {first!r} and {name!r} is Gaussian and the other is not, and a density "
                "cannot be compared with a probability. Compare fits of one kind of family."
            )
        if get_response_key(other) != get_response_key(fit):
            raise InputError(
                f"{first!r} and {name!r} were not fitted to the same responses of the same "
                f"subjects ({fit.n_rows:,} and {other.n_rows:,} rows), so their densities cannot "
                "be compared. Drop the rows that either lacks, and refit."
            )
    if exploratory_names := [name for name, x in fits.items() if x.settings.get("exploratory")]:
        warnings.warn(
            f"{format_name_list(exploratory_names)} screened markers on the subjects that are left "
            "out here, so the comparison is biased in its favour.",
            stacklevel=3,
        )


def _score_subjects(
    name: str,
    fit: LMMFit,
    folds: int | None,
    integrate: bool,
    seed: int,
    backend: Backend,
    progress: bool | None,
) -> pd.DataFrame:
    """Return each subject's scores."""
    values = fit.compute_log_densities(backend, integrate=integrate)
    _check_finite(name, fit, values)
    loo, pareto_ks = _compute_psis_loo(values)
    threshold = compute_max_pareto_k(values[..., 0].size)
    # A parameter that is not identified leaves the predictive densities valid.
    unreliable_indices, converged = (
        np.flatnonzero(~(pareto_ks <= threshold)),
        fit.posterior.converged,
    )
    if folds is not None and unreliable_indices.size:
        unreliable_indices = np.random.default_rng(seed).permutation(unreliable_indices)
        groups = np.array_split(unreliable_indices, min(folds, unreliable_indices.size))
        variants = [RefitVariant(training_mask=~np.isin(np.arange(loo.size), x)) for x in groups]
        draw_count = math.ceil(DRAW_COUNT / len(fit.visits.imputed_datasets))

        def score_refit(output: LMMSamplingOutput, item: Any) -> tuple[np.ndarray, bool]:
            refit = output.posterior, item.source, item.training_mask
            densities = fit.compute_log_densities(backend, refit, draw_count=draw_count)
            return _compute_log_mean(densities), output.posterior.converged

        refits = refit_variants(fit, variants, seed, backend, progress, score_refit)
        for group, imputation_scores in zip(groups, refits, strict=True):
            log_means, has_converged = zip(*imputation_scores, strict=True)
            loo[group] = logsumexp(log_means, axis=0, b=1 / len(log_means))[group]
            converged &= all(has_converged)
    is_unreliable, lppd = (
        np.isin(np.arange(loo.size), unreliable_indices),
        _compute_log_mean(values),
    )
    columns = {
        "elpd_loo": loo,
        "elpd_waic": lppd - values.var(axis=(0, 1)),
        "lppd": lppd,
        "pareto_k": pareto_ks,
        "refitted": is_unreliable & (folds is not None),
        "reliable": (~is_unreliable | (folds is not None)) & converged & np.isfinite(loo),
    }
    return pd.DataFrame(columns, fit.visits.subject_labels)


def _check_finite(name: str, fit: LMMFit, values: np.ndarray) -> None:
    """Raise if a subject alone determines an unpenalized coefficient, whose prior is flat."""
    visits = fit.visits
    centred = visits.covariates - visits.covariates.mean(axis=0)
    basis = np.linalg.qr(np.column_stack([np.ones(len(centred)), centred])).Q
    blocks = np.split(basis, visits.last_rows[:-1] + 1)
    is_sole_determinant = np.array([np.linalg.norm(block, 2) > 1 - 1e-9 for block in blocks])
    if (is_sole_determinant := is_sole_determinant | ~np.isfinite(values).all(axis=(0, 1))).any():
        raise InputError(
            f"In {name!r}, subject "
            f"{format_name_list(np.array(visits.subject_labels)[is_sole_determinant].tolist())} "
            "alone determines a covariate's coefficient, so the others cannot predict them. Merge "
            "that level with another, or leave the covariate out."
        )


def _compute_log_mean(values: np.ndarray) -> np.ndarray:
    return logsumexp(values, axis=(0, 1), b=1 / values[..., 0].size)


def _compute_psis_loo(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each subject's PSIS-LOO density and Pareto shape."""
    import xarray as xr

    group = xr.Dataset({"response": (("chain", "draw", "subject"), values)})
    with warnings.catch_warnings():
        # The caller handles large Pareto shapes, and ArviZ's import warnings are unrelated.
        warnings.simplefilter("ignore")
        import arviz

        data = convert_to_arviz(xr.DataTree.from_dict({"log_likelihood": group}))
        result = arviz.loo(data, pointwise=True, reff=1.0)
    pointwise = result.loo_i if hasattr(result, "loo_i") else result.elpd_i
    return np.array(pointwise), np.array(result.pareto_k)
