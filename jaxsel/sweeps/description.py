"""A study's generator, parameters, methods and metrics in words, for its report.

The words for the user's own code are its docstrings, which the manifest does not hold.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import pandas as pd

from jaxsel.errors import InputError
from jaxsel.sweeps.canonical_json import to_canonical_json, to_json_value
from jaxsel.sweeps.metrics import METRICS
from jaxsel.sweeps.registry import METHODS, SIMULATORS
from jaxsel.sweeps.study import Study

MAX_LISTED_VALUES = 10
GENERATOR_DESCRIPTIONS = {
    "cohort": "A cohort with irregular visits, from a mixed model with a random intercept and "
    "integrated Brownian motion (Gecili et al.). Markers are standard normal and equally "
    "correlated.",
    "blocks": "A balanced cohort with a random intercept. Markers are standard normal and "
    "correlated within blocks, and those with an effect are chosen at random.",
    "outcomes": "A balanced cohort with a binary or count response and a random intercept. Markers "
    "are standard normal, and those with an effect are chosen at random.",
    "pairs": "A case-control study from a logistic model, with normal markers in pairs of a "
    "primary and a secondary (Kakourou and Mertens).",
    "repeated": "A few repeated measures per subject (Zheng et al.). Markers are standard normal, "
    "and neighbouring markers are correlated.",
    "expression": "A two-arm trial in which each marker is the outcome of a mixed model. The "
    "effect is a difference in slope between the arms.",
    "graph": "Normal variables whose partial correlations follow a graph. The edges take the "
    "place of markers.",
    "network": "Normal responses that share their slopes on standard normal predictors, with "
    "errors whose partial correlations follow a graph (Zeng and Lumley).",
}
METHOD_DESCRIPTIONS = {
    "lmm": "Bayesian mixed model with a shrinkage prior",
    "paired": "Bayesian logistic selection",
    "sparse_group_lasso": "Sparse-group lasso with stability selection",
    "screen": "A test of each marker on its own",
    "differential": "A linear mixed model with each marker as the outcome",
    "pgee": "Penalized generalized estimating equations",
    "pgs": "Screening, then penalized generalized estimating equations, tuned by cross-validation",
    "graph": "Sparse Gaussian graphical model",
    "network_gls": "Generalized least squares with an estimated network of the responses",
    "pooled_ols": "Regression that pools the responses, without a network",
}
# By parameter, or by generator and parameter where the meaning depends on the generator.
PARAMETER_DESCRIPTIONS: dict[str | tuple[str, str], str] = {
    "n_subjects": "Subjects",
    "n_visits": "Visits per subject",
    "min_visits": "Fewest visits of a subject",
    "max_visits": "Most visits of a subject",
    "first_age": "Earliest time of a visit",
    "last_age": "Latest time of a visit",
    "n_markers": "Markers",
    "n_pairs": "Pairs of markers",
    "n_responses": "Responses",
    "n_effects": "Markers with an effect",
    "mean_response": "Probability of an event, or mean count",
    "dispersion": "Dispersion of negative binomial counts",
    "exposure_sd": "SD of the logarithm of a count's exposure",
    "n_sites": "Sites",
    "n_plates": "Plates",
    "marker_level": "Whether markers are drawn at each visit, or once per subject",
    "block_size": "Markers per block",
    "effect": "Absolute size of each effect",
    "effects": "True coefficients of the markers with an effect",
    ("pairs", "effects"): "The paper's scenario, or each pair's number and two log odds ratios",
    "slopes": "True slopes of the predictors",
    "intercept": "Intercept",
    "slope": "Mean change per unit of time",
    "curvature": "Amplitude of a sinusoidal trend",
    "family": "Distribution of the response",
    "rho": "Correlation of neighbouring markers",
    ("cohort", "rho"): "Correlation of any two markers",
    ("blocks", "rho"): "Correlation of markers within a block",
    "rho_within": "Correlation of a primary with its secondary",
    "error_rho": "AR(1) correlation of a subject's errors",
    "omega2": "Variance of the subjects' intercepts",
    "omega2_slope": "Variance of the subjects' slopes",
    "omega2_site": "Variance of the sites' effects",
    "omega2_plate": "Variance of the plates' effects",
    "sigma2": "Variance parameter of the longitudinal process",
    "tau2": "Residual variance",
    "subject_sd": "Typical SD of the subjects' intercepts, in residual SDs",
    "slope_sd": "Typical SD of the subjects' slopes, in residual SDs",
    "missing": "Fraction of values missing at random",
    "censored": "Fraction of values below the detection limit",
    "has_limits": "Whether the table states the detection limits",
    "spread": "Standard deviation of the markers",
    "noise": "Standard deviation of the errors",
    "graph": "Type of graph",
    "shape": "Subjects and responses",
}


def describe_design(saved: Mapping[str, Any], study: Study | None) -> list[str]:
    """Return sentences on the data, the scenarios and the methods of a manifest's study."""
    name, generator = saved["generator"], _get_generator(saved, study)
    is_built_in = generator is SIMULATORS.get(name)
    words = GENERATOR_DESCRIPTIONS.get(name) if is_built_in else None
    words = words or _get_summary_line(generator)
    sentences = [f"Data came from the generator “{name}”. {words}".strip()]
    varied = [
        f"{axis} is {_join_words(list(map(format_value, values)), 'or')}"
        for axis, values in saved["grid"].items()
        if len(values) > 1
    ]
    if varied:
        crossing = ", in every combination" * (len(varied) > 1)
        sentences.append(f"Across the scenarios, {', and '.join(varied)}{crossing}.")
    methods = _join_words([f"“{x}”" for x in saved["methods"]], "and")
    sentences.append(
        f"The {saved['replicates']:,} data sets of {'each' if varied else 'the'} scenario were "
        f"{'all ' * (len(saved['methods']) > 1)}analysed by {methods}."
    )
    return sentences


