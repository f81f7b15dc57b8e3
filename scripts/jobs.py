"""One job for each method, at three sizes: small, the paper's, and ten times its data.

Shapes are a little off the round ones that jaxsel was tuned on. Samplers keep a fixed number of
draws, so that their time shows the cost of the size and not the luck of the data.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import jaxsel
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.keys import derive_key
from jaxsel.sweeps.registry import SIMULATORS

SIZES = ("small", "paper", "tenfold")
SEED = 2027


class Job(NamedTuple):
    """A method, its options and columns, and its generator's parameters at each size."""

    method: str
    options: dict[str, Any]
    roles: dict[str, str]
    generator: str
    parameters: tuple[dict[str, Any], ...]

    def get_parameters(self, size: str) -> dict[str, Any]:
        """Return the generator's parameters."""
        return self.parameters[SIZES.index(size)]

    def simulate_table(self, size: str) -> pd.DataFrame:
        """Simulate the data."""
        simulator = SIMULATORS[self.generator](**self.get_parameters(size))
        return simulator.dataset(derive_key(SEED), Backend.choose("cpu")).table

    def without_draws(self) -> "Job":
        """Return the job that samples until it converges."""
        return self._replace(options={x: y for x, y in self.options.items() if x != "draws"})

    def fit(self, data: Any, **backend_options: Any) -> Any:
        """Call the fitting function."""
        function = (
            jaxsel.screen if self.method == "screen" else getattr(jaxsel, f"fit_{self.method}")
        )
        return function(data, **self.roles, **self.options, **backend_options)


def _build_parameters(names: str, *rows: tuple, **shared: Any) -> tuple[dict[str, Any], ...]:
    return tuple(dict(zip(names.split(), row, strict=True)) | shared for row in rows)


def _build_repeated_job(*rows: tuple, **shared: Any) -> tuple[dict[str, str], str, tuple]:
    roles = {"response": "y", "subject": "id", "time": "visit"}
    return roles, "repeated", _build_parameters("n_subjects n_markers", *rows, **shared)


_AGES = {"response": "y", "subject": "id", "time": "age"}


def _build_cohort_parameters(min_marker_count: int) -> tuple[dict[str, Any], ...]:
    """The small cohort takes the `direct` route with 13 markers, and `frozen` with 23."""
    shapes = (31, min_marker_count, 4, 11), (91, 107, 23, 95), (289, 337, 23, 95)
    return _build_parameters("n_subjects n_markers min_visits max_visits", *shapes)


_PROTEOMES = _build_parameters(
    "n_subjects n_markers",
    (37, 131),
    (83, 4_730),
    (167, 23_650),
    min_visits=5,
    max_visits=13,
    marker_level="subject",
    effects=[20.0],
)
_PAIRS = (
    {"response": "y", "primary": "u*", "secondary": "v*"},
    "pairs",
    _build_parameters(
        "n_subjects n_pairs",
        (93, 37),
        (261, 1_310),
        (523, 6_550),
        effects=[[3, 0.5, 0], [17, -0.4, 0.4], [29, 0.3, 0]],
        rho=0.4,
    ),
)
_SHAPES = _build_parameters(
    "n_subjects n_responses", (47, 23), (107, 190), (107, 610), graph="random"
)
_PAPER_MODEL = {"process": "integrated_brownian", "trend": "linear"}
_SCREEN_SHAPES = (43, 170), (127, 19_000), (127, 190_000)
_GEE_SHAPES = (43, 37), (127, 210), (401, 660)
_BINOMIAL = {"family": "binomial"}

JOBS = {
    "lmm": Job("lmm", {"draws": 500} | _PAPER_MODEL, _AGES, "cohort", _build_cohort_parameters(23)),
    "lmm, lasso": Job(
        "lmm",
        {"draws": 500, "prior": "lasso"} | _PAPER_MODEL,
        _AGES,
        "cohort",
        _build_cohort_parameters(13),
    ),
    "lmm, wide": Job("lmm", {"draws": 100} | _PAPER_MODEL, _AGES, "cohort", _PROTEOMES),
    "lmm, binomial": Job(
        "lmm",
        {"draws": 500, "process": "none"} | _BINOMIAL,
        {"response": "y", "subject": "id", "time": "time"},
        "outcomes",
        _build_parameters("n_subjects n_markers", (53, 19), (190, 107), (610, 337), n_visits=5),
    ),
    "paired": Job("paired", {"draws": 3000}, *_PAIRS),
    "sparse_group_lasso": Job("sparse_group_lasso", {}, *_PAIRS),
    "screen": Job("screen", {}, *_build_repeated_job(*_SCREEN_SHAPES)),
    "screen, binomial": Job(
        "screen", _BINOMIAL, *_build_repeated_job(*_SCREEN_SHAPES, **_BINOMIAL)
    ),
    "pgee": Job("pgee", {"strength": 0.12}, *_build_repeated_job(*_GEE_SHAPES)),
    "pgee, binomial": Job("pgee", _BINOMIAL, *_build_repeated_job(*_GEE_SHAPES, **_BINOMIAL)),
    "pgs": Job("pgs", {}, *_build_repeated_job(*_GEE_SHAPES)),
    "differential": Job(
        "differential",
        {},
        {"terms": "arm*time", "subject": "id"},
        "expression",
        _build_parameters("n_subjects n_markers", (13, 370), (83, 4_730), (167, 23_650)),
    ),
    "graph": Job("graph", {}, {}, "graph", _SHAPES),
    "network_gls": Job(
        "network_gls", {}, {"responses": "y*", "covariates": "x*"}, "network", _SHAPES
    ),
}


def get_standardized_values(table: pd.DataFrame) -> np.ndarray:
    """Return a table's real-valued columns, but for a response, scaled to SD 1."""
    values = table.drop(columns="y", errors="ignore").select_dtypes(float).to_numpy()
    return (values - values.mean(axis=0)) / values.std(axis=0)
