"""A basis for the nonlinear part of a mean trend in time."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.interpolate import make_interp_spline
from scipy.linalg import cholesky, solve_triangular

MAX_KNOTS = 40
# Times closer than this fraction of their range are one knot.
KNOT_TOLERANCE = 1e-6
# A column with less than this fraction of the first one's prior SD is rounding error.
RANK_TOLERANCE = 1e-7


class SplineBasis(NamedTuple):
    """Natural cubic splines in the form of Demmler and Reinsch (1975), the smoothest first.

    At the times from which it was built, the columns have mean square 1, and are orthogonal to each
    other, to the intercept and to time. They do not depend on the zero or the unit of time.

    Attributes
    ----------
    knots
        In the unit of time.
    values
        Each column's value at each knot.
    variances
        The penalty on the integrated squared second derivative is proportional to
        ``sum(coef**2 / variances)``. They decrease, and sum to 1.
    """

    knots: Float[np.ndarray, " knots"]
    values: Float[np.ndarray, "knots columns"]
    variances: Float[np.ndarray, " columns"]

    def evaluate(
        self, times: Float[np.ndarray, " rows"], derivative: bool = False
    ) -> Float[np.ndarray, "rows columns"]:
        """Return the columns, or their first derivatives. Beyond the knots they are linear."""
        if not self.variances.size:
            return np.zeros((times.size, 0))
        start, span = self.knots[0], np.ptp(self.knots)
        spline = make_interp_spline((self.knots - start) / span, self.values, bc_type="natural")
        scaled = (times - start) / span
        clipped = np.clip(scaled, 0, 1)
        slopes = spline(clipped, nu=1)
        return (
            slopes / span if derivative else spline(clipped) + (scaled - clipped)[:, None] * slopes
        )

    def truncate(self, column_count: int) -> "SplineBasis":
        """Keep at most the ``column_count`` smoothest columns."""
        variances = self.variances[:column_count]
        return SplineBasis(self.knots, self.values[:, :column_count], variances / variances.sum())


def build_spline_basis(times: Float[np.ndarray, " rows"], max_columns: int) -> SplineBasis:
    """Build the basis for finite ``times``, one for each row of the data.

    With ``k`` distinct times it has ``min(k, MAX_KNOTS) - 2`` columns, at most ``max_columns``. So
    it has none for two times, and for few times it completes one mean for each.
    """
    distinct, counts = np.unique(times, return_counts=True)
    start, span = distinct[0], np.ptp(distinct)
    knots = distinct[np.diff(distinct, prepend=-np.inf) > KNOT_TOLERANCE * span]
    if knots.size < 3 or not max_columns:
        return SplineBasis(knots, np.zeros((knots.size, 0)), np.zeros(0))
    knots = knots[np.linspace(0, knots.size - 1, min(knots.size, MAX_KNOTS)).round().astype(int)]
    scaled_knots, scaled_times = (knots - start) / span, (distinct - start) / span

    values = _compute_unit_penalty_values(scaled_knots)
    weights = np.sqrt(counts / times.size)[:, None]
    columns = weights * make_interp_spline(scaled_knots, values, bc_type="natural")(scaled_times)
    linear = weights * np.vander(scaled_times, 2)
    projection = np.linalg.lstsq(linear, columns)[0]
    _, scales, rotation = np.linalg.svd(columns - linear @ projection, full_matrices=False)
    values = (values - np.vander(scaled_knots, 2) @ projection) @ rotation.T / scales
    values *= np.where(values[-1] < 0, -1, 1)
    rank = int(np.sum(scales > RANK_TOLERANCE * scales[0]))
    return SplineBasis(knots, values, scales**2).truncate(min(rank, max_columns))


def _compute_unit_penalty_values(knots: np.ndarray) -> Float[np.ndarray, "knots knots-2"]:
    """Return the values at ``knots`` of natural splines with orthonormal second derivatives."""
    gaps = np.diff(knots)
    # Second derivatives are sums of the linear B-splines at the interior knots.
    gram = np.diag((gaps[:-1] + gaps[1:]) / 3) + np.diag(gaps[1:-1] / 6, 1)
    curvatures = solve_triangular(cholesky(gram), np.eye(len(gram)))
    linear_spline = make_interp_spline(knots, np.pad(curvatures, ((1, 1), (0, 0))), k=1)
    return linear_spline.antiderivative(2)(knots)
