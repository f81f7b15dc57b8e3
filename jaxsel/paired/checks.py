"""What keeps a paired fit from counting as converged, although R-hat cannot show it."""

import numpy as np

from jaxsel.paired.pairs import Pairs
from jaxsel.results.identification import (
    describe_aliased_markers,
    describe_separation,
    draw_residual_probes,
)

# More posterior mass than this on the largest model allowed means that the limit affects results.
MAX_MASS_AT_LIMIT = 0.01
# A fit is not converged if the data favour that size over the others by more than this.
MAX_BAYES_FACTOR_AT_LIMIT = 10


def is_size_limited(pairs: Pairs, max_size: int, mass_at_max_size: float) -> bool:
    """Tell whether ``max_size`` excludes models that the posterior would visit."""
    return mass_at_max_size > MAX_MASS_AT_LIMIT and max_size < len(pairs.names)


def describe_estimation_problems(
    covariate_names: list[str], pairs: Pairs, max_size: int, mass_at_max_size: float
) -> list[str]:
    """Describe what the prior determines instead of the data."""
    (cases, covariates, markers), mass = pairs.sample, mass_at_max_size
    products = markers @ draw_residual_probes(covariates.T)
    centred_norms = markers.std(axis=-1) * cases.size**0.5
    problems = [
        describe_separation(covariate_names, covariates.T, cases),
        describe_aliased_markers(
            pairs.marker_names,
            np.column_stack([pairs.flatten_by_marker(x) for x in np.moveaxis(products, -1, 0)]),
            pairs.flatten_by_marker(centred_norms),
        ),
    ]
    # The prior odds of the largest size against all others are 1 to max_size.
    is_favoured = mass * max_size > MAX_BAYES_FACTOR_AT_LIMIT * (1 - mass)
    if is_favoured and is_size_limited(pairs, max_size, mass):
        problems.append(
            f"The model size is at its bound max_size={max_size} with probability {mass:.2f}, "
            "so real effects may be excluded. Raise max_size."
        )
    return [problem for problem in problems if problem]
