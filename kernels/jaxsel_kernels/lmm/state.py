"""The state of one chain, and the info of one iteration."""

from typing import NamedTuple

from jaxtyping import Array, Float

from jaxsel_kernels.lmm.covariance import UnconstrainedParameters
from jaxsel_kernels.lmm.model import Coefficients, Residual
from jaxsel_kernels.priors.base import Scales


class LMMState(NamedTuple):
    """Parameters on the model's standardized scale, with the residual and the step size.

    ``residual`` is always that of ``coef``. ``log_step`` is the step size for ``position``.
    ``effect_position`` holds the log variance ratios of the trend and the random groups, if any.
    """

    coef: Coefficients
    residual: Residual
    position: UnconstrainedParameters
    noise_var: Float[Array, ""]
    scales: Scales
    log_step: Float[Array, ""]
    effect_position: Float[Array, " terms"] | None = None
    effect_log_step: Float[Array, ""] | None = None


class LMMInfo(NamedTuple):
    """Whether the proposals for the position and for the coefficients were accepted, as 0 or 1."""

    position_acceptance: Float[Array, ""]
    coef_acceptance: Float[Array, ""]
