"""Simulating studies from a fit of ``fit_differential``."""

import dataclasses
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.terms import Feature
from jaxsel.differential.design import get_term, varies_within
from jaxsel.differential.layout import list_parameters
from jaxsel.differential.markers import MarkerStatus
from jaxsel.differential.method import Differential
from jaxsel.differential.result import DifferentialFit
from jaxsel.errors import InputError, check_choice
from jaxsel.power.pilot import REPLICATES_PER_DATASET, AbstractPilot, draw_random_effects
from jaxsel.power.replicated_test import ReplicatedTest
from jaxsel.power.schedule import Rows, Schedule
from jaxsel.runtime.method_protocol import Dataset


class DifferentialPilot(AbstractPilot):
    """Markers are independent and normal, with the pilot's design, variances and missing rates."""

    def __init__(
        self,
        fit: DifferentialFit,
        effects: Mapping[str, float],
        method: Any,
        coefficient: str | None,
        alpha: float | None,
    ) -> None:
        design, arrays = fit.design, fit.analysis.markers
        is_tested = arrays["status"] == MarkerStatus.OK
        if not is_tested.any():
            raise InputError("The pilot tested no marker, so it has no variances. See its notes.")
        super().__init__(fit.markers[is_tested].tolist(), effects)
        features = {x.name: x for x in fit.schema.covariates if get_term(x) in design.terms}
        coefficient = coefficient or list(features)[-1]
        check_choice("coefficient", coefficient, features)
        self.feature: Feature = features[coefficient]
        # The markers' names are in `truth`, and every task of a sweep gets a copy of the pilot.
        schema = dataclasses.replace(fit.schema, markers=())
        self.design = dataclasses.replace(design, schema=schema)
        self.missing_rates = 1 - arrays["n_rows"][is_tested] / design.rows.size
        components = arrays["components"][:, is_tested]
        self.noise_sds, self.factors = np.sqrt(components[-1]), _factor_covariances(fit, components)

        names = list(
            dict.fromkeys([*get_term(self.feature), *chain(*design.terms), *design.variables])
        )
        subjects = design.subject_term.codes if design.subject_term else np.arange(design.rows.size)
        within = [x for x in names if varies_within(design.variables[x].astype(float), subjects)]
        self.time = min(within, key=schema.levels.__contains__, default=None)
        self.has_time = self.time is not None and self.time not in schema.levels
        times = design.variables[self.time] if self.time else np.zeros(subjects.size)
        keys = [design.variables[name] for name in names if name not in within]
        self.schedule = Schedule(subjects, times, keys)

        settings = fit.settings
        alpha = settings["alpha"] if alpha is None else alpha
        options = {key: settings[key] for key in ("moderate", "df_method", "auto_slopes")}
        options |= {"alpha": alpha, "coefficient": coefficient, "detection_limit": "none"}
        self.is_replicated = method is None and self.truth.size == 1
        if self.is_replicated:
            self.method = ReplicatedTest(**options | {"auto_slopes": False})
            self.method_text = f"the model's t test, at the two-sided level {alpha:g}"
        else:
            self.method = method or Differential(**options)
            self.method_text = f"the model's t tests, at a false discovery rate of {alpha:g}"
        self.model_text = f"coefficient {coefficient} of a linear mixed model for each marker"

    def simulate(self, rng: np.random.Generator, rows: Rows) -> Dataset:
        design, levels = self.design, self.design.schema.levels
        variables = {
            name: rows.interpolate(x) if name == self.time and self.has_time else rows.take(x)
            for name, x in design.variables.items()
        }
        study = dataclasses.replace(design, rows=rows.subjects, variables=variables)
        indices = np.zeros(REPLICATES_PER_DATASET, int) if self.is_replicated else slice(None)
        values = study.encode_features([self.feature]) * self.truth.to_numpy()[indices]
        values += self.noise_sds[indices] * rng.standard_normal(values.shape)
        columns: dict[str, Any] = {
            name: pd.Categorical.from_codes(x, levels[name]) if name in levels else x
            for name, x in variables.items()
        }
        terms = [":".join(x) for x in dict.fromkeys(map(get_term, design.schema.covariates))]
        count = len(terms) - len(design.terms)
        roles: dict[str, Any] = {"terms": terms[count:], "covariates": terms[:count]}
        for term, factors in zip(design.random_terms, self.factors, strict=True):
            if term is design.subject_term:
                name, codes = term.name, rows.subjects
                # A slope on a factor's estimated scores is no column; `auto_slopes` finds it again.
                slopes = [x for x in term.slope_names if x not in levels or len(levels[x]) == 2]
                slopes = [x if x in terms else x.partition("[")[0] for x in slopes]
                roles |= {"subject": name, "random_slopes": list(dict.fromkeys(slopes))}
            else:
                name, codes = f"random {term.name}", self.schedule.draw_levels(rows, term.codes)
                roles["random_groups"] = [*roles.get("random_groups", ()), name]
            columns[name] = codes
            loadings = np.column_stack([np.ones(codes.size), rows.interpolate(term.slopes)])
            values += draw_random_effects(rng, codes, loadings, factors[indices])
        if self.missing_rates.any():
            values[rng.random(values.shape) < self.missing_rates[indices]] = np.nan
        if self.is_replicated:
            return self.create_replicated_dataset(columns, values, roles)
        parts = [pd.DataFrame(columns), pd.DataFrame(values, columns=self.truth.index)]
        return Dataset(pd.concat(parts, axis=1), self.truth, roles)


def _factor_covariances(fit: DifferentialFit, components: np.ndarray) -> list[np.ndarray]:
    """Return a square root of each marker's covariance matrix, for each random term."""
    terms = fit.design.random_terms
    matrices = [np.zeros((components.shape[1], *[1 + len(x.slope_names)] * 2)) for x in terms]
    for (index, row, column), values in zip(list_parameters(terms), components, strict=False):
        matrices[index][:, row, column] = values
    pairs = map(np.linalg.eigh, matrices)
    return [np.sqrt(values.clip(0))[..., None] * vectors.mT for values, vectors in pairs]
