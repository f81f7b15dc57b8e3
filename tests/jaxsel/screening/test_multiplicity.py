import numpy as np
import pytest
from scipy import stats

from jaxsel.screening.multiplicity import adjust_p_values


@pytest.mark.parametrize(("null_count", "signal_count"), [(80, 40), (2, 98), (50, 0), (1, 0)])
def test_adjustments_follow_their_definitions(null_count, signal_count):
    p_values = np.append(
        np.random.default_rng(0).random(null_count), np.geomspace(1e-6, 0.01, signal_count)
    )
    columns = adjust_p_values(np.append(p_values, np.nan))
    assert all(np.isnan(column[-1]) for column in columns.values())
    np.testing.assert_allclose(columns["p_bh"][:-1], stats.false_discovery_control(p_values))

    def estimate_fdr(threshold):
        null_estimate = (1 + (p_values > 0.5).sum()) / 0.5
        return null_estimate * threshold / (p_values <= threshold).sum() if threshold <= 0.5 else 1

    expected = [min(estimate_fdr(t) for t in [*p_values, 1] if t >= p) for p in p_values]
    np.testing.assert_allclose(columns["q_value"][:-1], expected)
