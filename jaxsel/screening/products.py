"""Products with time, and the lower-order terms beside which a product is tested."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from jaxsel.data.design import Schema
from jaxsel.data.terms import Feature
from jaxsel.errors import InputError, format_name_list
from jaxsel.screening.blocks import centre_observed


class ProductTerms:
    """For each marker that is a product, by index, the other terms of R's ``a * b`` that are not
    covariates. ``read_features`` returns features' values in the frame's rows."""

    def __init__(
        self, schema: Schema, read_features: Callable[[tuple[Feature, ...]], np.ndarray]
    ) -> None:
        self._schema, self.read_features = schema, read_features
        self._covariate_keys = {_get_key(feature.parts) for feature in schema.covariates}
        self.lower_terms = {
            index: self._find_lower_terms(feature)
            for index, feature in enumerate(schema.markers)
            if len(feature.parts) > 1
        }

    def count_terms(self) -> np.ndarray:
        """Return the number of terms in each marker's test, including the marker."""
        counts = np.ones(len(self._schema.markers), int)
        counts[list(self.lower_terms)] = [1 + len(terms) for terms in self.lower_terms.values()]
        return counts

    def list_main_effects(self, indices: Sequence[int]) -> list[Feature]:
        """Return the lower terms that the markers at ``indices`` need and do not include."""
        chosen = {self._schema.markers[index] for index in indices}
        required = (term for index in indices for term in self.lower_terms.get(index, ()))
        return [term for term in dict.fromkeys(required) if term not in chosen]

    def read_terms(self, indices: Sequence[int]) -> np.ndarray:
        """Return ``(markers, terms, rows)`` for products with equally many terms, the product last.

        The factors are centred first. That leaves the product's coefficient unchanged, and keeps
        it well conditioned when a factor is far from 0, as a calendar year is.
        """
        terms = [x for i in indices for x in (*self.lower_terms[i], self._schema.markers[i])]
        parts = list(dict.fromkeys(part for term in terms for part in term.parts))
        values = self.read_features(tuple(Feature((part,)) for part in parts)).T
        is_observed = np.isfinite(values)
        values = np.where(is_observed, centre_observed(values, is_observed), np.nan)
        # The last row is 1, and pads the terms of lower order.
        values = np.vstack([values, np.ones(values.shape[1])])
        part_indices = {part: index for index, part in enumerate(parts)}
        factors = itertools.zip_longest(
            *([part_indices[part] for part in term.parts] for term in terms), fillvalue=-1
        )
        products = np.prod([values[list(factor)] for factor in factors], axis=0)
        return products.reshape(len(indices), -1, values.shape[1])

    def _find_lower_terms(self, product: Feature) -> tuple[Feature, ...]:
        levels = self._schema.levels
        choices = [
            [None, *((name, x) for x in (levels[name][1:] if name in levels else [None]))]
            for name, _ in product.parts
        ]
        candidates = (tuple(filter(None, chosen)) for chosen in itertools.product(*choices))
        terms = {_get_key(parts): parts for parts in candidates if parts}
        terms.pop(_get_key(product.parts), None)
        return tuple(Feature(x) for key, x in terms.items() if key not in self._covariate_keys)


def add_time_products(schema: Schema) -> Schema:
    """Return the schema with each marker's product with time after the markers."""
    if schema.time is None:
        raise InputError("time_interactions needs the column of times. Give `time`.")
    time = schema.time.column, None
    if invalid := [feature.name for feature in schema.markers if time in feature.parts]:
        raise InputError(
            f"The marker {format_name_list(invalid)} contains time, and cannot be multiplied by it "
            "again. Name it without the time, and let time_interactions form the product."
        )
    products = tuple(Feature((*feature.parts, time)) for feature in schema.markers)
    if repeated := sorted({feature.name for feature in products}.intersection(schema.terms)):
        raise InputError(
            f"time_interactions would add {format_name_list(repeated)}, which the model has "
            "already. Leave that term out, or its marker."
        )
    return dataclasses.replace(schema, markers=schema.markers + products)


def _get_key(parts: tuple) -> tuple:
    """Identify a product whatever the order of its factors."""
    return tuple(sorted((name, level or "") for name, level in parts))
