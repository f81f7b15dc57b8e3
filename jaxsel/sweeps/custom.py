"""Adapters from users' functions and models to the simulator and method interfaces."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.errors import InputError, format_name_list
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import FitCoroutine
from jaxsel.runtime.method_protocol import (
    AbstractMethod,
    AbstractSimulator,
    Dataset,
    Replicate,
    ReplicateResult,
)


@dataclass(frozen=True)
class UserGeneratorAdapter(AbstractSimulator):
    """A function ``generator(rng, **scenario)`` that returns a ``Dataset``."""

    generator: Callable[..., Dataset]
    scenario: Mapping[str, Any]

    def dataset(self, key: np.ndarray, backend: Backend) -> Dataset:
        dataset = self.generator(np.random.default_rng(key), **copy.deepcopy(self.scenario))
        if not isinstance(dataset, Dataset):
            raise InputError(
                f"The generator returned a {type(dataset).__name__}. Return "
                "jaxsel.Dataset(table, truth, roles)."
            )
        return dataset


class UserMethodAdapter(AbstractMethod):
    """A scikit-learn model, or a function ``method(dataset, rng)``.

    The function returns the names of the markers that it selects, a DataFrame by marker with a
    column ``selected``, or a fit that has ``summary()``.
    """

    def __init__(self, method: Any) -> None:
        if not (callable(method) or hasattr(method, "fit")) or isinstance(method, type):
            raise InputError(
                f"{method!r} is not a method. Pass jaxsel.LMM(...), a scikit-learn model such as "
                "LassoCV(), or a function of (dataset, rng)."
            )
        self.method = method

    def describe(self) -> dict[str, Any]:
        return {"code": get_code_name(self.method)}

    def fit(self, replicate: Replicate, seed: int) -> FitCoroutine[Any]:
        # A user's method runs on the host, so it requests nothing.
        yield from ()
        # The methods share the data set, and this one may mutate it.
        dataset = copy.deepcopy(replicate.get_dataset())
        if not hasattr(self.method, "fit"):
            return self.method(dataset, np.random.default_rng(seed))
        model = copy.deepcopy(self.method)
        unseeded_parameters = [
            name
            for name, value in model.get_params().items()
            if name.endswith("random_state") and value is None
        ]
        model.set_params(**dict.fromkeys(unseeded_parameters, seed % 2**32))
        model.fit(dataset.table[dataset.markers], dataset.table[dataset.roles["response"]])
        return model

    def estimate(
        self, replicate: Replicate, seed: int, keep_draws: bool
    ) -> FitCoroutine[ReplicateResult]:
        result = yield from self.fit(replicate, seed)
        summary = _convert_to_summary(result, replicate.get_dataset().markers)
        return ReplicateResult(getattr(result, "converged", True), summary)


def get_code_name(code: Any) -> str:
    """Return the name of a function, or of an object's class."""
    return getattr(code, "__name__", type(code).__name__)


def _convert_to_summary(result: Any, markers: list[str]) -> pd.DataFrame:
    if hasattr(result, "get_params"):
        return _summarize_model(result, markers)
    if hasattr(result, "summary"):
        result = result.summary()
    if isinstance(result, pd.DataFrame):
        if "selected" not in result or not result.index.isin(markers).any():
            raise InputError("A method's table needs a column 'selected' and markers as its index.")
        return result
    names = [result] if isinstance(result, str) else list(result)
    if unknown := [name for name in names if name not in markers]:
        raise InputError(
            f"The method selected {format_name_list(unknown)}, which are not markers' names."
        )
    return pd.DataFrame({"selected": pd.Index(markers).isin(names)}, markers)


def _summarize_model(model: Any, markers: list[str]) -> pd.DataFrame:
    """Read a fitted model's selection: a selector's support, or the non-zero coefficients."""
    model = getattr(model, "best_estimator_", model)
    if hasattr(model, "steps"):
        # Earlier steps may have dropped or rescaled columns, so only the names are valid.
        remaining_markers = (
            list(model[:-1].get_feature_names_out(markers)) if len(model) > 1 else markers
        )
        final_summary = _summarize_model(model[-1], remaining_markers)
        return _convert_to_summary(final_summary.index[final_summary["selected"]], markers)
    if hasattr(model, "get_support"):
        return pd.DataFrame({"selected": model.get_support()}, markers)
    if not hasattr(model, "coef_"):
        raise InputError(
            f"{type(model).__name__} has neither coef_ nor get_support(), so it has no selection. "
            "Wrap it in SelectFromModel, or in a function."
        )
    coef = np.ravel(model.coef_)
    return pd.DataFrame({"estimate": coef, "selected": coef != 0}, markers)
