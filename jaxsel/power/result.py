"""Power by sample size, the sample size for a target power, and a paragraph for a protocol."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

import jaxsel
from jaxsel.errors import InputError, check_between
from jaxsel.files import PathLike, check_writable
from jaxsel.results.display import DisplayMixin
from jaxsel.results.page import write_page

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_POWER = 0.8
DESIGN_COLUMNS = ("n_visits", "dropout")
NORMAL_QUANTILE = 1.96
# A sample size may lie this many times beyond those that were simulated.
MAX_EXTRAPOLATION = 2
MAX_LISTED_EFFECTS = 5
CURVE_POINT_COUNT = 200


class SampleSize(int):
    """A number of subjects, with the 95% interval that its Monte Carlo error gives."""

    lower: int
    upper: int
    is_extrapolated: bool

    def __new__(
        cls, value: int, lower: int = 0, upper: int = 0, is_extrapolated: bool = False
    ) -> Self:
        size = super().__new__(cls, value)
        size.lower, size.upper, size.is_extrapolated = lower, upper, is_extrapolated
        return size

    def __str__(self) -> str:
        return str(int(self))

    def __repr__(self) -> str:
        suffix = ", extrapolated" * self.is_extrapolated
        return (
            f"{self:,} subjects (95% Monte Carlo interval {self.lower:,} to {self.upper:,}{suffix})"
        )


@dataclass(frozen=True, repr=False, eq=False)
class PowerResult(DisplayMixin):
    """What ``estimate_power`` returns."""

    title: ClassVar[str] = "Power and sample size"
    table_style: ClassVar = {"float_format": "{:.3g}".format, "max_rows": 60, "index": False}

    table: pd.DataFrame
    effects: dict[str, float]
    marker_count: int
    pilot_subject_count: int
    model_text: str
    method_text: str
    is_pilot_converged: bool

    def summary(self) -> pd.DataFrame:
        """Return the power and the realized FDR of each design, with their Monte Carlo errors.

        ``power`` is the mean fraction of the markers in ``effects`` that were selected. A replicate
        that ``failed`` counts as selecting none.
        """
        return self.table.copy()

    @property
    def converged(self) -> bool:
        """Whether the pilot converged, and every simulated study's fit."""
        return self.is_pilot_converged and not self.table[["unconverged", "failed"]].any(axis=None)

    def solve_sample_size(
        self,
        power: float = DEFAULT_POWER,
        *,
        n_visits: int | None = None,
        dropout: float | None = None,
    ) -> SampleSize:
        """Return the number of subjects that gives ``power``, with ``lower`` and ``upper`` limits.

        The probit of the power is taken as linear in the square root of the sample size, between
        the two nearest sizes. ``n_visits`` and ``dropout`` choose among those simulated.
        """
        check_between("power", power, 0, 1)
        table = self.table
        for name, value in zip(DESIGN_COLUMNS, (n_visits, dropout), strict=True):
            choices = table[name].unique().tolist() if name in table else [None]
            if value not in choices and (value is not None or len(choices) > 1):
                raise InputError(f"{name} must be one of the simulated {choices}, not {value!r}.")
            table = table if value is None else table[table[name] == value]
        return _solve_sample_size(table.sort_values("n_subjects"), power)

    def describe_protocol(self, power: float = DEFAULT_POWER) -> str:
        """Return a paragraph that states the simulation, and the sample size for ``power``."""
        check_between("power", power, 0, 1)
        effects = ", ".join(f"{x:g} for {name}" for name, x in self.effects.items())
        if len(self.effects) > MAX_LISTED_EFFECTS:
            sizes = np.abs(list(self.effects.values()))
            effects = f"{sizes.min():g} to {sizes.max():g} in size for {sizes.size:,} markers"
        other_count = self.marker_count - len(self.effects)
        sentences = [
            f"Power was estimated by simulation with jaxsel {jaxsel.__version__}, from the "
            "variances, visit schedules and covariates of a pilot study of "
            f"{self.pilot_subject_count:,} subjects.",
            f"The {self.model_text} was set to {effects}"
            + f", and to 0 for the other {other_count:,} marker(s)" * bool(other_count)
            + ".",
            f"For each design, {self.table['replicates'].max():,} studies were analysed by "
            f"{self.method_text}.",
        ]
        for label, table in self._split_by_design():
            try:
                text = repr(_solve_sample_size(table, power))
                text = f"{power:.0%} power requires {text}"
            except InputError:
                row = table.iloc[-1]
                text = f"{row['n_subjects']:,.0f} subjects give a power of {row['power']:.0%}"
            sentences.append(f"With {label}, {text}." if label else f"{text}.")
        return " ".join([*sentences, "These figures take the pilot's variances as known."])

    def notes(self) -> list[str]:
        return [self.describe_protocol(), *self._list_problems()]

    def get_selected_summary(self) -> pd.DataFrame:
        return self.summary()

    def plot(self, power: float = DEFAULT_POWER) -> "Figure":
        """Draw the power by sample size, with 95% Monte Carlo intervals and a line at ``power``.

        The curves interpolate as ``solve_sample_size`` does.
        """
        from jaxsel.results.plots import create_panels

        figure, (axes,) = create_panels(1)
        for label, table in self._split_by_design():
            errors = NORMAL_QUANTILE * table["power_mcse"]
            roots = np.sqrt(table["n_subjects"].to_numpy())
            grid = np.union1d(np.linspace(roots[0], roots[-1], CURVE_POINT_COUNT), roots)
            curve = ndtr(np.interp(grid, roots, _compute_probits(table)))
            (line,) = axes.plot(grid**2, curve, label=label)
            axes.errorbar(roots**2, table["power"], errors, fmt="o", ms=4, color=line.get_color())
        axes.axhline(power, color="gray", linewidth=0.8, linestyle="--")
        axes.set(xlabel="Subjects", ylabel="Power", ylim=(0, 1.02))
        if label:
            axes.legend(frameon=False, fontsize=8)
        return figure

    def write_report(
        self, path: PathLike, *, power: float = DEFAULT_POWER, overwrite: bool = False
    ) -> None:
        """Write one HTML page with the table, the curve and the paragraph."""
        check_writable(
            path := Path(path).expanduser(), overwrite=overwrite, remedy="pass overwrite=True"
        )
        write_page(
            path,
            title=self.title,
            alert=" ".join(self._list_problems()) or None,
            notes=[
                "Power is the mean fraction of the given effects that were selected, and fdr the "
                "realized false discovery rate. mcse is a Monte Carlo standard error."
            ],
            tables={"Power by design": self.table},
            figures={"Power curve": self.plot(power)},
            method=self.describe_protocol(power),
        )

    def _list_problems(self) -> list[str]:
        failed, unconverged = self.table[["failed", "unconverged"]].sum()
        problems = {
            "The pilot had not converged.": not self.is_pilot_converged,
            f"{failed:,} fit(s) failed, and count as selecting nothing.": failed,
            f"{unconverged:,} fit(s) did not converge; they are counted.": unconverged,
        }
        return [text for text, applies in problems.items() if applies]

    def _split_by_design(self) -> list[tuple[str, pd.DataFrame]]:
        """Return the rows of each curve, by sample size, and its description."""
        formats = dict(zip(DESIGN_COLUMNS, ("{:.0f} visits", "{:.0%} dropout"), strict=True))
        table = self.table.sort_values("n_subjects", kind="stable")
        labels = [
            " and ".join(text.format(row[name]) for name, text in formats.items() if name in row)
            for _, row in table.iterrows()
        ]
        return list(table.groupby(np.array(labels), sort=False))


