import pytest

import jaxsel
from tests.support.pairs import ROLES, small_study


@pytest.fixture(scope="session")
def study():
    """Never change it in place. Tests that keep its shape share one compilation."""
    return small_study()


@pytest.fixture(scope="session")
def paired(study):
    with pytest.warns(jaxsel.ShrinkageWarning):
        return jaxsel.fit_paired(study, **ROLES, draws=3000, folds=3)


@pytest.fixture(scope="session")
def lasso(study):
    roles = {name: value for name, value in ROLES.items() if name != "max_size"}
    return jaxsel.fit_sparse_group_lasso(study, **roles, folds=4)
