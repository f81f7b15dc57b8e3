"""The methods as scikit-learn estimators and feature selectors.

Each takes its fitting function's options. ``X`` holds the markers and the columns that have other
roles, which are named or, in an array, given by position.
"""

import inspect
from collections.abc import Callable
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsel.data.names import match_column_names
from jaxsel.data.options import OPTIONS
from jaxsel.errors import InputError, check_between
from jaxsel.gee.pgee import fit_pgee
from jaxsel.gee.pgs import fit_pgs
from jaxsel.lmm.fit import fit_lmm
from jaxsel.network.gls import fit_network_gls
from jaxsel.paired.fit import fit_paired
from jaxsel.screening.fit import screen

ROLES = (
    "subject",
    "time",
    "matched",
    "markers",
    "covariates",
    "random_slopes",
    "random_groups",
    "offset",
    "primary",
    "secondary",
    "predictors",
)
TARGET, GROUPS = "(y)", "(groups)"


class AbstractEstimator(SelectorMixin, BaseEstimator):
    """``result_`` is the function's result, and ``transform`` keeps the selected columns.

    With ``keep_roles`` it also keeps the subject, time, offset, groups and covariates.
    """

    function: ClassVar[Callable[..., Any]]
    defaults: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None) -> None:
        """Give the class its function's options as parameters, which scikit-learn reads."""
        super().__init_subclass__()
        if function is None:
            return
        options = inspect.signature(function).parameters.values()
        implied = ["data", "response", "responses", "case"]
        implied += ["family"] * issubclass(cls, ClassifierMixin)
        cls.function, cls.defaults = (
            staticmethod(function),
            {
                x.name: None if x.default is x.empty else x.default
                for x in options
                if x.name not in implied
            }
            | {"keep_roles": False},
        )
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in cls.defaults.items()
        ]
        signature = inspect.Signature(
            [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD), *keywords]
        )

        def initialize(self: AbstractEstimator, **values: Any) -> None:
            signature.bind(self, **values)
            self.__dict__.update(self.defaults | values)

        initialize.__signature__ = signature  # type: ignore[attr-defined]
        cls.__init__ = initialize  # type: ignore[method-assign, assignment]

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit. ``groups`` are the subjects, unless ``subject`` names their column."""
        if np.ndim(X) != 2 or issparse(X):
            raise InputError("X must be a DataFrame or a dense array with two dimensions.")
        validate_data(self, X, skip_check_array=True)
        self.columns_ = list(
            map(str, getattr(X, "columns", (f"x{i}" for i in range(self.n_features_in_))))
        )
        table, options = self._to_table(X), self._resolve_options()
        if np.shape(y)[:1] != (len(table),):
            raise InputError(f"X has {len(table):,} rows, but y has the shape {np.shape(y)}.")
        if groups is not None and options.get("subject", "") is None:
            # A column that holds them must not become a marker.
            subject_columns = (
                name for name in self.columns_ if np.array_equal(table[name], groups)
            )
            options["subject"] = subject = next(subject_columns, GROUPS)
            table = table.assign(**{subject: np.asarray(groups)})
        self.result_ = self._fit(table, np.asarray(y), options)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the result's predictions."""
        return self._predict_estimates(X)

    @property
    def coef_(self) -> np.ndarray:
        """The coefficient of each column of X, or 0 where it has none."""
        return self.result_.summary()["estimate"].reindex(self.columns_).fillna(0).to_numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.target_tags.required = True
        # A missing marker value is an error, unless it is screened or imputed.
        imputes = self.function in (fit_pgee, fit_pgs, fit_paired) or vars(self).get("imputations")
        tags.input_tags.allow_nan = self.function is screen or bool(imputes)
        return tags

    def _fit(self, table: pd.DataFrame, y: np.ndarray, options: dict[str, Any]) -> Any:
        return self.function(
            table.assign(**{TARGET: y.reshape(len(y))}), response=TARGET, **options
        )

    def _predict_estimates(self, X: Any) -> np.ndarray:
        return self.result_.predict(self._validate_table(X))["estimate"].to_numpy()

    def _validate_table(self, X: Any) -> pd.DataFrame:
        validate_data(self, X, skip_check_array=True, reset=False)
        return self._to_table(X)

    def _to_table(self, X: Any) -> pd.DataFrame:
        table = pd.DataFrame(X).set_axis(self.columns_, axis=1).infer_objects()
        # An imputer earlier in a pipeline makes rows of means, and no option could keep them.
        table.attrs = table.attrs | {
            OPTIONS: table.attrs.get(OPTIONS, {}) | {"summary_rows": "keep"}
        }
        return table

    def _resolve_options(self) -> dict[str, Any]:
        def resolve_position(role: Any) -> Any:
            if isinstance(role, Integral):
                check_between("A column's position", role, -1, len(self.columns_))
                return self.columns_[int(role)]
            return role if isinstance(role, str | None) else list(map(resolve_position, role))

        options = {name: getattr(self, name) for name in self.defaults if name != "keep_roles"}
        return options | {
            role: resolve_position(options[role]) for role in ROLES if role in options
        }

    def _get_support_mask(self) -> np.ndarray:
        schema, selected = self.result_.schema, set(self.result_.selected)
        roles = {schema.subject, schema.matched, schema.offset, schema.time and schema.time.column}
        roles.update(*schema.random_groups)
        features = (x for x in schema.covariates + schema.markers if x.name in selected)
        supported_columns = {name for feature in features for name, _ in feature.parts} - roles
        if vars(self)["keep_roles"]:
            supported_columns |= roles | {
                name for feature in schema.covariates for name, _ in feature.parts
            }
        return np.array(
            [
                name in supported_columns
                for name in match_column_names(self.columns_, list(filter(None, supported_columns)))
            ]
        )

    def __getattr__(self, name: str) -> Any:
        if name == "result_":
            check_is_fitted(self)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class LMMRegressor(RegressorMixin, AbstractEstimator, function=fit_lmm):
    """``fit_lmm``. Predictions for a subject of the training data use their visits there.

    It predicts the mean, under any family.
    """


