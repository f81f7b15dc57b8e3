"""What is tested: coefficients, contrasts and terms, each as weights on the coefficients."""

import itertools
import math
import numbers
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsel.data.design import INTERCEPT, Schema
from jaxsel.data.roles import Term
from jaxsel.data.terms import Feature
from jaxsel.differential.design import get_term
from jaxsel.errors import InputError, check_choice, format_name_list

# A factor with more levels gets no pairwise contrasts by default.
MAX_PAIRWISE_LEVELS = 10
_COEFFICIENT = r"\s*([-+]?)\s*(?:(\d+\.?\d*|\.\d+)(?:\s*/\s*([1-9]\d*))?\s*\*\s*)?({})\s*(?=[-+]|$)"


class Hypotheses(NamedTuple):
    """The rows of the summary, and each term's joint hypothesis.

    ``weights`` has a row for each of ``names``. ``is_tested`` is false for the intercept and the
    covariates, which are never selected.
    """

    names: list[str]
    weights: np.ndarray
    is_tested: np.ndarray
    terms: dict[str, np.ndarray]

    def list_weights(self, name: str) -> dict[str, float]:
        """Return a contrast's nonzero weights by coefficient."""
        weights = self.weights[self.names.index(name)].tolist()
        return {key: x for key, x in zip(self.names, weights, strict=False) if x}

    def transform(self, matrix: np.ndarray) -> "Hypotheses":
        """Return the hypotheses on other coefficients, which ``matrix`` maps to these."""
        terms = {name: weights @ matrix for name, weights in self.terms.items()}
        return self._replace(weights=self.weights @ matrix, terms=terms)


def build_hypotheses(
    schema: Schema, terms: Sequence[Term], contrasts: Mapping[str, Any] | None
) -> Hypotheses:
    """Return the hypotheses for ``terms``, with pairwise contrasts unless others are given."""
    features = [Feature(()), *schema.covariates]
    names = [INTERCEPT, *(feature.name for feature in schema.covariates)]
    vectors = dict(zip(names, np.eye(len(names)), strict=True))
    is_tested = [get_term(feature) in terms for feature in features]
    if contrasts is None:
        added = _list_pairwise_contrasts(schema, terms, vectors)
    else:
        known = dict.fromkeys(_list_baselines(schema), np.zeros(len(names))) | vectors
        added = {name: _parse_contrast(name, x, known) for name, x in contrasts.items()}
    for name, weights in added.items():
        if name in vectors and not np.array_equal(weights, vectors[name]):
            raise InputError(f"The contrast {name!r} is named like a coefficient. Rename it.")
    is_tested = [x or name in added for x, name in zip(is_tested, names, strict=True)]
    vectors |= added
    return Hypotheses(
        list(vectors),
        np.array(list(vectors.values())),
        np.array(is_tested + [True] * (len(vectors) - len(names))),
        {":".join(term): _build_term_weights(schema, features, term) for term in terms},
    )


def _list_pairwise_contrasts(
    schema: Schema, terms: Sequence[Term], vectors: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Coefficients compare levels with the baseline. These compare the other pairs of levels."""
    contrasts = {}
    for term in terms:
        features = [feature for feature in schema.covariates if get_term(feature) == term]
        if len(features) < MAX_PAIRWISE_LEVELS:
            for first, second in itertools.combinations(features, 2):
                if sum(x != y for x, y in zip(first.parts, second.parts, strict=True)) == 1:
                    difference = vectors[second.name] - vectors[first.name]
                    contrasts[f"{second.name} - {first.name}"] = difference
    return contrasts


def _list_baselines(schema: Schema) -> list[str]:
    """Return the names that the baseline levels would have, whose coefficients are 0."""
    names = []
    for feature in schema.covariates:
        choices = [
            {(name, level), (name, level and schema.levels[name][0])}
            for name, level in feature.parts
        ]
        names += [Feature(parts).name for parts in itertools.product(*choices)]
    return sorted(names)


def _parse_contrast(name: str, contrast: Any, known: Mapping[str, np.ndarray]) -> np.ndarray:
    if isinstance(contrast, str):
        pairs = _parse_expression(contrast, list(known))
    elif isinstance(contrast, Mapping):
        pairs = list(contrast.items())
    else:
        raise InputError(
            f"The contrast {name!r} must be text such as 'group[C] - group[B]', or a mapping of "
            f"coefficients to weights, not {contrast!r}."
        )
    weights = 0 * known[INTERCEPT]
    for coefficient, weight in pairs:
        check_choice("coefficient", coefficient, known)
        if not isinstance(weight, numbers.Real) or not math.isfinite(weight):
            raise InputError(f"In the contrast {name!r}, the weight {weight!r} must be a number.")
        weights += float(weight) * known[coefficient]
    if not weights.any():
        raise InputError(f"The contrast {name!r} is 0 for any data. Check its weights.")
    return weights


def _parse_expression(text: str, names: list[str]) -> list[tuple[str, float]]:
    """Split a weighted sum of names, which may contain signs themselves. Nothing is evaluated."""
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern, pairs, position = re.compile(_COEFFICIENT.format(longest_first)), [], 0
    while position < len(text):
        if not (match := pattern.match(text, position)):
            raise InputError(
                f"Cannot read the contrast {text!r} from {text[position:].strip()!r} on. Write a "
                "sum such as '0.5 * group[B] + 0.5 * group[C] - group[A]' of the coefficients "
                f"{format_name_list(names, 20)}."
            )
        sign, numerator, denominator, name = match.groups()
        pairs.append((name, float(sign + (numerator or "1")) / float(denominator or 1)))
        position = match.end()
    return pairs


def _build_term_weights(schema: Schema, features: list[Feature], term: Term) -> np.ndarray:
    """Return the type III hypothesis: the term's effects, averaged over other factors' levels."""

    def get_weight(tested: Feature, feature: Feature) -> float:
        other_columns = Counter(get_term(feature)) - Counter(term)
        if len(feature.parts) - other_columns.total() < len(term):
            return 0
        if not other_columns or not other_columns.keys() <= schema.levels.keys():
            return feature == tested
        levels = dict(feature.parts)
        differences = [
            (levels[name] == level) - (levels[name] == schema.levels[name][0])
            for name, level in tested.parts
            if level is not None
        ]
        return math.prod(differences) / math.prod(len(schema.levels[x]) for x in other_columns)

    own_features = [feature for feature in features if get_term(feature) == term]
    return np.array([[get_weight(x, y) for y in features] for x in own_features], float)
