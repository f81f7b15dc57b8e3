"""The spike-and-slab prior against exact enumeration, and priors' redrawn variances."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import betaln, logsumexp

import jaxsel
from jaxsel.lmm.options import MarkerOptions, ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from jaxsel_kernels.lmm import pair_moves
from jaxsel_kernels.priors import PRIORS
from jaxsel_kernels.priors.spikes import SPIKE

ROLES = {"response": "y", "subject": "id", "time": "t", "process": "none", "trend": "linear"}


def test_spike_and_slab_matches_enumeration(monkeypatch):
    # With fewer drawn than there are markers, the weighting of the draw is tested too.
    monkeypatch.setattr(pair_moves, "N_DRAWN", 4)
    monkeypatch.setattr(pair_moves, "PROMINENT_SHARE", 1)
    monkeypatch.setattr(pair_moves, "N_CANDIDATES", 2)
    rng, n, p = np.random.default_rng(0), 40, 9
    markers = rng.normal(size=(n, p)) * np.geomspace(0.1, 10, p)
    markers[:, 1] += 0.15 * markers[:, 0] / 0.1
    z_scores = (markers - markers.mean(axis=0)) / markers.std(axis=0, ddof=1)
    table = pd.DataFrame(markers).add_prefix("m").assign(id=np.arange(n) // 2, t=rng.random(n))
    table["y"] = z_scores @ [0.5, 0, 0, 0.4, 0, 0, 0.3, 0, 0] + rng.normal(size=n)
    options = {"prior": "spike_and_slab", "expected_signals": 3, "random_intercept": False}
    fit = jaxsel.fit_lmm(table, **ROLES, **options, draws=8000)

    contrasts = np.linalg.svd(np.column_stack([np.ones(n), table["t"]])).U[:, 2:]
    x, y = contrasts.T @ z_scores, contrasts.T @ table["y"]
    slabs = stats.invgamma(1, scale=0.25).ppf((np.arange(200) + 0.5) / 200)[:, None]
    models, log_weights = np.array(list(itertools.product([False, True], repeat=p))), []
    for model in models:
        values, vectors = np.linalg.eigh(x[:, model] @ x[:, model].T)
        variances = 1 + slabs * values
        squares = np.sum((y @ vectors) ** 2 / variances, axis=1)
        log_marginal_likelihood = logsumexp(
            -(np.log(variances).sum(axis=1) + (n - 2) * np.log(squares)) / 2
        )
        log_weights.append(log_marginal_likelihood + betaln(1 + model.sum(), 2 + p - model.sum()))
    exact = np.exp(log_weights - logsumexp(log_weights)) @ models
    errors = np.sqrt(exact * (1 - exact) / fit.posterior.diagnostics.ess.min())
    assert np.abs((fit.inclusion() - exact) / errors).max() < 4.5
    pd.testing.assert_series_equal(fit.summary()["inclusion"].dropna(), fit.inclusion())


class FixedNormal(jaxsel.AbstractShrinkagePrior):
    """Each coefficient has the variance ``exp(log_variance)``, in units of the noise variance."""

    name = "fixed_normal"
    reported = ()
    log_variance: float = -4.0

    def update(self, key, scales, coef):
        return scales._replace(log_global=0 * scales.log_global + self.log_variance)

    def report(self, scales):
        return ()


def test_a_registered_prior_is_used_by_name_and_matches_its_closed_form(monkeypatch):
    monkeypatch.setitem(PRIORS, FixedNormal.name, FixedNormal)
    rng = np.random.default_rng(0)
    markers, times = stats.zscore(rng.normal(size=(40, 3)), ddof=1), rng.random(40)
    table = pd.DataFrame(markers).add_prefix("m").assign(id=np.arange(40) // 2, t=times)
    table["y"] = markers @ [2, -1, 0] + rng.normal(size=40)
    fit = jaxsel.fit_lmm(table, **ROLES, prior="fixed_normal", random_intercept=False)

    design = np.column_stack([np.ones(40), times, markers])
    precision = design.T @ design + np.diag(np.exp(4) * (np.arange(5) > 1))
    expected = np.linalg.solve(precision, design.T @ table["y"])
    summary = fit.summary().iloc[1:]
    monte_carlo_errors = summary["std_error"] / summary["ess"] ** 0.5
    assert (abs(summary["estimate"] - expected[1:]) < 4.5 * monte_carlo_errors).all()
    assert fit.converged and fit.options.prior == FixedNormal()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["horseshoe", "normal_gamma", "spike_and_slab", "adaptive_lasso"])
def test_restored_variances_follow_the_prior(name):
    """Coefficients from the prior, with variances redrawn given them, are from the prior again."""
    rng, size = np.random.default_rng(1), 20_000
    prior, reported, variances = {
        "horseshoe": (jaxsel.Horseshoe(), [0.01], (0.01 * rng.standard_cauchy(size)) ** 2),
        "normal_gamma": (jaxsel.NormalGamma(shape=0.05), [2.0], rng.gamma(0.05, 4, size)),
        "spike_and_slab": (jaxsel.SpikeAndSlab(), [0.3, 0.5], 0.25 * (rng.random(size) < 0.3)),
        "adaptive_lasso": (jaxsel.AdaptiveLasso(), [1.0], 2 * rng.f(2, 2, size)),
    }[name]
    variances = np.maximum(variances, SPIKE * (name != "horseshoe"))
    coef = np.sqrt(variances) * rng.normal(size=size)
    restored = jax.jit(prior.sample_local_variances, static_argnums=3)(
        jax.random.key(0), np.array(reported), coef, 10
    )
    assert stats.ks_2samp(restored, variances).pvalue > 1e-3
    assert stats.kstest(coef / np.sqrt(restored), "norm").pvalue > 1e-3


@pytest.mark.usefixtures("x64")
def test_overlapping_groups_have_the_stated_density():
    """Alternating the prior's update with draws from it must leave Σ √m |b_g| λ ~ Gamma(p)."""
    prior = jaxsel.GroupLasso((("a", "b", "c"), ("c", "d"))).for_markers(list("edcba"))

    def step(scales, key):
        keys = jax.random.split(key)
        coef = scales.variance**0.5 * jax.random.normal(keys[0], (5,))
        return prior.update(keys[1], scales, coef), (coef, prior.report(scales)[0])

    keys = jax.random.split(jax.random.key(0), 60_000)
    coef, rate = jax.device_get(jax.lax.scan(step, prior.init(5, 1, float), keys)[1])
    norms = sum(
        np.linalg.norm(coef[:, g], axis=1) * len(g) ** 0.5 for g in ([0], [1, 2], [2, 3, 4])
    )
    assert stats.kstest((norms * rate)[::30], stats.gamma(5).cdf).pvalue > 1e-3
    assert stats.kstest(rate[::30] ** 2, "expon").pvalue > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "group_lasso"}, "needs `groups`"),
        ({"prior": "group_lasso", "groups": {"a": ["TP53"]}}, "No member of the groups"),
        ({"groups": {"a": ["twin"]}}, "horseshoe prior has no setting 'groups'"),
        ({"prior": "normal_gamma", "shape": 0}, "shape must be a number above 0"),
    ],
)
def test_invalid_settings_raise_input_error(cohort, options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.fit_lmm(cohort, **ROLES, **options)


def test_a_fit_rebuilds_the_same_groups():
    table = jaxsel.simulate_repeated(n_subjects=5, n_markers=12)
    options = ModelOptions.resolve(prior="group_lasso", groups={"a": ["marker1", "marker10"]})
    roles = {"response": "y", "subject": "id", "time": "visit"}
    preprocessed = preprocess_table(table, options, MarkerOptions(time_interactions=True), **roles)
    schema, fitted = preprocessed.schema, preprocessed.options.for_schema(preprocessed.schema)
    rebuilt = ModelOptions.from_settings(fitted.describe()).for_schema(schema)
    assert len(fitted.prior.groups) == 2 and rebuilt.prior.groups == fitted.prior.groups
