from pathlib import Path

import pytest

import jaxsel

pytestmark = pytest.mark.validation

STUDY = Path(__file__).parents[2] / "experiments" / "network_coverage.toml"


def test_intervals_cover_with_the_fewest_rows(tmp_path):
    """The study's other two shapes take most of an hour."""
    where = {"shape": [40, 60], "method": ["default", "standardized"]}
    summary = jaxsel.sweep(STUDY, out=tmp_path, where=where).summary()
    assert len(summary) == 8
    assert summary[["signal_coverage", "null_coverage"]].stack().between(0.93, 0.97).all()
