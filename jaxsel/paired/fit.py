"""``fit_paired``: from a table to a fitted paired selection model."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxsel.data.design import ExcludedData, Schema
from jaxsel.data.reading import Data
from jaxsel.data.roles import Names
from jaxsel.errors import ShrinkageWarning, check_integer
from jaxsel.files import PathLike
from jaxsel.paired.inclusion import PosteriorProbabilities
from jaxsel.paired.models import ModelDraws
from jaxsel.paired.options import MAX_ITERATIONS, PairedOptions
from jaxsel.paired.pairs import Pairs, read_pairs
from jaxsel.paired.result import PairedFit
from jaxsel.paired.sampling import create_request, get_sampling_result
from jaxsel.paired.validation import CrossValidation, assign_stratified_folds
from jaxsel.results.posterior import Posterior
from jaxsel.runtime.algorithm import Solution
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.callback import SamplingCallback
from jaxsel.runtime.checkpoint import Checkpoint, compute_fingerprint
from jaxsel.runtime.executor import Executor, FitCoroutine
from jaxsel.runtime.keys import derive_chain_keys
from jaxsel.runtime.progress import ProgressCallback, create_progress_bar


def fit_paired(
    data: Data,
    *,
    response: str,
    primary: Names | None = None,
    secondary: Names | None = None,
    covariates: Names = (),
    case: Any = None,
    log2: bool = False,
    max_size: int = 100,
    primary_scale: float = 1.0,
    secondary_scale: float = 1.0,
    scale_shape: float = 1.0,
    secondary_prior: Sequence[float] | None = None,
    standardize: bool = True,
    fdr: float | None = None,
    level: float = 0.95,
    folds: int | None = None,
    chains: int = 4,
    draws: int | None = None,
    max_error: float = 0.02,
    max_iterations: int = MAX_ITERATIONS,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    dtype: Any = None,
    device: Any = None,
) -> PairedFit:
    """Select the marker pairs that separate cases from controls, by Bayesian logistic regression.

    Each cluster is out of the model, or in with its primary marker alone, or in with both.

    Parameters
    ----------
    data
        A table with one row per person, or its path. See ``read_table``. A missing marker value is
        replaced by that marker's mean in the training rows, also in folds and in ``predict``.
    response, case
        The column of the outcome (0 and 1, booleans or two labels), and the class to model. It is
        required unless the labels are 0 and 1, false and true, no and yes, or control and case.
    primary, secondary
        Two lists of columns in matching order, or two globs such as ``"u*"`` and ``"v*"``.
        Without ``secondary`` this is plain logistic selection, by default among every numeric
        column that has no other role.
    covariates
        Columns or terms that are in every model. Text columns become factors.
    log2
        Whether to take the markers' logarithms to base 2.
    max_size
        The maximum number of clusters in a model. The prior on their number is uniform up to this.
    primary_scale, secondary_scale
        The paper's τ: the typical size of a log odds ratio, before the data rescale it.
    scale_shape
        The paper's α and β: that rescaling's precision is Gamma with this shape and mean 1. A
        large value, such as 1e6, fixes the priors' SDs at the scales.
    secondary_prior
        ``(a, b)`` for a Beta prior on the fraction of clusters that carry their secondary, such as
        ``(1, 4)`` if few do. By default the fraction is the paper's ½.
    standardize
        Whether the priors apply to markers scaled to SD 1. Results are in your units anyway.
    fdr
        A marker is selected if it is more likely in than out and, if ``fdr`` is given, the
        Bayesian false discovery rate stays within it.
    level
        The level of the credible intervals.
    folds
        Also cross-validate, with this many stratified folds.
    chains, draws, max_error, max_iterations
        ``draws`` is iterations per chain. If None, sampling goes on until every probability's
        Monte Carlo error is within ``max_error`` and what is in every model has R-hat ≤ 1.01
        and bulk and tail ESS ≥ 400, or for at most ``max_iterations`` per chain.
    seed, checkpoint, progress, dtype, device
        As for ``fit_lmm``. A checkpoint does not cover the folds.

    Raises
    ------
    InputError
        If the data or an option cannot be used. It is a ``ValueError``.

    Warns
    -----
    ConvergenceWarning
        If the chains have not converged when sampling stops.
    ShrinkageWarning
        If over 1% of the posterior mass is at ``max_size``.
    """
    options = PairedOptions(
        max_size=max_size,
        primary_scale=primary_scale,
        secondary_scale=secondary_scale,
        scale_shape=scale_shape,
        secondary_prior=secondary_prior,
        standardize=standardize,
        fdr=fdr,
        level=level,
        chains=chains,
        draws=draws,
        max_error=max_error,
        max_iterations=max_iterations,
    )
    check_integer("seed", seed, 0)
    backend = Backend.choose(device, dtype)
    schema, omissions, pairs = read_pairs(
        data,
        response=response,
        primary=primary,
        secondary=secondary,
        covariates=covariates,
        case=case,
        log2=log2,
    )

    row_folds = (
        None if folds is None else assign_stratified_folds(schema, pairs, folds, seed, min_folds=2)
    )
    with create_progress_bar(progress, desc="Compiling", leave=False) as bar:

        def create_callback(index: int) -> SamplingCallback:
            callback = ProgressCallback(bar, index, 1 + (folds or 0))
            if checkpoint is None or index > 0:
                return callback
            settings = options.describe() | {"max_iterations": None}, str(folds), backend.dtype
            arrays = pairs.sample, derive_chain_keys(seed, chains)
            return Checkpoint(checkpoint, compute_fingerprint(settings, arrays), callback)

        fit = Executor(backend, is_checkpointed=checkpoint is not None).run_fit(
            sample_pairs(schema, omissions, pairs, options, seed, row_folds, create_callback)
        )
    fit.warn_if_unconverged()
    if message := fit.describe_limit():
        warnings.warn(message, ShrinkageWarning, stacklevel=2)
    return fit


def sample_pairs(
    schema: Schema,
    omissions: ExcludedData,
    pairs: Pairs,
    options: PairedOptions,
    seed: int,
    row_folds: np.ndarray | None = None,
    create_callback: Callable[[int], SamplingCallback] = lambda index: SamplingCallback(),
) -> FitCoroutine[PairedFit]:
    """Fit all rows and, given each row's fold, the rows outside each fold."""
    solutions = yield create_request(pairs, options, seed, row_folds, create_callback)
    fit, *fold_fits = (assemble_fit(schema, omissions, pairs, options, x, seed) for x in solutions)
    return fit if row_folds is None else _add_folds(fit, fold_fits, row_folds)


