import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import jaxsel
from jaxsel.network.heterogeneity_test import compute_heterogeneity_p_values
from jaxsel.network.responses import Regressions, read_responses, regress_each
from jaxsel.network.simulate import NetworkSimulator
from jaxsel.network.variances import HeldOutRows, compute_standardized_covariance
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor
from jaxsel.runtime.method_protocol import Replicate

ROLES = {"responses": "y*", "covariates": "x*"}


@pytest.fixture(scope="module")
def table():
    """Responses with unequal variances and means, and a factor."""
    table, _ = jaxsel.simulate_network(graph="random", shape=(30, 12), slopes=[0, 0])
    rng, names = np.random.default_rng(0), table.columns[2:]
    table[names] = table[names] * rng.uniform(0.5, 2, 12) + rng.normal(size=12)
    table[names] += table[["x1"]].to_numpy()
    return table.assign(x3=rng.choice(["a", "b", "c"], 30))


def fit_network(table, **options):
    return jaxsel.fit_network_gls(table, **ROLES, **options)


@pytest.fixture(scope="module")
def cpu_summaries(table):
    return {
        method: fit_network(table, method=method, tolerance=1e-6).summary()
        for method in ("glasso", "mb")
    }


@pytest.mark.parametrize("power", [0, 1, 2, None])
@pytest.mark.parametrize("criterion", ["aic", "variance"])
def test_plug_in_matches_the_dense_kronecker_formulas(table, power, criterion):
    fit = fit_network(table, variance="plug_in", power=power, criterion=criterion)
    y = table.filter(like="y").to_numpy()
    x = pd.get_dummies(table.filter(like="x"), drop_first=True).to_numpy(float)
    (n, p), with_ones = y.shape, np.column_stack([np.ones(30), x])
    residuals = y - with_ones @ np.linalg.lstsq(with_ones, y)[0]
    sample = residuals.T @ residuals / (n - 5)
    precision = fit.graph.precision_at().to_numpy() / np.sqrt(np.outer(*[np.diag(sample)] * 2))
    adjacency = fit.graph.precision[4] != 0
    mask = np.linalg.matrix_power(adjacency.astype(float), p if power is None else power) > 0

    stacked = np.column_stack([np.kron(np.eye(p), np.ones((n, 1))), np.tile(x, (p, 1))])
    weighted = stacked.T @ np.kron(precision, np.eye(n))
    solver = np.linalg.solve(weighted @ stacked, weighted)[p:]
    covariance = solver @ np.kron(sample * mask, np.eye(n)) @ solver.T
    summary = fit.summary().iloc[1:]
    np.testing.assert_allclose(summary["estimate"], solver @ y.T.ravel(), atol=1e-10)
    np.testing.assert_allclose(summary["std_error"], np.sqrt(np.diag(covariance)), rtol=1e-9)
    assert fit.strength == fit.path()[criterion].idxmin()
    np.testing.assert_allclose(fit.solutions().loc[criterion, "std_error"], summary["std_error"])
    assert "too narrow" in repr(fit)


@pytest.mark.parametrize(
    "options", [{}, {"standardize": True}, {"variance": "plug_in"}, {"method": "mb"}]
)
def test_order_units_and_coding_change_nothing(table, options):
    fit = fit_network(table, **options)
    names = list(table.filter(like="y"))
    transformed = (
        table.assign(x2=5 - 1e6 * table["x2"]).sample(frac=1, random_state=1).iloc[:, ::-1]
    )
    transformed[names] = 1e-12 * transformed[names]
    other_fit = fit_network(transformed, **options)
    unit = 1 if options.get("standardize") else 1e-12
    for column, scale in (("estimate", unit), ("std_error", unit), ("p_slopes_differ", 1)):
        actual, expected = (x.summary().loc[["x1", "x3[c]"], column] for x in (other_fit, fit))
        np.testing.assert_allclose(actual, scale * expected, rtol=1e-8)
    np.testing.assert_allclose(other_fit.weights[names], fit.weights, atol=1e-9)


