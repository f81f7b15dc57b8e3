"""The options of penalized GEE and of its grid search."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsel.errors import InputError, check_between, check_choice, check_flag, check_integer
from jaxsel.options import Options
from jaxsel.screening.options import METHODS, TRENDS
from jaxsel_kernels.gee.correlations import CORRELATIONS
from jaxsel_kernels.likelihoods import LIKELIHOODS, AbstractLikelihood, Gaussian
from jaxsel_kernels.penalties import L1L2, MCP, PENALTIES, SCAD, AbstractPenalty

Module = TypeVar("Module")

MAX_MODEL_SIZE = 4096
MAX_FOLDS = 50


def resolve_penalty(penalty: str | AbstractPenalty) -> AbstractPenalty:
    """Return the penalty that an option names, with its settings checked."""
    if not isinstance(penalty, AbstractPenalty):
        check_choice("penalty", penalty, PENALTIES)
        return _create_default_penalty(PENALTIES[penalty])
    bounds = {SCAD: ("a", 2, np.inf), MCP: ("gamma", 1, np.inf), L1L2: ("mix", 0, 1)}
    for name, low, high in (bounds[kind] for kind in bounds if type(penalty) is kind):
        check_between(name, getattr(penalty, name), low, high)
    return jax.tree.map(lambda value: np.asarray(value, float), penalty)


@functools.cache
def _create_default_penalty(penalty_type: type[AbstractPenalty]) -> AbstractPenalty:
    return resolve_penalty(penalty_type())


@functools.cache
def create_module(module_type: Callable[..., Module], *fields: Hashable) -> Module:
    """Return a shared instance, as constructing and comparing modules is slow for every fit."""
    return module_type(*fields)


def create_likelihood(family: str | None) -> AbstractLikelihood:
    """Return the family that an option names. None is Gaussian."""
    family = Gaussian.name if family is None else family
    check_choice("family", family, LIKELIHOODS)
    return create_module(LIKELIHOODS[family])


@dataclass(frozen=True, kw_only=True)
class GEEOptions(Options):
    """The options that ``fit_pgee`` and ``fit_pgs`` share."""

    family: str | None = None
    correlation: str = "exchangeable"
    penalty: str | AbstractPenalty = "scad"
    folds: int = 10
    cautious: bool = True
    level: float = 0.95
    trend: str = "spline"

    def __post_init__(self) -> None:
        create_likelihood(self.family)
        check_choice("correlation", self.correlation, CORRELATIONS)
        resolve_penalty(self.penalty)
        check_integer("folds", self.folds, 3)
        if self.folds > MAX_FOLDS:
            raise InputError(
                f"folds={self.folds} exceeds the maximum of {MAX_FOLDS}. Use fewer folds."
            )
        check_flag("cautious", self.cautious)
        check_between("level", self.level, 0, 1)
        check_choice("trend", self.trend, TRENDS)

    @property
    def likelihood(self) -> AbstractLikelihood:
        """The response's family."""
        return create_likelihood(self.family)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"family": self.family or Gaussian.name}


@dataclass(frozen=True)
class PGEEOptions(GEEOptions):
    """See ``fit_pgee``."""

    strength: Any = None
    standardize: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strength is not None and self.strength != 0:
            check_between("strength, unless 0 or None,", self.strength, 0)
        check_flag("standardize", self.standardize)

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        if self.strength is not None:
            del described["folds"], described["cautious"]
        return described


@dataclass(frozen=True)
class PGSOptions(GEEOptions):
    """See ``fit_pgs``."""

    sizes: Sequence[int] | None = None
    strengths: Sequence[float] | None = None
    screen_method: str = "lmm"
    repeats: int = 5
    nested: bool = True
    screen_once: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("sizes", "strengths"):
            values = getattr(self, name)
            if values is not None and (np.ndim(values) != 1 or not len(values)):
                raise InputError(f"{name} must be a list of numbers, not {values!r}.")
        for size in [] if self.sizes is None else self.sizes:
            check_integer("Each of sizes", size, 1)
        for strength in [] if self.strengths is None else self.strengths:
            check_between("Each of strengths", strength, 0)
        check_choice("screen_method", self.screen_method, METHODS)
        check_integer("repeats", self.repeats, 1)
        for name in ("nested", "screen_once"):
            check_flag(name, getattr(self, name))

    def describe(self) -> dict[str, Any]:
        # A sweep resumes only under an equal description, so the default family does not appear.
        described = super().describe()
        if described["family"] == Gaussian.name:
            del described["family"]
        return described