def assemble_fit(
    schema: Schema,
    omissions: ExcludedData,
    pairs: Pairs,
    options: PairedOptions,
    solution: Solution,
    seed: int,
) -> PairedFit:
    """Label a sampler's output."""
    result = get_sampling_result(solution)
    cluster_count, markers_per_cluster = pairs.names.shape
    fixed = schema.terms[: 1 + len(schema.covariates)]
    others = [*("primary_sd", "secondary_sd")[:markers_per_cluster], "deviance"]
    diagnosed, model_draws = np.split(result.draws, [len(fixed + others)])
    run_settings = {"share": options.secondary_fraction, "seed": int(seed), "dtype": solution.dtype}
    return PairedFit(
        schema,
        omissions,
        options.describe() | run_settings | {"unconverged_folds": []},
        pairs,
        Posterior(fixed, others, diagnosed.astype(float), result.diagnostics, result.thin),
        ModelDraws.from_draws(model_draws, cluster_count, markers_per_cluster),
        PosteriorProbabilities(result.averages, pairs.names.shape),
    )


def _add_folds(fit: PairedFit, fold_fits: list[PairedFit], folds: np.ndarray) -> PairedFit:
    probabilities = np.empty(folds.size)
    for fold, fold_fit in enumerate(fold_fits):
        rows = folds == fold
        _, covariates, markers = fit.pairs.impute_from_rows(~rows)
        probabilities[rows] = fold_fit.models.predict(
            fold_fit.posterior.coefficients, covariates[:, rows], markers[..., rows], level=0.5
        )[:, 0]
    unconverged_folds = [fold for fold, fold_fit in enumerate(fold_fits) if not fold_fit.converged]
    return dataclasses.replace(
        fit,
        settings=fit.settings | {"unconverged_folds": unconverged_folds},
        cross_validation=CrossValidation(fit.pairs, folds, probabilities),
        fold_inclusion=np.stack([fold_fit.inclusion()["any"] for fold_fit in fold_fits]),
    )
