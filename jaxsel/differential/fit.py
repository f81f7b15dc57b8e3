"""``fit_differential``: which markers differ by group, or change over time."""

import dataclasses
from typing import Any

import numpy as np

from jaxsel.data.groups import list_group_columns
from jaxsel.data.options import LIMITS
from jaxsel.data.reading import Data, read_table
from jaxsel.data.roles import Names
from jaxsel.differential.analysis import analyze_markers, split_markers
from jaxsel.differential.counts import fit_count_model
from jaxsel.differential.design import SCAN_CELLS, build_design, list_term_columns
from jaxsel.differential.hypotheses import build_hypotheses
from jaxsel.differential.limits import is_left_censored
from jaxsel.differential.markers import MarkerReader, MarkerStatus
from jaxsel.differential.options import Contrasts, DifferentialOptions
from jaxsel.differential.result import DifferentialFit
from jaxsel.differential.slopes import add_needed_slopes
from jaxsel.errors import InputError
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor, FitCoroutine

# A fit keeps the values of this many markers, for plots, or fewer if they would take more cells.
MAX_KEPT_MARKERS = 100
MAX_KEPT_CELLS = 1_000_000
# No logarithm of an intensity is this large.
MAX_LOG_INTENSITY = 1000


def fit_differential(
    data: Data,
    markers: Names | None = None,
    *,
    terms: Names,
    covariates: Names = (),
    subject: str | None = None,
    random_slopes: Names = (),
    random_groups: Names = (),
    contrasts: Contrasts | None = None,
    moderate: bool = True,
    counts: bool = False,
    log2: bool = False,
    detection_limit: float | str | None = None,
    auto_slopes: bool | None = None,
    df_method: str | None = None,
    normalization: str = "auto",
    min_count: float | None = None,
    alpha: float = 0.05,
    level: float = 0.95,
    dtype: Any = None,
    device: Any = None,
) -> DifferentialFit:
    """Fit one linear mixed model to each marker, by REML, and test the ``terms``.

    Each marker uses the rows where it is observed, and is also tested for a difference in how often
    it is missing. A marker that cannot be tested is flagged in ``status``.

    Parameters
    ----------
    data
        One row per sample: a DataFrame, an AnnData or a path.
    markers
        Names or globs of the outcomes. By default, every numeric column without another role.
    terms, covariates
        The fixed effects to test, and those to adjust for: columns, products ``a:b``, or ``a * b``
        for ``a + b + a:b``. Text columns are factors.
    subject, random_slopes, random_groups
        The column that gets a random intercept, the columns on which it also gets correlated
        slopes, and further factors, nested or crossed, that get a random intercept.
    contrasts
        Sums of coefficients such as ``"group[C] - group[B]"``, or a mapping from names to such text
        or to weights by coefficient. By default, all pairs of a factor's levels.
    moderate
        Whether to share information between markers, by shrinking each test's variance towards that
        of the others. False tests each marker alone, as lmerTest does.
    counts, normalization
        Whether the markers are sequencing counts, to be analysed as log2 counts per million with
        voom's precision weights. Library sizes are the ``"total"`` counts, or those scaled by
        ``"tmm"``; ``"auto"`` scales them if the libraries' composition differs by the terms.
    min_count
        Markers whose fitted count is below this in every row are not tested. The default is 10 if
        the library size differs by the terms, which would bias those markers, and else 0.
    log2
        Whether to take the markers' logarithms to base 2.
    detection_limit
        Missing values, and values up to this limit, are left-censored at it. ``"minimum"`` is each
        marker's smallest value, and ``"none"`` censors nothing. The default is the limits that the
        file states or else, with ``moderate``, ``"minimum"`` if the markers are evidently cut off.
    auto_slopes
        Whether to add a random slope on a variable of ``terms`` if the markers together show that
        subjects differ in it. The default is ``moderate``.
    df_method
        ``"satterthwaite"`` or ``"kenward_roger"``, which is the default with moderation or with
        fewer than 20 rows.
    alpha, level
        The false discovery rate of each coefficient and term, and the level of the intervals.
    dtype, device
        As for ``fit_lmm``. The models are always fitted in float64.
    """
    options = DifferentialOptions(
        contrasts=contrasts,
        moderate=moderate,
        counts=counts,
        log2=log2,
        detection_limit=detection_limit,
        auto_slopes=auto_slopes,
        df_method=df_method,
        normalization=normalization,
        min_count=min_count,
        alpha=alpha,
        level=level,
    )
    coroutine = run_differential(
        data,
        options,
        terms=terms,
        markers=markers,
        covariates=covariates,
        subject=subject,
        random_slopes=random_slopes,
        random_groups=random_groups,
    )
    result = Executor(Backend.choose(device, dtype)).run_fit(coroutine)
    result.warn_if_unconverged()
    return result


