"""Posterior draws with their names and diagnostics."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from jaxsel.errors import check_between
from jaxsel.runtime.stopping import MAX_R_HAT, MIN_ESS, is_converged
from jaxsel_kernels.diagnostics import Diagnostics, DrawSummary, summarize_draws

if TYPE_CHECKING:
    import xarray as xr

SAMPLING_REMEDY = " Leave out `draws` to sample until converged, or raise `max_iterations`."
DIAGNOSTIC_KEYS = ("r_hat", "ess", "ess_tail")


@dataclass(frozen=True)
class Posterior:
    """Draws ``(quantities, chains, draws)`` of the coefficients ``terms``, then of ``others``.

    Every ``thin``-th iteration is stored.
    """

    terms: list[str]
    others: list[str]
    draws: np.ndarray
    diagnostics: Diagnostics
    thin: int

    @property
    def coefficients(self) -> np.ndarray:
        """Draws of the coefficients."""
        return self.draws[: len(self.terms)]

    def get_other_draws(self, name: str) -> np.ndarray:
        """Return the draws of a quantity that is not a coefficient."""
        return self.draws[len(self.terms) + self.others.index(name)]

    def get_draws_by_name(self) -> dict[str, np.ndarray]:
        """Return each quantity's draws."""
        return dict(zip(self.terms + self.others, self.draws, strict=True))

    def get_run_details(self) -> dict[str, float]:
        """Return the length of the run, and its worst diagnostics."""
        return {"iterations": self.iterations} | find_worst_diagnostics(self.diagnostics)

    @property
    def iterations(self) -> int:
        """Iterations of each chain after warm-up."""
        return self.draws.shape[-1] * self.thin

    @property
    def converged(self) -> bool:
        """Whether every quantity meets the limits on R-hat and effective sample size."""
        return bool(is_converged(self.diagnostics).all())

    def describe_convergence(self) -> str:
        """Compare the worst quantities with the limits."""
        names, (r_hat, bulk_ess, tail_ess) = self.terms + self.others, self.diagnostics
        ess, chains = np.fmin(bulk_ess, tail_ess), self.draws.shape[1]
        r_hat_index, ess_index = np.argmax(r_hat), np.argmin(ess)
        kind = "tail " * bool(tail_ess[ess_index] < bulk_ess[ess_index])
        return (
            f"After {self.iterations:,} iterations of {chains} chain{'s' * (chains > 1)}, the "
            f"largest R-hat is {r_hat[r_hat_index]:.3f} ({names[r_hat_index]}; limit {MAX_R_HAT}) "
            f"and the smallest {kind}effective sample size is {ess[ess_index]:,.0f} "
            f"({names[ess_index]}; at least {MIN_ESS} needed)."
        )

    def summarize_quantities(
        self, rows: slice, level: float, unpenalized_count: int = 0
    ) -> pd.DataFrame:
        """Summarize the ``rows`` of the draws. The first ``unpenalized_count`` are not markers."""
        check_between("level", level, 0, 1)
        draws, diagnostics = jax.tree.map(lambda x: x[rows], (self.draws, self.diagnostics))
        # In blocks, because sorting and the SD each copy their input.
        parts = [summarize_draws(draws[i : i + 256], level) for i in range(0, len(draws), 256)]
        summary = jax.tree.map(lambda *blocks: np.concatenate(blocks), *parts)
        names = pd.Index((self.terms + self.others)[rows], name="term")
        return pd.DataFrame(
            build_summary_columns(summary, diagnostics, level, unpenalized_count), names
        )

    def to_groups(self) -> dict[str, "xr.Dataset"]:
        """Return the groups ``posterior``, laid out for ArviZ, and ``diagnostics``."""
        import xarray as xr

        chains, draws = self.draws.shape[1:]
        variables = {
            "coefficient": (("chain", "draw", "term"), self.coefficients.transpose(1, 2, 0))
        }
        others = {name: (("chain", "draw"), self.get_other_draws(name)) for name in self.others}
        coords = {"chain": np.arange(chains), "draw": np.arange(draws), "term": self.terms}
        return {
            "posterior": xr.Dataset(variables | others, coords, {"thin": self.thin}),
            "diagnostics": xr.Dataset(
                {
                    key: ("quantity", x)
                    for key, x in zip(DIAGNOSTIC_KEYS, self.diagnostics, strict=True)
                },
                {"quantity": self.terms + self.others},
            ),
        }

    @classmethod
    def from_groups(cls, tree: "xr.DataTree") -> "Posterior":
        """Invert ``to_groups``."""
        group, diagnostics = (
            tree.children["posterior"].dataset,
            tree.children["diagnostics"].dataset,
        )
        terms = group["term"].values.tolist()
        others = diagnostics["quantity"].values.tolist()[len(terms) :]
        draws = np.concatenate(
            [
                group["coefficient"].values.transpose(2, 0, 1),
                *(group[name].values[None] for name in others),
            ]
        )
        values = Diagnostics(*(diagnostics[key].values for key in DIAGNOSTIC_KEYS))
        return cls(terms, others, np.ascontiguousarray(draws), values, int(group.attrs["thin"]))


def find_worst_diagnostics(diagnostics: Diagnostics) -> OrderedDict[str, Any]:
    """Return the worst of each diagnostic, with NumPy or JAX. JAX would sort a ``dict``."""
    return OrderedDict(
        max_r_hat=diagnostics.r_hat.max(),
        min_ess=diagnostics.ess.min(),
        min_ess_tail=diagnostics.ess_tail.__array_namespace__().nanmin(diagnostics.ess_tail),
    )


def excludes_zero(summary: DrawSummary) -> np.ndarray:
    """Tell which intervals exclude zero, which selects a marker."""
    return (summary.lower > 0) | (summary.upper < 0)


def build_summary_columns(
    summary: DrawSummary, diagnostics: Diagnostics, level: float, unpenalized_count: int
) -> dict[str, np.ndarray]:
    """Return a summary's columns. The first ``unpenalized_count`` rows are never selected.

    A selection is borderline when the probability beyond zero is within two Monte Carlo standard
    errors of the tail probability, so that another seed could change the selection.
    """
    tail, is_marker = (1 - level) / 2, np.arange(summary.estimate.size) >= unpenalized_count
    distance = abs(np.minimum(summary.positive_fraction, 1 - summary.positive_fraction) - tail)
    standard_error = (tail * (1 - tail) / np.fmin(diagnostics.ess, diagnostics.ess_tail)) ** 0.5
    return {
        "estimate": summary.estimate,
        "std_error": summary.std_error,
        "lower": summary.lower,
        "upper": summary.upper,
        "selected": is_marker & excludes_zero(summary),
        "borderline": is_marker & ~(distance > 2 * standard_error),
        "ess": diagnostics.ess,
        "r_hat": diagnostics.r_hat,
        "ess_tail": diagnostics.ess_tail,
    }
