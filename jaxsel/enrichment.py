"""Pathway enrichment among selected markers, or among the genes that they target."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxsel.data.identifiers import normalize_labels
from jaxsel.data.names import normalize_name
from jaxsel.data.reading import Data, read_table
from jaxsel.data.sets import read_sets
from jaxsel.differential.result import DifferentialFit
from jaxsel.errors import InputError, check_flag, format_name_list
from jaxsel.files import PathLike
from jaxsel.results.base import RegressionResult
from jaxsel.screening.multiplicity import adjust_benjamini_hochberg

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def enrich(
    selection: RegressionResult | DifferentialFit | Iterable[str],
    pathways: PathLike | Mapping[str, Iterable[str]],
    *,
    targets: Data | None = None,
    background: Iterable[str] | None = None,
    ease: bool = True,
    term: str | None = None,
) -> pd.DataFrame:
    """Test each pathway for over-representation of the selected genes.

    Returns one row per pathway, by p-value: its ``genes`` in the background, their ``hits``,
    those ``expected``, a one-sided ``p_value`` by Fisher's exact test, the Benjamini-Hochberg
    ``fdr``, and the ``score`` -log₁₀ FDR. ``unmatched`` counts the selected markers that lead to
    no gene in any pathway, and ``attrs["unmatched"]`` names them. Names match whatever their type
    or letter case, unless one list has two names that differ only in case.

    Parameters
    ----------
    selection
        A fit, or markers' names.
    pathways
        A GMT file, or each pathway's genes.
    targets
        A table whose first two columns are a marker and a gene that it targets. By default each
        marker is a gene.
    background
        The markers that could have been selected. By default those that the fit tested or, for a
        list of names, every gene in a pathway. Genes in no pathway never count.
    ease
        Whether to subtract one hit (Hosack et al., 2003), so that one gene is never significant.
    term
        For a fit of ``fit_differential``, the term, coefficient or contrast whose selected markers
        to test. By default, the markers that are selected for any term.
    """
    from scipy.stats import hypergeom

    check_flag("ease", ease)
    if isinstance(selection, DifferentialFit):
        tested_markers = selection.get_adjusted_p_values(term).dropna().index
        background = tested_markers if background is None else background
        selection = selection.get_selected(term)
    elif term is not None:
        raise InputError("`term` applies to a fit of fit_differential. Leave it out.")
    elif isinstance(selection, RegressionResult):
        estimates = selection.summary()["estimate"][selection.schema.marker_names]
        background = estimates.dropna().index.tolist() if background is None else background
        selection = selection.selected
    selected, markers = _normalize_names(selection), _normalize_names(background)
    sets = {name: _normalize_names(genes) for name, genes in read_sets(pathways).items()}
    links = None if targets is None else _read_targets(targets)
    spellings = _find_spellings([*sets.values(), markers, selected], links)
    sets = {name: {spellings[gene] for gene in genes} for name, genes in sets.items()}
    selected, markers = ({spellings[name] for name in names} for names in (selected, markers))
    links = None if links is None else links.map(spellings.__getitem__)

    def find_genes(names: set[str]) -> set[str]:
        return names if links is None else set(links["gene"][links["marker"].isin(names)])

    universe = annotated = set().union(*sets.values())
    if background is not None:
        if outside := selected - markers:
            raise InputError(
                f"{format_name_list(sorted(outside))} is selected but not in the background."
            )
        universe = annotated & find_genes(markers)
    selected_genes = find_genes(selected) & universe
    if not universe or (selected and not selected_genes and background is None):
        known = annotated if links is None else links["marker"].unique()
        raise InputError(
            f"No marker leads to a gene in a pathway. Markers are named like "
            f"{format_name_list(sorted(markers or selected), 3)}, and the "
            f"{'pathways' if links is None else 'targets'} have "
            f"{format_name_list(sorted(known), 3)}; pathways' genes are like "
            f"{format_name_list(sorted(annotated), 3)}. Use the same names, or give `targets`."
        )
    matched = annotated if links is None else set(links["marker"][links["gene"].isin(annotated)])
    unmatched = sorted(selected - matched)
    tested = {name: genes & universe for name, genes in sets.items() if genes & universe}
    sizes, hits = np.array(
        [(len(genes), len(genes & selected_genes)) for genes in tested.values()]
    ).T
    p_values = hypergeom.sf(
        hits - 1 - ease, len(universe), sizes, max(len(selected_genes) - ease, 0)
    )
    adjusted_p_values = adjust_benjamini_hochberg(p_values)
    columns = {
        "genes": sizes,
        "hits": hits,
        "expected": sizes * len(selected_genes) / len(universe),
        "p_value": p_values,
        "fdr": adjusted_p_values,
        "score": np.abs(np.log10(np.maximum(adjusted_p_values, 1e-300))),
        "hit_genes": [", ".join(sorted(genes & selected_genes)) for genes in tested.values()],
        "unmatched": len(unmatched),
    }
    table = pd.DataFrame(columns, pd.Index(list(tested), name="pathway"))
    table.attrs["unmatched"] = unmatched
    return table.sort_values("p_value", kind="stable")


def plot_enrichment(
    tables: pd.DataFrame | Mapping[str, pd.DataFrame], pathways: Sequence[str] | None = None
) -> "Figure":
    """Draw the scores of one or several selections, for ``pathways`` or the top 15 (Figure 2)."""
    from jaxsel.results.plots import label_rows

    tables_by_name = {"": tables} if isinstance(tables, pd.DataFrame) else tables
    scores = pd.DataFrame({name: table["score"] for name, table in tables_by_name.items()}).fillna(
        0
    )
    names = scores.max(axis=1).nlargest(15).index if pathways is None else pd.Index(pathways)
    if len(unknown := names.difference(scores.index)):
        raise InputError(f"No table has the pathway {format_name_list(unknown)}. Check its name.")
    figure, axes = label_rows(names[::-1], height=0.12 * (1 + len(tables_by_name)))
    rows, thickness = np.arange(len(names))[::-1], 0.8 / len(tables_by_name)
    bars = [
        axes.barh(rows + 0.4 - (index + 0.5) * thickness, scores.loc[names, name], thickness)
        for index, name in enumerate(tables_by_name)
    ]
    axes.axvline(-np.log10(0.05), color="gray", linewidth=0.8, linestyle="--")
    axes.set_xlabel("Enrichment score, −log₁₀ FDR (dashed: 5%)")
    if len(tables_by_name) > 1:
        axes.legend(bars, [name.replace("$", r"\$") for name in tables_by_name], frameon=False)
    return figure


def _normalize_names(names: Iterable[Any] | None) -> set[str]:
    values = [] if names is None else [names] if isinstance(names, str) else list(names)
    # read_sets writes a missing member as text.
    return set(normalize_labels(pd.Series(values, dtype=object)).dropna()) - {"nan", "None", "<NA>"}


def _find_spellings(lists: list[set[str]], links: pd.DataFrame | None) -> dict[str, str]:
    """Map each name to its first spelling in any letter case.

    Case is significant where one list has both spellings, as of the fly genes dl and Dl.
    """
    keys = [Counter(map(normalize_name, names)) for names in lists]
    case_sensitive = {key for counts in keys for key, count in counts.items() if count > 1}
    names = [name for names in lists for name in names]
    names += [] if links is None else [*links["gene"].unique(), *links["marker"].unique()]
    first: dict[str, str] = {}
    return {
        name: name
        if (key := normalize_name(name)) in case_sensitive
        else first.setdefault(key, name)
        for name in names
    }


def _read_targets(targets: Data) -> pd.DataFrame:
    table = read_table(targets, summary_rows="keep")
    if table.shape[1] < 2:
        raise InputError("`targets` needs two columns: a marker, and a gene that it targets.")
    # In a file without a header, the first link is read as the header. A real one matches nothing.
    marker, gene = (
        normalize_labels(pd.Series([name, *table[name].tolist()], dtype=object))
        for name in table.columns[:2]
    )
    return pd.DataFrame({"marker": marker, "gene": gene}).dropna()
