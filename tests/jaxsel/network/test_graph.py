import json
from pathlib import Path

import networkx
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import ElasticNet
from sklearn.metrics import roc_auc_score

import jaxsel
from jaxsel.network import blocks, paths, solvers
from jaxsel_kernels.graph import glasso
from jaxsel_kernels.graph.path import GraphSolution

ROOT = Path(__file__).parents[3]
SHARED = ROOT.parent / "shared"


def simulate_nodes(**parameters):
    table, precision = jaxsel.simulate_network(slopes=[0.0], **parameters)
    return table.drop(columns="x1"), precision


def compute_kkt_residual(table, precision, strength, diagonal=False):
    excess = np.linalg.inv(precision) - np.corrcoef(table.T)
    bound = strength * (1 - np.eye(len(precision)) * (not diagonal))
    at_zero = np.abs(excess) - bound
    return np.where(precision == 0, at_zero, np.abs(excess - bound * np.sign(precision))).max()


def assert_solved(fit, table, **options):
    assert fit.converged
    for strength, precision, log_det in zip(
        fit.strengths, fit.precision, fit.graphs.log_dets, strict=True
    ):
        assert np.linalg.eigvalsh(precision)[0] > 0
        assert compute_kkt_residual(table, precision, strength, **options) <= 1e-6 + 1e-9
        assert log_det == pytest.approx(np.linalg.slogdet(precision)[1], abs=1e-7)


@pytest.fixture(scope="module")
def band():
    table, truth = simulate_nodes(n_subjects=200, n_responses=30)
    return table, truth, jaxsel.fit_graph(table)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the reference values")
def test_matches_the_r_packages(dtype):
    reference = json.loads((SHARED / "reference/glasso_band.json").read_text())
    data, strengths = SHARED / "data/bandprec_sample.csv", [0.15, 0.3, 0.05]
    # Five times the KKT residual that the solver stops at.
    tolerance = {"float64": 5e-6, "float32": 5e-3}[dtype]
    # The fraction of edges so weak that they may be zero within that tolerance.
    weak_fraction = {"float64": 0, "float32": 0.02}[dtype]
    for case in reference["glasso"]:
        fit = jaxsel.fit_graph(
            data, strengths=strengths, penalize_diagonal=case["diagonal_penalized"], dtype=dtype
        )
        expected = np.zeros((50, 50))
        expected[case["precision"]["i"], case["precision"]["j"]] = case["precision"]["value"]
        actual = np.triu(fit.precision[strengths.index(case["lambda"])])
        exact = case["solver"] == "glassoFast"
        np.testing.assert_allclose(actual, expected, atol=max(tolerance, 0 if exact else 1e-4))
        assert not exact or abs(len(fit.edges(case["lambda"])) / case["edges"] - 1) <= weak_fraction
    for method, count in (("mb", "edges_or"), ("lasso", "edges_and")):
        fit = jaxsel.fit_graph(data, method=method, strengths=strengths, dtype=dtype)
        for case in reference["mb"]:
            chosen = np.eye(50, dtype=bool)
            chosen[case["coef"]["i"], case["coef"]["j"]] = True
            joined = chosen | chosen.T if method == "mb" else chosen & chosen.T
            mismatches = (fit.precision_at(case["lambda"]).to_numpy() != 0) != joined
            assert mismatches.sum() / 2 <= weak_fraction * case[count]
            assert abs(len(fit.edges(case["lambda"])) / case[count] - 1) <= weak_fraction


@pytest.mark.parametrize("kind", ["wide", "factor", "duplicated", "uncorrelated"])
@pytest.mark.parametrize("diagonal", [False, True])
def test_hard_inputs_meet_the_kkt_conditions(kind, diagonal):
    rng = np.random.default_rng(len(kind))
    values = rng.normal(size=(25, 60))
    if kind == "factor":
        values = 0.1 * values + rng.normal(size=(25, 2)) @ rng.normal(size=(2, 60))
    elif kind == "duplicated":
        values[:, 30:] = values[:, :30] * rng.choice([-2, 1], 30)
    elif kind == "uncorrelated":
        values = np.linalg.qr(values[:, :10] - values[:, :10].mean(axis=0)).Q
    table = pd.DataFrame(values * 10.0 ** rng.integers(-9, 9, values.shape[1]))
    fit = jaxsel.fit_graph(table, strengths=np.geomspace(1.2, 0.01, 8), penalize_diagonal=diagonal)
    assert_solved(fit, table, diagonal=diagonal)


