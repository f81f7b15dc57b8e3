"""The screen with ``random_groups``."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, stats

import jaxsel
from jaxsel.runtime.method_protocol import Dataset
from jaxsel.screening import null_model
from jaxsel_kernels.screening import grouped
from tests.support.dense_screens import compute_dense_scores

ROLES = {"response": "y", "subject": "id", "time": "t", "markers": "m*"}
GROUPS = ["family", "site", "plate"]


def draw_effects(rng, codes, count):
    return rng.normal(size=(codes.max() + 1, count))[codes]


def simulate_study(seed=0, site_count=12, marker_count=8):
    """50 families of two subjects in sites, with three visits each on plates that cross them."""
    rng = np.random.default_rng(seed)
    ids, times = np.indices((100, 3)).reshape(2, -1)
    table = pd.DataFrame({"id": ids, "t": times, "family": ids // 2, "site": ids // 2 % site_count})
    table["plate"] = rng.permutation(ids.size) % 15
    effects = sum(draw_effects(rng, table[name], marker_count + 1) for name in ["id", *GROUPS])
    values = pd.DataFrame(effects + rng.normal(size=effects.shape)).add_prefix("m")
    return table.join(values.rename(columns={f"m{marker_count}": "y"}))


def build_indicators(table, names):
    return [pd.get_dummies(table[name]).to_numpy(float) for name in names]


def fit_dense_variances(table, covariates, start):
    """Return the REML variances of the subjects, the groups and the residual, from ``start``."""
    kernels = [x @ x.T for x in build_indicators(table, ["id", *GROUPS])] + [np.eye(len(table))]

    def compute_deviance(scales):
        factor = np.linalg.cholesky(np.tensordot(scales**2, kernels, 1))
        whitened = linalg.solve_triangular(
            factor, np.column_stack([covariates, table["y"]]), lower=True
        )
        pivots = np.abs(np.diag(np.linalg.qr(whitened).R))
        return 2 * np.log(np.diag(factor)).sum() + 2 * np.log(pivots[:-1]).sum() + pivots[-1] ** 2

    scales = optimize.minimize(compute_deviance, np.sqrt(start), method="L-BFGS-B").x
    return dict(zip(["id", *GROUPS, "residual"], scales**2, strict=True))


def fit_dense_marker(table, columns, variances):
    """Return the GLS slope of the last column, and its sandwich error over families and levels."""
    subjects, families, sites, plates = (
        x * (variances[name] / variances["residual"]) ** 0.5
        for name, x in zip(["id", *GROUPS], build_indicators(table, ["id", *GROUPS]), strict=True)
    )
    covariance = np.eye(len(table)) + subjects @ subjects.T + families @ families.T
    levels = np.hstack([sites, plates])
    precision = np.linalg.inv(covariance + levels @ levels.T)
    slope = np.linalg.solve(columns.T @ precision @ columns, columns.T @ precision @ table["y"])[-1]
    whitened = np.linalg.solve(
        np.linalg.cholesky(covariance), np.column_stack([levels, columns, table["y"]])
    )
    augmented = np.vstack([whitened, np.eye(levels.shape[1], whitened.shape[1])])
    clusters = np.append(table["family"], 1000 + np.arange(levels.shape[1]))
    _, scores, corrections, _ = compute_dense_scores(
        clusters, augmented[:, :-1], augmented[:, -1], 0, True
    )
    return slope, np.linalg.norm(scores * corrections)


@pytest.fixture(scope="module")
def study():
    return simulate_study()


@pytest.fixture(scope="module")
def result(study):
    return jaxsel.screen(study, **ROLES, trend="linear", random_groups=GROUPS)


def test_variances_and_tests_match_dense_formulas(study, result):
    covariates, variances = np.vander(study["t"], 2), dict(result.settings["variances"])
    start = [variances[name] for name in ["id", *GROUPS, "residual"]]
    assert variances == pytest.approx(fit_dense_variances(study, covariates, start), rel=1e-3)
    expected = fit_dense_marker(study, np.column_stack([covariates, study["m0"]]), variances)
    actual = result.summary().loc["m0", ["estimate", "std_error"]].astype(float)
    np.testing.assert_allclose(actual, expected, rtol=1e-7)


@pytest.mark.validation
def test_products_and_incomplete_markers_match_dense_formulas(study):
    table = study.assign(m1=study["m1"].mask(study.index % 7 == 0), m2=2 * study["t"])
    result = jaxsel.screen(
        table, **ROLES, trend="linear", random_groups=GROUPS, time_interactions=True
    )
    summary, variances = result.summary(), dict(result.settings["variances"])
    assert summary.loc["m2", "status"] == "collinear"
    for term in ("m1", "m0:t", "m1:t"):
        rows = table.dropna(subset=term[:2])
        terms = [rows[term[:2]], rows[term[:2]] * rows["t"]][: 1 + (":" in term)]
        expected = fit_dense_marker(
            rows, np.column_stack([np.vander(rows["t"], 2), *terms]), variances
        )
        actual = summary.loc[term, ["estimate", "std_error"]].astype(float)
        np.testing.assert_allclose(actual, expected, rtol=1e-7)


@pytest.mark.validation
def test_many_clusters_change_only_the_degrees_of_freedom(study, result, monkeypatch):
    monkeypatch.setattr(grouped, "MAX_PAIRED_CLUSTERS", 0)
    # Another number of markers is traced anew.
    table = study.assign(**{f"m{index}": study["m0"] for index in range(8, 20)})
    actual = jaxsel.screen(table, **ROLES, trend="linear", random_groups=GROUPS).summary()[:8]
    expected = result.summary()
    np.testing.assert_allclose(
        actual[["estimate", "std_error"]], expected[["estimate", "std_error"]]
    )
    # The omitted terms are at most about the 29 columns over the 50 clusters.
    assert (actual["df"] / expected["df"]).between(1.0001, 1 + 29 / 50).all()


def test_saved_fit_and_report_keep_the_variances(study, result, tmp_path):
    result.save(tmp_path / "fit.nc")
    loaded = jaxsel.load(tmp_path / "fit.nc")
    assert "random intercepts for id, family, plate, site" in loaded.describe_method()
    (variances,) = loaded.tables().values()
    assert variances["variance"].to_dict() == dict(result.settings["variances"])
    assert loaded.predict(study.drop(columns=GROUPS)).equals(result.predict(study))


def test_a_sweep_takes_the_groups_from_the_data_set_or_the_method(study, result, tmp_path):
    roles = {"response": "y", "subject": "id", "time": "t"}
    truth = dict.fromkeys(result.schema.marker_names, 0.0)
    expected = np.mean(result.summary()["estimate"] ** 2)
    for index, (dataset_groups, method_groups) in enumerate([(GROUPS, None), ("site", GROUPS)]):
        dataset = Dataset(study, truth, roles | {"random_groups": dataset_groups})
        sweep = jaxsel.Study(
            generator=lambda rng, dataset=dataset: dataset,
            methods={"screen": jaxsel.Screen(trend="linear", random_groups=method_groups)},
            metrics=["mean_squared_error"],
            replicates=1,
        )
        rows = jaxsel.sweep(sweep, out=tmp_path / str(index)).replicates()
        assert rows["mean_squared_error"].item() == pytest.approx(expected)


def test_unsupported_groups_are_refused(study, monkeypatch):
    with pytest.raises(jaxsel.InputError, match="random_groups need method='robust'"):
        jaxsel.screen(study, **ROLES, random_groups="site", method="gee")
    monkeypatch.setattr(null_model, "MAX_CROSSED_LEVELS", 20)
    with pytest.raises(jaxsel.InputError, match="'plate', 'site' have 27 levels"):
        jaxsel.screen(study, **ROLES, random_groups=GROUPS)


@pytest.mark.validation
@pytest.mark.parametrize("name", GROUPS)
@pytest.mark.parametrize("noise_sd", [0, 1])
@pytest.mark.parametrize("subject", ["id", None])
def test_null_markers_that_vary_by_group_keep_the_size(name, noise_sd, subject):
    rates = []
    for seed in range(5):
        table, rng = simulate_study(seed, marker_count=0), np.random.default_rng(100 + seed)
        table = table if subject else table.query("t == 0").drop(columns="id")
        values = draw_effects(rng, table[name], 500) + noise_sd * rng.normal(size=(len(table), 500))
        table = table.join(pd.DataFrame(values, table.index).add_prefix("m"))
        result = jaxsel.screen(table, **ROLES | {"subject": subject}, random_groups=GROUPS)
        rates.append((result.summary()["p_value"] < 0.05).mean())
    print(f"{name}: rejection_rate={np.mean(rates):.4f}, from {min(rates)} to {max(rates)}")
    # Each bound is over 4 Monte Carlo errors from the nominal rate.
    assert 0.03 <= np.mean(rates) <= 0.07


@pytest.mark.validation
@pytest.mark.parametrize("site_sd", [0, 1])
def test_marker_that_is_constant_within_four_sites_gets_the_t_test_of_their_means(site_sd):
    table, rng = simulate_study(site_count=5, marker_count=0), np.random.default_rng(0)
    table = table.query("site < 4").drop(columns=["family", "plate"])
    table["y"] -= table.groupby("site")["y"].transform("mean") * (0.95 - site_sd * 0.95)
    values = draw_effects(rng, table["site"], 8)
    table = table.join(pd.DataFrame(values, table.index).add_prefix("m"))
    result, means = (
        jaxsel.screen(table, **ROLES, random_groups="site"),
        table.groupby("site").mean(),
    )
    for name, row in result.summary().iterrows():
        expected = stats.linregress(means[name], means["y"])
        actual = row[["estimate", "std_error", "p_value"]].astype(float)
        np.testing.assert_allclose(actual, [expected.slope, expected.stderr, expected.pvalue], 0.02)


@pytest.mark.validation
@pytest.mark.parametrize("site_count", [4, 6])
def test_null_markers_keep_the_size_with_few_unequal_sites(site_count):
    ids, times = np.indices((60, 3)).reshape(2, -1)
    sites, rates = (site_count * (ids / 60) ** 2).astype(int), []
    noise_sds = np.repeat([0, 0.3, 1], 300)
    for seed, site_sd in enumerate([0, 0.3, 1] * 10):
        rng = np.random.default_rng(seed)
        levels = site_sd * draw_effects(rng, sites, 1) + draw_effects(rng, ids, 1)
        table = pd.DataFrame({"id": ids, "t": times, "site": sites})
        table["y"] = levels[:, 0] + rng.normal(size=ids.size)
        values = draw_effects(rng, sites, 900) + noise_sds * rng.normal(size=(ids.size, 900))
        table = table.join(pd.DataFrame(values).add_prefix("m"))
        p_values = jaxsel.screen(table, **ROLES, random_groups="site").summary()["p_value"]
        rates.append((p_values < 0.05).groupby(noise_sds).mean())
    print(f"rejection_rates={np.mean(rates, axis=0).round(4)}")
    np.testing.assert_allclose(np.mean(rates, axis=0), 0.05, atol=0.02)