class ScreenSelector(RegressorMixin, AbstractEstimator, function=screen):
    """``screen``."""


class PGEERegressor(RegressorMixin, AbstractEstimator, function=fit_pgee):
    """``fit_pgee``. It predicts the mean, under any family."""


class PGSRegressor(RegressorMixin, AbstractEstimator, function=fit_pgs):
    """``fit_pgs``. It predicts the mean, under any family."""


class AbstractClassifier(ClassifierMixin, AbstractEstimator):
    """A binomial model. As usual in scikit-learn, the case is the later of the ``classes_``."""

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's probability."""
        probabilities = self._predict_estimates(X)
        return np.column_stack([1 - probabilities, probabilities])

    def predict(self, X: Any) -> np.ndarray:
        """Return the more probable class."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _fit(self, table: pd.DataFrame, y: np.ndarray, options: dict[str, Any]) -> Any:
        self.classes_ = np.unique(y[pd.notna(y)])
        if "family" in inspect.signature(self.function).parameters:
            options = options | {"family": "binomial"}
        return super()._fit(table, y, options | {"case": self.classes_[-1]})


class LMMClassifier(AbstractClassifier, function=fit_lmm):
    """``fit_lmm`` for two classes."""


class PairedClassifier(AbstractClassifier, function=fit_paired):
    """``fit_paired``."""


class PGEEClassifier(AbstractClassifier, function=fit_pgee):
    """``fit_pgee`` with the binomial family."""


class PGSClassifier(AbstractClassifier, function=fit_pgs):
    """``fit_pgs`` with the binomial family."""


class NetworkGLSRegressor(
    MultiOutputMixin, RegressorMixin, AbstractEstimator, function=fit_network_gls
):
    """``fit_network_gls``, with one response per column of y. By default X is the covariates."""

    def predict(self, X: Any) -> np.ndarray:
        """Return every response's expected value."""
        return self.result_.predict_responses(self._validate_table(X)).to_numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.single_output = False
        return tags

    def _fit(self, table: pd.DataFrame, y: np.ndarray, options: dict[str, Any]) -> Any:
        responses = pd.DataFrame(y, table.index).add_prefix(TARGET)
        if not options["covariates"] and options["predictors"] is None:
            options["covariates"] = self.columns_
        return self.function(
            pd.concat([table, responses], axis=1), responses=list(responses), **options
        )
