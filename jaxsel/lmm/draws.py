"""A longitudinal fit's draws, and selecting a few of them from each imputation."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxsel.lmm.visits import LongitudinalData
from jaxsel.results.posterior import Posterior
from jaxsel_kernels.lmm.prediction import VarianceComponents
from jaxsel_kernels.lmm.sampler import CORRELATION_PREFIX, SLOPE_PREFIX
from jaxsel_kernels.processes import AbstractProcess

if TYPE_CHECKING:
    import xarray as xr

# The name of a netCDF variable, unlike that of a column, cannot hold a slash.
SLASH_SUBSTITUTE = "\N{DIVISION SLASH}"


@dataclass(frozen=True)
class LMMPosterior(Posterior):
    """A posterior with the ``(effects, chains, draws)`` of the trend and of the random groups."""

    effects: np.ndarray

    def take_draws(self, indices: np.ndarray) -> "LMMPosterior":
        """Return the draws at ``indices`` of every chain."""
        return dataclasses.replace(
            self, draws=self.draws[..., indices], effects=self.effects[..., indices]
        )

    def to_groups(self) -> dict[str, "xr.Dataset"]:
        others = [name.replace("/", SLASH_SUBSTITUTE) for name in self.others]
        groups = Posterior(self.terms, others, self.draws, self.diagnostics, self.thin).to_groups()
        if self.effects.size:
            dimensions = "chain", "draw", "effect"
            groups["posterior"]["shared_effect"] = dimensions, self.effects.transpose(1, 2, 0)
        return groups

    @classmethod
    def from_groups(cls, tree: "xr.DataTree") -> "LMMPosterior":
        base, group = Posterior.from_groups(tree), tree.children["posterior"].dataset
        effects = base.draws[:0]
        if "shared_effect" in group:
            effects = np.ascontiguousarray(group["shared_effect"].values.transpose(2, 0, 1))
        others = [name.replace(SLASH_SUBSTITUTE, "/") for name in base.others]
        return cls(base.terms, others, base.draws, base.diagnostics, base.thin, effects)


class DrawSubset(NamedTuple):
    """Some draws of one imputation, by chain and then draw. ``coef`` is ``(terms, draws)``."""

    visits: LongitudinalData
    coef: np.ndarray
    others: dict[str, np.ndarray]
    mean_coef: np.ndarray
    effects: np.ndarray
    mean_effects: np.ndarray

    @property
    def draw_count(self) -> int:
        """Number of draws."""
        return self.coef.shape[1]

    @property
    def noise_variances(self) -> np.ndarray:
        """The draws of τ², which is 1 in the priors of a model that is not Gaussian."""
        return self.others.get("tau2", np.ones(self.draw_count))

    def stack_quantities(self, names: Sequence[str]) -> np.ndarray:
        """Return the draws of some of the ``others``, as ``(draws, names)``."""
        shape = len(names), self.draw_count
        return np.reshape([self.others[name] for name in names], shape).T

    def get_variance_components(self, process: AbstractProcess | None) -> VarianceComponents:
        """Return the variances, with zeros for those that the model lacks."""
        zeros = np.zeros(self.draw_count)
        components: dict[str, Any] = {
            "intercept": self.others.get("omega2", zeros),
            "process": self.others.get("sigma2", zeros),
            "noise": self.noise_variances,
            "parameters": self.stack_quantities(process.parameter_names if process else ()),
            "sets": self.others.get(self.visits.set_variance_name, zeros),
        }
        if names := self.visits.term_variance_names:
            components["terms"] = self.stack_quantities(names)
        if self.visits.slope_indices:
            components |= {"intercept": zeros, "slope_factor": self._factor_subject_effects()}
        return VarianceComponents(**components)

    def _factor_subject_effects(self) -> np.ndarray:
        """Return each draw's F, where FᵀF is the covariance of a subject's intercept and slopes."""
        variances, correlations = (
            self.stack_quantities([name for name in self.others if is_included(name)])
            for is_included in (
                lambda name: name == "omega2" or name.startswith(SLOPE_PREFIX),
                lambda name: name.startswith(CORRELATION_PREFIX),
            )
        )
        draw_count, size = variances.shape
        matrices = np.tile(np.eye(size), (draw_count, 1, 1))
        matrices[:, *np.triu_indices(size, 1)] = correlations
        values, vectors = np.linalg.eigh(matrices, "U")
        factors = np.sqrt(np.maximum(values, 0)[..., None] * variances[:, None]) * vectors.mT
        return np.pad(factors, [(0, 0), (0, 0), (int("omega2" not in self.others), 0)])


def get_evenly_spaced_indices(draw_count: int, max_count: int) -> np.ndarray:
    """Return the indices of at most ``max_count`` of a chain's ``draw_count`` draws."""
    return np.linspace(0, draw_count - 1, min(max(max_count, 1), draw_count)).round().astype(int)


def select_draws(
    posterior: LMMPosterior, visits: LongitudinalData, total_count: int
) -> Iterator[DrawSubset]:
    """Yield about ``total_count`` draws in total, equally many from each chain."""
    term_count, (chains, stored_count) = len(posterior.terms), posterior.draws.shape[1:]
    datasets = visits.imputed_datasets
    indices = get_evenly_spaced_indices(stored_count, -(-total_count // chains))
    draw_count = chains // len(datasets) * indices.size
    parts = (np.split(x, len(datasets), axis=1) for x in (posterior.draws, posterior.effects))
    for dataset, draws, effects in zip(datasets, *parts, strict=True):
        selected = draws[..., indices].reshape(-1, draw_count).astype(float)
        yield DrawSubset(
            visits=dataset,
            coef=selected[:term_count],
            others=dict(zip(posterior.others, selected[term_count:], strict=True)),
            mean_coef=draws[:term_count].mean(axis=(1, 2), dtype=float),
            effects=effects[..., indices].reshape(-1, draw_count).astype(float),
            mean_effects=effects.mean(axis=(1, 2), dtype=float),
        )


def compute_median_components(
    posterior: LMMPosterior, visits: LongitudinalData, process: AbstractProcess | None
) -> VarianceComponents:
    """Return the posterior medians of the variances, without an axis for draws."""
    medians = {
        name: np.median(posterior.get_other_draws(name))[None].astype(float)
        for name in posterior.others
    }
    subset = next(select_draws(posterior, visits, 1))
    subset = subset._replace(coef=subset.mean_coef[:, None], others=medians)
    return jax.tree.map(lambda x: x[0], subset.get_variance_components(process))
