"""The default path of strengths continues until it contains the criterion's optimum."""

import numpy as np
import pandas as pd
import pytest

import jaxsel


@pytest.fixture(scope="module")
def factor_table():
    """One common factor makes the partial correlations far smaller than the correlations."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(0.3 * rng.normal(size=(60, 12)) + rng.normal(size=(60, 1))).add_prefix("y")


@pytest.mark.parametrize("criterion", ["bic", "cv"])
def test_the_chosen_strength_is_the_optimum_of_a_far_longer_path(factor_table, criterion):
    fit = jaxsel.fit_graph(factor_table, criterion=criterion)
    first, second = fit.strengths[:2]
    strengths = first * (second / first) ** np.arange(25)
    expected = jaxsel.fit_graph(factor_table, criterion=criterion, strengths=strengths)
    assert 10 <= fit.settings["chosen"] < len(fit.strengths) - 1
    assert fit.converged and fit.strength == pytest.approx(expected.strength)
    np.testing.assert_allclose(fit.precision_at(), expected.precision_at(), atol=1e-3)


def test_given_strengths_are_not_extended(factor_table):
    fit = jaxsel.fit_graph(factor_table, strengths=[0.5, 0.3])
    assert list(fit.strengths) == [0.5, 0.3] and "smallest strength tried" in fit.notes()[0]


def test_a_complete_graph_ends_the_path(factor_table):
    fit = jaxsel.fit_graph(factor_table, markers=["y0", "y1"])
    assert len(fit.strengths) == 10 and len(fit.edges()) == 1 and fit.converged


def test_a_choice_at_the_end_of_the_longest_path_is_not_converged(factor_table, monkeypatch):
    monkeypatch.setattr("jaxsel.network.graph.MAX_EXTENSIONS", 0)
    with pytest.warns(jaxsel.ConvergenceWarning, match="still improves"):
        assert not jaxsel.fit_graph(factor_table).converged
