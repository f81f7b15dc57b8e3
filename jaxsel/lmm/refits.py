"""Fitting a fit's own data again: without some subjects, or under other settings of its prior."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel.errors import ConvergenceWarning, InputError, check_integer
from jaxsel.lmm.glmm_sampling import create_algorithm
from jaxsel.lmm.options import resolve_prior
from jaxsel.lmm.posteriors import (
    LMMSamplingOutput,
    label_solution,
    pool_imputations,
)
from jaxsel.lmm.result import LMMFit
from jaxsel.lmm.sampling import LMMSamplingInput
from jaxsel.runtime.algorithm import Solution
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor, Request
from jaxsel.runtime.keys import derive_chain_keys
from jaxsel.runtime.progress import ProgressCallback, create_progress_bar
from jaxsel.runtime.stopping import MAX_ITERATIONS, StoppingRule
from jaxsel_kernels.priors.base import AbstractShrinkagePrior

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_SETTINGS = 200


class RefitVariant(NamedTuple):
    """How a refit differs from its fit: in its prior, or in the subjects that it is given."""

    prior: AbstractShrinkagePrior | None = None
    training_mask: np.ndarray | None = None


def refit_variants(
    fit: LMMFit,
    variants: Sequence[RefitVariant],
    seed: int,
    backend: Backend,
    progress: bool | None,
    reduce_output: Callable[[LMMSamplingOutput, LMMSamplingInput], Any] = lambda output, _: output,
) -> list[list[Any]]:
    """Sample every imputation under each variant, and return the outputs by variant.

    ``reduce_output`` is applied as soon as an imputation ends, so its draws need not be retained.
    """
    datasets = fit.visits.imputed_datasets
    chains = fit.posterior.draws.shape[1] // len(datasets)
    rule = StoppingRule(chains, None, fit.settings.get("max_iterations", MAX_ITERATIONS))
    inputs = [
        LMMSamplingInput(
            source=visits,
            keys=derive_chain_keys(seed, chains, "refit", index, imputation),
            prior=variant.prior,
            training_mask=variant.training_mask,
        )
        for index, variant in enumerate(variants)
        for imputation, visits in enumerate(datasets)
    ]

    def reduce_solution(solution: Solution, item: LMMSamplingInput) -> Any:
        output = label_solution(solution, item, schema=fit.schema, imputation_count=len(datasets))
        return reduce_output(output, item)

    algorithm = create_algorithm(rule, fit.options, fit.visits)
    with create_progress_bar(progress, desc="Refitting", leave=False) as bar:
        create_callback = partial(ProgressCallback, bar, count=len(inputs))
        request = Request(algorithm, inputs, create_callback, reduce_solution)
        (outputs,) = Executor(backend).run_batch([request])
    return [outputs[i : i + len(datasets)] for i in range(0, len(outputs), len(datasets))]


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """What ``sensitivity`` returns: one of the ``fits`` for each row of ``settings``."""

    settings: pd.MultiIndex
    fits: list[LMMFit]
    base: LMMFit

    def summary(self) -> pd.DataFrame:
        """Return each setting's median hyperparameters and its selection.

        ``largest_shift`` is the maximum change of an estimate, in the first fit's posterior SDs.
        """
        base, rows = self.base.summary(), []
        for fit in self.fits:
            names = fit.settings["hyperparameters"]
            shifts = (fit.summary()["estimate"] - base["estimate"]) / base["std_error"]
            rows.append(
                {name: np.median(fit.posterior.get_other_draws(name)) for name in names}
                | {"largest_shift": shifts.abs().max(), "converged": fit.converged}
                | {"selected": ", ".join(fit.selected)}
            )
        return pd.DataFrame(rows, self.settings)

    def estimates(self) -> pd.DataFrame:
        """Return every fit's summary, indexed by its settings and the term."""
        summaries = [fit.summary() for fit in self.fits]
        return pd.concat(summaries, keys=self.settings, names=[*self.settings.names, "term"])

    def plot(self, top: int = 15) -> "Figure":
        """Draw the intervals of the first fit's strongest markers under each setting."""
        from jaxsel.lmm.plots import plot_sensitivity

        labels = [", ".join(map("{} = {:g}".format, self.settings.names, x)) for x in self.settings]
        terms = self.base.get_strongest_markers(top)
        return plot_sensitivity(
            {x: fit.summary().loc[terms] for x, fit in zip(labels, self.fits, strict=True)}
        )

    def __repr__(self) -> str:
        return self.summary().to_string(float_format="{:.3g}".format, max_colwidth=60)


def sensitivity(
    fit: LMMFit,
    *,
    seed: int = 0,
    progress: bool | None = None,
    dtype: Any = None,
    device: Any = None,
    **settings: Sequence[float] | float,
) -> Sensitivity:
    """Refit under every combination of some of the prior's settings, as one batch.

    For example ``sensitivity(fit, r=[1, 2], delta=[1, 2, 4, 8])``, or ``expected_signals`` for a
    sparse prior. ``seed``, ``progress``, ``dtype`` and ``device`` are as for ``fit_lmm``.
    """
    if not isinstance(fit, LMMFit):
        raise InputError(f"sensitivity takes a fit of fit_lmm, not a {type(fit).__name__}.")
    check_integer("seed", seed, 0)
    values = [list(dict.fromkeys(np.ravel(x).tolist())) for x in settings.values()]
    if not settings or not 0 < np.prod(list(map(len, values))) <= MAX_SETTINGS:
        raise InputError(
            f"Give 1 to {MAX_SETTINGS} settings of the prior, such as delta=[1, 2, 4]."
        )
    grid = pd.MultiIndex.from_product(values, names=list(settings))
    priors = [resolve_prior(fit.options.prior, dict(zip(settings, x, strict=True))) for x in grid]
    variants, fits = [RefitVariant(prior=prior) for prior in priors], []
    refits = refit_variants(fit, variants, seed, Backend.choose(device, dtype), progress)
    for prior in priors:
        # Popping frees each refit's separate imputations once they are pooled.
        posterior, run_settings = pool_imputations(refits.pop(0))
        changes = (
            dataclasses.replace(fit.options, prior=prior).describe() | run_settings | {"seed": seed}
        )
        fits.append(dataclasses.replace(fit, settings=fit.settings | changes, posterior=posterior))
    if unconverged_points := [
        point for point, refit in zip(grid, fits, strict=True) if not refit.converged
    ]:
        message = f"The refits at {', '.join(settings)} = {unconverged_points} have not converged."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return Sensitivity(grid, fits, fit)
