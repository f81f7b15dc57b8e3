"""The screen's ``time_interactions`` and ``log2``."""

import numpy as np
import pandas as pd
import pytest

import jaxsel
from tests.support.repeated import ROLES, gappy_visits

MARKERS = [f"m{index}" for index in range(6)]


def test_options_equal_explicit_logarithms_and_products(tmp_path):
    table = gappy_visits().eval("y = y + month * m3 / m3.std() / 10")
    table.loc[0, "y"] = np.nan
    raw = table.assign(**{name: 2 ** table[name] for name in MARKERS})
    # The row is not used, so its marker needs no logarithm.
    raw.loc[0, "m1"] = 0
    jaxsel.screen(raw, **ROLES, markers=MARKERS, log2=True, time_interactions=True).save(
        tmp_path / "fit.nc"
    )
    result = jaxsel.load(tmp_path / "fit.nc")
    expected = jaxsel.screen(table, **ROLES, markers=MARKERS + [f"{x}:month" for x in MARKERS])
    assert "m3:month" in result.selected and "logarithms to base 2" in result.describe_method()
    pd.testing.assert_frame_equal(result.summary(), expected.summary())
    pd.testing.assert_frame_equal(result.predict(raw[1:]), expected.predict(table[1:]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log2": True}, "'m0' is .* which has no logarithm"),
        ({"time_interactions": True, "time": None}, "needs the column of times"),
        ({"time_interactions": True, "markers": "m0:month"}, "'m0:month' contains time"),
        ({"time_interactions": True, "covariates": "m0:month"}, "would add 'm0:month'"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.screen(gappy_visits(), **ROLES | {"markers": "m0"} | options)
