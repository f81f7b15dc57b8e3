"""The options of a screen."""

from dataclasses import dataclass
from typing import Any

from jaxsel.data.response import FAMILIES
from jaxsel.data.roles import Names, as_list
from jaxsel.errors import InputError, check_between, check_choice, check_flag
from jaxsel.options import Options, resolve_process
from jaxsel.screening.multiplicity import ADJUSTMENTS
from jaxsel_kernels.processes import AbstractProcess

METHODS = ("robust", "lmm", "gee", "ols")
TRENDS = ("spline", "linear", "none")


@dataclass(frozen=True)
class ScreenOptions(Options):
    """See ``screen``."""

    method: str | None = None
    test: str | None = None
    process: str | AbstractProcess = "none"
    origin: Any = None
    correlation: str = "exchangeable"
    trend: str = "spline"
    small_sample: bool = True
    adjust: str = "bh"
    alpha: float = 0.05
    level: float = 0.95
    time_interactions: bool = False
    log2: bool = False
    random_groups: Names | None = None
    family: str | None = None
    case: Any = None

    def __post_init__(self) -> None:
        check_choice("method", self.chosen_method, METHODS)
        check_choice("family", self.chosen_family, FAMILIES)
        is_default_test = self.chosen_method in ("robust", "ols") and self.test is None
        if self.chosen_family != "gaussian" and (self.has_process or not is_default_test):
            raise InputError(
                f"family={self.family!r} has one test, the score test. Omit `method`, `test` and "
                "`process`, or use method='ols' if the rows are independent."
            )
        if self.test is not None:
            check_choice("test", self.test, ("wald", "lrt"))
            if self.method == "robust":
                raise InputError("method='robust' has one test. Omit `test`, or use method='lmm'.")
        check_choice("trend", self.trend, TRENDS)
        check_choice("correlation", self.correlation, ("exchangeable", "independence"))
        check_choice("adjust", self.adjust, ADJUSTMENTS)
        for name in ("small_sample", "time_interactions", "log2"):
            check_flag(name, getattr(self, name))
        if self.random_groups is not None:
            object.__setattr__(self, "random_groups", as_list(self.random_groups))
        if self.random_groups and self.chosen_method != "robust":
            raise InputError(
                f"random_groups need method='robust', not {self.chosen_method!r}. Omit `method`, "
                "`test` and `process`, or make the groups factors among the covariates."
            )
        check_between("alpha", self.alpha, 0, 1)
        check_between("level", self.level, 0, 1)
        if self.has_process and self.chosen_test != "lrt":
            raise InputError("A process is tested by the likelihood ratio. Leave out `test`.")
        if self.chosen_test == "lrt" and self.chosen_method != "lmm":
            raise InputError("A process and the likelihood-ratio test need method='lmm'.")
        if self.correlation != "exchangeable" and self.method != "gee":
            raise InputError("`correlation` is the working correlation of method='gee'. Use that.")
        if self.origin is not None and not self.has_process:
            raise InputError("`origin` is where a process starts. Give a process, or leave it out.")

    @property
    def has_process(self) -> bool:
        """Whether the mixed model has a longitudinal process."""
        return resolve_process(self.process) is not None

    @property
    def chosen_family(self) -> str:
        """The family that is fitted. Unlike ``"gaussian"``, None refuses a two-valued response."""
        return "gaussian" if self.family is None else self.family

    @property
    def chosen_method(self) -> str:
        """The method that is run. ``test`` and ``process`` are options of the mixed model."""
        if self.method is not None:
            return self.method
        return "lmm" if self.has_process or self.test is not None else "robust"

    @property
    def chosen_test(self) -> str:
        """The test that is run."""
        if self.chosen_family != "gaussian":
            return "score"
        if self.test is not None:
            return self.test
        if self.has_process:
            return "lrt"
        return "sign_flip" if self.chosen_method == "robust" and self.small_sample else "wald"

    def describe(self) -> dict[str, Any]:
        # The resolved method, so that a sweep's manifest does not depend on the default.
        described = super().describe() | {"method": self.chosen_method}
        # A sweep resumes only under an equal description, so these appear only when they are set.
        for name in ("time_interactions", "log2", "random_groups", "family", "case"):
            if described[name] is getattr(ScreenOptions, name):
                del described[name]
        return described
