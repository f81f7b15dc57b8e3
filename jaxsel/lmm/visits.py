"""The data of a longitudinal fit on the host, and their padded form for the kernels."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxsel.data.design import Design
from jaxsel.data.spline import SplineBasis
from jaxsel.errors import InputError
from jaxsel.lmm.markers import MarkerCounts, MarkerTable, compress_markers
from jaxsel.lmm.sampler_selection import SamplerConfig, select_sampler_configs
from jaxsel.runtime.algorithm import get_shape_key
from jaxsel_kernels.lmm.layout import PaddedLayout, build_padded_layout
from jaxsel_kernels.lmm.prepare import Cohort

MAX_VISITS = 10_000
# Time's index among the covariates, if the model has a time.
TIME_INDEX = 0


class Grouping(NamedTuple):
    """A factor with a random intercept for each level, and the index of each row's level."""

    name: str
    codes: np.ndarray
    level_count: int

    def is_constant_within(self, units: np.ndarray) -> bool:
        """Tell whether rows with the same index in ``units`` always have the same level."""
        levels = np.zeros(units.max() + 1, int)
        levels[units] = self.codes
        return np.array_equal(levels[units], self.codes)


@dataclass(frozen=True)
class LongitudinalData:
    """Rows sorted by subject and time.

    Attributes
    ----------
    starts
        When each subject's process begins. A random slope on time counts from there too.
    markers, additional_imputations
        With missing markers, the first imputation and the rest.
    sets, set_group
        The index of each subject's matched set, and the random group that the sets are, if any.
    slope_indices
        The covariates that have random slopes.
    trend, groups
        The terms whose effects are sampled: the spline and the other random groups.
    offset
        The known term of the linear predictor. A Gaussian ``response`` has it subtracted instead.
    """

    subjects: np.ndarray
    subject_labels: list[str]
    starts: np.ndarray
    response: np.ndarray
    covariates: np.ndarray
    markers: MarkerTable
    marker_names: list[str]
    sets: np.ndarray | None = None
    additional_imputations: tuple[MarkerTable, ...] = ()
    has_time: bool = True
    slope_indices: tuple[int, ...] = ()
    trend: SplineBasis | None = None
    groups: tuple[Grouping, ...] = ()
    set_group: str | None = None
    offset: np.ndarray | None = None

    @classmethod
    def from_design(cls, design: Design, *, from_first_visit: bool) -> "LongitudinalData":
        """Take a design whose first covariate is time, if it has a time."""
        times, counts = design.times, np.bincount(design.subjects)
        if counts.max() > MAX_VISITS:
            raise InputError(
                f"Subject {design.subject_labels[counts.argmax()]!r} has {counts.max():,} visits, "
                f"which exceeds the limit of {MAX_VISITS:,}. Check the subject column, or average "
                "visits that are close in time."
            )
        starts = times[np.cumsum(counts) - counts] * from_first_visit
        markers = compress_markers(design.markers, design.subjects, times)
        return cls(
            design.subjects,
            design.subject_labels,
            starts,
            design.response,
            design.covariates,
            markers,
            design.schema.marker_names,
            has_time=design.schema.time is not None,
            offset=design.offset,
        )

    def get_offset(self) -> np.ndarray:
        """Return each row's offset, which is zero in a model without one."""
        return np.zeros(self.response.size) if self.offset is None else self.offset

    @property
    def n_fixed(self) -> int:
        """Number of unpenalized coefficients."""
        return 1 + self.covariates.shape[1]

    @property
    def term_sizes(self) -> list[int]:
        """Number of effects of the trend, if it has any, and of each group."""
        trend_sizes = [] if self.trend is None else [self.trend.variances.size]
        return trend_sizes + [group.level_count for group in self.groups]

    @property
    def effect_count(self) -> int:
        """Number of effects of the trend and the groups."""
        return sum(self.term_sizes)

    @property
    def set_variance_name(self) -> str:
        """The name of the sets' variance in a posterior."""
        return "omega2_set" if self.set_group is None else f"omega2_group[{self.set_group}]"

    @property
    def term_variance_names(self) -> list[str]:
        """The names of the trend's and the groups' variances in a posterior."""
        names = [f"omega2_group[{group.name}]" for group in self.groups]
        return ["omega2_trend"] * (self.trend is not None) + names

    @property
    def shared_variance_names(self) -> list[str]:
        """The names of the variances of all effects that subjects share."""
        return [self.set_variance_name] * (self.sets is not None) + self.term_variance_names

    @property
    def visit_counts(self) -> np.ndarray:
        """Number of visits of each subject."""
        return np.bincount(self.subjects)

    @property
    def marker_counts(self) -> MarkerCounts:
        """Number of markers of each kind."""
        return self.markers.counts

    @property
    def process_times(self) -> np.ndarray:
        """Time since the subject's process began."""
        return self.times - self.starts[self.subjects]

    @property
    def times(self) -> np.ndarray:
        """Each row's time, which is zero in a model without one."""
        return self.covariates[:, TIME_INDEX] if self.has_time else np.zeros(self.response.size)

    @property
    def elapsed_times(self) -> np.ndarray:
        """Time since the subject's first visit."""
        return self.times - self.times[self.first_rows][self.subjects]

    @property
    def time_slope_mask(self) -> np.ndarray:
        """Which of the random slopes is on time."""
        return np.equal(self.slope_indices, TIME_INDEX) & self.has_time

    @property
    def slope_design(self) -> np.ndarray:
        """The values ``(rows, slopes)`` that the random slopes multiply."""
        offsets = np.outer(self.starts[self.subjects], self.time_slope_mask)
        return self.covariates[:, list(self.slope_indices)] - offsets

    @property
    def first_rows(self) -> np.ndarray:
        """The row of each subject's first visit."""
        return np.append(0, self.last_rows[:-1] + 1)

    @property
    def last_rows(self) -> np.ndarray:
        """The row of each subject's last visit."""
        return np.cumsum(np.bincount(self.subjects)) - 1

    @property
    def marker_tables(self) -> list[MarkerTable]:
        """The markers of each imputation."""
        return [self.markers, *self.additional_imputations]

    @property
    def imputed_datasets(self) -> list["LongitudinalData"]:
        """One data set for each imputation."""
        return [self.replace_markers([x], self.marker_names) for x in self.marker_tables]

    def replace_markers(self, tables: list[MarkerTable], names: list[str]) -> "LongitudinalData":
        """Return these visits with other markers, given as one table per imputation."""
        return dataclasses.replace(
            self, markers=tables[0], additional_imputations=tuple(tables[1:]), marker_names=names
        )

    def select_subjects(self, subject_mask: np.ndarray) -> "LongitudinalData":
        """Return the subjects in ``subject_mask``, of a single data set."""
        rows = subject_mask[self.subjects]
        sets = self.sets
        return dataclasses.replace(
            self,
            subjects=(np.cumsum(subject_mask) - 1)[self.subjects[rows]],
            subject_labels=np.array(self.subject_labels, object)[subject_mask].tolist(),
            starts=self.starts[subject_mask],
            response=self.response[rows],
            covariates=self.covariates[rows],
            markers=self.markers.select_subjects(subject_mask, self.subjects),
            additional_imputations=(),
            sets=None if sets is None else np.unique(sets[subject_mask], return_inverse=True)[1],
            groups=tuple(group._replace(codes=group.codes[rows]) for group in self.groups),
            offset=None if self.offset is None else self.offset[rows],
        )

    def evaluate_trend(self, times: np.ndarray, derivative: bool = False) -> np.ndarray:
        """Return the trend's columns, scaled so that their coefficients have equal variances."""
        if self.trend is None:
            return np.zeros((times.size, 0))
        return self.trend.evaluate(times, derivative) * np.sqrt(self.trend.variances)

    def compute_effect_values(self, effects: np.ndarray) -> np.ndarray:
        """Return the trend plus the groups' effects at every row, for ``(effects, columns)``."""
        trend = self.evaluate_trend(self.times)
        values, start = trend @ effects[: trend.shape[1]], trend.shape[1]
        for group in self.groups:
            values += effects[start + group.codes]
            start += group.level_count
        return values

    def build_design_matrix(self, rows: np.ndarray) -> np.ndarray:
        """Return the values of all terms at some rows, in the design's order."""
        markers = self.markers.expand_to_visits(self.subjects, rows)[
            :, np.argsort(self.markers.order)
        ]
        return np.column_stack([np.ones(rows.size), self.covariates[rows], markers])

    def compute_fitted_values(self, coef: np.ndarray) -> np.ndarray:
        """Return ``design @ coef`` at every row, for coefficients ``(terms, columns)``."""
        markers, counts = self.markers, self.markers.counts
        marker_coef = coef[self.n_fixed :][markers.order]
        structured, varying = np.split(marker_coef, [counts.constant + counts.linear])
        slopes = (markers.slopes @ structured[counts.constant :])[self.subjects]
        fixed = coef[0] + self.covariates @ coef[1 : self.n_fixed] + markers.varying @ varying
        return (
            fixed
            + (markers.levels @ structured)[self.subjects]
            + markers.slope_basis[:, None] * slopes
        )

    def select_sampler_configs(self) -> list[SamplerConfig]:
        """Return the sampler configurations to try on these data."""
        return select_sampler_configs(
            row_count=self.response.size,
            subject_count=len(self.subject_labels),
            n_fixed=self.n_fixed,
            markers=self.marker_counts,
            has_only_products=self.markers.has_only_products(self.subjects, self.times),
            set_count=None if self.sets is None else np.unique(self.sets).size,
            effect_count=self.effect_count,
            has_groups=bool(self.groups),
        )

    def to_cohort(
        self, sampler_config: SamplerConfig, padded_layout: PaddedLayout | None = None
    ) -> Cohort:
        """Return the padded cohort, by default in the layout of a Gaussian model."""
        padded_layout = padded_layout or build_padded_layout(self.visit_counts)
        (layout, buckets, rows), pad = padded_layout, padded_layout.pad
        markers = self.markers
        subspace_size = sum(markers.counts[: sampler_config.rank])
        loadings: Any = markers.levels[None, :, :subspace_size]
        if sampler_config.rank == 2:
            slopes = np.pad(markers.slopes, [(0, 0), (markers.counts.constant, 0)])
            loadings = np.stack([markers.levels, slopes])
        effect_columns = [] if self.trend is None else [self.evaluate_trend(self.times)]
        effect_columns += [x.codes[:, None] == np.arange(x.level_count) for x in self.groups]
        return Cohort(
            layout,
            buckets,
            pad(self.process_times),
            pad(self.response),
            pad(self.covariates),
            pad(markers.expand_to_visits(self.subjects, np.arange(rows.size), skip=subspace_size)),
            loadings,
            pad(markers.slope_basis[:, None])[:, : len(loadings) - 1],
            self.sets,  # type: ignore[arg-type]
            slope_design=pad(self.slope_design) if self.slope_indices else None,
            effect_columns=tuple(map(pad, effect_columns)),
        )

    def get_shape_key(self, sampler_config: SamplerConfig) -> Hashable:
        """Return a value that is equal for the data sets whose cohorts can be stacked."""
        return get_shape_key(self.to_cohort(sampler_config))

    def get_coefficient_indices(self, sampler_config: SamplerConfig) -> np.ndarray:
        """Return each coefficient's index in the kernel's draws."""
        markers = np.argsort(
            np.roll(self.markers.order, -sum(self.markers.counts[: sampler_config.rank]))
        )
        return np.concatenate([np.arange(self.n_fixed), self.n_fixed + markers])

    def get_kernel_marker_names(self, sampler_config: SamplerConfig) -> list[str]:
        """Return the markers' names in the kernel's order."""
        return [
            self.marker_names[i]
            for i in np.argsort(self.get_coefficient_indices(sampler_config)[self.n_fixed :])
        ]
