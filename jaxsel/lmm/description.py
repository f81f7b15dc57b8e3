"""Text that describes a longitudinal fit in its notes and report."""

from typing import Any

from jaxsel.data.design import Schema
from jaxsel.errors import format_name_list
from jaxsel.lmm.options import MarkerOptions
from jaxsel.lmm.visits import LongitudinalData
from jaxsel_kernels.glmm.model import INTERCEPT_SD, SLAB_SD
from jaxsel_kernels.lmm.sampler import CORRELATION_PREFIX, SLOPE_PREFIX

EXPLORATORY = (
    "EXPLORATORY: the markers were screened and then fitted on the same subjects, so their "
    "intervals are not valid. Pure noise gives several that exclude zero."
)
MODEL_NAMES = {
    "gaussian": "a Gaussian linear mixed model",
    "binomial": "a logistic mixed model",
    "poisson": "a Poisson log-linear mixed model",
    "negative_binomial": "a negative binomial log-linear mixed model",
}


def describe_preprocessing(settings: dict[str, Any], screened_count: int) -> list[str]:
    """Return one note per preprocessing step that was applied to the markers."""
    notes = []
    if row_count := settings.get("averaged_rows"):
        notes.append(
            f"The response never changes within a subject, so the {row_count:,} rows were averaged "
            "by subject."
        )
    if sparse_markers := settings.get("sparse_markers"):
        limit = settings.get("max_missing", MarkerOptions.max_missing)
        notes.append(
            f"Left out {len(sparse_markers):,} marker(s) missing over {limit:.0%}: "
            f"{format_name_list(sparse_markers)}."
        )
    if imputed_fraction := settings.get("imputed_share"):
        notes.append(
            f"{imputed_fraction:.1%} of the markers' values were missing. "
            f"{settings['imputations']} imputation(s) by predictive mean matching were fitted, and "
            "their draws pooled."
        )
    if "rank_by" in settings:
        notes.append(f"Markers were ranked by differential expression in {settings['rank_by']!r}.")
    if settings.get("exploratory"):
        notes.append(EXPLORATORY)
    elif "top" in settings:
        notes.append(
            f"The best {settings['top']:,} of {screened_count:,} markers were found by "
            f"tests of single markers on {len(settings['screened_subjects']):,} subjects, and "
            "fitted on the others."
        )
    if settings.get("time_interactions"):
        notes.append(
            "Each marker also has a product with time, in which it is centred: that coefficient is "
            "its effect on the rate of change, and time's is the rate at the markers' means."
        )
    return notes


def describe_structure(schema: Schema, settings: dict[str, Any], visits: LongitudinalData) -> str:
    """State the trend and the covariance, and whether the data chose the latter."""
    covariance = _describe_covariance(schema, settings, visits)
    family = "".join(f"{sentence} " for sentence in _describe_family(schema, settings))
    if schema.time is None:
        return f"{family}Covariance: {covariance}."
    origin = ", chosen from the data" * bool(settings.get("covariance_selection"))
    return f"{family}Trend: {_describe_trend(schema, visits)}. Covariance{origin}: {covariance}."


def define_variances(
    names: list[str], schema: Schema, settings: dict[str, Any], visits: LongitudinalData
) -> list[str]:
    """Return the meaning of each of a fit's variance parameters."""
    time = "" if schema.time is None else schema.time.column
    origin = _describe_origin(schema, settings)
    zero = f", at {origin}" * bool(visits.time_slope_mask.any())
    zero += ", with the slopes' covariates at 0" * (not visits.time_slope_mask.all())
    by_process = {
        "brownian": f"Variance that a subject's level gains per unit of {time}",
        "integrated_brownian": f"Variance that a subject's rate of change gains per unit of {time}",
        "exponential": "Variance of a subject's fluctuation around their own level",
    }
    definitions = {
        "omega2": f"Variance between subjects' levels{zero}",
        "omega2_set": "Variance between matched sets",
        "omega2_trend": "Variance of the trend's departure from a line; near 0 if it is linear",
        "sigma2": by_process.get(settings["process"], "Scale of the process's covariance"),
        "tau2": "Variance of the independent noise in each measurement",
        "dispersion": "Given its mean m, a count has the variance m + dispersion × m²",
        "range": f"Lag in {time} at which the fluctuation's correlation is 1/e",
    }
    templates = {
        SLOPE_PREFIX: "Variance between subjects' slopes on {}",
        CORRELATION_PREFIX: "Correlation over subjects of their effects: {}",
        "omega2_group[": "Variance between the levels of {}",
    }
    for name in names:
        prefix, bracket, terms = name.partition("[")
        if template := templates.get(prefix + bracket):
            definitions[name] = template.format(terms[:-1])
    return [definitions.get(name, "A parameter of the process") for name in names]


