import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.screening import padding
from jaxsel.screening.fit import run_screen
from jaxsel.screening.options import ScreenOptions

ROLES = {"response": "y", "subject": "id", "time": "t", "markers": ["a", "b", "c"]}
MODELS = {
    "robust": {},
    "lmm": {"method": "lmm"},
    "gee": {"method": "gee"},
    "process": {"process": "brownian"},
    "groups": {"random_groups": ["site"]},
    "binomial": {"family": "binomial"},
    "poisson": {"family": "poisson", "random_groups": ["site"]},
}


def simulate_dropout(options, dropped_count=0):
    """Return 144 rows less `dropped_count`. Marker `c` has missing cells."""
    rng = np.random.default_rng(0)
    ids, times = np.nonzero(np.arange(6) < np.resize([6, 5, 6, 2, 5], 30)[:, None])
    table = pd.DataFrame(rng.normal(size=(ids.size, 3)), columns=ROLES["markers"])
    table = table.assign(id=ids, t=times + 1.0, site=ids % 4)
    predictor = 0.6 * table["a"] + rng.normal(0, 0.7, 30)[ids]
    table["y"] = {
        None: rng.normal(predictor),
        "binomial": 1 * (rng.logistic(predictor) > 0),
        "poisson": rng.poisson(np.exp(predictor)),
    }[options.get("family")]
    table.loc[::7, "c"] = np.nan
    return table.drop(np.flatnonzero(times == 5)[:dropped_count])


@pytest.mark.parametrize("model", ["robust", "lmm", "groups", "binomial"])
def test_cohorts_that_differ_by_a_few_rows_have_the_same_shapes(model):
    def get_first_batch_key(dropped_count):
        options = ScreenOptions(trend="linear", **MODELS[model])
        request = next(run_screen(simulate_dropout(MODELS[model], dropped_count), options, **ROLES))
        return request.algorithm.get_batch_key(request.items[0])

    assert len({get_first_batch_key(count) for count in (0, 1, 5)}) == 1


@pytest.mark.validation
@pytest.mark.parametrize("model", MODELS)
def test_padding_changes_no_result(model, monkeypatch):
    table = simulate_dropout(MODELS[model])
    padded = jaxsel.screen(table, **ROLES, **MODELS[model]).summary()
    monkeypatch.setattr(padding, "round_up_to_size_class", lambda size, _: size)
    expected = jaxsel.screen(table, **ROLES, **MODELS[model]).summary()
    assert (expected["status"] == "ok").all()
    pd.testing.assert_frame_equal(padded, expected, rtol=1e-6)
