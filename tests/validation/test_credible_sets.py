"""Credible sets among blocks of correlated markers, against the truth and against susieR."""

from pathlib import Path

import numpy as np
import pytest

import jaxsel
from jaxsel.lmm.simulate_blocks import BlockSimulator

pytestmark = pytest.mark.validation

STUDY_FILE = Path(__file__).parents[2] / "experiments" / "lmm_credible_sets.toml"


# Each digit is the number of effects in susieR 0.12.35's sets for one data set, by rho, n_effects
# and replicate, from `score_susie` in scripts/bench_credible_sets.py.
@pytest.mark.parametrize(
    ("marker_level", "effect", "susie_counts"),
    [
        ("visit", 0.3, "000011110412000011113233000011114234"),
        ("subject", 0.6, "000102001143001143"),
    ],
)
def test_sets_keep_their_fdr_and_find_as_many_effects_as_susie(
    tmp_path, marker_level, effect, susie_counts
):
    where = {"marker_level": marker_level, "effect": effect, "method": "horseshoe"}
    result = jaxsel.sweep(STUDY_FILE, out=tmp_path, replicates=len(susie_counts) // 9, where=where)
    fits = result.replicates().sort_values(["rho", "n_effects", "replicate"])
    proportions = fits["set_false_discovery_proportion"]
    gains = fits["effects_in_sets"] - np.array(list(susie_counts), int)
    print(f"FDR {proportions.mean():.3f}; effects beyond susieR's {gains.sum()}")
    # With an FDR of 0.05, a proportion's variance is at most 0.05 × 0.95.
    assert proportions.mean() < 0.05 + 2 * (0.05 * 0.95 / len(fits)) ** 0.5
    assert gains.mean() >= -2 * gains.sem()


@pytest.mark.parametrize("prior", ["spike_and_slab", "normal_gamma"])
def test_sets_after_imputing_and_screening_with_time_interactions(prior, tmp_path):
    simulator = BlockSimulator(n_markers=20, rho=0.5, n_effects=0)
    table = simulator.dataset(np.array([0])).table
    table["marker2"] = table["marker1"]
    table["y"] += table["marker1"] + 0.7 * table["marker11"] * table["time"]
    table.loc[::17, "marker20"] = np.nan
    fit = jaxsel.fit_lmm(
        table,
        response="y",
        subject="id",
        time="time",
        process="none",
        trend="linear",
        prior=prior,
        imputations=2,
        top=12,
        time_interactions=True,
    )
    fit.save(tmp_path / "fit.nc")
    sets = jaxsel.load(tmp_path / "fit.nc").credible_sets()
    assert sorted(map(sorted, sets["markers"])) == [["marker1", "marker2"], ["marker11:time"]]
