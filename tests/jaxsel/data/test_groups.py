"""The roles and the encoding of grouping factors."""

import numpy as np
import pandas as pd
import pytest

from jaxsel.data.design import build_design
from jaxsel.data.groups import encode_groups
from jaxsel.data.roles import assign_roles
from jaxsel.errors import InputError

TABLE = pd.DataFrame(
    np.random.default_rng(0).normal(size=(8, 3)), columns=["y", "dose", "m"]
).assign(
    id=np.repeat(range(4), 2),
    site=[1, 1, 1, 1, 2, 2, 2, np.nan],
    plate=["a", "b", "a", " ", "a", "b", "a", "b"],
)


def build(**options):
    roles = {"response": "y", "subject": "id", "time": None, "markers": None, "covariates": ()}
    return build_design(TABLE, assign_roles(TABLE, **roles | options))


def test_groups_and_slopes_are_not_markers_and_rows_without_a_label_are_dropped():
    design = build(random_groups=["site", "site:plate"], random_slopes="dose")
    assert design.schema.terms == ["Intercept", "dose", "m"]
    assert design.omissions.missing_by_column == {"site": 1, "plate": 1}
    assert not design.omissions.unused_columns
    codes, levels = encode_groups(TABLE, design.schema.random_groups[1], np.sort(design.rows))
    assert levels == [["1", "a"], ["1", "b"], ["2", "a"], ["2", "b"]]
    assert codes.tolist() == [0, 1, 0, 2, 3, 2]


def test_markers_may_be_an_empty_list_only_where_allowed():
    assert build(markers=[], allow_no_markers=True).markers.shape == (8, 0)
    with pytest.raises(InputError, match="no markers"):
        build(markers=[])
    with pytest.raises(InputError, match="'id' is the subject"):
        build(random_groups="id")


@pytest.mark.parametrize(
    ("labels", "message"),
    [("aaaa", "a single level"), ("abcd", "every row"), (["Leeds", "leeds"] * 2, "Spell them")],
)
def test_invalid_groups_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        encode_groups(pd.DataFrame({"site": list(labels)}), ["site"], np.arange(4))
