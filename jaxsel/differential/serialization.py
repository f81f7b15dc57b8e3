"""The saved form of a differential analysis."""

import math
from typing import TYPE_CHECKING, Any

from jaxsel.differential.analysis import Analysis
from jaxsel.differential.design import DifferentialDesign, RandomTerm
from jaxsel.differential.tabulation import Table
from jaxsel.results.saved_keys import deserialize_design
from jaxsel.results.storage import arrays_from_group, arrays_to_group

if TYPE_CHECKING:
    import numpy as np
    import xarray as xr


def serialize_fit(
    design: DifferentialDesign, analysis: Analysis, samples: dict[str, "np.ndarray"]
) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
    """Return the groups and the metadata. No array's key holds a name of the user's."""
    arrays = {"rows": design.rows}
    arrays |= {f"variable{index}": x for index, x in enumerate(design.variables.values())}
    for index, term in enumerate(design.random_terms):
        arrays |= {f"codes{index}": term.codes, f"slopes{index}": term.slopes}
    tables = {"coefficients": analysis.coefficients, "terms": analysis.terms}
    groups = {name: table.columns for name, table in tables.items()}
    groups |= {"markers": analysis.markers, "design": arrays, "samples": samples}
    metadata = {
        "terms": design.terms,
        "variables": list(design.variables),
        "random_terms": [[term.name, term.slope_names] for term in design.random_terms],
        # JSON has no infinity.
        "prior_df": {
            name: [x if math.isfinite(x) else None for x in table.prior_df]
            for name, table in tables.items()
        },
    }
    return {name: arrays_to_group(x) for name, x in groups.items()}, metadata


def deserialize_fit(tree: "xr.DataTree", metadata: dict[str, Any]) -> dict[str, Any]:
    """Invert ``serialize_fit``, and return the fields of a ``DifferentialFit`` by name."""
    groups = {name: arrays_from_group(node.dataset) for name, node in tree.children.items()}
    arrays = groups["design"]
    design = DifferentialDesign(
        *deserialize_design(metadata),
        arrays["rows"],
        list(map(tuple, metadata["terms"])),
        {name: arrays[f"variable{index}"] for index, name in enumerate(metadata["variables"])},
        [
            RandomTerm(name, arrays[f"codes{index}"], arrays[f"slopes{index}"], tuple(slope_names))
            for index, (name, slope_names) in enumerate(metadata["random_terms"])
        ],
    )
    coefficients, terms = (
        Table(groups[name], [math.inf if x is None else x for x in metadata["prior_df"][name]])
        for name in ("coefficients", "terms")
    )
    analysis = Analysis(coefficients, terms, groups["markers"])
    return {"design": design, "analysis": analysis, "samples": groups["samples"]}