def _compute_probits(table: pd.DataFrame) -> np.ndarray:
    """Return the powers' probits. A power of 0 or 1 is moved by half a replicate."""
    margins = 0.5 / table["replicates"].to_numpy()
    return ndtri(table["power"].to_numpy().clip(margins, 1 - margins))


def _solve_sample_size(table: pd.DataFrame, power: float) -> SampleSize:
    """Interpolate in a ``table`` that is sorted by sample size."""
    advice = (
        f"The simulated powers, {table['power'].min():.2f} to {table['power'].max():.2f}, do not "
        f"determine the sample size for {power:g}. Simulate n_subjects on both sides of it."
    )
    reached = np.flatnonzero(table["power"] >= power)
    stop = max(reached[0] if reached.size else len(table) - 1, 1)
    if len(pair := table.iloc[stop - 1 : stop + 1]) < 2:
        raise InputError(advice)
    sizes, counts = pair["n_subjects"].to_numpy(), pair["replicates"].to_numpy()
    probits = _compute_probits(pair)
    if (rise := probits[1] - probits[0]) <= 0:
        raise InputError(advice)
    weight, span = (ndtri(power) - probits[0]) / rise, np.ptp(np.sqrt(sizes))
    root = math.sqrt(sizes[0]) + weight * span
    if not (sizes[0] / MAX_EXTRAPOLATION) ** 0.5 <= root <= (sizes[1] * MAX_EXTRAPOLATION) ** 0.5:
        raise InputError(advice)
    # The delta method. A power of 0 or 1 has an estimated error of 0.
    errors = np.maximum(pair["power_mcse"].to_numpy(), 0.5 / counts)
    errors *= math.sqrt(2 * math.pi) * np.exp(probits**2 / 2)
    margin = NORMAL_QUANTILE * span / rise * np.linalg.norm([1 - weight, weight] * errors)
    value, lower, upper = (math.ceil(max(root + x, 1) ** 2) for x in (0, -margin, margin))
    return SampleSize(value, lower, upper, not 0 <= weight <= 1)
