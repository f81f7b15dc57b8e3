"""``fit_lmm`` for binary and count responses, against NUTS, its own prior, and glmmTMB."""

import io
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS
from scipy.stats import chisquare

import jaxsel
from jaxsel.data.spline import build_spline_basis
from jaxsel.lmm import comparison
from jaxsel.lmm.simulate_outcomes import OutcomeSimulator
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import Replicate
from tests.support.cohorts import dense_kernel, shared_file
from tests.support.nuts import DELTA, R, assert_same_distribution, sample_prior_variances
from tests.support.outcomes import ROLES, draw_responses, simulate_visits

pytestmark = [pytest.mark.validation, pytest.mark.filterwarnings("ignore::UserWarning")]

SUBJECTS, VISITS = 24, 4
MODELS = {
    "binomial": {"prior": "horseshoe", "process": "none", "trend": "spline", "random_slopes": "t"},
    "poisson": {"prior": "lasso", "process": "exponential", "trend": "linear", "matched": "set"},
    "negative_binomial": {"prior": "ridge", "process": "brownian", "trend": "linear"},
}


def sample_nuts(table, family, prior, process, trend, random_slopes=None, matched=None):
    """Return draws by name, from the model written with noncentred effects."""
    ids, times, columns = (
        table["id"].to_numpy(),
        table["t"].to_numpy(float),
        table[["t", "m0", "m1", "m2"]],
    )
    design = ((columns - columns.mean()) / columns.std()).to_numpy()
    offset = np.log(table["days"].to_numpy()) * (family != "binomial")

    def sample_normals(name, *shape):
        return numpyro.sample(name, dist.Normal(jnp.zeros(shape), 1))

    def sample_variance(name, unit=1.0):
        log_variance = numpyro.sample(f"log_{name}", dist.Logistic(0, 1))
        return numpyro.deterministic(name, jnp.exp(log_variance) / unit)

    def model():
        marker_coef = sample_prior_variances(prior, 3, SUBJECTS) ** 0.5 * sample_normals("z", 3)
        numpyro.factor("slab", -marker_coef @ marker_coef / 2 / 2.5**2)
        level, slope = sample_normals("fixed", 2) * jnp.array([10, 2.5])
        coef = jnp.append(slope, marker_coef)
        predictor = level + offset - offset.mean() + design @ coef
        coef = numpyro.deterministic("coef", coef / columns.std().to_numpy())
        numpyro.deterministic("Intercept", level - offset.mean() - coef @ columns.mean().to_numpy())
        intercepts = sample_normals("intercepts", SUBJECTS)
        predictor += (
            sample_variance("central" if random_slopes else "omega2") ** 0.5 * intercepts
        )[ids]
        if random_slopes:
            correlation = numpyro.sample("correlation", dist.Uniform(-1, 1))
            slopes = correlation * intercepts + (1 - correlation**2) ** 0.5 * sample_normals(
                "slopes", SUBJECTS
            )
            predictor += (
                sample_variance("omega2_slope[t]", times.var()) ** 0.5
                * slopes[ids]
                * (times - times.mean())
            )
        if matched:
            sets = sample_normals("sets", SUBJECTS // 3)[table["set"].to_numpy()]
            predictor += sample_variance("omega2_set") ** 0.5 * sets
        if trend == "spline":
            basis = build_spline_basis(times, 10)
            curve = basis.evaluate(times) @ (basis.variances**0.5 * sample_normals("curve", 2))
            predictor += sample_variance("omega2_trend") ** 0.5 * curve
        if process != "none":
            span = (
                numpyro.sample("range", dist.LogNormal(0, 1.5))
                if process == "exponential"
                else None
            )
            kernel = dense_kernel(process, times[:VISITS], times[:VISITS], span, jnp)
            paths = (
                sample_normals("paths", SUBJECTS, VISITS)
                @ jnp.linalg.cholesky(kernel + 1e-10 * jnp.eye(VISITS)).T
            )
            predictor += sample_variance("sigma2", jnp.diag(kernel).mean()) ** 0.5 * paths.ravel()
        if family == "negative_binomial":
            responses = dist.NegativeBinomial2(
                jnp.exp(predictor), 1 / sample_variance("dispersion")
            )
        else:
            responses = (
                dist.Bernoulli(logits=predictor)
                if family == "binomial"
                else dist.Poisson(jnp.exp(predictor))
            )
        numpyro.sample("y", responses, obs=table["y"].to_numpy())

    with jax.enable_x64(True):
        mcmc = MCMC(
            NUTS(model, target_accept_prob=0.9),
            num_warmup=200,
            num_samples=1500,
            progress_bar=False,
        )
        mcmc.run(jax.random.key(0))
        samples = jax.device_get(mcmc.get_samples())
    return samples | dict(zip(columns, samples["coef"].T, strict=True))


@pytest.mark.parametrize("family", MODELS)
def test_posterior_agrees_with_nuts(family):
    table = simulate_visits(family, SUBJECTS, VISITS, slope_sd=0.3).eval("set = id // 3")
    options = MODELS[family] | {"markers": "m*", "family": family, "chains": 4, "draws": 2000}
    if family != "binomial":
        options |= {"offset": "log(days)", "r": R, "delta": DELTA}
    actual = jaxsel.fit_lmm(table, **ROLES, **options).posterior.get_draws_by_name()
    expected = sample_nuts(table, family, **MODELS[family])
    # With slopes, NUTS has the intercept's variance and correlation at the mean time instead.
    assert set(actual) - set(expected) <= {"omega2", "correlation[Intercept, t]"}
    for name in set(actual) & set(expected):
        assert_same_distribution(name, actual[name], expected[name][None])


def draw_marker_effects(rng, prior, count, subject_count):
    if prior == "horseshoe":
        scale = abs(rng.standard_cauchy()) * 5 / count / subject_count**0.5
        return scale * rng.standard_cauchy(count) * rng.normal(size=count), {"global_scale": scale}
    if prior == "spike_and_slab":
        share, slab = rng.beta(1, count / 5 - 1), 0.25 / rng.exponential()
        variances = np.where(rng.random(count) < share, slab, 1e-8)
        return rng.normal(0, variances**0.5), {"included_share": share, "slab_scale": slab**0.5}
    rates = rng.exponential(size=count) ** 0.5
    return rng.laplace(size=count) / rates, {"lambda_mean": rates.mean()}


@pytest.mark.parametrize(
    ("family", "prior", "marker_count"),
    [
        ("binomial", "horseshoe", 48),
        ("poisson", "spike_and_slab", 40),
        ("negative_binomial", "adaptive_lasso", 3),
    ],
)
def test_ranks_are_uniform(family, prior, marker_count):
    """Simulation-based calibration. Discarding data sets by their responses keeps ranks uniform."""
    rng, ranks = np.random.default_rng(0), []
    ids, times = np.divmod(np.arange(32 * VISITS), VISITS)
    markers = rng.normal(size=(32, marker_count))[ids]
    markers[:, 0] = rng.normal(size=ids.size)
    markers[:, 2] += 2 * markers[:, 1]
    markers = (markers - markers.mean(axis=0)) / markers.std(axis=0, ddof=1)
    table = pd.DataFrame(markers).add_prefix("m").assign(id=ids, t=times)
    while len(ranks) < 120:
        coef, truth = draw_marker_effects(rng, prior, marker_count, 32)
        level, slope = rng.normal(0, [10, 2.5 / times.std(ddof=1)])
        omega2, dispersion = np.exp(rng.logistic(size=2))
        predictor = level + slope * (times - times.mean()) + markers @ coef
        predictor += rng.normal(0, omega2**0.5, 32)[ids]
        # The prior is multiplied by the slab's density.
        if rng.exponential() < coef @ coef / 2 / 2.5**2:
            continue
        response = draw_responses(
            rng,
            family,
            predictor if family == "binomial" else predictor.clip(max=20),
            min(dispersion, 1e4),
        )
        if (
            not 0.05 < np.mean(response > 0) < (0.95 if family == "binomial" else 2)
            or response.max() > 1e4
        ):
            continue
        options = {"family": family, "prior": prior, "process": "none", "trend": "linear"}
        fit = jaxsel.fit_lmm(
            table.assign(y=response), **ROLES, **options, chains=1, draws=200, seed=len(ranks)
        )
        truth |= {"Intercept": level - slope * times.mean(), "t": slope, "omega2": omega2}
        truth |= {"dispersion": dispersion, "m0": coef[0], "m1": coef[1], "m2": coef[2]}
        draws = fit.posterior.get_draws_by_name()
        ranks.append({name: np.mean(draws[name] < x) for name, x in truth.items() if name in draws})
    for name, values in pd.DataFrame(ranks).items():
        counts = np.histogram(values, bins=8, range=(0, 1))[0]
        # Over these 23 checks, 1 run in 430 fails by chance.
        assert chisquare(counts).pvalue > 1e-4, f"{name}: {counts}"


def read_trial(name):
    """Return a table with the columns id, t and y, and its covariates."""
    table = pd.read_csv(shared_file(f"data/{name}.csv"))
    if name == "ohio":
        return table.assign(y=table["resp"], t=table["age"] + 2), ["smoke"]
    if name == "respiratory":
        columns = {"id": 100 * table["center"] + table["id"], "active": 1 * table["treat"].eq("A")}
        return table.assign(y=table["outcome"], t=table["visit"] - 1, **columns), [
            "active",
            "baseline",
        ]
    table = pd.wide_to_long(table.rename_axis("id").reset_index(), "y", "id", "t").reset_index()
    return table.assign(t=table["t"] - 1, log_base=np.log(table["base"])), ["trt", "log_base"]


TRIALS = [
    ("ohio", "binomial"),
    ("respiratory", "binomial"),
    ("seizure", "poisson"),
    ("seizure", "negative_binomial"),
]
# Laplace's approximation is biased for binary responses, so those take lme4's quadrature.
R_SCRIPT = """
a <- commandArgs(TRUE); d <- read.csv(file("stdin")); f <- as.formula(a[1])
if (a[2] == "negative_binomial") {
  m <- glmmTMB::glmmTMB(f, d, family = glmmTMB::nbinom2); s <- coef(summary(m))$cond
  v <- c(omega2 = glmmTMB::VarCorr(m)$cond$id[1], dispersion = 1 / sigma(m))
} else {
  m <- lme4::glmer(f, d, family = a[2], nAGQ = 25); s <- coef(summary(m))
  v <- c(omega2 = lme4::VarCorr(m)$id[1])
}
write.csv(rbind(s[, 1:2], cbind(v, NA)), stdout())
"""


@pytest.mark.parametrize(("name", "family"), TRIALS)
def test_estimates_agree_with_maximum_likelihood(name, family):
    table, covariates = read_trial(name)
    formula = f"y ~ t + {' + '.join(covariates)} + (1 | id)"
    command = ["Rscript", "-e", R_SCRIPT, formula, family]
    process = shutil.which("Rscript") and subprocess.run(
        command, input=table.to_csv(), capture_output=True, text=True
    )
    if not process or "no package called" in process.stderr:
        pytest.skip("needs R with lme4 and glmmTMB")
    expected = pd.read_csv(io.StringIO(process.stdout), index_col=0).to_numpy()
    options = {"markers": [], "covariates": covariates, "process": "none", "trend": "linear"}
    fit = jaxsel.fit_lmm(table, **ROLES, **options, family=family)
    summary, variances = fit.summary(), fit.variance_components()
    coef, errors = expected[: len(summary)].T
    assert fit.converged and (np.abs(summary["estimate"] - coef) < 0.3 * errors).all()
    np.testing.assert_allclose(summary["std_error"], errors, rtol=0.15)
    deviations = variances["estimate"] - expected[len(summary) :, 0]
    assert (deviations.abs() < 0.7 * variances["std_error"]).all()


@pytest.mark.parametrize("trials", [TRIALS[:1], TRIALS[1:]], ids=["ohio", "others"])
def test_the_defaults_select_few_of_500_null_markers(trials):
    rng, counts = np.random.default_rng(0), []
    for name, family in trials:
        table, covariates = read_trial(name)
        subjects = table["id"].factorize()[0]
        for _ in range(2):
            by_subject = rng.normal(size=(subjects.max() + 1, 250))[subjects]
            markers = pd.DataFrame(np.hstack([by_subject, rng.normal(size=by_subject.shape)]))
            data = table.join(markers.add_prefix("null"))
            options = {"markers": "null*", "covariates": covariates, "chains": 2, "draws": 250}
            counts.append(len(jaxsel.fit_lmm(data, **ROLES, **options, family=family).selected))
    assert np.mean(counts) <= 0.25, counts


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_sweep_on_an_accelerator_agrees_with_single_fits(dtype, emulate_accelerator):
    design = {"n_subjects": 40, "n_markers": 60, "marker_level": "subject", "exposure_sd": 0.5}
    simulator = OutcomeSimulator(family="negative_binomial", **design)
    method = jaxsel.LMM(family="negative_binomial", process="none", trend="linear", draws=250)

    def create_replicates(backend):
        return [Replicate(simulator, derive_key(seed), backend) for seed in range(2)]

    cpu = Backend.choose()
    expected = [Executor(cpu).run_fit(method.fit(x, 0)).summary() for x in create_replicates(cpu)]
    emulate_accelerator()
    backend = Backend.choose(dtype=dtype)
    fits = [method.estimate(x, 1, False) for x in create_replicates(backend)]
    for result, summary in zip(Executor(backend, 2).run_fits(fits), expected, strict=True):
        actual = result.summary.to_frame()
        variances = sum(
            x["std_error"] ** 2 / x[["ess", "ess_tail"]].min(axis=1) for x in (actual, summary)
        )
        assert result.draws is None and result.details["min_ess"] > 50
        assert ((actual["estimate"] - summary["estimate"]) ** 2 < 5**2 * variances).all()


def test_sensitivity_agrees_with_a_fit_under_the_same_prior():
    table = simulate_visits("poisson", 60)
    options = ROLES | {
        "markers": "m*",
        "family": "poisson",
        "offset": "log(days)",
        "prior": "ridge",
    }
    options |= {"process": "none", "trend": "linear"}
    base, direct = (jaxsel.fit_lmm(table, **options, r=r) for r in (1, 1000))
    (refit,) = jaxsel.sensitivity(base, r=1000).fits
    actual, expected = refit.summary(), direct.summary()
    variances = sum(x["std_error"] ** 2 / x["ess"] for x in (actual, expected))
    assert ((actual["estimate"] - expected["estimate"]) ** 2 < 4**2 * variances).all()
    assert refit.ratios().at["m0", "rate_ratio"] < base.ratios().at["m0", "lower"]


def test_compare_prefers_the_true_family_and_its_refits_agree(monkeypatch):
    table = simulate_visits("negative_binomial", 60)
    options = {"markers": [], "covariates": ["m0", "m2"], "offset": "log(days)", "process": "none"}
    fits = {
        family: jaxsel.fit_lmm(table, **ROLES, **options, trend="linear", family=family)
        for family in ("poisson", "negative_binomial")
    }
    best, second = (row for _, row in jaxsel.compare(fits).iterrows())
    assert best.name == "negative_binomial" and second["loo_diff"] < -10 and best["reliable"]
    monkeypatch.setattr(comparison, "compute_max_pareto_k", lambda draw_count: -np.inf)
    (refitted,) = jaxsel.compare({"all": fits["negative_binomial"]})["elpd_loo"]
    # Five folds have a fifth less data, and so a little less density.
    assert abs(refitted - best["elpd_loo"]) < 4
