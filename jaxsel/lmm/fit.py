"""``fit_lmm``: from a table to a fitted longitudinal model."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxsel.data.reading import Data
from jaxsel.data.roles import Names
from jaxsel.errors import ShrinkageWarning, check_between, check_integer
from jaxsel.files import PathLike
from jaxsel.lmm.description import EXPLORATORY
from jaxsel.lmm.glmm_result import GLMMFit
from jaxsel.lmm.glmm_sampling import create_algorithm
from jaxsel.lmm.options import Groups, MarkerOptions, ModelOptions
from jaxsel.lmm.posteriors import label_solution, pool_imputations
from jaxsel.lmm.preprocessing import PreprocessedData, preprocess_table
from jaxsel.lmm.result import LMMFit
from jaxsel.lmm.sampling import LMMSamplingInput
from jaxsel.lmm.serialization import MARKER_KEYS
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.results.saved_keys import serialize_fields
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.callback import SamplingCallback
from jaxsel.runtime.checkpoint import Checkpoint, compute_fingerprint
from jaxsel.runtime.executor import Executor, FitCoroutine, Request
from jaxsel.runtime.keys import derive_chain_keys
from jaxsel.runtime.model_parts import trace_user_parts
from jaxsel.runtime.progress import ProgressCallback, create_progress_bar
from jaxsel.runtime.stopping import MAX_ITERATIONS, StoppingRule
from jaxsel_kernels.priors.base import AbstractShrinkagePrior
from jaxsel_kernels.processes import AbstractProcess


def fit_lmm(
    data: Data,
    *,
    response: str,
    subject: str,
    time: str | None = None,
    markers: Names | None = None,
    covariates: Names = (),
    random_slopes: Names = (),
    random_groups: Names = (),
    matched: str | None = None,
    family: str | None = None,
    offset: str | None = None,
    case: Any = None,
    time_interactions: bool = False,
    log2: bool = False,
    imputations: int | None = None,
    max_missing: float = 0.2,
    top: int | None = None,
    rank_by: str | None = None,
    screen_share: float = 0.5,
    exploratory: bool = False,
    prior: str | AbstractShrinkagePrior = "horseshoe",
    r: float | None = None,
    delta: float | None = None,
    expected_signals: float | None = None,
    shape: float | None = None,
    groups: Groups | None = None,
    process: str | AbstractProcess = "auto",
    trend: str = "spline",
    random_intercept: bool = True,
    variance_prior: str = "inverse_square",
    origin: Any = None,
    standardize: bool = True,
    level: float = 0.95,
    chains: int = 4,
    draws: int | None = None,
    max_iterations: int = MAX_ITERATIONS,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    dtype: Any = None,
    device: Any = None,
) -> LMMFit:
    """Select the markers that predict an outcome measured repeatedly at irregular times.

    The response is an intercept, a trend in time, covariates and shrunken marker effects, plus
    random intercepts and slopes (variances ω²), a stochastic process (σ²) and noise (τ²). For
    a binary or count response, all but the noise form its log odds or log rate.

    Parameters
    ----------
    data
        A table with one row per visit, or its path. See ``read_table``.
    response, subject, time
        Column names. Time holds numbers, or dates, which count in years. Without a time, the rows
        of a subject form a cluster.
    markers
        The columns under selection: names, terms such as ``"MBP1:time"``, or globs. By
        default, every numeric column that has no other role. ``[]`` fits none, as a baseline.
    covariates
        Columns or terms that are never penalized. Text columns become factors.
    random_slopes
        Time, or other columns or terms, on which each subject has a slope that is correlated with
        their intercept. They are covariates too.
    random_groups
        Columns such as site, plate or family, nested or crossed, whose levels have random
        intercepts. ``"site:plate"`` has a level for each combination.
    matched
        The column of each subject's matched set, whose members share a random effect.
    family
        ``"gaussian"``, ``"binomial"``, ``"poisson"`` or ``"negative_binomial"``. The default is
        Gaussian, but refuses a response with two values.
    offset
        A column that is added to the linear predictor. For an exposure, write ``"log(days)"``.
    case
        The class of a binomial response to model, unless it is 1, true, yes or case.
    time_interactions
        Whether to add every marker's product with time: its effect on the rate of change.
    log2
        Whether the markers enter as their logarithms to base 2.
    imputations, max_missing
        With ``imputations``, markers may have missing values. Those whose missing fraction exceeds
        ``max_missing`` are excluded; the rest are imputed that many times, and the fits pooled.
    top, screen_share, exploratory
        With ``top``, markers are screened on the fraction ``screen_share`` of the subjects, and the
        ``top`` best are fitted on the others. ``exploratory`` uses all subjects for both, as the
        paper does, which invalidates the intervals.
    rank_by
        With ``top``, a column such as disease severity: markers are then ranked by their difference
        in it, by ``fit_differential``, instead of by their association with the response.
    prior
        ``"horseshoe"``, ``"spike_and_slab"``, ``"normal_gamma"``, ``"lasso"``,
        ``"adaptive_lasso"``, ``"ridge"``, ``"elastic_net"``, ``"group_lasso"``, or a prior object.
        All but the first three miss real effects when markers far outnumber subjects.
    r, delta
        Shape and rate of the Gamma hyperprior of all priors but the horseshoe.
    expected_signals
        The first three priors' expected number of nonzero effects; min(5, markers / 2) by default.
    shape
        The normal-gamma prior's shape, instead of ``expected_signals``.
    groups
        For the group lasso: a mapping from each group's name to its markers, or a GMT file.
    process
        ``"integrated_brownian"``, ``"brownian"``, ``"exponential"``, ``"none"``, or a process
        object. ``"auto"`` chooses the process, its origin and a random slope on time from the data,
        and allows for overdispersion if Poisson counts show it.
    trend
        The mean in time: a penalized ``"spline"``, which shrinks to a line, or ``"linear"``.
    random_intercept
        Whether each subject has a random intercept.
    variance_prior
        The prior on ω²/τ² and σ²/τ²: ``"inverse_square"``, which has no bound and no unit, or
        the paper's ``"uniform"`` on (0, 100).
    origin
        When the process and a random slope on time start: a number, a date, or ``"first_visit"``
        for each subject's own. By default, the earliest time, unless ``process="auto"`` chooses the
        first visit. The intercept is at the origin (for ``"first_visit"``, at the earliest time).
    standardize
        Whether the prior applies to markers scaled to SD 1. Results are in your units anyway.
    level
        A marker is selected if its credible interval at this level excludes zero.
    chains, draws, max_iterations
        ``draws`` is per chain. If None, sampling goes on until R-hat ≤ 1.01 and bulk and tail
        ESS ≥ 400 for every parameter, or for at most ``max_iterations`` per chain.
    seed
        The same seed gives the same draws on the same machine.
    checkpoint
        A file in which the chains are saved every 30 seconds. The same call resumes from it,
        and gives the draws that an uninterrupted run would.
    progress
        Whether to show a progress bar. By default, only in a terminal or a notebook.
    dtype, device
        ``"float64"`` or ``"float32"``; ``"cpu"``, ``"gpu"``, ``"tpu"`` or a JAX device.

    Raises
    ------
    InputError
        If the data or an option cannot be used. It is a ``ValueError``.

    Warns
    -----
    ConvergenceWarning
        If the chains have not converged when sampling stops.
    """
    options = ModelOptions.resolve(
        prior=prior,
        r=r,
        delta=delta,
        expected_signals=expected_signals,
        shape=shape,
        groups=groups,
        process=process,
        trend=trend,
        random_slopes=random_slopes,
        random_groups=random_groups,
        random_intercept=random_intercept,
        variance_prior=variance_prior,
        origin=origin,
        standardize=standardize,
        family=family,
    )
    marker_options = MarkerOptions(
        log2=log2,
        imputations=imputations,
        max_missing=max_missing,
        time_interactions=time_interactions,
        top=top,
        rank_by=rank_by,
        screen_share=screen_share,
        exploratory=exploratory,
    )
    options.check_names()
    rule = StoppingRule(chains, draws, max_iterations)
    check_between("level", level, 0, 1)
    check_integer("seed", seed, 0)
    backend = Backend.choose(device, dtype)
    preprocessed = preprocess_table(
        data,
        options,
        marker_options,
        seed,
        backend,
        response=response,
        subject=subject,
        time=time,
        markers=markers,
        covariates=covariates,
        matched=matched,
        offset=offset,
        case=case,
    )
    visits, options = preprocessed.visits, preprocessed.options
    _warn_if_overshrunk(visits, options.prior)
    if options.is_gaussian:
        _warn_if_duplicated(visits)
    if exploratory:
        warnings.warn(EXPLORATORY, stacklevel=2)

    part_digests = trace_user_parts(
        options.for_schema(preprocessed.schema), preprocessed.schema.marker_names
    )

    with create_progress_bar(progress, desc="Compiling", leave=False) as bar:

        def create_callback(index: int) -> SamplingCallback:
            progress_callback = ProgressCallback(bar, index, len(visits.imputed_datasets))
            if checkpoint is None:
                return progress_callback
            path = Path(checkpoint)
            path = path.with_stem(f"{path.stem}-{index + 1}") if index else path
            digest = _compute_fingerprint(preprocessed, rule, seed, backend, part_digests)
            return Checkpoint(path, digest, progress_callback)

        fit = Executor(backend, is_checkpointed=checkpoint is not None).run_fit(
            fit_preprocessed_data(preprocessed, rule, level, seed, create_callback)
        )
    fit.warn_if_unconverged()
    if isinstance(fit, GLMMFit) and (separation := fit.describe_separation(only_shown=True)):
        warnings.warn(separation, stacklevel=2)
    return fit


def fit_preprocessed_data(
    preprocessed: PreprocessedData,
    rule: StoppingRule,
    level: float,
    seed: int,
    create_callback: Callable[[int], SamplingCallback] = lambda index: SamplingCallback(),
) -> FitCoroutine[LMMFit]:
    """Sample every imputation, and pool them."""
    schema, omissions, visits, preprocessing_settings, screening, options = preprocessed
    options = options.for_schema(schema)
    inputs = [
        LMMSamplingInput(
            x, derive_chain_keys(seed, rule.chains, *(("imputation", index) if index else ()))
        )
        for index, x in enumerate(visits.imputed_datasets)
    ]
    algorithm = create_algorithm(rule, options, visits)
    label = partial(label_solution, schema=schema, imputation_count=len(inputs))
    posterior, run_settings = pool_imputations(
        (yield Request(algorithm, inputs, create_callback, label))
    )
    run_settings |= {"seed": int(seed), "max_iterations": int(rule.max_iterations)}
    settings = options.describe() | preprocessing_settings | run_settings
    result_type = LMMFit if options.is_gaussian else GLMMFit
    return result_type(schema, omissions, settings, posterior, float(level), visits, screening)


def _compute_fingerprint(
    preprocessed: PreprocessedData,
    rule: StoppingRule,
    seed: int,
    backend: Backend,
    part_digests: list[str],
) -> str:
    visits = preprocessed.visits
    arrays = visits.subjects, visits.starts, visits.response, visits.covariates, visits.sets
    effects = visits.trend, [group.codes for group in visits.groups], visits.offset
    markers = [
        serialize_fields(imputed.markers, MARKER_KEYS) for imputed in visits.imputed_datasets
    ]
    # A prior can treat markers by name, as the group lasso does.
    settings = (
        preprocessed.options.describe(),
        preprocessed.schema.marker_names,
        part_digests,
        str(rule.draws),
        backend.dtype,
    )
    return compute_fingerprint(
        settings, (derive_chain_keys(seed, rule.chains), arrays, markers, effects)
    )


def _warn_if_overshrunk(visits: LongitudinalData, prior: AbstractShrinkagePrior) -> None:
    counts, subject_count = visits.markers.counts, len(visits.subject_labels)
    is_high_dimensional = counts.constant + counts.linear > 2 * subject_count or sum(
        counts
    ) > np.size(visits.response)
    if is_high_dimensional and not prior.is_sparse:
        warnings.warn(
            f"With {sum(counts):,} markers and {subject_count:,} subjects, the {prior.name} prior "
            "shrinks even strong effects to about zero, so it is likely to select nothing. "
            "Use the default, prior='horseshoe'.",
            ShrinkageWarning,
            stacklevel=3,
        )


def _warn_if_duplicated(visits: LongitudinalData) -> None:
    """Warn if all tied visits have equal responses, which can make τ² collapse to 0."""
    is_tied = (np.diff(visits.subjects) == 0) & (np.diff(visits.times) == 0)
    if is_tied.sum() > 1 and not np.diff(visits.response)[is_tied].any():
        subject = visits.subject_labels[visits.subjects[np.argmax(is_tied)]]
        warnings.warn(
            f"{is_tied.sum():,} rows repeat another's subject, time and response exactly, the "
            f"first for subject {subject!r}. They count as separate measurements and so understate "
            "the noise. If a join made them, remove them with drop_duplicates().",
            stacklevel=3,
        )
