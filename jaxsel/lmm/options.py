"""The model's options: checked once, and turned into kernel objects."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxsel.data.design import Schema
from jaxsel.data.roles import Names, as_list
from jaxsel.data.sets import read_sets
from jaxsel.errors import (
    InputError,
    check_between,
    check_choice,
    check_flag,
    check_integer,
    format_name_list,
)
from jaxsel.files import PathLike
from jaxsel.options import Options, resolve_process
from jaxsel.runtime.model_parts import find_user_parts
from jaxsel_kernels.likelihoods import (
    LIKELIHOODS,
    AbstractDiscreteLikelihood,
    AbstractLikelihood,
    Gaussian,
    NegativeBinomial,
    Poisson,
    list_discrete_families,
)
from jaxsel_kernels.lmm.covariance import CovarianceSpec
from jaxsel_kernels.lmm.no_markers import EmptyPrior
from jaxsel_kernels.lmm.sampler import get_quantity_names
from jaxsel_kernels.priors import PRIORS
from jaxsel_kernels.priors.base import AbstractShrinkagePrior
from jaxsel_kernels.priors.laplace import GroupLasso
from jaxsel_kernels.priors.spikes import AbstractSpikePrior
from jaxsel_kernels.processes import PROCESSES, AbstractProcess

FIRST_VISIT = "first_visit"
MAX_IMPUTATIONS = 100

Groups = Mapping[str, Iterable[str]] | PathLike


@dataclass(frozen=True)
class ModelOptions:
    """What defines the model, apart from the columns of its fixed part.

    With ``selects_covariance``, the process, its origin and a slope on time are yet to be chosen.
    ``family`` is None for a Gaussian response that must have more than two values. An overdispersed
    Poisson model has a gamma random effect for each visit; None leaves that to the data.
    """

    prior: AbstractShrinkagePrior
    covariance: CovarianceSpec
    origin: Any
    standardize: bool
    trend: str
    random_slopes: tuple[str, ...]
    random_groups: tuple[str, ...]
    selects_covariance: bool
    family: str | None = None
    is_overdispersed: bool | None = False

    @classmethod
    def resolve(
        cls,
        *,
        prior: str | AbstractShrinkagePrior = "horseshoe",
        r: float | None = None,
        delta: float | None = None,
        expected_signals: float | None = None,
        shape: float | None = None,
        groups: Groups | None = None,
        process: str | AbstractProcess | None = "auto",
        trend: str = "spline",
        random_slopes: Names | None = (),
        random_groups: Names | None = (),
        random_intercept: bool = True,
        variance_prior: str = "inverse_square",
        origin: Any = None,
        standardize: bool = True,
        family: str | None = None,
    ) -> "ModelOptions":
        """Check the options, which ``fit_lmm`` documents."""
        check_choice("variance_prior", variance_prior, ("inverse_square", "uniform"))
        if family is not None:
            check_choice("family", family, [Gaussian.name, *list_discrete_families()])
        check_flag("random_intercept", random_intercept)
        check_flag("standardize", standardize)
        check_choice("trend", trend, ("spline", "linear"))
        if not isinstance(process, AbstractProcess | None):
            check_choice("process", process, (*PROCESSES, "none", "auto"))
        is_automatic = isinstance(process, str) and process == "auto"
        covariance = CovarianceSpec(
            resolve_process(None if is_automatic else process),
            bool(random_intercept),
            variance_prior == "uniform",
        )
        settings = {
            "r": r,
            "delta": delta,
            "expected_signals": expected_signals,
            "shape": shape,
            "groups": groups,
        }
        return cls(
            prior=resolve_prior(prior, settings),
            covariance=covariance,
            origin=origin,
            standardize=bool(standardize),
            trend=trend,
            random_slopes=tuple(as_list(random_slopes)),
            random_groups=tuple(as_list(random_groups)),
            selects_covariance=is_automatic,
            family=family,
            is_overdispersed=None if is_automatic and family == Poisson.name else False,
        )

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "ModelOptions":
        """Invert ``describe``. A fit's visits already count time from its origin."""
        options = cls.resolve(
            prior=find_model_part(AbstractShrinkagePrior, settings, "prior"),
            process=find_model_part(AbstractProcess, settings, "process"),
            trend=settings.get("trend", "linear"),
            random_slopes=settings.get("random_slopes"),
            random_groups=settings.get("random_groups"),
            origin=FIRST_VISIT if settings["from_first_visit"] else None,
            random_intercept=settings["random_intercept"],
            variance_prior=settings["variance_prior"],
            standardize=settings["standardize"],
            family=settings.get("family", Gaussian.name),
        )
        return dataclasses.replace(options, is_overdispersed=settings.get("overdispersed", False))

    def for_schema(self, schema: Schema) -> "ModelOptions":
        """Return the options with the data's matched sets, and groups restricted to its markers."""
        covariance = dataclasses.replace(self.covariance, matched=schema.matched is not None)
        prior = self.prior if schema.markers else EmptyPrior()
        self.check_size(len(schema.markers))
        if isinstance(prior, GroupLasso):
            # The members' products with time form groups of their own.
            names = set(schema.marker_names)
            suffixes = [""] if schema.time is None else ["", f":{schema.time.column}"]
            groups = (
                tuple(sorted(x + suffix for x in group if x + suffix in names))
                for suffix in suffixes
                for group in prior.groups
            )
            prior = dataclasses.replace(prior, groups=tuple(dict.fromkeys(filter(None, groups))))
        return dataclasses.replace(self, prior=prior, covariance=covariance)

    def check_size(self, marker_count: int) -> None:
        """Raise unless the prior's sampler, which moves markers in pairs, can work."""
        if marker_count == 1 and isinstance(self.prior, AbstractSpikePrior):
            raise InputError(
                f"The {self.prior.name} prior needs at least two markers. Use the horseshoe."
            )

    def check_names(self) -> None:
        """Raise if the prior or the process inherits its ``name``, by which a fit looks it up."""
        parts: list[Any] = [self.prior, self.covariance.process]
        for part in filter(None, parts):
            if "name" not in vars(type(part)):
                raise InputError(
                    f"The class {type(part).__name__} inherits the name {part.name!r}, so "
                    "predictions would use that class instead. Give it a `name` of its own."
                )

    @property
    def likelihood(self) -> AbstractLikelihood:
        """The distribution of a response, given its linear predictor."""
        name = NegativeBinomial.name if self.is_overdispersed else self.family or Gaussian.name
        return LIKELIHOODS[name]()

    @property
    def discrete_likelihood(self) -> AbstractDiscreteLikelihood:
        """The likelihood of a model that is not Gaussian."""
        likelihood = self.likelihood
        assert isinstance(likelihood, AbstractDiscreteLikelihood)
        return likelihood

    @property
    def is_gaussian(self) -> bool:
        """Whether the response is continuous, with a noise variance."""
        return self.family in (None, Gaussian.name)

    def get_quantity_names(
        self, slopes: Sequence[str] = (), shared_variances: Sequence[str] = ()
    ) -> list[str]:
        """Return the names that follow the coefficients in a draw; see the kernel's function."""
        names = get_quantity_names(self.covariance, self.prior, slopes, shared_variances)
        if not self.is_gaussian:
            index = names.index("tau2")
            names[index : index + 1] = ["dispersion"] * self.discrete_likelihood.has_dispersion
        return names

    @property
    def from_first_visit(self) -> bool:
        """Whether each subject's process starts at their own first visit."""
        return isinstance(self.origin, str) and self.origin == FIRST_VISIT

    @property
    def needs_table(self) -> bool:
        """Whether the model has terms, or choices, that are derived from a table on the host."""
        has_terms = self.trend == "spline" or self.random_slopes or self.random_groups
        return bool(has_terms or self.selects_covariance or not self.is_gaussian)

    def describe(self) -> dict[str, Any]:
        """Return the options as plain values, for results, saved files and sweeps.

        A Gaussian response, a linear trend, and no random slopes or groups have no keys.
        """
        process = self.covariance.process
        process_name = "none" if process is None else process.name
        terms = {
            "family": None if self.is_gaussian else self.family,
            "overdispersed": self.is_overdispersed,
            "trend": None if self.trend == "linear" else self.trend,
            "random_slopes": list(self.random_slopes),
            "random_groups": list(self.random_groups),
        }
        return {
            "prior": self.prior.name,
            "prior_settings": _get_settings(self.prior),
            "hyperparameters": list(self.prior.reported),
            "process": "auto" if self.selects_covariance else process_name,
            "process_settings": {} if process is None else _get_settings(process),
            "random_intercept": self.covariance.random_intercept,
            "variance_prior": "uniform" if self.covariance.uniform_prior else "inverse_square",
            "from_first_visit": self.from_first_visit,
            "standardize": self.standardize,
        } | {name: value for name, value in terms.items() if value}