def test_an_accelerators_batch_of_folds_is_solved_by_the_dual_method(
    band, emulate_accelerator, monkeypatch
):
    expected = jaxsel.fit_graph(band[0], criterion="cv", folds=2)
    emulate_accelerator()
    monkeypatch.setattr(glasso, "solve_block_coordinate_descent", None)
    # Chunks of 4 strengths, as for a large graph.
    monkeypatch.setattr(paths, "MAX_WHOLE_PATH_NODES", 20)
    fit = jaxsel.fit_graph(band[0], criterion="cv", folds=2)
    np.testing.assert_allclose(fit.path()["cv"], expected.path()["cv"], rtol=1e-5)
    assert_solved(fit, band[0])
    np.testing.assert_allclose(fit.precision, band[2].precision, atol=2e-5)


@pytest.mark.parametrize("diagonal", [False, True])
def test_components_are_solved_separately(monkeypatch, diagonal):
    monkeypatch.setattr(blocks, "MIN_NODES_TO_SPLIT", 0)
    monkeypatch.setattr(blocks, "MIN_BLOCK_SIZE", 8)
    parts = [simulate_nodes(n_subjects=1000, n_responses=5, seed=seed)[0] for seed in range(12)]
    table = pd.concat(parts, axis=1, ignore_index=True)
    assert len(blocks.find_blocks(np.corrcoef(table.T), 0.2)) == 12
    fit = jaxsel.fit_graph(table, strengths=[0.9, 0.45, 0.2, 0.03], penalize_diagonal=diagonal)
    assert_solved(fit, table, diagonal=diagonal)


