"""The options of a differential analysis."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from jaxsel.data.roles import as_list
from jaxsel.errors import InputError, check_between, check_choice, check_flag
from jaxsel.options import Options

DF_METHODS = ("satterthwaite", "kenward_roger")
NORMALIZATIONS = ("auto", "total", "tmm")
# With fewer rows, Satterthwaite's approximation alone is too liberal.
MIN_SATTERTHWAITE_ROWS = 20

Contrasts: TypeAlias = str | Sequence[str] | Mapping[str, str | Mapping[str, float]]


@dataclass(frozen=True)
class DifferentialOptions(Options):
    """See ``fit_differential``."""

    # Whether the markers are replicates of one outcome in a power study. They then share no
    # information, and the study's sample sizes share their compiled code.
    is_replicated: ClassVar[bool] = False

    contrasts: Contrasts | None = None
    moderate: bool = True
    counts: bool = False
    log2: bool = False
    detection_limit: float | str | None = None
    auto_slopes: bool | None = None
    df_method: str | None = None
    normalization: str = "auto"
    min_count: float | None = None
    alpha: float = 0.05
    level: float = 0.95

    def __post_init__(self) -> None:
        for name in ("moderate", "counts", "log2"):
            check_flag(name, getattr(self, name))
        if self.auto_slopes is not None:
            check_flag("auto_slopes", self.auto_slopes)
        if self.df_method is not None:
            check_choice("df_method", self.df_method, DF_METHODS)
        check_choice("normalization", self.normalization, NORMALIZATIONS)
        check_between("alpha", self.alpha, 0, 1)
        check_between("level", self.level, 0, 1)
        if (given := self.contrasts) is not None:
            pairs = (
                given.items() if isinstance(given, Mapping) else ((x, x) for x in as_list(given))
            )
            object.__setattr__(self, "contrasts", {str(name): x for name, x in pairs})
        limit = self.detection_limit
        is_number = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
        if not (math.isfinite(limit) if is_number else limit in (None, "minimum", "none")):  # type: ignore[arg-type]
            raise InputError(
                f"detection_limit must be a number, 'minimum' or 'none', not {limit!r}."
            )
        if self.log2 and is_number:
            check_between("With log2, detection_limit", limit, 0)
        if self.counts and (self.log2 or limit not in (None, "none")):
            raise InputError(
                "counts=True takes raw counts, zeros included. Leave out log2 and detection_limit."
            )
        if self.min_count:
            check_between("min_count", self.min_count, 0)
        if (self.normalization != "auto" or self.min_count is not None) and not self.counts:
            raise InputError(
                "Each of `normalization` and `min_count` applies to counts. Set counts=True, or "
                "leave it out."
            )

    @property
    def checks_slopes(self) -> bool:
        """Whether random slopes are added where the markers show a need."""
        return self.moderate if self.auto_slopes is None else self.auto_slopes

    def choose_df_method(self, row_count: int) -> str:
        """Return the method of degrees of freedom for a design of ``row_count`` rows."""
        needs_kenward_roger = self.moderate or row_count < MIN_SATTERTHWAITE_ROWS
        return self.df_method or DF_METHODS[needs_kenward_roger]

    def describe(self) -> dict[str, Any]:
        contrasts = self.contrasts
        if isinstance(contrasts, Mapping):
            contrasts = {
                name: x if isinstance(x, str) else {key: float(x[key]) for key in x}
                for name, x in contrasts.items()
            }
        return super().describe() | {"contrasts": contrasts}
