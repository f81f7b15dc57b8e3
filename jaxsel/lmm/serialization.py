"""A longitudinal fit's visits as groups of its saved file."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxsel.data.design import Schema
from jaxsel.data.spline import SplineBasis
from jaxsel.lmm.markers import MarkerTable
from jaxsel.lmm.visits import Grouping, LongitudinalData
from jaxsel.results.saved_keys import deserialize_fields, serialize_fields
from jaxsel.results.storage import arrays_from_group, arrays_to_group

if TYPE_CHECKING:
    import xarray as xr

# From each field of a MarkerTable to its key in a saved fit.
MARKER_KEYS = {
    "order": "marker_order",
    "levels": "marker_levels",
    "slopes": "marker_slopes",
    "varying": "marker_varying",
    "slope_basis": "marker_slope_basis",
}
SPLINE_KEYS = {"knots": "knots", "values": "knot_values", "variances": "variances"}
_IMPUTED_KEYS = {"levels": "levels", "slopes": "slopes", "varying": "varying"}
_DIMENSIONS_BY_KEY = {
    "marker_order": ("marker",),
    "marker_levels": ("subject", "subject_marker"),
    "marker_slopes": ("subject", "linear_marker"),
    "marker_varying": ("visit", "varying_marker"),
    "marker_slope_basis": ("visit",),
}


def serialize_visits(visits: LongitudinalData) -> dict[str, "xr.Dataset"]:
    """Return the data under the names that ArviZ gives such groups."""
    import xarray as xr

    predictors = {
        "visit_subject": ("visit", visits.subjects),
        "process_start": ("subject", visits.starts),
        "covariates": (("visit", "covariate"), visits.covariates),
    }
    predictors |= {
        key: (_DIMENSIONS_BY_KEY[key], values)
        for key, values in serialize_fields(visits.markers, MARKER_KEYS).items()
    }
    if visits.offset is not None:
        predictors["offset"] = "visit", visits.offset
    if visits.sets is not None:
        predictors["matched_set"] = "subject", visits.sets
    groups = {
        "observed_data": xr.Dataset({"response": ("visit", visits.response)}),
        "constant_data": xr.Dataset(predictors, {"subject": visits.subject_labels}),
    }
    if visits.slope_indices:
        groups["constant_data"]["slope_covariate"] = "slope", np.array(visits.slope_indices)
    if visits.set_group is not None:
        groups["constant_data"].attrs["set_group"] = visits.set_group
    if visits.trend is not None:
        groups["trend"] = arrays_to_group(serialize_fields(visits.trend, SPLINE_KEYS))
    if visits.groups:
        names, codes, level_counts = zip(*visits.groups, strict=True)
        groups["random_groups"] = xr.Dataset(
            {
                "level": (("group", "visit"), np.array(codes)),
                "level_count": ("group", np.array(level_counts)),
            },
            {"group": list(names)},
        )
    if visits.additional_imputations:
        imputations = [
            serialize_fields(markers, _IMPUTED_KEYS) for markers in visits.additional_imputations
        ]
        stacked = {key: np.stack([arrays[key] for arrays in imputations]) for key in imputations[0]}
        groups["further_imputations"] = arrays_to_group(stacked)
    return groups


def deserialize_visits(groups: Mapping[str, "xr.Dataset"], schema: Schema) -> LongitudinalData:
    """Invert ``serialize_visits``."""
    data, additional_imputations = groups["constant_data"], []
    first = MarkerTable(**deserialize_fields(arrays_from_group(data), MARKER_KEYS))
    if "further_imputations" in groups:
        stacked = deserialize_fields(
            arrays_from_group(groups["further_imputations"]), _IMPUTED_KEYS
        )
        for arrays in zip(*stacked.values(), strict=True):
            additional_imputations.append(
                dataclasses.replace(first, **dict(zip(stacked, arrays, strict=True)))
            )
    trend, groupings = None, []
    if "trend" in groups:
        trend = SplineBasis(**deserialize_fields(arrays_from_group(groups["trend"]), SPLINE_KEYS))
    if (saved := groups.get("random_groups")) is not None:
        names, level_counts = saved["group"].values.tolist(), saved["level_count"].values.tolist()
        groupings = list(map(Grouping, names, saved["level"].values, level_counts))
    slope_indices = data["slope_covariate"].values.tolist() if "slope_covariate" in data else []
    return LongitudinalData(
        data["visit_subject"].values,
        data["subject"].values.tolist(),
        data["process_start"].values,
        groups["observed_data"]["response"].values,
        data["covariates"].values,
        first,
        schema.marker_names,
        data["matched_set"].values if "matched_set" in data else None,
        tuple(additional_imputations),
        has_time=schema.time is not None,
        slope_indices=tuple(slope_indices),
        trend=trend,
        groups=tuple(groupings),
        set_group=data.attrs.get("set_group"),
        offset=data["offset"].values if "offset" in data else None,
    )
