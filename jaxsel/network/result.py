"""A fitted network GLS."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from jaxsel.data.reading import Data
from jaxsel.errors import InputError, check_choice, format_name_list
from jaxsel.network.criteria import choose_strength_index
from jaxsel.network.estimates import ChosenEstimates, Estimates, compute_t_intervals
from jaxsel.network.graph_result import CRITERION_NAMES, METHOD_NAMES, GraphFit
from jaxsel.network.pca import Components
from jaxsel.results.base import RegressionResult
from jaxsel.results.saved_keys import deserialize_fields, serialize_fields
from jaxsel.results.storage import arrays_from_group, arrays_to_group

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

PLUG_IN_NOTE = "Plug-in intervals reuse the rows that chose the weights, so they are too narrow."
DIFFERENCE_LEVEL = 0.05
# From each field to its key in a saved fit.
COMPONENT_KEYS = {
    "means": "means",
    "sds": "spreads",
    "loadings": "loadings",
    "explained_variance_ratios": "shares",
}
ESTIMATE_KEYS = {
    "centres": "centres",
    "scales": "scales",
    "means": "means",
    "units": "units",
    "slopes": "slopes",
    "residual_sds": "spreads",
    "inverse_gram": "unscaled",
    "p_differ": "p_differ",
    "weights": "weights",
    "covariances": "covariances",
    "degrees_of_freedom": "freedoms",
    "model_variances": "modelled",
    "plug_in_variances": "by_power",
}


@dataclass(frozen=True, repr=False, eq=False)
class NetworkGLSFit(RegressionResult):
    """What ``fit_network_gls`` returns. ``graph`` is the path of the residuals' graphs."""

    kind: ClassVar[str] = "network_gls"
    title: ClassVar[str] = "Network GLS"
    selected_summary_title: ClassVar[str] = "Shared slopes"

    graph: GraphFit
    components: Components
    estimates: Estimates

    @property
    def covariates(self) -> list[str]:
        """Labels of the slopes."""
        return [feature.name for feature in self.schema.covariates] + self.components.names

    @property
    def strength(self) -> float:
        """The chosen penalty."""
        return self.graph.strength

    @property
    def weights(self) -> pd.Series:
        """Each response's weight. They sum to 1, and some may be negative."""
        weights = self.estimates.weights[self.settings["chosen"]]
        return pd.Series(weights, pd.Index(self.graph.nodes, name="response"), name="weight")

    def summary(self, level: float | None = None) -> pd.DataFrame:
        """Return the shared slopes, each ``selected`` if its interval excludes zero.

        ``p_slopes_differ`` tests whether the responses do share it. The intercept is the weighted
        mean of theirs.
        """
        chosen = self.get_chosen_estimates()
        return chosen.build_summary_table(self.covariates, self._get_level(level)).to_frame()

    def get_chosen_estimates(self) -> ChosenEstimates:
        """Return the estimates at the chosen strength."""
        settings, index = self.settings, self.settings["chosen"]
        variance = self.graph.path_columns["variance"][index]
        return ChosenEstimates(
            self.estimates, index, variance, settings["n_rows"], settings["standardize"]
        )

    def response_slopes(self, level: float | None = None) -> pd.DataFrame:
        """Return each response's own least-squares slopes, indexed by term and response."""
        estimates = self.estimates
        errors = np.outer(np.sqrt(np.diag(estimates.inverse_gram)), estimates.residual_sds)
        columns = compute_t_intervals(
            estimates.slopes.ravel(),
            errors.ravel(),
            self.settings["degrees_of_freedom"],
            self._get_level(level),
        )
        names = [self.covariates, self.graph.nodes]
        return pd.DataFrame(columns, pd.MultiIndex.from_product(names, names=["term", "response"]))

    def path(self) -> pd.DataFrame:
        """Return each strength's graph and criteria, and the ``variance`` of its weighted mean."""
        return self.graph.path().drop(columns="cv", errors="ignore")

    def solutions(self) -> pd.DataFrame:
        """Return the slopes at the strengths of least variance, AIC and BIC."""
        estimates, tables = self.estimates, {}
        for criterion in ("variance", "aic", "bic"):
            index = choose_strength_index(self.graph.path_columns, criterion)
            columns = compute_t_intervals(
                values=estimates.slopes @ estimates.weights[index],
                errors=np.sqrt(np.diag(estimates.covariances[index])),
                degrees_of_freedom=estimates.degrees_of_freedom[index],
                level=self._get_level(None),
            )
            columns["strength"] = self.graph.strengths[index]
            tables[criterion] = pd.DataFrame(columns, self.covariates)
        return pd.concat(tables, names=["criterion", "term"])

    def variance_profile(self, covariance: Any = None) -> pd.DataFrame:
        """Return each strength's estimates of the variance of the weighted mean response.

        A slope's variance is that times a constant. Given the errors' true ``covariance``, in the
        order of the responses, they are ratios to the true variance, as in the paper's Figure 1.
        """
        estimates = self.estimates
        columns = {"precision": estimates.model_variances} | {
            f"power {d}": x for d, x in enumerate(estimates.plug_in_variances.T)
        }
        if self.settings["variance"] == "cross_fit":
            columns["cross-fitted"] = self.graph.path_columns["variance"]
        profile = self.graph.tabulate_by_strength(columns)
        if covariance is None:
            return profile
        if np.shape(covariance) != (len(self.graph.nodes),) * 2:
            raise InputError("covariance must be a matrix with one row and column per response.")
        return profile.div(
            np.sum(estimates.weights @ np.asarray(covariance) * estimates.weights, axis=1), axis=0
        )

    def loadings(self) -> pd.DataFrame:
        """Return the predictors' loadings. ``attrs["shares"]`` has each component's variance."""
        index = pd.Index(self.schema.marker_names, name="predictor")
        table = pd.DataFrame(self.components.loadings, index, self.components.names)
        table.attrs["shares"] = self.components.explained_variance_ratios.tolist()
        return table

    def predict(self, data: Data, level: float | None = None) -> pd.DataFrame:
        """Return the expected weighted mean response, with its confidence interval.

        If the slopes are standardized, it is in SDs from the mean.
        """
        table = self.schema.read(data)
        predicted = self.get_chosen_estimates().summarize_linear(
            self._encode_points(table), np.ones(len(table)), self._get_level(level)
        )
        return pd.DataFrame(predicted, table.index, columns=["estimate", "lower", "upper"])

    def predict_responses(self, data: Data) -> pd.DataFrame:
        """Return each response's expected value, from its own intercept and the shared slopes."""
        table, estimates = self.schema.read(data), self.estimates
        shifts = self._encode_points(table) @ estimates.slopes @ self.weights.to_numpy()
        return pd.DataFrame(
            estimates.means + estimates.units * shifts[:, None], table.index, self.graph.nodes
        )

    def plot(self, kind: str = "slopes", *, covariance: Any = None) -> "Figure":
        """Draw the shared ``"slopes"`` over the responses' own, or the ``"variance"`` profile."""
        from jaxsel.network.plots import plot_slopes, plot_variance_profile

        check_choice("kind", kind, ("slopes", "variance"))
        if kind == "variance":
            return plot_variance_profile(
                self.variance_profile(covariance), self.strength, covariance is not None
            )
        return plot_slopes(
            self.summary().iloc[1:], self.estimates.slopes, self.settings["standardize"]
        )

    def figures(self) -> dict[str, "Figure"]:
        figures = {"Slopes": self.plot(), "Variance profile": self.plot("variance")}
        return figures | {"Network of the residuals": self.graph.plot()}

    def tables(self) -> dict[str, pd.DataFrame]:
        slopes = pd.DataFrame(self.estimates.slopes.T, self.weights.index, self.covariates)
        largest = self.weights.abs().nlargest(200).index
        by_response = pd.concat([self.weights, slopes.add_prefix("slope of ")], axis=1).loc[largest]
        tables = {"The largest weights, with those responses' own slopes": by_response}
        if self.settings["variance"] == "plug_in":
            tables["The paper's solutions"] = self.solutions()
        if self.components.names:
            loadings = self.loadings()
            tables["Largest loadings"] = loadings.loc[
                loadings.abs().max(axis=1).nlargest(200).index
            ]
        return tables | {"Path": self.path()}

    def get_selected_summary(self) -> pd.DataFrame:
        return self.summary()

    @property
    def converged(self) -> bool:
        return self.graph.converged

    def describe_convergence(self) -> str:
        return self.graph.describe_convergence()

    def describe_selection(self) -> str:
        return (
            f"Of the slopes shared by {len(self.graph.nodes):,} responses, the interval excludes "
            f"zero for {format_name_list(self.selected, 20) or 'none'}."
        )

    def notes(self) -> list[str]:
        selection, *rest = super().notes()
        notes, p_values = [], np.asarray(self.estimates.p_differ)
        differ = np.array(self.covariates)[p_values < DIFFERENCE_LEVEL / p_values.size].tolist()
        if differ:
            notes.append(
                f"THE RESPONSES' SLOPES DIFFER for {format_name_list(differ, 20)}. There the "
                f"shared slope is only a weighted mean, with {(self.weights < 0).sum():,} negative "
                "weight(s), and need not be typical of any response. See response_slopes()."
            )
        if self.settings["variance"] == "plug_in":
            notes.append(PLUG_IN_NOTE)
        elif not np.ptp(self.weights):
            notes.append(
                "No graph beat equal weights, so this is least squares of the mean response."
            )
        if self.components.names:
            notes.append(
                f"{len(self.components.names)} principal component(s) hold "
                f"{self.components.explained_variance_ratios.sum():.0%} of the predictors' "
                "variance."
            )
        return [selection, *notes, *rest]

    def describe_method(self) -> str:
        settings = self.settings
        errors = f"were cross-fitted over {settings['folds']} folds of the rotated residuals"
        if settings["variance"] == "plug_in":
            errors = "came from the plug-in sandwich"
        if settings["standardize"]:
            errors += ", with a jackknife for the estimated SDs"
        return (
            f"{len(self.graph.nodes):,} {'standardized ' * settings['standardize']}responses in "
            f"{settings['n_rows']:,} samples were regressed on {', '.join(self.covariates)} by "
            "generalized least squares, with an intercept for each response and shared slopes. The "
            f"residuals' precision matrix was estimated by {METHOD_NAMES[settings['method']]}, at "
            f"λ = {self.strength:.3g}, chosen by {CRITERION_NAMES[settings['criterion']]}. "
            f"Standard errors {errors}, and intervals use the t distribution."
        )

    def _encode_points(self, table: pd.DataFrame) -> np.ndarray:
        values = self.schema.encode(table, self.schema.covariates + self.schema.markers)
        covariates, predictors = np.split(values, [len(self.schema.covariates)], axis=1)
        columns = np.column_stack([covariates, self.components.compute_scores(predictors)])
        return (columns - self.estimates.centres) / self.estimates.scales

    def _get_level(self, level: float | None) -> float:
        return self.settings["level"] if level is None else level

    def _serialize_fields(self) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
        groups, metadata = self.graph._serialize_fields()
        groups["components"] = arrays_to_group(serialize_fields(self.components, COMPONENT_KEYS))
        estimates = self.estimates._replace(p_differ=np.asarray(self.estimates.p_differ))
        groups["estimates"] = arrays_to_group(serialize_fields(estimates, ESTIMATE_KEYS))
        return groups, metadata

    @classmethod
    def _deserialize_fields(cls, tree: "xr.DataTree", metadata: dict[str, Any]) -> dict[str, Any]:
        components, estimates = (
            arrays_from_group(tree.children[name].dataset) for name in ("components", "estimates")
        )
        return {
            "graph": GraphFit.from_tree(tree, metadata),
            "components": Components(**deserialize_fields(components, COMPONENT_KEYS)),
            "estimates": Estimates(**deserialize_fields(estimates, ESTIMATE_KEYS)),
        }
