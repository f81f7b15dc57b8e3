"""A simulation study: a generator, a grid of scenarios, methods, metrics and replicates."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxsel.errors import (
    InputError,
    check_choice,
    check_flag,
    check_integer,
    format_name_list,
    suggest_closest_name,
)
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import AbstractMethod, AbstractSimulator, Dataset
from jaxsel.runtime.model_parts import find_user_parts
from jaxsel.sweeps.canonical_json import to_canonical_json, to_json_value
from jaxsel.sweeps.custom import UserGeneratorAdapter, UserMethodAdapter, get_code_name
from jaxsel.sweeps.fingerprint import Fingerprint, compute_fingerprint
from jaxsel.sweeps.metrics import METRICS, Metric
from jaxsel.sweeps.registry import METHODS, SIMULATORS

MAX_FITS = 10_000_000
# The generator's key among the manifest's digests and probes.
GENERATOR_LABEL = "the generator"
# Columns of the results, which a parameter or a metric would collide with.
RESERVED_NAMES = (
    *("scenario", "method", "replicate", "replicates", "status", "message", "selected"),
    *("seconds", "details", "draws", "unconverged", "failed"),
)


class Scenario(NamedTuple):
    """One ``point`` of the grid. ``values`` adds the fixed parameters to it.

    ``name`` is the canonical JSON of ``point``, which identifies the scenario in the results, and
    ``stream_name`` that of ``values``, from which its random streams are derived.
    """

    point: dict[str, Any]
    values: dict[str, Any]
    simulator: AbstractSimulator
    name: str
    stream_name: str


@dataclass(frozen=True, kw_only=True)
class Study:
    """What ``sweep`` runs.

    Parameters
    ----------
    generator
        A built-in generator's name, or a function ``generator(rng, **scenario)`` that draws from
        the NumPy generator ``rng`` alone and returns a ``Dataset``.
    parameters, grid
        The generator's keywords: fixed values, and lists whose combinations are the scenarios.
    methods
        By name: ``LMM(...)``, a scikit-learn model, or a function ``method(dataset, rng)``.
    metrics
        Built-in metrics' names and functions ``metric(trial)``, in a list or by name.
    replicates
        Number of data sets in each scenario. All methods see the same ones.
    seed
        With the scenario's values and the replicate's number, it fixes every random stream.
    keep_draws
        Whether to store each fit's posterior draws, which needs far more disk space.
    """

    generator: str | Callable[..., Dataset]
    methods: Mapping[str, Any]
    replicates: int
    grid: Mapping[str, Iterable[Any]] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    metrics: Iterable[str | Metric] | Mapping[str, Metric] = tuple(METRICS)[:4]
    seed: int = 0
    keep_draws: bool = False

    def __post_init__(self) -> None:
        check_integer("replicates", self.replicates, 1)
        check_integer("seed", self.seed, 0)
        check_flag("keep_draws", self.keep_draws)
        for name in ("methods", "grid", "parameters"):
            if not isinstance(getattr(self, name), Mapping):
                raise InputError(f"{name} must map names to values, not {getattr(self, name)!r}.")
        if not self.resolved_methods or not self.resolved_metrics:
            raise InputError("A study needs at least one method and one metric.")
        if duplicate_names := self.grid.keys() & self.parameters.keys():
            raise InputError(
                f"{format_name_list(duplicate_names)} is both fixed and in the grid. Remove it "
                "from parameters or from grid."
            )
        columns = [*self.grid, *self.resolved_metrics]
        if conflicts := [
            name for name in columns if name in RESERVED_NAMES or columns.count(name) > 1
        ]:
            raise InputError(
                f"The name {conflicts[0]!r} is already a column of the results. Choose another."
            )
        point_count = np.prod([len(values) for values in self.axes.values()], dtype=float)
        if (fit_count := point_count * self.replicates * len(self.methods)) > MAX_FITS:
            raise InputError(
                f"The study has {fit_count:,.0f} fits, which exceeds the limit of {MAX_FITS:,}. "
                "Reduce replicates or the grid, or divide it into several studies."
            )
        _ = self.scenarios

    @cached_property
    def axes(self) -> dict[str, list[Any]]:
        """The distinct values of each parameter in the grid."""
        axes = {}
        for name, values in self.grid.items():
            is_scalar = isinstance(values, str | Mapping) or not isinstance(values, Iterable)
            axes[name] = (
                [] if is_scalar else list({to_canonical_json(x): x for x in values}.values())
            )
            if not axes[name]:
                raise InputError(f"The grid's {name!r} must be a list of values, not {values!r}.")
        return axes

    @cached_property
    def scenarios(self) -> list[Scenario]:
        """Every combination of the grid's values."""
        combinations = itertools.product(*self.axes.values())
        return [self.create_scenario(dict(zip(self.axes, x, strict=True))) for x in combinations]

    @cached_property
    def resolved_methods(self) -> dict[str, AbstractMethod]:
        """The methods, behind one interface."""
        return {
            str(name): method if isinstance(method, AbstractMethod) else UserMethodAdapter(method)
            for name, method in self.methods.items()
        }

    @cached_property
    def resolved_metrics(self) -> dict[str, Metric]:
        """The metrics, as functions by name."""
        metrics = [self.metrics] if isinstance(self.metrics, str) else self.metrics
        if not isinstance(metrics, Mapping):
            metric_list = list(metrics)
            metrics = {getattr(metric, "__name__", str(metric)): metric for metric in metric_list}  # type: ignore[misc]
            if len(metrics) < len(metric_list):
                raise InputError("Two metrics have the same name. Give them as {name: function}.")
        for metric in metrics.values():
            if not callable(metric):
                check_choice("metric", metric, METRICS)
        return {name: METRICS[m] if isinstance(m, str) else m for name, m in metrics.items()}

    @property
    def user_metrics(self) -> dict[str, Metric]:
        """The metrics that are not built in."""
        return {name: x for name, x in self.resolved_metrics.items() if x not in METRICS.values()}

    @property
    def user_methods(self) -> dict[str, Any]:
        """The user's functions, models and method classes."""
        return {
            name: method.method if type(method) is UserMethodAdapter else method
            for name, method in self.resolved_methods.items()
            if type(method) not in METHODS.values()
        }

    @property
    def options_with_user_parts(self) -> dict[str, Any]:
        """The options of the methods that have a user-defined prior, process or penalty."""
        options = {name: getattr(x, "options", None) for name, x in self.resolved_methods.items()}
        return {name: value for name, value in options.items() if find_user_parts(value)}

    def compute_fingerprints(self) -> dict[str, Fingerprint | None]:
        """Digest the generator, each method and each metric, by label. Built-in ones have None."""
        parts = {name: find_user_parts(x) for name, x in self.options_with_user_parts.items()}
        methods = dict.fromkeys(self.resolved_methods) | parts | self.user_methods
        metrics = dict.fromkeys(self.resolved_metrics) | self.user_metrics
        code: dict[str, Any] = {
            GENERATOR_LABEL: self.generator if callable(self.generator) else None
        }
        code |= {label_method(name): method for name, method in methods.items()}
        code |= {label_metric(name): metric for name, metric in metrics.items()}
        return {label: None if x is None else compute_fingerprint(x) for label, x in code.items()}

    def create_scenario(self, point: dict[str, Any]) -> Scenario:
        """Return the scenario at one point of the grid, with its values checked."""
        values = {**self.parameters, **point}
        simulator: AbstractSimulator
        if callable(self.generator):
            _check_keywords(self.generator, values, positional=(None,))
            simulator = UserGeneratorAdapter(self.generator, values)
        else:
            check_choice("generator", self.generator, SIMULATORS)
            _check_keywords(SIMULATORS[self.generator], values, positional=())
            simulator = SIMULATORS[self.generator](**values)
        return Scenario(
            point, values, simulator, to_canonical_json(point), to_canonical_json(values)
        )

    def filter_fits(self, where: Mapping[str, Any]) -> tuple[list[Scenario], list[str]]:
        """Return the scenarios and methods that match. A list of values matches any of them."""
        choices = self.axes | {"method": list(self.resolved_methods)}
        for name, requested in where.items():
            check_choice("name in where", name, choices)
            known = {to_canonical_json(value): value for value in choices[name]}
            is_list = (
                isinstance(requested, list | tuple) and to_canonical_json(requested) not in known
            )
            names = [to_canonical_json(value) for value in (requested if is_list else [requested])]
            if unknown := [value for value in names if value not in known]:
                raise InputError(
                    f"The study has no {name} = {unknown[0]}. It has {', '.join(known)}."
                )
            choices[name] = [value for json_text, value in known.items() if json_text in names]
        methods = choices.pop("method")
        allowed = {name: set(map(to_canonical_json, values)) for name, values in choices.items()}
        scenarios = [
            scenario
            for scenario in self.scenarios
            if all(to_canonical_json(x) in allowed[name] for name, x in scenario.point.items())
        ]
        return scenarios, methods

    def derive_data_key(self, scenario: Scenario, replicate: int) -> np.ndarray:
        """Return the key of one data set."""
        return derive_key(self.seed, "data", scenario.stream_name, replicate)

    def derive_method_seed(self, scenario: Scenario, replicate: int, method: str) -> int:
        """Return the seed of one fit, which is independent of its data's key."""
        key = derive_key(self.seed, "method", scenario.stream_name, replicate, method)
        return int(key[0]) << 31 ^ int(key[1])

    def describe(self) -> dict[str, Any]:
        """Return the study as JSON values."""
        generator = self.generator
        return {
            "generator": generator if isinstance(generator, str) else get_code_name(generator),
            "parameters": to_json_value(self.parameters),
            "grid": to_json_value(self.axes),
            "methods": {name: method.describe() for name, method in self.resolved_methods.items()},
            "metrics": {name: get_code_name(x) for name, x in self.resolved_metrics.items()},
            "replicates": int(self.replicates),
            "seed": int(self.seed),
            "keep_draws": bool(self.keep_draws),
        }


def label_method(name: str) -> str:
    """Return a method's key among the manifest's digests and probes."""
    return f"method {name!r}"


def label_metric(name: str) -> str:
    """Return a metric's key among the manifest's digests and probes."""
    return f"metric {name!r}"


def _check_keywords(
    function: Callable[..., Any], values: dict[str, Any], positional: tuple
) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*positional, **values)
    except TypeError as error:
        known = list(signature.parameters)[len(positional) :]
        hints = "".join(suggest_closest_name(name, known) for name in values if name not in known)
        raise InputError(
            f"The generator cannot take these parameters: {error}.{hints} It takes "
            f"{format_name_list(known, 20)}{' after the random generator' * len(positional)}."
        ) from error
