import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags

import jaxsel
from tests.support.cohorts import PAPER_MODEL
from tests.support.pairs import small_study
from tests.support.repeated import ROLES, gappy_visits


@pytest.fixture(scope="module")
def visits():
    table = jaxsel.simulate_repeated(n_subjects=60, n_markers=12, n_effects=2, effects=[2, -2])
    return table.drop(columns="y"), table["y"]


@pytest.mark.parametrize(
    "name",
    [
        "LMMRegressor",
        "LMMClassifier",
        "PairedClassifier",
        "ScreenSelector",
        "PGEERegressor",
        "PGSRegressor",
        "PGEEClassifier",
        "PGSClassifier",
        "NetworkGLSRegressor",
    ],
)
def test_parameters_are_the_functions_and_survive_cloning(name):
    model = getattr(jaxsel, name)(level=0.9)
    assert repr(pickle.loads(pickle.dumps(clone(model)))) == f"{name}(level=0.9)"
    assert model.set_params(covariates=["a"]).get_params()["covariates"] == ["a"]
    with pytest.raises(TypeError, match="levle"):
        getattr(jaxsel, name)(levle=0.9)
    for method in (model.predict, model.transform):
        with pytest.raises(NotFittedError):
            method(np.ones((2, 2)))


@pytest.mark.validation
def test_a_screen_feeds_penalized_gee_in_a_grouped_search(visits):
    (x, y), roles = visits, {"subject": "id", "time": "visit"}
    steps = jaxsel.ScreenSelector(**roles, keep_roles=True), jaxsel.PGEERegressor(**roles)
    pipeline = make_pipeline(*steps).set_output(transform="pandas")
    search = GridSearchCV(
        pipeline, {"pgeeregressor__strength": [0.05, 5]}, cv=GroupKFold(3), error_score="raise"
    )
    best = search.fit(x, y, groups=x["id"]).best_estimator_
    assert search.best_score_ > 0.8 and best[-1].strength == 0.05
    assert {"marker1", "marker7"} <= set(best[-1].get_feature_names_out())


def test_arrays_take_subjects_as_groups(visits):
    x, y = visits
    markers = x.filter(like="marker").to_numpy()
    pipeline = make_pipeline(
        StandardScaler(), jaxsel.PGEERegressor(strength=0.2), LinearRegression()
    )
    pipeline.fit(markers, y, pgeeregressor__groups=x["id"])
    assert (
        list(pipeline[1].get_support(indices=True))
        == list(np.flatnonzero(pipeline[1].coef_))
        == [0, 6]
    )
    by_position = jaxsel.PGEERegressor(subject=0, time=1, strength=0.2).fit(x.to_numpy(), y)
    assert list(by_position.get_support(indices=True)) == [2, 8]


def test_the_longitudinal_model_equals_its_function(cohort, fit):
    model = jaxsel.LMMRegressor(subject="id", time="t", covariates=["sex"], **PAPER_MODEL)
    x = cohort.drop(columns="y")
    np.testing.assert_allclose(
        model.fit(x, cohort["y"]).predict(x), fit.predict(cohort)["estimate"]
    )
    assert list(model.get_feature_names_out()) == fit.selected
    assert model.transform(x).shape == (len(x), len(fit.selected))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_classifier_keeps_scikit_learns_order_of_classes():
    table = small_study()
    model = jaxsel.PairedClassifier(
        primary="u*", secondary="v*", covariates="sex", max_size=3, draws=500
    )
    x, y = table.drop(columns="y"), table["y"]
    assert list(model.fit(x, y).classes_) == ["case", "control"]
    assert model.score(x, y) > 0.6 and model.predict_proba(x)[y == "case", 0].mean() > 0.5


def test_the_gee_classifier_is_binomial():
    x, roles = gappy_visits(), {role: name for role, name in ROLES.items() if role != "response"}
    y = np.where(x.pop("y") > 10, "high", "low")
    model = jaxsel.PGEEClassifier(**roles, strength=0.2).fit(x, y)
    assert "family" not in model.get_params() and model.result_.schema.case == "low"
    assert model.score(x, y) > 0.65 and model.predict_proba(x)[y == "high", 0].mean() > 0.5


def test_network_gls_predicts_every_response():
    table, _ = jaxsel.simulate_network(n_responses=20)
    scores = cross_val_score(
        jaxsel.NetworkGLSRegressor(), table.filter(like="x"), table.filter(like="y"), cv=2
    )
    # The covariates hold half of the responses' variance.
    assert 0.3 < scores.mean() < 0.6


def test_tags_describe_what_is_accepted(cohort):
    estimators = jaxsel.ScreenSelector(), jaxsel.LMMRegressor(imputations=2)
    assert all(get_tags(estimator).input_tags.allow_nan for estimator in estimators)
    markers = cohort[["noise", "twin"]]
    assert get_tags(jaxsel.PGEERegressor()).input_tags.allow_nan
    assert not get_tags(jaxsel.LMMRegressor()).input_tags.allow_nan
    with pytest.raises(ValueError, match="exactly two classes"):
        jaxsel.PairedClassifier().fit(markers, np.arange(len(cohort)) % 3)
    assert not get_tags(jaxsel.PairedClassifier()).classifier_tags.multi_class
    with pytest.raises(ValueError, match="must hold numbers"):
        jaxsel.ScreenSelector(method="ols").fit(markers + 1j, cohort["y"])