@dataclass(frozen=True)
class MarkerOptions(Options):
    """What happens to the markers before the fit. See ``fit_lmm``."""

    log2: bool = False
    imputations: int | None = None
    max_missing: float = 0.2
    time_interactions: bool = False
    top: int | None = None
    rank_by: str | None = None
    screen_share: float = 0.5
    exploratory: bool = False

    def __post_init__(self) -> None:
        for name in ("log2", "time_interactions", "exploratory"):
            check_flag(name, getattr(self, name))
        for name in ("imputations", "top"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)
        if (self.imputations or 0) > MAX_IMPUTATIONS:
            raise InputError(
                f"imputations={self.imputations} exceeds the limit of {MAX_IMPUTATIONS}. "
                f"Set imputations to an integer from 1 to {MAX_IMPUTATIONS}."
            )
        if self.max_missing != 0:
            check_between("max_missing, unless 0,", self.max_missing, 0, 1)
        check_between("screen_share", self.screen_share, 0, 1)
        if self.rank_by is not None and (self.top is None or not isinstance(self.rank_by, str)):
            raise InputError(f"rank_by={self.rank_by!r} must be one column's name. Give `top` too.")
        if self.exploratory and self.top is None:
            raise InputError("exploratory=True requires screening. Give `top`, or omit it.")

    def describe_non_defaults(self) -> dict[str, Any]:
        """Describe only the options that are not at their defaults."""
        defaults = MarkerOptions().describe()
        return {name: x for name, x in self.describe().items() if x != defaults[name]}