@pytest.fixture(scope="module")
def large_table():
    """Enough nodes for passes in float32, and a common factor that magnifies rounding errors."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(rng.normal(size=(40, 520)) + rng.normal(size=(40, 1)))


@pytest.mark.validation
def test_a_large_path_meets_its_tolerance_in_float32_and_after_it(large_table, monkeypatch):
    results, try_float32 = [], solvers._try_float32

    def record_result(*arguments):
        results.append(try_float32(*arguments))
        return results[-1]

    monkeypatch.setattr(solvers, "_try_float32", record_result)
    strengths = [0.75, 0.5, 0.3, 0.1, 0.03, 0.02]
    fit = jaxsel.fit_graph(large_table, strengths=strengths, tolerance=5e-4)
    assert fit.converged and results[2] is not None and results[-1] is None
    for strength, precision, log_det in zip(
        strengths, fit.precision, fit.graphs.log_dets, strict=True
    ):
        assert compute_kkt_residual(large_table, precision, strength) <= 5e-4
        assert log_det == pytest.approx(np.linalg.slogdet(precision)[1], abs=1e-3)


@pytest.mark.validation
def test_large_regressions_finish_in_float64(large_table):
    table, strength = large_table - large_table.mean(), 0.1
    values = (table / table.std(ddof=0)).to_numpy()
    coefs = np.zeros((520, 520))
    for node in range(40):
        model, others = ElasticNet(strength, l1_ratio=0.7, tol=1e-13), np.arange(520) != node
        model.set_params(max_iter=100_000).fit(values[:, others], values[:, node])
        coefs[node, others] = model.coef_
    options = {"method": "elastic_net", "mix": 0.7, "tolerance": 1e-10}
    fit = jaxsel.fit_graph(table, strengths=[strength], **options)
    expected = (coefs * coefs.T > 0) | np.eye(520, dtype=bool)
    assert fit.converged and expected[:40, :40].sum() > 40
    np.testing.assert_array_equal(fit.precision[0, :40, :40] != 0, expected[:40, :40])


def test_nodewise_precision_follows_scikit_learns_regressions(band):
    table, strength = band[0], 0.1
    values = ((table - table.mean()) / table.std(ddof=0)).to_numpy()
    coefs = np.zeros((30, 30))
    for node, others in enumerate(~np.eye(30, dtype=bool)):
        model = ElasticNet(alpha=strength, l1_ratio=0.7, tol=1e-12)
        coefs[node, others] = model.fit(values[:, others], values[:, node]).coef_
    fit = jaxsel.fit_graph(table, method="elastic_net", mix=0.7, strengths=[strength])
    precision = fit.precision[0]
    partial = np.eye(30) - precision / np.sqrt(np.outer(np.diag(precision), np.diag(precision)))
    expected = np.sign(coefs) * np.sqrt(np.maximum(coefs * coefs.T, 0))
    np.testing.assert_allclose(partial, expected, atol=1e-5)


@pytest.mark.parametrize("method", ["mb", "lasso", "elastic_net"])
def test_nodewise_precision_is_positive_definite_with_few_rows(method):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(15, 30)) + 2 * rng.normal(size=(15, 1))
    table = pd.DataFrame(np.hstack([values, values]))
    fit = jaxsel.fit_graph(table, method=method, strengths=[0.5, 0.1, 0.02])
    assert fit.converged
    for precision, log_det in zip(fit.precision, fit.graphs.log_dets, strict=True):
        assert np.linalg.eigvalsh(precision)[0] > 0
        assert log_det == pytest.approx(np.linalg.slogdet(precision)[1])


@pytest.mark.parametrize("criterion", ["aic", "bic", "ebic", "cv", "stability"])
def test_every_criterion_finds_a_clear_graph_and_ignores_order(criterion):
    table, truth = simulate_nodes(n_subjects=600, n_responses=20)
    fit = jaxsel.fit_graph(table, criterion=criterion)
    false_rate, true_rate = fit.roc(truth).loc[fit.strength]
    assert true_rate == 1 and false_rate < (0.5 if criterion in ("aic", "cv") else 0.2)
    shuffled = table.sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=0)
    actual = jaxsel.fit_graph(shuffled * 1e-7, criterion=criterion)
    pd.testing.assert_frame_equal(actual.path(), fit.path(), rtol=1e-8, atol=1e-10)


def test_information_criteria_are_the_gaussian_likelihoods(band):
    table, _, fit = band
    precision, edges = fit.precision[4], fit.path()["edges"].iloc[4]
    deviance = 199 * (np.sum(precision * table.corr().to_numpy()) - np.linalg.slogdet(precision)[1])
    expected = deviance + edges * np.array([2, np.log(199), np.log(199) + 2 * np.log(30)])
    np.testing.assert_allclose(fit.path()[["aic", "bic", "ebic"]].iloc[4].astype(float), expected)


def test_covariates_are_removed_first():
    table, truth = jaxsel.simulate_network(n_responses=20, n_subjects=300, slopes=[3], noise=1)
    fit = jaxsel.fit_graph(table, covariates="x1")
    assert fit.auc(truth) > 0.99 > jaxsel.fit_graph(table, markers="y*").auc(truth)


def test_edges_export_and_roc(band):
    _, truth, fit = band
    network, precision = fit.to_networkx(), fit.precision_at()
    first, second, partial = fit.edges().iloc[0]
    scale = np.sqrt(precision.loc[first, first] * precision.loc[second, second])
    assert partial == pytest.approx(-precision.loc[first, second] / scale)
    assert network[first][second]["partial_correlation"] == partial
    assert (len(network), network.number_of_edges()) == (30, len(fit.selected))
    pairs = np.triu_indices(30, 1)
    area = roc_auc_score(truth.to_numpy()[pairs] != 0, fit.entry_scores()[pairs])
    chain = networkx.path_graph(fit.nodes)
    for form in (
        truth,
        truth.iloc[::-1],
        truth.iloc[:, ::-1],
        truth.to_numpy().tolist(),
        chain,
        list(chain.edges),
    ):
        assert fit.auc(form) == pytest.approx(area)
    with pytest.raises(jaxsel.InputError, match="'z'"):
        fit.auc([("y1", "z")])
    assert fit.plot_roc(truth).axes


def test_without_a_stable_strength_the_largest_is_taken(band):
    fit = jaxsel.fit_graph(band[0], strengths=[0.01, 0.05], criterion="stability", subsamples=4)
    assert fit.strength == 0.05 and "No strength is as stable" in repr(fit)


def test_warns_when_kkt_conditions_fail(band):
    with pytest.warns(jaxsel.ConvergenceWarning, match="KKT conditions fail"):
        fit = jaxsel.fit_graph(band[0], strengths=[0.2], tolerance=1e-300)
    assert not fit.converged and not fit.path()["converged"].any()


def test_a_path_that_fails_on_an_accelerator_is_solved_on_the_cpu(
    band, emulate_accelerator, monkeypatch
):
    def fail_to_solve(backend, solver, problems, starts, is_accelerator):
        missing = np.full((1, 10), np.nan)
        return starts, GraphSolution(np.ones((1, 10, 64, 64)), missing, missing)

    emulate_accelerator()
    monkeypatch.setattr(paths, "_solve_paths", fail_to_solve)
    np.testing.assert_array_equal(jaxsel.fit_graph(band[0]).precision, band[2].precision)


def test_a_saved_graph_loads_unchanged(band, tmp_path):
    band[2].save(tmp_path / "graph.nc")
    actual = jaxsel.load(tmp_path / "graph.nc")
    np.testing.assert_array_equal(actual.precision, band[2].precision)
    pd.testing.assert_frame_equal(actual.path(), band[2].path())
    assert repr(actual) == repr(band[2])


@pytest.mark.parametrize("kind", ["graph", "network-gls"])
def test_format_1_still_opens(kind):
    summary = jaxsel.load(ROOT / f"tests/samples/{kind}-format-1.nc").summary()
    expected = pd.read_csv(ROOT / f"tests/samples/{kind}-format-1.csv", index_col="term")
    pd.testing.assert_frame_equal(summary, expected, check_dtype=False, check_index_type=False)
