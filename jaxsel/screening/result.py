"""The result of a screen."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import chdtri

from jaxsel.data.reading import Data
from jaxsel.data.terms import Feature
from jaxsel.errors import check_choice, format_name_list
from jaxsel.results.base import RegressionResult
from jaxsel.results.storage import table_from_group, table_to_group
from jaxsel.screening.joint import compute_mean
from jaxsel.screening.multiplicity import ADJUSTMENTS
from jaxsel.screening.trend import describe_adjustment, encode_spline

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

# Saved fits store a status by its index.
STATUSES = ["ok", "missing values", "infinite values", "constant", "collinear", "not converged"]
# The summary's column for the exponential of a slope, by family.
RATIO_NAMES = {"binomial": "odds_ratio", "poisson": "rate_ratio", "negative_binomial": "rate_ratio"}
_ADJUSTMENT_NAMES = {
    "bh": "Benjamini-Hochberg adjusted p-value",
    "storey": "Storey q-value",
    "bonferroni": "Bonferroni adjusted p-value",
    "none": "unadjusted p-value",
}


@dataclass(frozen=True, repr=False, eq=False)
class ScreenResult(RegressionResult):
    """What ``screen`` returns. ``joint`` holds the coefficients that ``predict`` uses."""

    kind: ClassVar[str] = "screen"
    title: ClassVar[str] = "Single-marker screen"
    selected_summary_title: ClassVar[str] = "Markers with the smallest p-values"

    table: pd.DataFrame
    joint: np.ndarray

    def summary(self) -> pd.DataFrame:
        """Return one row per marker, each from its own model. ``status`` explains an empty row."""
        return self.table.copy()

    def get_selected_summary(self) -> pd.DataFrame:
        """Return the selected markers, or at least the ten with the smallest p-values."""
        unused = {"p_bonferroni", "q_value"} - {ADJUSTMENTS[self.settings["adjust"]]}
        table = self.table.drop(columns=["status", "statistic", *unused])
        if ratio := RATIO_NAMES.get(self.family):
            # With both scales the adjusted p-values would not fit on a page.
            table = table.drop(columns=["estimate", "std_error", "lower", "upper"])
            table = table.rename(columns=lambda name: name.removeprefix(f"{ratio}_"))
        # These columns are shown only if some marker differs from the default value.
        for name, default_value in (("n_rows", self.settings["n_rows"]), ("at_bound", False)):
            if name in table and (table[name] == default_value).all():
                del table[name]
        return table.nsmallest(min(max(10, len(self.selected)), 1000), "p_value")

    @property
    def family(self) -> str:
        """The distribution of the response."""
        return self.settings.get("family", "gaussian")

    @property
    def inflation(self) -> float:
        """The median test statistic over its value under the null: near 1 if few markers matter."""
        return float(chdtri(1, self.table["p_value"].median()) / chdtri(1, 0.5))

    def predict(self, data: Data) -> pd.DataFrame:
        """Predict the mean from one regression on the covariates and the selected markers."""
        table, schema = self.schema.read(data), self.schema
        markers = (
            *(schema.markers[i] for i in self.settings["joint_markers"]),
            *(Feature(tuple(map(tuple, x))) for x in self.settings.get("joint_main_effects", ())),
        )
        columns = [
            schema.encode(table, schema.covariates),
            encode_spline(schema, self.settings, table),
            schema.encode(table, markers),
        ]
        predictor = schema.read_offset(table) + self.joint[0] + np.hstack(columns) @ self.joint[1:]
        return pd.DataFrame({"estimate": compute_mean(self.family, predictor)}, table.index)

    def plot(self, kind: str = "volcano") -> "Figure":
        """Draw the ``volcano`` plot or the ``qq`` plot."""
        from jaxsel.screening.plots import plot_qq, plot_volcano

        check_choice("kind", kind, ("volcano", "qq"))
        tested = self.table[self.table["status"] == "ok"]
        if kind == "qq":
            return plot_qq(tested, self.inflation)
        ratio = RATIO_NAMES.get(self.family)
        return plot_volcano(tested, f"Log {ratio.replace('_', ' ')}" if ratio else "Slope")

    def figures(self) -> dict[str, "Figure"]:
        return {"Volcano plot": self.plot(), "QQ plot": self.plot("qq")}

    def tables(self) -> dict[str, pd.DataFrame]:
        if "variances" not in self.settings:
            return {}
        variances = pd.DataFrame(self.settings["variances"], columns=["source", "variance"])
        return {"Variances without markers, by REML": variances.set_index("source")}

    @property
    def converged(self) -> bool:
        codes = self.table["status"].array.codes
        return STATUSES.index("ok") in codes and STATUSES.index("not converged") not in codes

    def notes(self) -> list[str]:
        selection, *other_notes = super().notes()
        notes, row_count = [selection], self.settings["n_rows"]
        if self.settings.get("between_subjects"):
            notes.append(
                f"Given the covariates, {self.schema.response} is constant within subject, so "
                "each test compares the subjects' means."
            )
        if self.settings.get("matched_sets"):
            notes.append(
                f"The levels of {self.schema.subject} have nearly fixed shares of cases, as "
                "matched sets do. The tests allow for that, but the odds ratios are marginal, and "
                "so nearer to 1 than those of conditional logistic regression."
            )
        if self.settings.get("null_separated"):
            notes.append(
                f"The covariates nearly separate the values of {self.schema.response}, as a level "
                "or a visit without events does, so their coefficients rest on the prior."
            )
        if "n_rows" in self.table:
            counts = self.table["n_rows"][self.table["status"] == "ok"]
            if incomplete_count := (counts < row_count).sum():
                notes.append(
                    f"{incomplete_count:,} marker(s) with missing values were tested on the rows "
                    f"where they are observed: at least {counts.min():,} of {row_count:,}."
                )
        if variances := self.settings.get("variances"):
            listed = ", ".join(f"{name} {variance:.3g}" for name, variance in variances)
            notes.append(f"Without markers, the variances are: {listed}.")
        return notes + other_notes

    def describe_convergence(self) -> str:
        statuses = self.table["status"]
        text = f"Tested {(statuses == 'ok').sum():,} markers."
        for status in STATUSES[1:]:
            if status != "constant" and len(names := statuses.index[statuses == status]):
                text += f" Not tested ({status}): {format_name_list(names)}."
        if not self.settings.get("null_converged", True):
            text += " The model without markers failed. Use fewer covariates, or trend='linear'."
        elif (statuses == "not converged").any():
            alternative = ", or use method='robust'" * (self.settings["method"] != "robust")
            text += f" Check whether those reproduce the response{alternative}."
        if len(names := statuses.index[(statuses == "ok") & self.table["estimate"].isna()]):
            text += (
                f" The fit that includes {format_name_list(names)} did not converge, so there is "
                "a p-value but no estimate."
            )
        if "at_bound" in self.table and (count := self.table["at_bound"].sum()):
            text += f" For {count:,}, flagged in `at_bound`, {self._describe_bound()}."
        return text

    def _describe_bound(self) -> str:
        if self.family != "gaussian":
            return "the marker nearly separates the responses, so its estimate rests on the prior"
        if self.settings["method"] == "gee":
            return "the working correlation is clipped to its bound, and is not an estimate"
        if self.settings["process"] == "none":
            return "the subject variance is at its lower bound of 0 (a singular fit)"
        return "a variance or the range of the process is at its bound (a singular fit)"

    def describe_method(self) -> str:
        settings = self.settings
        response = self.schema.response
        if self.schema.classes:
            response += f" = {self.schema.case}"
        curve = " The tests were also adjusted for a step function of time that the markers share."
        curve *= settings.get("shared_curve", False)
        products = " A product was tested beside its main effects."
        logarithms = " Markers entered as their logarithms to base 2." * bool(self.schema.logged)
        return (
            f"Each of {len(self.table):,} markers was tested against {response} in "
            f"{settings['n_rows']:,} rows, using {self._describe_test()}"
            f"{describe_adjustment(self.schema, settings)}{self._describe_offset()}.{curve}"
            f"{logarithms}{products * bool(settings.get('product_count'))} A marker was selected "
            f"if its {_ADJUSTMENT_NAMES[settings['adjust']]} was at most {settings['alpha']:g}."
        )

    def _describe_offset(self) -> str:
        if (name := self.schema.offset) is None:
            return ""
        return f", with the offset {f'log({name})' if self.schema.offset_takes_log else name}"

    def _describe_score_test(self) -> str:
        subject = [] if self.schema.subject is None else [self.schema.subject]
        factors = ", ".join([*subject, *map(":".join, self.schema.random_groups)])
        if self.family == "binomial":
            model, covariance = "a marginal logistic model", "exchangeable working correlations"
        else:
            model = "a log-linear model with negative binomial variance"
            covariance = "random intercepts"
        model += f" and {covariance} for {factors}" if factors else " of independent rows"
        correction = ", with a saddlepoint correction" * self.settings["small_sample"]
        return (
            f"a score test in {model}, fitted without the marker. The score's variance came from "
            f"the residuals' moments{correction}. Estimates are log "
            f"{RATIO_NAMES[self.family].replace('_', ' ')}s per unit of the marker"
        )

    def _describe_test(self) -> str:
        settings, process = self.settings, self.settings["process"]
        if self.family != "gaussian":
            return self._describe_score_test()
        if settings.get("between_subjects"):
            return "least squares on the subjects' means, by a t test"
        process = str(process if isinstance(process, str) else process["name"]).replace("_", " ")
        test = "a likelihood-ratio test" if settings["test"] == "lrt" else "a Wald test by REML"
        covariance, clusters = "an exchangeable working correlation", "subjects'"
        if variances := settings.get("variances"):
            sources = ", ".join(name for name, _ in variances[:-1])
            covariance, clusters = f"random intercepts for {sources}", "subjects' and groups'"
        model, correction = {
            "robust": (
                f"generalized least squares with {covariance} estimated without the marker, and "
                "sandwich errors",
                f", corrected for leverage, by a sign-flip test of the {clusters} scores backed by "
                "a Wald t test",
            ),
            "lmm": (
                "a linear mixed model with a random intercept"
                + f" and a stochastic process ({process})" * (process != "none")
                + f", by {test}",
                ", on Satterthwaite's degrees of freedom",
            ),
            "gee": (
                f"GEE with {settings['correlation']} working correlation and sandwich errors",
                ", corrected for leverage and referred to a t distribution",
            ),
            "ols": ("least squares, by a t test", ""),
        }[settings["method"]]
        return model + correction * settings["small_sample"]

    def _serialize_fields(self) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
        table = self.table.assign(status=self.table["status"].cat.codes)
        return {"summary": table_to_group(table)}, {"joint": self.joint.tolist()}

    @classmethod
    def _deserialize_fields(cls, tree: "xr.DataTree", metadata: dict[str, Any]) -> dict[str, Any]:
        table = table_from_group(tree.children["summary"].dataset)
        table["status"] = pd.Categorical.from_codes(table["status"], STATUSES)
        return {"table": table, "joint": np.array(metadata["joint"])}