def run_differential(
    data: Data, options: DifferentialOptions, **columns: Any
) -> FitCoroutine[DifferentialFit]:
    """Fit the markers block by block. ``columns`` are the keywords of ``build_design``."""
    text = [columns.get("subject"), *list_group_columns(columns.get("random_groups"))]
    fixed = [list_term_columns(columns.get(x)) for x in ("terms", "covariates", "random_slopes")]
    table = read_table(data, text=text, names=[fixed, columns.get("markers")])
    design = build_design(table, **columns)
    basis, transformation = design.orthogonal_basis
    contrasts: Any = options.contrasts
    hypotheses = build_hypotheses(design.schema, design.terms, contrasts)
    reader, settings = MarkerReader(table, design, options), options.describe()
    _check_intensities_are_logged(reader)
    # Weights by coefficient follow a report's renaming of levels, which text would not.
    settings["contrasts"] = contrasts and {
        name: hypotheses.list_weights(name) for name in contrasts
    }
    hypotheses = hypotheses.transform(transformation)
    if options.counts:
        reader.count_model = fit_count_model(
            reader.read_values,
            split_markers(len(reader.names), max(1, SCAN_CELLS // len(table))),
            basis,
            hypotheses.weights[hypotheses.is_tested],
            options,
            reader.describe_row,
        )
        settings["normalization"] = reader.count_model.normalization
    is_limit_unknown = reader.detection_limit is None and not reader.is_censored
    has_inferred_limits = (
        options.moderate and is_limit_unknown and is_left_censored(design, reader.read_sample())
    )
    if has_inferred_limits:
        reader.detection_limit = settings["detection_limit"] = "minimum"
    given_slopes = design.subject_term.slope_names if design.subject_term else ()
    if options.checks_slopes:
        design = add_needed_slopes(design, reader)
    analysis = yield from analyze_markers(design, reader, hypotheses, options)

    kept = _choose_kept_markers(analysis.terms.columns, options.alpha, design.rows.size)
    kept_values = reader.read_block(kept).values
    notes = list(design.omissions.notes)
    if reader.unmeasured is not None:
        count = (reader.unmeasured.samples | reader.unmeasured.panels.any(axis=0)).sum()
        notes.append(
            f"{count:,} row(s) lack many markers at once. Those values count as not measured, "
            "rather than not detected."
        )
    constant = np.flatnonzero(analysis.markers["status"] == MarkerStatus.CONSTANT)
    omissions = design.omissions._replace(
        constant_markers=[reader.names[index] for index in constant], notes=notes
    )
    subject_term = design.subject_term
    settings |= {
        "df_method": options.choose_df_method(design.rows.size),
        "added_slopes": list(subject_term.slope_names[len(given_slopes) :]) if subject_term else [],
        "is_censored": reader.is_censored,
        "has_inferred_limits": bool(has_inferred_limits),
        "n_rows": design.rows.size,
        "n_subjects": subject_term.level_count if subject_term else design.rows.size,
    }
    samples = {"kept_markers": kept, "kept_values": kept_values}
    if reader.count_model is not None:
        samples["log_sizes"] = reader.count_model.log_sizes
    design = dataclasses.replace(design, omissions=omissions)
    return DifferentialFit(design.schema, omissions, settings, design, analysis, samples)


def _check_intensities_are_logged(reader: MarkerReader) -> None:
    """Refuse a mass spectrometer's raw intensities, whose SD is proportional to their mean."""
    limits, options = reader.table.attrs.get(LIMITS, {}), reader.options
    # Only those files state that a limit exists without giving it.
    if options.log2 or options.counts or not any(np.isnan(limits.get(x, 0)) for x in reader.names):
        return
    if (reader.read_sample().values > MAX_LOG_INTENSITY).any():
        raise InputError(
            f"The markers are raw intensities, some above {MAX_LOG_INTENSITY:,}, for which a "
            "linear model's tests are not valid. Set log2=True (--log2)."
        )


def _choose_kept_markers(tests: dict[str, np.ndarray], alpha: float, row_count: int) -> np.ndarray:
    """Take the terms' best markers in turn, so that a term that moves all hides no other's."""
    count = min(MAX_KEPT_MARKERS, max(1, MAX_KEPT_CELLS // row_count))
    ranked = np.lexsort([tests["p_value"], tests["p_bh"]])[::-1, :count]
    is_selected = np.take_along_axis(tests["p_bh"][::-1], ranked, 1) <= alpha
    order = np.argsort(~is_selected.T.ravel(), kind="stable")
    return np.array(list(dict.fromkeys(ranked.T.ravel()[order].tolist()))[:count])
