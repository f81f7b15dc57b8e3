"""The sentences that describe a differential analysis."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from jaxsel.differential.analysis import Analysis
from jaxsel.differential.design import DifferentialDesign, get_term
from jaxsel.differential.markers import MarkerStatus
from jaxsel.errors import format_name_list

_NORMALIZATIONS = {"total": "the total counts", "tmm": "the total counts, scaled by TMM"}
_DF_METHODS = {"satterthwaite": "Satterthwaite's", "kenward_roger": "Kenward and Roger's"}
_REMEDIES = {
    MarkerStatus.NO_RESIDUAL_VARIANCE: (
        " If those are measured once per subject, keep one row per subject and leave out `subject`."
    ),
    MarkerStatus.TOO_FEW_COUNTS: " Those would follow the library size; see `min_count`.",
    MarkerStatus.NOT_CONVERGED: " Check those for outliers, or use fewer random terms.",
}


def list_notes(settings: Mapping[str, Any], analysis: Analysis) -> list[str]:
    """Return sentences on what was decided from the data, and on missing values."""
    notes = []
    if slopes := settings["added_slopes"]:
        notes.append(
            f"Subjects differ in their slope on {format_name_list(slopes)}, so every marker's "
            "model has that random slope."
        )
    if settings["has_inferred_limits"]:
        notes.append(
            "The markers are cut off below, so each one's smallest value was taken as its "
            "detection limit. To leave missing values out instead, set detection_limit='none'."
        )
    if settings["counts"]:
        notes.append(f"Library sizes are {_NORMALIZATIONS[settings['normalization']]}.")
    if count := (analysis.markers["n_rows"] < settings["n_rows"]).sum():
        treatments = ["Values below a detection limit were censored."] * settings["is_censored"]
        if "p_detection" in analysis.terms.columns:
            treatments.append("Missing values were left out, and tested in `p_detection`.")
        notes.append(
            " ".join([f"{count:,} marker(s) were not detected in every row.", *treatments])
        )
    return notes


def describe_statuses(markers: pd.Index, analysis: Analysis) -> str:
    """Count the markers that were tested, and name the others by their cause."""
    statuses = analysis.markers["status"]
    text = f"Tested {(statuses == MarkerStatus.OK).sum():,} markers."
    for status in MarkerStatus:
        names = markers[statuses == status]
        if len(names) and status not in (MarkerStatus.OK, MarkerStatus.CONSTANT):
            text += f" Not tested ({status.label}): {format_name_list(names)}."
            text += _REMEDIES.get(status, "")
    if count := analysis.markers["at_bound"].sum():
        text += f" For {count:,}, a variance or correlation is at its bound (a singular fit)."
    return text


def describe_model(
    design: DifferentialDesign, settings: Mapping[str, Any], analysis: Analysis
) -> str:
    """Return a paragraph for a paper's methods section."""
    terms = [":".join(x) for x in dict.fromkeys(map(get_term, design.schema.covariates))]
    terms += [f"({' + '.join(['1', *x.slope_names])} | {x.name})" for x in design.random_terms]
    outcome = "log2(marker)" if settings["log2"] else "log2 CPM" if settings["counts"] else "marker"
    sentences = [
        f"For each of {len(design.schema.markers):,} markers, the model {outcome} ~ "
        f"{' + '.join(terms)} was fitted to {settings['n_rows']:,} rows by "
        f"{'REML' if design.random_terms else 'least squares'}."
    ]
    if settings["counts"]:
        sentences.append(
            f"Library sizes were {_NORMALIZATIONS[settings['normalization']]}, and precision "
            "weights came from the mean-variance trend, as in voom."
        )
    if settings["is_censored"]:
        sentences.append(
            "Values below the detection limit were left-censored, by the working response of a "
            "Tobit regression."
        )
    if design.random_terms:
        sentences.append(f"Degrees of freedom were {_DF_METHODS[settings['df_method']]}.")
    if settings["moderate"]:
        sentences.append(
            "Each test's variance was moderated across markers by empirical Bayes, which adds "
            "`prior_df` degrees of freedom."
        )
    if "p_detection" in analysis.terms.columns:
        sentences.append(
            "Each marker used its observed rows, and its rate of missing values was tested by a "
            "score test. Where some marker differed in that rate, the two p-values were combined "
            "by Bonferroni's method."
        )
    sentences.append(
        "A marker was selected for a term if its Benjamini-Hochberg adjusted p-value was at most "
        f"{settings['alpha']:g}."
    )
    return " ".join(sentences)
