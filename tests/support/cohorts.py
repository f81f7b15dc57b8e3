"""Small data sets, the sampler configurations, and the model written out densely."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxsel.lmm.sampler_selection import SamplerConfig
from jaxsel.lmm.sampling import LMMAlgorithm, LMMSamplingInput, restore_term_order
from jaxsel.runtime.executor import Executor, Request
from jaxsel.runtime.keys import derive_chain_keys
from jaxsel_kernels.lmm.coefficient_samplers.cholesky import CholeskySampler
from jaxsel_kernels.lmm.coefficient_samplers.collapsed import CollapsedSampler
from jaxsel_kernels.lmm.coefficient_samplers.fixed_gram import FixedGramSampler

SHARED = Path(__file__).parents[3] / "shared"
ROLES = {"response": "y", "subject": "id", "time": "t", "covariates": ["sex"]}
PAPER_MODEL = {"process": "integrated_brownian", "trend": "linear"}
# The keywords of the shared `fit`. A call that repeats them shares its compilation.
FIT_OPTIONS = ROLES | PAPER_MODEL
SAMPLER_CONFIGS = {
    "frozen": SamplerConfig(FixedGramSampler()),
    "direct": SamplerConfig(CholeskySampler()),
    "direct-levels": SamplerConfig(CholeskySampler(), rank=1),
    "direct-slopes": SamplerConfig(CholeskySampler(), rank=2),
    "collapsed-levels": SamplerConfig(CollapsedSampler(), rank=1, time_constant_marker_count=2),
    "collapsed-slopes": SamplerConfig(CollapsedSampler(), rank=2),
    "collapsed-rows": SamplerConfig(CollapsedSampler(), row_space=True),
}


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"../shared/{name} is absent")
    return SHARED / name


def dense_kernel(process, s, t, process_range=None, xp=np):
    early, late = xp.minimum(s[:, None], t), xp.maximum(s[:, None], t)
    if process == "integrated_brownian":
        return early**2 / 2 * (late - early / 3)
    if process == "brownian":
        return early
    if process == "exponential":
        return xp.exp(-(late - early) / process_range)
    return 0 * early


def dense_covariance(process, ids, times, omega2, sigma2, tau2, process_range=None, xp=np):
    kernel = dense_kernel(process, times, times, process_range, xp)
    return (ids[:, None] == ids) * (omega2 + sigma2 * kernel) + tau2 * xp.eye(len(ids))


def mixed_cohort(counts=(1, 2, 3, 4, 4, 4, 3, 4, 4, 2, 4, 4, 7, 4), seed=0):
    """Markers of every kind, a subject with one visit, tied times and a visit at time 0."""
    rng = np.random.default_rng(seed)
    ids = np.repeat(np.arange(len(counts)), counts)
    times = rng.uniform(0, 3, ids.size).round(3)
    times[1], times[4] = 0, times[3]
    constant = rng.normal(size=(len(counts), 4))[ids]
    varying = rng.normal(size=(ids.size, 3))
    table = pd.DataFrame(
        {
            "id": [f"p{i:02}" for i in ids],
            "t": times,
            "sex": np.where(ids % 2, "male", "female"),
            "hsa-miR-21-5p": varying[:, 0],
            "level_a": constant[:, 0],
            "slope_a": constant[:, 2] * times + constant[:, 3],
            "twin": 0.9 * varying[:, 0] + 0.4 * varying[:, 1],
            "level_b": 5 + 3 * constant[:, 1],
            "noise": varying[:, 2],
        }
    )
    covariance = dense_covariance("brownian", ids, times, 0.6, 0.4, 0.3)
    errors = np.linalg.cholesky(covariance) @ rng.normal(size=ids.size)
    signal = 0.45 * varying[:, 0] + 2 * constant[:, 0] + 0.5 * (ids % 2) - 0.3 * times
    table.insert(2, "y", 10 + signal + errors)
    return table


def marker_names(table):
    return [name for name in table.columns if name not in ("id", "t", "y", "sex")]


def design_matrix(table):
    columns = [np.ones(len(table)), table["t"], table["sex"] == "male", table[marker_names(table)]]
    return np.column_stack(columns).astype(float)


def sample_with_config(visits, options, sampler_config, rule, backend, copies=1):
    """Return the draws of ``sampler_config``, in the order of the model's terms."""
    inputs = [LMMSamplingInput(visits, derive_chain_keys(0, rule.chains))] * copies
    request = Request(LMMAlgorithm(rule, options, [sampler_config]), inputs)
    return restore_term_order(Executor(backend).run_batch([request])[0][0], visits, "y").draws
