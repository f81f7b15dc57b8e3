"""Run a sweep of each method, with every CPU device emulating an accelerator."""

import sys
from pathlib import Path

import jaxsel
from jaxsel.runtime import backend

STUDIES = {
    "cohort": (
        {"n_subjects": 12, "min_visits": 3, "max_visits": 4, "n_markers": 3, "effects": [40, 30]},
        {"lmm": jaxsel.LMM(prior="ridge", process="none", trend="linear", chains=2, draws=100)},
    ),
    "pairs": (
        {"n_subjects": 60, "n_pairs": 4, "effects": [[1, 0.8, 0]]},
        {
            "paired": jaxsel.Paired(max_size=3, chains=1, draws=50),
            "sparse_group_lasso": jaxsel.SparseGroupLasso(strength=0.1, folds=3),
        },
    ),
    "repeated": (
        {"n_subjects": 40, "n_markers": 16, "n_effects": 1, "effects": [2.0]},
        {
            "screen": jaxsel.Screen(method="gee"),
            "pgee": jaxsel.PGEE(strength=0.5),
            "pgs": jaxsel.PGS(
                sizes=[2], strengths=[0.3], folds=3, repeats=1, screen_method="ols", nested=False
            ),
        },
    ),
    "expression": (
        {"n_subjects": 20, "n_markers": 20, "n_effects": 2, "effect": 8.0},
        # Replicates that choose different random slopes would be different batches.
        {"differential": jaxsel.Differential(auto_slopes=False)},
    ),
    "graph": (
        {"shape": (200, 6)},
        {"graph": jaxsel.SparseGraph(method="mb", strengths=[0.3, 0.2, 0.1])},
    ),
    "network": (
        {"shape": (100, 6)},
        {"network_gls": jaxsel.NetworkGLS(folds=2), "pooled_ols": jaxsel.PooledOLS()},
    ),
}

if __name__ == "__main__":
    backend.is_accelerator_device, backend.MIN_ACCELERATOR_WORKLOAD = lambda device: True, 0
    for generator, (parameters, methods) in STUDIES.items():
        study = jaxsel.Study(
            generator=generator,
            parameters=parameters,
            methods=methods,
            metrics=["true_positive_rate"],
            replicates=8,
        )
        jaxsel.sweep(study, out=Path(sys.argv[1]) / generator, batch_size=2)
