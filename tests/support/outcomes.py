"""Cohorts with a binary or count response, and their model written out with SciPy."""

import numpy as np
import pandas as pd
from scipy import special, stats

ROLES = {"response": "y", "subject": "id", "time": "t"}
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(60)
NODE_WEIGHTS /= NODE_WEIGHTS.sum()


def draw_responses(rng, family, predictor, dispersion=None):
    if family == "binomial":
        return rng.binomial(1, special.expit(predictor))
    mean = np.exp(predictor)
    return rng.poisson(
        mean if family == "poisson" else rng.gamma(1 / dispersion, dispersion * mean)
    )


def compute_log_pmf(family, response, predictor, dispersion=None):
    if family == "binomial":
        return special.log_expit((2 * response - 1) * predictor)
    if family == "poisson":
        return stats.poisson.logpmf(response, np.exp(predictor))
    return stats.nbinom.logpmf(response, 1 / dispersion, 1 / (1 + dispersion * np.exp(predictor)))


def simulate_visits(family, subject_count=40, visit_count=4, seed=0, omega2=1.0, slope_sd=0.0):
    """Return markers m0 and m1 by visit and m2 by subject. m0's effect is 1, and m2's is 0.5."""
    rng = np.random.default_rng(seed)
    ids, times = np.divmod(np.arange(subject_count * visit_count), visit_count)
    markers = rng.normal(size=(ids.size, 3))
    markers[:, 1] += markers[:, 0]
    markers[:, 2] = rng.normal(size=subject_count)[ids]
    days = rng.uniform(0.5, 3, ids.size)
    effects = rng.normal(size=(subject_count, 2))[ids] * [omega2**0.5, slope_sd]
    predictor = markers @ [1, 0, 0.5] - 0.5 + effects[:, 0] + effects[:, 1] * (times - times.mean())
    predictor += np.log(days) * (family != "binomial")
    table = pd.DataFrame(markers).add_prefix("m").assign(id=ids, t=times, days=days)
    return table.assign(y=draw_responses(rng, family, predictor, 0.5))