def tabulate_parameters(saved: Mapping[str, Any], study: Study | None) -> pd.DataFrame:
    """Return the generator's parameters: those of the grid, the fixed ones, and the defaults."""
    name, generator = saved["generator"], _get_generator(saved, study)
    values = {x: "; ".join(map(format_value, axis)) for x, axis in saved["grid"].items()}
    values |= {x: format_value(value) for x, value in saved["parameters"].items()}
    # `shape` replaces these defaults.
    replaced = {"n_subjects", "n_responses"} if "shape" in values else set()
    for x in inspect.signature(generator).parameters.values() if generator else ():
        if isinstance(x.default, str | int | float | tuple) and x.name not in {*values, *replaced}:
            values[x.name] = format_value(to_json_value(x.default))
    table = pd.DataFrame({"Parameter": list(values), "Value": list(values.values())})
    if generator is not None and generator is SIMULATORS.get(name):
        meanings = PARAMETER_DESCRIPTIONS
        table["Meaning"] = [meanings.get((name, x), meanings.get(x, "")) for x in values]
    return table


def tabulate_methods(saved: Mapping[str, Any], study: Study | None) -> pd.DataFrame:
    """Return what each method is, and its options that differ from the defaults."""
    rows = []
    for name, options in saved["methods"].items():
        if (fit := options.get("fit")) in METHODS:
            words = METHOD_DESCRIPTIONS.get(fit) or _get_summary_line(METHODS[fit])
            defaults = _get_default_options(fit) | {"fit": fit, "prior": None}
            changes = {key: x for key, x in options.items() if x not in (defaults.get(key), {})}
            rows.append((name, words, _format_options(changes) or "Defaults"))
        else:
            code = study and study.user_methods.get(name)
            words = _get_summary_line(code) or f"The study's own “{options.get('code', name)}”"
            rows.append((name, words, _format_options(_get_model_options(code))))
    return pd.DataFrame(rows, columns=["Method", "Description", "Options"])


def tabulate_metrics(saved: Mapping[str, Any], study: Study | None) -> pd.DataFrame:
    """Return each metric's definition for one fit."""
    rows = []
    for name, code in saved["metrics"].items():
        function = METRICS.get(code) if study is None else study.resolved_metrics.get(name)
        words = _get_summary_line(function) or f"Computed by the study's own function “{code}”."
        rows.append((format_heading(name), words))
    return pd.DataFrame(rows, columns=["Metric", "Definition"])


def format_heading(name: str) -> str:
    """Return a metric's name as words."""
    return "AUC" if name == "auc" else name.replace("_", " ")


def format_value(value: Any) -> str:
    """Format a JSON value. Text in a collection, or a long one, may name subjects: count it."""
    if not isinstance(value, list | dict):
        return f"{value:g}" if isinstance(value, float) else str(value)
    if '"' in to_canonical_json(value) or len(value) > MAX_LISTED_VALUES:
        return f"({len(value):,} values)"
    return f"({', '.join(map(format_value, value))})" if value else "none"


def _format_options(options: Mapping[str, Any]) -> str:
    """Format options, with the settings of a prior, process or penalty among them."""
    return ", ".join(
        _format_options({key if x == "name" else x: item for x, item in value.items()})
        if isinstance(value, dict) and (key.endswith("_settings") or "name" in value)
        else f"{key} = {format_value(value)}"
        for key, value in options.items()
        # These are the names of the prior's reported parameters, and no option.
        if key != "hyperparameters"
    )


def _get_default_options(fit: str) -> dict[str, Any]:
    try:
        return to_json_value(METHODS[fit]().describe())
    except InputError:  # The method has a required option.
        return {}


def _get_model_options(model: Any) -> dict[str, Any]:
    """Return the scalar parameters of a scikit-learn model that differ from its defaults."""
    if not hasattr(model, "get_params"):
        return {}
    defaults = {x.name: x.default for x in inspect.signature(type(model)).parameters.values()}
    values = model.get_params(deep=False).items()
    return {x: v for x, v in values if isinstance(v, str | int | float) and v != defaults.get(x)}


def _get_generator(saved: Mapping[str, Any], study: Study | None) -> Any:
    if study is not None and callable(study.generator):
        return study.generator
    return SIMULATORS.get(saved["generator"])


def _get_summary_line(code: Any) -> str:
    """Return the first paragraph of a docstring: for a ``partial``, that of its function."""
    text = "" if code is None else inspect.getdoc(getattr(code, "func", code)) or ""
    return " ".join(text.partition("\n\n")[0].replace("`", "").split())


def _join_words(words: list[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