@pytest.mark.parametrize("method", ["glasso", "mb"])
def test_every_precision_and_form_gives_the_same_slopes(table, cpu_summaries, method, dtype):
    options = {"method": method, "dtype": dtype, "tolerance": 1e-6 if dtype == "float64" else None}
    expected, actual = cpu_summaries[method], fit_network(table, **options).summary()
    columns = ["estimate", "std_error"]
    gaps = (actual[columns] - expected[columns]).abs().div(expected["std_error"], axis=0)
    assert gaps.max(axis=None) < {"float64": 1e-4, "float32": 1e-2}[dtype]


@pytest.mark.parametrize("seed", range(6))
def test_row_order_changes_nothing_in_discrete_data(seed):
    values = np.random.default_rng(seed).random((40, 20)) < 0.08
    table = pd.DataFrame(values[:, values.any(axis=0)] * 1.0).add_prefix("y")
    table["x"] = np.arange(40) % 2
    first, second = (fit_network(table.sample(frac=1, random_state=k)).summary() for k in (0, 1))
    pd.testing.assert_frame_equal(first, second, atol=1e-4)


def test_rare_counts_do_no_worse_than_their_mean():
    values = np.log1p(np.random.default_rng(0).poisson(np.geomspace(0.05, 3, 60), (40, 60)))
    table = pd.DataFrame(values[:, values.any(axis=0)]).add_prefix("y")
    line = stats.linregress(x := np.arange(40) % 2, table.mean(axis=1))
    assert fit_network(table.assign(x=x)).summary().loc["x", "std_error"] < 1.5 * line.stderr


def test_rotated_residuals_keep_their_cross_products(table):
    responses = read_responses(table, "y*", "x*")
    fits = regress_each(responses, responses.covariates, 0)
    residuals = responses.values - responses.values.mean(axis=0) - fits.design @ fits.slopes
    assert fits.rows.shape == (25, 12)
    np.testing.assert_allclose(fits.rows.T @ fits.rows, residuals.T @ residuals, atol=1e-10)


def test_response_slopes_and_predictions_are_least_squares(table):
    fit = jaxsel.fit_network_gls(table, responses="y*", covariates="x1")
    slopes, line = fit.response_slopes().loc["x1", "y4"], stats.linregress(table["x1"], table["y4"])
    np.testing.assert_allclose(slopes[["estimate", "std_error"]], [line.slope, line.stderr])
    line = stats.linregress(table["x1"], table[fit.weights.index] @ fit.weights)
    np.testing.assert_allclose(fit.summary()["estimate"], [line.intercept, line.slope])
    predicted = fit.predict(table)
    np.testing.assert_allclose(predicted["estimate"], line.intercept + line.slope * table["x1"])
    each = fit.predict_responses(table)
    np.testing.assert_allclose(each @ fit.weights, predicted["estimate"])
    np.testing.assert_allclose(each.mean(), table[each.columns].mean())


def test_very_unequal_variances_and_duplicates():
    table, _ = jaxsel.simulate_network(shape=(30, 25), slopes=[0])
    names = table.columns[1:]
    table[names] = table[names] * np.geomspace(1e-4, 1e4, 25) + table[["x1"]].to_numpy()
    fit = fit_network(table.join(table[names].add_suffix("_again")))
    estimate, error = fit.summary().loc["x1", ["estimate", "std_error"]]
    assert fit.converged and error < 1e-4 and abs(estimate - 1) < 4 * error


@pytest.mark.validation
def test_intervals_cover_where_the_plug_in_does_not():
    """Given the weights, the coverage probability is known, so Monte Carlo error is small."""
    simulator, probabilities = NetworkSimulator(graph="cluster", shape=(40, 60)), []
    for replicate in range(40):
        data = simulator.dataset(np.array([replicate]))
        fits = (
            fit_network(data.table),
            fit_network(data.table, variance="plug_in", criterion="variance"),
        )
        for fit in fits:
            true = fit.weights @ data.covariance @ fit.weights * fit.estimates.inverse_gram[0, 0]
            half_width = np.ptp(fit.summary().loc["x1", ["lower", "upper"]]) / 2
            probabilities.append(2 * stats.norm.cdf(half_width / np.sqrt(true)) - 1)
    default, plug_in = np.reshape(probabilities, (-1, 2)).T
    assert abs(default.mean() - 0.95) < 4 * stats.sem(default)
    assert plug_in.mean() < 0.8


