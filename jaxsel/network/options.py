"""The options of sparse graphs and of network GLS."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxsel.errors import InputError, check_between, check_choice, check_flag, check_integer
from jaxsel.options import Options

METHODS = ("glasso", "mb", "lasso", "elastic_net")
MAX_STRENGTHS = 1000


@dataclass(frozen=True)
class PathOptions(Options):
    """How precision matrices are estimated. See ``fit_graph``."""

    method: str = "glasso"
    strengths: Sequence[float] | None = None
    penalize_diagonal: bool = False
    mix: float = 0.5
    tolerance: float | None = None
    folds: int = 5

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        if self.strengths is not None:
            if np.ndim(self.strengths) > 1 or not 0 < np.size(self.strengths) <= MAX_STRENGTHS:
                raise InputError(f"strengths must be a list of 1 to {MAX_STRENGTHS:,} numbers.")
            for strength in np.ravel(np.array(self.strengths, object)):
                check_between("Each of strengths", strength, 0)
        check_flag("penalize_diagonal", self.penalize_diagonal)
        if self.penalize_diagonal and self.method != "glasso":
            raise InputError(f"Only glasso can penalize the diagonal, not {self.method}.")
        if self.mix != 1:
            check_between("mix, unless 1,", self.mix, 0, 1)
        if self.tolerance is not None:
            check_between("tolerance", self.tolerance, 0, 1)
        check_integer("folds", self.folds, 2)

    @property
    def l1_ratio(self) -> float:
        """The fraction of the penalty that is lasso."""
        return self.mix if self.method == "elastic_net" else 1

    def get_tolerance(self, dtype: str) -> float:
        """Return the limit on the KKT residual."""
        return self.tolerance or (1e-6 if dtype == "float64" else 1e-3)


@dataclass(frozen=True)
class GraphOptions(PathOptions):
    """See ``fit_graph``."""

    criterion: str = "bic"
    gamma: float = 0.5
    subsamples: int = 20
    instability: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("criterion", self.criterion, ("aic", "bic", "ebic", "cv", "stability"))
        if self.gamma != 0:
            check_between("gamma, unless 0,", self.gamma, 0)
        check_integer("subsamples", self.subsamples, 2)
        check_between("instability", self.instability, 0, 0.5)


@dataclass(frozen=True)
class NetworkOptions(PathOptions):
    """See ``fit_network_gls``."""

    variance: str = "cross_fit"
    criterion: str | None = None
    power: int | None = None
    standardize: bool = False
    components: float | None = None
    level: float = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("variance", self.variance, ("cross_fit", "plug_in"))
        if self.variance == "cross_fit" and (self.criterion, self.power) != (None, None):
            raise InputError("criterion and power need variance='plug_in'. Omit them.")
        if self.criterion is not None:
            check_choice("criterion", self.criterion, ("aic", "bic", "variance"))
        if self.power is not None:
            check_integer("power", self.power, 0)
        check_flag("standardize", self.standardize)
        if self.components is not None:
            check_between("components", self.components, 0)
            if self.components > 1 and self.components % 1:
                raise InputError(
                    f"components must be a count, or a fraction below 1, not {self.components}."
                )
        check_between("level", self.level, 0, 1)

    def get_tolerance(self, dtype: str) -> float:
        # Cross-fitting is valid for any weights, and an error in good ones costs only its square.
        return self.tolerance or (
            1e-3 if self.variance == "cross_fit" else super().get_tolerance(dtype)
        )
