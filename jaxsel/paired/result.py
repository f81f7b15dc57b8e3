"""The fitted paired selection model."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
import scipy.sparse

from jaxsel.data.reading import Data
from jaxsel.errors import InputError, check_between, check_integer, format_name_list
from jaxsel.paired.checks import describe_estimation_problems, is_size_limited
from jaxsel.paired.inclusion import PosteriorProbabilities, find_groups
from jaxsel.paired.models import ModelDraws
from jaxsel.paired.pairs import Pairs
from jaxsel.paired.validation import CrossValidation
from jaxsel.results.base import RegressionResult
from jaxsel.results.credible_sets import CredibleSetResult
from jaxsel.results.identification import create_residualizer
from jaxsel.results.posterior import SAMPLING_REMEDY, Posterior
from jaxsel.results.set_selection import InclusionDraws
from jaxsel.results.storage import convert_to_arviz

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class PairedFit(RegressionResult, CredibleSetResult):
    """What ``fit_paired`` returns.

    ``posterior`` holds the draws of what is in every model, and ``models`` the rest. With
    ``folds``, ``fold_inclusion`` has each fold's inclusion probabilities.
    """

    kind: ClassVar[str] = "paired"
    title: ClassVar[str] = "Bayesian logistic selection"

    pairs: Pairs
    posterior: Posterior
    models: ModelDraws
    probabilities: PosteriorProbabilities
    cross_validation: CrossValidation | None = None
    fold_inclusion: np.ndarray | None = None

    @property
    def case(self) -> str:
        """The class of the response whose probability is modelled."""
        return self.schema.case

    def summary(self, level: float | None = None) -> pd.DataFrame:
        """Return each log odds ratio averaged over models, counting 0 where it is out (eq. 8).

        ``inclusion`` is a marker's probability of being in the model, and
        ``combined_summary`` the paper's PS (eq. 9).
        """
        return self._default_summary.copy() if level is None else self._summarize(level)

    def inclusion(self) -> pd.DataFrame:
        """Return, by primary, the probabilities ``any``, ``primary_only`` and ``both``.

        Each has its Monte Carlo error. ``chain_range`` is how far apart the chains' own
        estimates of ``any`` lie, and ``bayes_factor`` the evidence for adding the secondary.
        """
        return self.probabilities.to_table(self.pairs, self.settings["share"])

    def select(self, fdr: float) -> list[str]:
        """Return the likeliest markers, as many as keep the Bayesian FDR at ``fdr`` or less.

        Primaries and secondaries are two families. None that is more likely out is taken.
        """
        return np.array(self.schema.marker_names)[self._select_markers(fdr)].tolist()

    def sizes(self) -> pd.DataFrame:
        """Return the posterior of the number of clusters in the model, of any kind and of each."""
        total = self.probabilities.extract_sizes(self.probabilities.averages.mean)
        counts = self.models.sizes.reshape(-1, self.pairs.names.shape[1])
        both = counts[:, 1:].sum(axis=1)
        kinds = {"primary_only": counts[:, 0] - both, "both": both}
        columns = {name: np.bincount(x, minlength=total.size) / x.size for name, x in kinds.items()}
        return pd.DataFrame({"any": total} | columns).rename_axis("size")

    @property
    def mass_at_max_size(self) -> float:
        """The posterior probability of the largest size that ``max_size`` allows."""
        return float(self.probabilities.mass_at_max_size)

    def groups(self, min_correlation: float = 0.7) -> pd.DataFrame:
        """Return groups of clusters whose primaries correlate, and so substitute for each other.

        ``any`` is the probability that at least one is in the model, and ``several`` that more are.
        """
        return find_groups(self.pairs, self.models, self._inclusion[:, 0], min_correlation)

    def rank_stability(self, top: int = 10) -> pd.DataFrame:
        """Set the top clusters beside their rank, mean and SD over the folds (Table 2)."""
        check_integer("top", top, 1)
        if self.fold_inclusion is None:
            raise InputError("This fit has no cross-validation. Fit again with folds=10.")
        full = pd.Series(self._inclusion[:, 0], self.pairs.clusters)
        folds = pd.DataFrame(self.fold_inclusion, columns=full.index)
        columns = {
            "rank": full.rank(method="first", ascending=False).astype(int),
            "inclusion": full,
            "fold_rank": folds.mean().rank(method="first", ascending=False).astype(int),
            "fold_mean": folds.mean(),
            "fold_sd": folds.std(),
        }
        return pd.DataFrame(columns).sort_values("rank").head(top)

    def predict(self, data: Data, level: float | None = None) -> pd.DataFrame:
        """Return each row's probability of being a case, averaged over models, and its interval."""
        level = self.settings["level"] if level is None else level
        check_between("level", level, 0, 1)
        table = self.schema.read(data)
        covariates, markers = self.pairs.encode(self.schema, table)
        values = self.models.predict(self.posterior.coefficients, covariates, markers, level)
        return pd.DataFrame(values, table.index, ["estimate", "lower", "upper"])

    @property
    def converged(self) -> bool:
        has_problems = self._estimation_problems or self.settings["unconverged_folds"]
        return self._has_enough_draws and not has_problems

    def describe_convergence(self) -> str:
        diagnostics = (
            f"{self.posterior.describe_convergence()} The largest Monte Carlo error of a "
            f"probability is {self.probabilities.averages.error.max():.4f} (limit "
            f"{self.settings['max_error']})."
        )
        # The folds' fits share the whole fit's problems, and more draws would not remove those.
        folds = [] if self._estimation_problems else self.settings["unconverged_folds"]
        if folds:
            diagnostics += (
                f" The fits without fold {format_name_list(folds)} miss these limits or reach "
                "max_size."
            )
        remedy = SAMPLING_REMEDY if folds or not self._has_enough_draws else ""
        return " ".join([*self._estimation_problems, diagnostics]) + remedy

    @property
    def _has_enough_draws(self) -> bool:
        is_precise = self.probabilities.averages.error.max() <= self.settings["max_error"]
        return bool(is_precise and self.posterior.converged)

    @cached_property
    def _estimation_problems(self) -> list[str]:
        """Describe what the prior determines instead of the data, which R-hat cannot show."""
        names, max_size = [x.name for x in self.schema.covariates], self.settings["max_size"]
        return describe_estimation_problems(names, self.pairs, max_size, self.mass_at_max_size)

    def describe_limit(self) -> str | None:
        """Return a warning if the posterior mass at ``max_size`` affects the results."""
        limit, mass = self.settings["max_size"], self.mass_at_max_size
        if not is_size_limited(self.pairs, limit, mass):
            return None
        return (
            f"The model has max_size={limit} clusters with probability {mass:.2f}, so that limit "
            "lowers the inclusion probabilities. Raise max_size."
        )

    def notes(self) -> list[str]:
        selection, *rest = super().notes()
        sizes = self.sizes()["any"]
        size = (
            f"The model holds {np.dot(sizes, sizes.index):.1f} clusters on average, and the "
            f"most allowed ({sizes.index[-1]}) with probability {self.mass_at_max_size:.2g}."
        )
        validation_note = self.cross_validation.describe() if self.cross_validation else None
        model_notes = [
            self.pairs.describe(self.schema),
            size,
            self.describe_limit(),
            validation_note,
        ]
        return [selection, *filter(None, model_notes), *rest]

    def describe_method(self) -> str:
        settings, fdr = self.settings, self.settings["fdr"]
        prior = f"normal priors with scale {settings['primary_scale']:g}"
        pairing, rate = "", f", at a Bayesian false discovery rate of {fdr}" if fdr else ""
        if self.pairs.is_paired:
            beta = settings["secondary_prior"]
            probability = (
                "probability ½" if beta is None else "a Beta({:g}, {:g}) probability".format(*beta)
            )
            pairing = f" A cluster in the model carried its secondary marker with {probability}."
            prior += f" for primaries and {settings['secondary_scale']:g} for secondaries"
        model = (
            f"The probability that {self.schema.response} is {self.case!r} was modelled in "
            f"{self.pairs.cases.size:,} rows by logistic regression with Bayesian selection among "
            f"{len(self.pairs.names):,} clusters, after Kakourou and Mertens. The number of "
            f"clusters in the model was uniform from 0 to {self.sizes().index[-1]}.{pairing} "
            f"Coefficients of {'standardized ' * settings['standardize']}markers had {prior}, and "
            f"a Gamma prior with mean 1 and shape {settings['scale_shape']:g} on each precision. "
            f"A marker was selected if its posterior probability exceeded ½{rate}. The posterior "
            f"was sampled by Markov chain Monte Carlo with seed {settings['seed']}."
        )
        preprocessing = self.pairs.describe_preprocessing(self.schema)
        return " ".join([model, *preprocessing, *self._describe_set_method()])

    def plot(self, kind: str = "inclusion") -> "Figure":
        """Draw ``inclusion``, ``ratio``, ``effects``, ``combined`` or ``combined_scatter``, the
        paper's Figures 2 to 6, or the ``sizes`` or the ``chains``."""
        from jaxsel.paired.plots import draw_plot

        return draw_plot(self, kind)

    def figures(self) -> dict[str, "Figure"]:
        from jaxsel.paired.plots import get_available_plots

        figures: dict[str, Figure] = {
            plot.title: plot.draw(self) for plot in get_available_plots(self).values()
        }
        if self.cross_validation is not None:
            figures["Cross-validated probabilities"] = self.cross_validation.plot()
        return figures

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"Likeliest clusters": self.inclusion().nlargest(20, "any")}
        if len(groups := self.groups().query("any >= 0.1")):
            tables["Clusters that stand in for each other"] = groups
        if self.cross_validation is not None:
            tables["Cross-validation"] = self.cross_validation.metrics()
            tables["Ranks across folds"] = self.rank_stability()
        return tables

    def to_arviz(self, min_inclusion: float = 0.05) -> Any:
        """Return the draws for ArviZ, with the coefficients of all but the unlikeliest clusters.

        ``level`` is 0 for a cluster that is out, 1 for its primary alone and 2 for both.
        """
        import xarray as xr

        tree, cluster_indices = (
            self.to_tree(),
            np.flatnonzero(self._inclusion[:, 0] >= min_inclusion),
        )
        names, shape = self.pairs.names[cluster_indices], self.models.members.shape[:2]
        dense = np.reshape(
            [self.models.get_dense_draws(j) for j in cluster_indices.tolist()],
            (*names.shape, *shape),
        )
        coefficients = np.concatenate([self.posterior.coefficients, dense[names != ""]])
        draws = tree.children["posterior"].to_dataset().drop_dims("term")
        draws["coefficient"] = xr.DataArray(
            coefficients.transpose(1, 2, 0),
            {"term": self.posterior.terms + names[names != ""].tolist()},
            ("chain", "draw", "term"),
        )
        levels = (dense != 0).sum(axis=1, dtype=np.int8).transpose(1, 2, 0)
        draws["level"] = xr.DataArray(
            levels, {"cluster": names[:, 0]}, ("chain", "draw", "cluster")
        )
        draws["size"] = ("chain", "draw"), self.models.sizes[..., 0]
        tree["posterior"] = draws
        return convert_to_arviz(tree)

    @property
    def _inclusion(self) -> np.ndarray:
        return self.probabilities.marker_inclusion

    def _compute_inclusion_draws(self) -> InclusionDraws:
        names, (_, covariates, markers) = self.pairs.names, self.pairs.sample
        positions = self.pairs.flatten_by_marker(np.arange(names.size).reshape(names.shape))
        columns, residualize = markers.reshape(names.size, -1), create_residualizer(covariates.T)
        return InclusionDraws(
            scipy.sparse.csr_array(self.models.matrix[:, positions].T != 0),
            lambda indices: residualize(columns[positions[indices]].T).T,
            float(self.sizes()["any"].iloc[0]),
        )

    def _select_markers(self, fdr: float | None) -> np.ndarray:
        return self.pairs.flatten_by_marker(self.probabilities.select_markers(fdr))

    @cached_property
    def _default_summary(self) -> pd.DataFrame:
        return self._summarize(self.settings["level"])

    def _summarize(self, level: float) -> pd.DataFrame:
        n_fixed = len(self.posterior.terms)
        fixed = self.posterior.summarize_quantities(slice(n_fixed), level, n_fixed).drop(
            columns="borderline"
        )
        marker_sds = np.std(self.pairs.sample.markers, axis=-1) ** self.settings["standardize"]
        values = dict(zip(fixed.columns, self.models.summarize(level), strict=False))
        values["inclusion"] = self._inclusion
        values["inclusion_mcse"] = self.probabilities.extract_markers(
            self.probabilities.averages.error
        )
        values["combined_summary"] = self.models.compute_combined_summary(marker_sds)
        values["r_hat"], values["ess"], values["ess_tail"] = self.models.diagnose(
            self._inclusion > 0.5
        )
        columns = {name: self.pairs.flatten_by_marker(x) for name, x in values.items()}
        columns["selected"] = self._select_markers(self.settings["fdr"])
        markers = pd.DataFrame(columns, pd.Index(self.schema.marker_names, name="term"))
        return pd.concat([fixed, markers])

    def _serialize_fields(self) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
        groups = self.posterior.to_groups() | self.pairs.to_groups()
        groups |= {"models": self.models.to_group(), "probabilities": self.probabilities.to_group()}
        if self.cross_validation is not None:
            inclusion = ("fold", "cluster"), self.fold_inclusion
            groups["cross_validation"] = self.cross_validation.to_group().assign(
                inclusion=inclusion
            )
        return groups, {}

    @classmethod
    def _deserialize_fields(cls, tree: "xr.DataTree", metadata: dict[str, Any]) -> dict[str, Any]:
        pairs, groups = Pairs.from_groups(tree), {k: v.dataset for k, v in tree.children.items()}
        fields = {
            "pairs": pairs,
            "posterior": Posterior.from_groups(tree),
            "models": ModelDraws.from_group(groups["models"], len(pairs.names)),
            "probabilities": PosteriorProbabilities.from_group(
                groups["probabilities"], pairs.names.shape
            ),
        }
        if (group := groups.get("cross_validation")) is not None:
            fields["cross_validation"] = CrossValidation.from_group(group, pairs)
            fields["fold_inclusion"] = group["inclusion"].values
        return fields
