"""``fit_lmm(top=, rank_by=)``."""

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.lmm.options import MarkerOptions, ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table


def preprocess(table, **options):
    model = ModelOptions.resolve(process="none", trend="linear")
    roles = {"response": "y", "subject": "id", "time": "t"}
    return preprocess_table(table, model, MarkerOptions(top=3, **options), **roles)


def test_top_markers_differ_most_among_the_screened_subjects():
    rng, severity = np.random.default_rng(0), np.arange(40) % 2
    logs = rng.normal(size=(40, 120)) + 4 * np.outer(severity, np.isin(range(120), [5, 50, 70]))
    subjects = pd.DataFrame(2**logs).add_prefix("m").assign(severity=severity, id=range(100, 140))
    table = pd.concat([subjects.assign(t=t, y=rng.normal(size=40)) for t in range(3)])
    result = preprocess(table, rank_by="severity", log2=True)
    assert result.schema.marker_names == ["m5", "m50", "m70"]
    screened = subjects[subjects["id"].astype(str).isin(result.settings["screened_subjects"])]
    expected = jaxsel.fit_differential(screened, "m*", terms="severity", log2=True).tests()
    assert len(screened) == 20
    np.testing.assert_allclose(result.screening["p_value"], expected["p_value"])
    with pytest.raises(jaxsel.InputError, match="no column 'stage'"):
        preprocess(table, rank_by="stage")
