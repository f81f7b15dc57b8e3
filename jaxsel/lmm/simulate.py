"""Simulated cohorts like the paper's cystic fibrosis study."""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import pandas as pd

from jaxsel.errors import InputError, check_between, check_choice, check_integer
from jaxsel.lmm.markers import MarkerCounts
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.sampler_selection import SamplerConfig, select_sampler_configs
from jaxsel.runtime.algorithm import get_shape_key
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel.runtime.keys import derive_key, wrap_data_key
from jaxsel.runtime.method_protocol import AbstractSimulator, Dataset
from jaxsel_kernels.lmm.layout import Buckets, Layout, PaddedLayout, build_padded_layout
from jaxsel_kernels.lmm.prepare import Cohort
from jaxsel_kernels.lmm.simulate import CohortParameters, rebase_times, simulate

ROLES = {"response": "y", "subject": "id", "time": "age"}
GROUPS = ("site", "plate")


@dataclass(frozen=True)
class CohortSimulator(AbstractSimulator):
    """The simulation of Gecili et al., section 5, with their values as defaults.

    Numbers of visits are evenly spaced from ``min_visits`` to ``max_visits``, and ages are uniform
    from ``first_age`` to ``last_age``. The first markers have the ``effects``. ``marker_level``
    says whether markers are drawn anew at each ``"visit"`` or once for each ``"subject"``.

    The other fields add to the paper's model. ``omega2_slope`` is the variance of subjects' slopes
    on the time since ``first_age``. Subjects are nested in ``n_sites`` sites, and visits are spread
    over ``n_plates`` plates, whose effects have the variances ``omega2_site`` and ``omega2_plate``.
    ``curvature`` is the amplitude of one period of a sine that is added to the mean.
    """

    n_subjects: int = 88
    min_visits: int = 20
    max_visits: int = 98
    n_markers: int = 20
    marker_level: str = "visit"
    rho: float = 0.1
    effects: Sequence[float] = (3.0, 2.0, 2.0, 1.0, 1.0)
    intercept: float = 90.0
    slope: float = 0.0
    omega2: float = 125.0
    sigma2: float = 6.0
    tau2: float = 77.0
    first_age: float = 6.0
    last_age: float = 18.0
    omega2_slope: float = 0.0
    n_sites: int = 0
    omega2_site: float = 0.0
    n_plates: int = 0
    omega2_plate: float = 0.0
    curvature: float = 0.0

    table_copies = 5

    def __post_init__(self) -> None:
        check_integer("n_subjects", self.n_subjects, 2)
        check_integer("min_visits", self.min_visits, 1)
        check_integer("max_visits", self.max_visits, self.min_visits)
        if np.ndim(self.effects) != 1:
            raise InputError(f"effects must be a list of numbers, not {self.effects!r}.")
        check_integer("n_markers", self.n_markers, max(1, len(self.effects)))
        check_choice("marker_level", self.marker_level, ("visit", "subject"))
        named_effects = [("effects", effect) for effect in self.effects]
        named_effects += [(x, getattr(self, x)) for x in ("intercept", "slope", "curvature")]
        for name, value in named_effects:
            check_between(name, value, -np.inf)
        for group in GROUPS:
            check_integer(f"n_{group}s", getattr(self, f"n_{group}s"), 0)
            if getattr(self, f"omega2_{group}") and not getattr(self, f"n_{group}s"):
                raise InputError(f"omega2_{group} needs {group}s. Set n_{group}s above 0.")
        variances = "omega2", "sigma2", "omega2_slope", "omega2_site", "omega2_plate"
        for name in ("rho", *variances, "first_age"):
            if getattr(self, name) != 0:
                check_between(name, getattr(self, name), 0, 1 if name == "rho" else np.inf)
        check_between("tau2", self.tau2, 0)
        check_between("last_age", self.last_age, self.first_age)

    @property
    def table_shape(self) -> tuple[int, int]:
        """The numbers of rows, up to rounding, and of columns."""
        row_count = int(self.n_subjects) * (int(self.min_visits) + int(self.max_visits)) // 2
        return row_count, self.n_markers + len(ROLES)

    @property
    def needs_table(self) -> bool:
        """Whether the cohort has terms beyond the paper's, which are added on the host."""
        return any([self.omega2_slope, self.n_sites, self.n_plates, self.curvature])

    @property
    def visit_counts(self) -> np.ndarray:
        """Number of visits of each subject."""
        return np.linspace(self.min_visits, self.max_visits, self.n_subjects).round().astype(int)

    @property
    def marker_counts(self) -> MarkerCounts:
        """Number of markers of each kind."""
        by_visit = self.marker_level == "visit"
        return MarkerCounts(self.n_markers * (not by_visit), 0, self.n_markers * by_visit)

    @cached_property
    def padded_layout(self) -> PaddedLayout:
        """The layout that all cohorts of this design share."""
        return build_padded_layout(self.visit_counts)

    @cached_property
    def sampler_configs(self) -> list[SamplerConfig]:
        """The sampler configurations to try on these cohorts, under a linear trend."""
        counts = self.visit_counts
        return select_sampler_configs(int(counts.sum()), counts.size, 2, self.marker_counts)

    @cached_property
    def shape_key(self) -> Hashable:
        """A value that is equal for the designs whose recipes can be stacked."""
        return get_shape_key(self.build_recipe(derive_key(0)))

    @cached_property
    def true_effects(self) -> pd.Series:
        """The coefficient of each marker, by name."""
        effects = np.pad(np.array(self.effects, float), (0, self.n_markers - len(self.effects)))
        return pd.Series(effects, [f"marker{index + 1}" for index in range(self.n_markers)])

    def build_recipe(self, key: np.ndarray) -> "CohortRecipe":
        """Return the inputs of one cohort's simulation."""
        parameters = CohortParameters(
            effects=self.true_effects.to_numpy(),
            rho=float(self.rho),
            intercept=float(self.intercept),
            slope=float(self.slope),
            omega2=float(self.omega2),
            sigma2=float(self.sigma2),
            tau2=float(self.tau2),
            first_time=float(self.first_age),
            last_time=float(self.last_age),
        )
        layout, buckets, _ = self.padded_layout
        return CohortRecipe(key, layout, buckets, parameters, self.marker_level == "subject")

    def dataset(self, key: np.ndarray, backend: Backend) -> Dataset:
        """Simulate the cohort of one key, as a table with one row per visit."""
        self.check_size()
        cohort = jax.device_get(_simulate(backend.host.float64_backend, self.build_recipe(key)))
        rows = self.padded_layout.rows
        subjects = np.repeat(np.arange(self.n_subjects), self.visit_counts)
        by_subject = self.marker_level == "subject"
        markers = cohort.loadings[0][subjects] if by_subject else cohort.visit_markers[rows]
        digit_count = len(str(self.n_subjects))
        table = pd.DataFrame(markers, columns=self.true_effects.index, copy=False)
        table.insert(
            0, ROLES["subject"], [f"S{subject + 1:0{digit_count}}" for subject in subjects]
        )
        table.insert(1, ROLES["time"], cohort.times[rows])
        table.insert(2, ROLES["response"], cohort.response[rows])
        if self.needs_table:
            self._add_terms(table, subjects, np.random.default_rng(key))
        return Dataset(table, self.true_effects, ROLES)

    def _add_terms(
        self, table: pd.DataFrame, subjects: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Add the slopes, groups and curve in place. Each has its own random stream."""
        slope_rng, site_rng, plate_rng = rng.spawn(3)
        elapsed = table[ROLES["time"]].to_numpy() - self.first_age
        added = self.curvature * np.sin(2 * np.pi * elapsed / (self.last_age - self.first_age))
        added += slope_rng.normal(0, self.omega2_slope**0.5, self.n_subjects)[subjects] * elapsed
        for name, group_rng, units, count, variance in (
            ("plate", plate_rng, np.arange(subjects.size), self.n_plates, self.omega2_plate),
            ("site", site_rng, subjects, self.n_sites, self.omega2_site),
        ):
            if count:
                levels = group_rng.permutation(units[-1] + 1)[units] % count
                added += group_rng.normal(0, variance**0.5, count)[levels]
                table.insert(len(ROLES), name, [f"{name}{level + 1}" for level in levels])
        table[ROLES["response"]] += added


class CohortRecipe(eqx.Module):
    """The inputs of a simulation, and how a fit will use the cohort.

    ``origin`` and ``from_first_visit`` set where the fit's times count from. ``repeats_markers``
    repeats subject-level markers at each visit.
    """

    key: Any
    layout: Layout
    buckets: Buckets
    parameters: CohortParameters
    subject_level: bool = eqx.field(static=True)
    origin: float | None = None
    from_first_visit: bool = eqx.field(static=True, default=False)
    repeats_markers: bool = eqx.field(static=True, default=False)

    def simulate(self) -> Cohort:
        """Draw the cohort, whose times are ages."""
        key = wrap_data_key(self.key)
        return simulate(key, self.layout, self.buckets, self.parameters, self.subject_level)

    def generate(self) -> Cohort:
        """Draw the cohort in the form that the fit takes."""
        cohort, layout = self.simulate(), self.layout
        times, trend = rebase_times(layout, cohort.times, self.origin, self.from_first_visit)
        cohort = cohort._replace(times=times, covariates=trend)
        if not (self.repeats_markers and self.subject_level):
            return cohort
        markers = layout.broadcast_to_rows(cohort.loadings[0].T) * layout.mask
        return cohort._replace(visit_markers=markers.T, loadings=cohort.loadings[..., :0])


_simulate = CompiledFunction(CohortRecipe.simulate, uses_all_cores=True)


class SimulatedCohort(NamedTuple):
    """A ``CohortSource`` that is simulated where it is sampled, so that no table is built."""

    simulator: CohortSimulator
    key: np.ndarray
    options: ModelOptions
    n_fixed: int = 2
    effect_count: int = 0
    slope_indices: tuple[int, ...] = ()

    @property
    def visit_counts(self) -> np.ndarray:
        return self.simulator.visit_counts

    @property
    def marker_counts(self) -> MarkerCounts:
        return self.simulator.marker_counts

    def get_shape_key(self, sampler_config: SamplerConfig) -> Hashable:
        has_origin, from_first_visit = (
            self.options.origin is not None,
            self.options.from_first_visit,
        )
        return self.simulator.shape_key, has_origin, from_first_visit, not sampler_config.rank

    def to_cohort(self, sampler_config: SamplerConfig) -> CohortRecipe:
        origin = None if self.options.from_first_visit else self.options.origin
        return dataclasses.replace(
            self.simulator.build_recipe(self.key),
            origin=None if origin is None else float(origin),
            from_first_visit=self.options.from_first_visit,
            repeats_markers=not sampler_config.rank,
        )

    def get_coefficient_indices(self, sampler_config: SamplerConfig) -> np.ndarray:
        return np.arange(self.n_fixed + self.simulator.n_markers)

    def get_kernel_marker_names(self, sampler_config: SamplerConfig) -> list[str]:
        return self.simulator.true_effects.index.tolist()


def simulate_cohort(*, seed: int = 0, **design: Any) -> pd.DataFrame:
    """Simulate a table with the columns ``id``, ``age``, ``y``, ``marker1``, ``marker2``, ...

    Keywords are the fields of ``CohortSimulator``, such as ``n_markers``, ``rho`` and ``effects``.
    """
    check_integer("seed", seed, 0)
    return CohortSimulator(**design).dataset(derive_key(seed, "data"), Backend.choose("cpu")).table
