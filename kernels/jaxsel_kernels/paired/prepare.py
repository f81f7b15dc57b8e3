"""Centring and scaling a case-control data set on its training rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.paired.model import CaseControl, Problem
from jaxsel_kernels.scaling import standardize_rows


class PairedSample(NamedTuple):
    """A data set in the user's units, on the host or a device. An absent secondary is zeros."""

    cases: Bool[Any, " rows"]
    covariates: Float[Any, "covariates rows"]
    markers: Float[Any, "clusters width rows"]


def prepare(sample: PairedSample, training: Bool[Array, " rows"], standardize: bool) -> Problem:
    """Scale on the training rows. All rows are transformed."""
    covariates, means, units = standardize_rows(sample.covariates, training)
    markers, marker_means, marker_units = standardize_rows(sample.markers, training, standardize)
    signs = (jnp.where(sample.cases, 1, -1) * training).astype(markers.dtype)
    data = CaseControl(signs, jnp.pad(covariates, ((1, 0), (0, 0)), constant_values=1), markers)
    return Problem(
        data=data,
        fixed_means=jnp.pad(means, (1, 0)),
        fixed_units=jnp.pad(units, (1, 0), constant_values=1),
        marker_means=marker_means,
        marker_units=marker_units,
    )