def describe_model(
    schema: Schema, settings: dict[str, Any], visits: LongitudinalData, level: float
) -> str:
    """State the model and how it was fitted."""
    time, covariates = schema.time, [feature.name for feature in schema.covariates]
    intercept = "The intercept" + (f" (at {time.column} = {time.describe(0)})" if time else "")
    family = settings.get("family", "gaussian")
    sentences = [
        f"{schema.response} was modelled at {visits.response.size:,} visits of "
        f"{len(visits.subject_labels):,} subjects by {MODEL_NAMES[family]} with "
        f"{_describe_covariance(schema, settings, visits)}.",
        *_describe_family(schema, settings),
    ]
    if settings.get("covariance_selection"):
        criterion = "restricted likelihood" if family == "gaussian" else "quasi-likelihood"
        sentences.append(
            f"The covariance was chosen by {criterion} with a BIC penalty, adjusting for the "
            "strongest markers."
        )
    if time is not None:
        sentences.append(f"The mean trend was {_describe_trend(schema, visits)}.")
    ratio_prior = "Uniform(0, 100)" if settings["variance_prior"] == "uniform" else "1/(1 + φ)²"
    if family == "gaussian":
        sentences.append(
            f"{intercept}{' and ' * bool(covariates)}{', '.join(covariates)} had "
            f"{'flat priors' if covariates else 'a flat prior'}, and the variance ratios φ the "
            f"prior {ratio_prior}."
        )
    else:
        sentences.append(
            f"The mean linear predictor had a Normal(0, {INTERCEPT_SD:g}²) prior, and the "
            f"variances φ the prior {ratio_prior}. Each covariate's effect per SD had a Normal(0, "
            f"{SLAB_SD:g}²) prior, whose density also multiplied each marker's."
        )
    values = ", ".join(
        f"{len(x):,} groups" if name == "groups" else f"{name} = {x}"
        for name, x in settings["prior_settings"].items()
    )
    if schema.markers:
        sentences.append(
            "The coefficients of "
            f"{len(schema.markers):,} {'standardized ' * settings['standardize']}"
            f"{'log2 ' * bool(schema.logged)}markers had the "
            f"{settings['prior'].replace('_', ' ')} prior{f' ({values})' * bool(values)}. A marker "
            f"was selected if its equal-tailed {100 * level:g}% credible interval excluded zero."
        )
    sampling = (
        f"The posterior was sampled by Markov chain Monte Carlo with seed {settings['seed']}."
    )
    return " ".join([*sentences, sampling])


def _describe_family(schema: Schema, settings: dict[str, Any]) -> list[str]:
    """State the coefficients' scale and the offset, unless the model is plainly linear."""
    parts = []
    if family := settings.get("family"):
        scale = f"odds ratios of {schema.case!r}" if schema.classes else "rate ratios"
        parts.append(f"Family: {family.replace('_', ' ')}; coefficients are log {scale}.")
    if schema.offset is not None:
        parts.append(f"Offset: {'log of ' * schema.offset_takes_log}{schema.offset}.")
    return parts


def _describe_trend(schema: Schema, visits: LongitudinalData) -> str:
    assert schema.time is not None
    return f"{'linear' if visits.trend is None else 'a penalized spline'} in {schema.time.column}"


def _describe_origin(schema: Schema, settings: dict[str, Any]) -> str:
    if schema.time is None or settings["from_first_visit"]:
        return "each subject's first visit"
    return f"{schema.time.column} = {schema.time.describe(0)}"


def _describe_covariance(schema: Schema, settings: dict[str, Any], visits: LongitudinalData) -> str:
    parts = ["a random intercept"] * settings["random_intercept"]
    for index, is_time in zip(visits.slope_indices, visits.time_slope_mask, strict=True):
        origin = " since the first visit" * bool(is_time and settings["from_first_visit"])
        parts.append(f"a random slope on {schema.covariates[index].name}{origin}")
    parts += [f"random intercepts for {':'.join(term)}" for term in schema.random_groups]
    if schema.matched and visits.set_group is None:
        parts.append(f"a random effect for the matched sets in {schema.matched}")
    if settings["process"] != "none":
        name = settings["process"].replace("_", " ").replace("brownian", "Brownian")
        origin = f", origin at {_describe_origin(schema, settings)}" * (name != "exponential")
        parts.append(f"a stochastic process ({name}{origin})")
    if settings.get("overdispersed"):
        parts.append(
            "a gamma random effect for each visit (the counts were overdispersed, and this makes "
            "them negative binomial)"
        )
    *others, last = parts + ["independent noise"] * ("family" not in settings) or [
        "independent rows"
    ]
    return f"{', '.join(others)}{' and ' * bool(others)}{last}"
