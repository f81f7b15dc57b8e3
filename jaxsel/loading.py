"""Opening a saved fit of any method, or a sweep."""

from pathlib import Path

from jaxsel.differential.result import DifferentialFit
from jaxsel.errors import InputError
from jaxsel.files import PathLike
from jaxsel.gee.pgs_result import PGSFit
from jaxsel.gee.result import PGEEFit
from jaxsel.lmm.glmm_result import GLMMFit
from jaxsel.lmm.result import LMMFit
from jaxsel.network.graph_result import GraphFit
from jaxsel.network.result import NetworkGLSFit
from jaxsel.output_files import recover_directory
from jaxsel.paired.lasso_result import SparseGroupFit
from jaxsel.paired.result import PairedFit
from jaxsel.results.base import Result
from jaxsel.results.storage import FIT_FILE, read_tree
from jaxsel.screening.result import ScreenResult
from jaxsel.sweeps.layout import MANIFEST_FILE
from jaxsel.sweeps.result import SweepResult
from jaxsel.sweeps.store import Store

_KINDS: dict[str, type[Result]] = {
    result.kind: result
    for result in (
        DifferentialFit,
        LMMFit,
        GLMMFit,
        PairedFit,
        SparseGroupFit,
        ScreenResult,
        PGEEFit,
        PGSFit,
        GraphFit,
        NetworkGLSFit,
    )
}


def load(path: PathLike) -> Result | SweepResult:
    """Open a file written by a fit's ``save``, or the output directory of a command or a sweep.

    They hold only arrays and JSON, so opening one never runs code.
    """
    path = Path(path).expanduser()
    recover_directory(path if path.is_dir() else path.parent)
    if (path / MANIFEST_FILE).exists() and not (path / FIT_FILE).exists():
        return SweepResult(Store(path))
    if path.is_dir():
        path /= FIT_FILE
    if not path.exists():
        raise InputError(f"There is no file {path}. Check the path.")
    kind, tree, metadata = read_tree(path)
    if kind not in _KINDS:
        raise InputError(f"{path} holds a {kind!r} fit, of a newer release. Upgrade jaxsel.")
    return _KINDS[kind].from_tree(tree, metadata)