def draw_regressions(rng, n, slopes, root):
    design = rng.normal(size=(n, len(slopes)))
    design -= design.mean(axis=0)
    unscaled = np.linalg.inv(design.T @ design)
    errors = np.linalg.cholesky(unscaled) @ rng.normal(size=slopes.shape) @ root.T
    rows = rng.normal(size=(n - len(slopes) - 1, len(root))) @ root.T
    return Regressions(
        design, unscaled, slopes + errors, rows, np.zeros(len(slopes)), np.zeros(len(root))
    )


@pytest.mark.validation
@pytest.mark.parametrize("scale", [0, 1])
def test_standardized_errors_match_the_variance_of_estimates(scale):
    rng, weights = np.random.default_rng(0), np.linspace(-0.05, 0.15, 20)
    slopes = scale * (np.array([[1.0], [0.0]]) + 0.3 * rng.normal(size=(2, 20)))
    root, estimates, variances = np.linalg.cholesky(0.7 * np.eye(20) + 0.3), [], []
    for _ in range(1000):
        fits = draw_regressions(rng, 300, slopes, root)
        held_out = HeldOutRows(fits.rows / fits.response_sds, weights)
        estimates.append(fits.standardized_slopes @ weights)
        variances.append(np.diag(compute_standardized_covariance(fits, weights, held_out)[0]))
    ratios = np.mean(variances, axis=0) / np.var(estimates, axis=0)
    np.testing.assert_allclose(ratios, 1, atol=4 * np.sqrt(2 / 1000))


@pytest.mark.parametrize(("n", "p"), [(15, 2), (60, 10), (20, 80)])
def test_the_test_of_differences_keeps_its_size_and_has_power(n, p):
    rng = np.random.default_rng(p)
    root = np.linalg.cholesky(0.2 * np.eye(p) + 0.8) * np.geomspace(0.3, 3, p)[:, None]
    slopes = np.array([np.ones(p), 2.0 * (np.arange(p) % 2)])
    draws = (draw_regressions(rng, n, slopes, root) for _ in range(400))
    equal, different = np.transpose([compute_heterogeneity_p_values(x, False) for x in draws])
    assert stats.kstest(equal, "uniform").pvalue > 1e-3
    assert np.mean(different < 0.05) > 0.6


def test_the_test_of_standardized_differences_is_near_its_size():
    rng = np.random.default_rng(0)
    draws = (draw_regressions(rng, 100, np.full((1, 20), 0.6), np.eye(20)) for _ in range(400))
    assert 0.005 < np.mean([compute_heterogeneity_p_values(x, True) < 0.05 for x in draws]) < 0.08


def test_with_few_responses_the_test_is_hotellings():
    fits = draw_regressions(np.random.default_rng(0), 400, np.array([[0, 0, 0, 0.15]]), np.eye(4))
    rows, gaps = np.diff(fits.rows), np.diff(fits.slopes[0])
    statistic = gaps @ np.linalg.solve(rows.T @ rows, gaps) / fits.inverse_gram[0, 0] * 396 / 3
    expected = stats.f.sf(statistic, 3, 396)
    assert compute_heterogeneity_p_values(fits, False)[0] == pytest.approx(expected, rel=0.05)


def test_differing_slopes_are_reported(table):
    assert "DIFFER" not in repr(fit_network(table))
    assert "DIFFER for 'x2'" in repr(fit_network(table.assign(y1=table["y1"] + 9 * table["x2"])))