def find_model_part(base: type, settings: dict[str, Any], part: str) -> Any:
    """Find a prior or a process among classes already defined; a saved name imports no code."""
    if settings[part] == "none":
        return None
    classes = [base]
    for candidate in classes:
        classes.extend(reversed(candidate.__subclasses__()))
        if getattr(candidate, "name", None) == settings[part]:
            return candidate(**settings[f"{part}_settings"])
    raise InputError(
        f"This fit used a {part} of your own, {settings[part]!r}. Define or import its class first."
    )


def _get_settings(part: Any) -> dict[str, Any]:
    values = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    return {
        name: value.tolist() if hasattr(value, "tolist") else value
        for name, value in values.items()
        if value is not None
    }


def resolve_prior(
    prior: str | AbstractShrinkagePrior, settings: dict[str, Any]
) -> AbstractShrinkagePrior:
    """Return the prior with those of the settings that are not None, all checked."""
    if not isinstance(prior, AbstractShrinkagePrior):
        check_choice("prior", prior, PRIORS)
        prior = PRIORS[prior]()
    overrides = {name: value for name, value in settings.items() if value is not None}
    field_names = [
        field.name for field in dataclasses.fields(prior) if not field.name.startswith("_")
    ]
    if unknown := [name for name in overrides if name not in field_names]:
        raise InputError(
            f"The {prior.name} prior has no setting {format_name_list(unknown)}; it takes "
            f"{format_name_list(field_names)}. Leave that out, or choose another prior."
        )
    if isinstance(prior, GroupLasso):
        overrides["groups"] = _read_groups(overrides.get("groups", prior.groups))
    prior = dataclasses.replace(prior, **overrides)
    if {"shape", "expected_signals"} <= _get_settings(prior).keys():
        raise InputError("`shape` replaces `expected_signals`. Give only one of them.")
    # Only the built-in priors' settings are known to be positive numbers.
    if find_user_parts(prior):
        return prior
    for name, value in _get_settings(prior).items():
        if name != "groups":
            check_between(name, value, 0)
    # Whole numbers would be traced as integers, and compile separately from floats.
    return jax.tree.map(float, prior)


def _read_groups(groups: Any) -> tuple[tuple[str, ...], ...]:
    if isinstance(groups, list | tuple):
        groups = dict(enumerate(groups))
    if not isinstance(groups, Mapping | str | os.PathLike):
        raise InputError(
            "The group lasso needs `groups`: a mapping from each group's name to its markers, or "
            "the path of a GMT file."
        )
    return tuple(tuple(sorted(members)) for members in read_sets(groups).values())
