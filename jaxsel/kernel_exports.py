"""The priors, processes and penalties that users construct or subclass."""

from jaxsel_kernels.penalties import L1 as L1, L1L2 as L1L2, MCP as MCP, SCAD as SCAD
from jaxsel_kernels.priors.base import (
    AbstractShrinkagePrior as AbstractShrinkagePrior,
    Scales as Scales,
)
from jaxsel_kernels.priors.horseshoe import Horseshoe as Horseshoe
from jaxsel_kernels.priors.laplace import (
    AdaptiveLasso as AdaptiveLasso,
    ElasticNet as ElasticNet,
    GroupLasso as GroupLasso,
    Lasso as Lasso,
    Ridge as Ridge,
)
from jaxsel_kernels.priors.spikes import NormalGamma as NormalGamma, SpikeAndSlab as SpikeAndSlab
from jaxsel_kernels.processes import (
    AbstractProcess as AbstractProcess,
    AbstractSmoothProcess as AbstractSmoothProcess,
    Brownian as Brownian,
    Exponential as Exponential,
    IntegratedBrownian as IntegratedBrownian,
)
