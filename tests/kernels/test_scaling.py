import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel_kernels.scaling import impute_row_means


@pytest.mark.parametrize("library", [np, jnp])
def test_imputation_uses_only_the_observed_values_in_the_mask(library):
    nan = np.nan
    values = [[nan, 1, 4, 100, nan], [nan, nan, nan, 7, nan], [0.1, nan, 0.1, 5, nan]]
    expected = [[2.5, 1, 4, 100, 2.5], [0, 0, 0, 7, 0], [0.1, 0.1, 0.1, 5, 0.1]]
    imputed = impute_row_means(library.array(values), library.arange(5) < 3)
    np.testing.assert_array_equal(imputed, library.array(expected))