def test_principal_components_replace_many_predictors(table, tmp_path):
    rng = np.random.default_rng(0)
    genes = pd.DataFrame(table[["x1"]].to_numpy() + rng.normal(size=(30, 100))).add_prefix("g")
    data = table.join(genes)
    fit = jaxsel.fit_network_gls(data, responses="y*", predictors="g*", components=3)
    values, vectors = np.linalg.eigh(genes.corr())
    np.testing.assert_allclose(fit.loadings()["PC1"], np.abs(vectors[:, -1]))
    np.testing.assert_allclose(fit.loadings().attrs["shares"], values[:-4:-1] / 100)
    assert "PC1" in fit.selected
    fit.save(tmp_path / "fit.nc")
    other_fit = jaxsel.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(other_fit.predict(data.head()), fit.predict(data).head())
    assert repr(other_fit) == repr(fit)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.assign(y3=t["y3"].mask(t.index == 7)), {}, "missing in .* 'y3' .* index 7"),
        (lambda t: t.assign(y3=2.5), {}, "'y3' are constant"),
        (lambda t: t.assign(y3=t["x1"] * 2), {}, "'y3' is a linear function"),
        (
            lambda t: t.assign(x3=np.arange(30) // 2).astype({"x3": "category"}).head(4),
            {},
            "too few",
        ),
        (lambda t: t.head(7), {}, "too few"),
        (lambda t: t, {"responses": "y1"}, "needs 2 to"),
        (lambda t: t, {"responses": ["y1", "x1"]}, "'x1' cannot be a response"),
        (lambda t: t, {"covariates": ()}, "no slope"),
        (lambda t: t, {"components": 2}, "Name the predictors"),
        (lambda t: t, {"power": 2}, "plug_in"),
        (lambda t: t, {"strengths": [0.1, 0]}, "above 0"),
    ],
)
def test_invalid_input_raises_input_error(table, change, options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.fit_network_gls(change(table), **ROLES | options)


def test_a_row_without_its_covariate_is_dropped(table):
    incomplete = table.copy()
    incomplete.loc[3, ["x1", "y1"]] = np.nan
    fit = fit_network(incomplete)
    assert fit.dropped_rows == 1
    pd.testing.assert_frame_equal(fit.summary(), fit_network(table.drop(index=3)).summary())


@pytest.mark.parametrize("shift", [0, 1])
def test_the_mixed_competitor_is_reml(shift):
    replicate = Replicate(NetworkSimulator(shape=(10, 4), slopes=[0.5]), np.array([1]), None)
    data = replicate.get_dataset()
    responses = data.table.iloc[:, 1:]
    data.table.iloc[:, 1:] = responses - responses.mean() + shift * np.arange(4)
    y = data.table.iloc[:, 1:].to_numpy().T.ravel()
    x = np.column_stack([np.ones(40), np.tile(data.table["x1"], 4)])

    def compute_profile(ratio):
        inverse = np.linalg.inv(np.eye(40) + ratio * np.kron(np.eye(4), np.ones((10, 10))))
        information = x.T @ inverse @ x
        residuals = y - x @ np.linalg.solve(information, x.T @ inverse @ y)
        scale = residuals @ inverse @ residuals / 38
        loss = (
            38 * np.log(scale) - np.linalg.slogdet(inverse)[1] + np.linalg.slogdet(information)[1]
        )
        return loss, np.sqrt(scale * np.linalg.inv(information)[1, 1])

    best = optimize.minimize_scalar(
        lambda r: compute_profile(r)[0], bounds=(0, 50), options={"xatol": 1e-9}
    )
    for model, ratio in (("mixed", best.x), ("stacked", 0)):
        fit = Executor(Backend.choose()).run_fit(jaxsel.PooledOLS(model=model).fit(replicate, 0))
        error = fit.loc["x1", "std_error"]
        assert error == pytest.approx(compute_profile(ratio)[1], rel=1e-6)


def test_sweeps_score_slopes_and_graphs(tmp_path):
    methods = {"gls": jaxsel.NetworkGLS(), "stacked": jaxsel.PooledOLS(model="stacked")}
    metrics = ["mean_absolute_error", "trace_difference", "null_coverage"]
    # The shape of test_execution.py, so that they share a compilation.
    parameters = {"shape": (40, 12)}
    study = jaxsel.Study(
        generator="network", parameters=parameters, methods=methods, metrics=metrics, replicates=4
    )
    result = jaxsel.sweep(study, out=tmp_path / "slopes")
    gls, stacked = result.summary()["trace_difference"]
    assert result.converged and gls < stacked

    methods, grid = {"graph": jaxsel.SparseGraph()}, {"graph": ["band"]}
    study = jaxsel.Study(
        generator="graph", grid=grid, methods=methods, metrics=["auc"], replicates=1
    )
    area = jaxsel.sweep(study, out=tmp_path / "graphs").summary().loc[0, "auc"]
    fit = jaxsel.rebuild(study, replicate=0, where={"graph": "band", "method": "graph"})
    assert area == pytest.approx(fit.auc(np.eye(50, k=1)))
