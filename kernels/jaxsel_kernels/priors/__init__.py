"""Shrinkage priors, as scale mixtures: ``coef[j] ~ Normal(0, noise_var * variance[j])``."""

from jaxsel_kernels.priors.base import AbstractShrinkagePrior
from jaxsel_kernels.priors.horseshoe import Horseshoe
from jaxsel_kernels.priors.laplace import AdaptiveLasso, ElasticNet, GroupLasso, Lasso, Ridge
from jaxsel_kernels.priors.spikes import NormalGamma, SpikeAndSlab

PRIORS: dict[str, type[AbstractShrinkagePrior]] = {
    prior.name: prior
    for prior in (
        Horseshoe,
        Lasso,
        AdaptiveLasso,
        Ridge,
        ElasticNet,
        NormalGamma,
        SpikeAndSlab,
        GroupLasso,
    )
}
