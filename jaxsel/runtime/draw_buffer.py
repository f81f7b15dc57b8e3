"""How many draws an accelerator stores, and at which iterations it checks them.

The number is constant, so one compiled program diagnoses every check. To run longer, a fit drops
evenly spaced draws from its buffer, and refills it at a larger spacing.
"""

import math
from dataclasses import dataclass

import numpy as np

from jaxsel.runtime.batch_means import MAX_BATCHES
from jaxsel.runtime.stopping import MIN_ESS, StoppingRule
from jaxsel_kernels.sampler import CHUNK_DRAWS

# Over all chains. With half as many, independent draws of 500 quantities usually fail R-hat.
BUFFERED_DRAWS = 5 * MIN_ESS
THIN_GROWTH_FACTOR = 1.3
MAX_SUBCHAINS = 10
# Nested R-hat compares chains, so it needs several.
MIN_NESTED_CHAINS, MAX_TOTAL_CHAINS = 4, 64


@dataclass(frozen=True)
class DrawBuffer:
    """The buffer for ``rule``, where each chain consists of ``subchain_count`` parallel runs."""

    rule: StoppingRule
    subchain_count: int = 1

    @classmethod
    def create(cls, rule: StoppingRule, max_subchains: int) -> "DrawBuffer":
        """Split the chains only when sampling until convergence."""
        if rule.draws is not None or rule.chains < MIN_NESTED_CHAINS:
            return cls(rule)
        return cls(rule, max(1, min(max_subchains, MAX_SUBCHAINS, MAX_TOTAL_CHAINS // rule.chains)))

    @property
    def length(self) -> int:
        """Stored draws of each subchain."""
        rule = self.rule
        if rule.draws is not None:
            return rule.get_next_check(0, rule.first_thin, 1)
        per_chain = max(BUFFERED_DRAWS / rule.chains, 2 * CHUNK_DRAWS)
        return min(math.ceil(per_chain / self.subchain_count), rule.max_iterations)

    @property
    def batch_count(self) -> int:
        """Batch means per subchain. A short subchain is one batch, as its parts would correlate."""
        return max(1, MAX_BATCHES // self.subchain_count)

    def get_next_thin(self, thin: int) -> int:
        """Return the spacing of the draws at the next check, given that at the last or 0."""
        rule = self.rule
        if rule.draws is not None:
            return rule.first_thin
        min_thin = rule.first_iterations / (self.subchain_count * self.length)
        next_thin = math.ceil(max(THIN_GROWTH_FACTOR * thin, min_thin, 1))
        return min(next_thin, rule.max_iterations // self.length)

    def select_retained_draws(self, iteration_count: int, thin: int) -> np.ndarray:
        """Return the indices of the draws that cover ``iteration_count`` at spacing ``thin``."""
        count = min(math.ceil(iteration_count / thin), self.length - 1)
        return np.arange(1, count + 1) * self.length // max(count, 1) - 1

    def estimate_bytes(self, quantity_count: int) -> int:
        """Return the peak memory of a fit's draws, which are copied when they are updated."""
        return 3 * 8 * self.rule.chains * self.subchain_count * self.length * quantity_count
