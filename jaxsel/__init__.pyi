# The public API. lazy_loader reads this file and imports each name on first use.

from .data.joining import join_tables as join_tables
from .data.reading import pivot_markers as pivot_markers, read_table as read_table
from .differential.fit import fit_differential as fit_differential
from .differential.method import Differential as Differential
from .differential.result import DifferentialFit as DifferentialFit
from .differential.simulate import simulate_expression as simulate_expression
from .enrichment import enrich as enrich, plot_enrichment as plot_enrichment
from .errors import (
    ConvergenceWarning as ConvergenceWarning,
    InputError as InputError,
    ShrinkageWarning as ShrinkageWarning,
)
from .estimators import (
    LMMClassifier as LMMClassifier,
    LMMRegressor as LMMRegressor,
    NetworkGLSRegressor as NetworkGLSRegressor,
    PairedClassifier as PairedClassifier,
    PGEEClassifier as PGEEClassifier,
    PGEERegressor as PGEERegressor,
    PGSClassifier as PGSClassifier,
    PGSRegressor as PGSRegressor,
    ScreenSelector as ScreenSelector,
)
from .gee.method import PGEE as PGEE, PGS as PGS
from .gee.pgee import fit_pgee as fit_pgee
from .gee.pgs import fit_pgs as fit_pgs
from .gee.pgs_result import PGSFit as PGSFit
from .gee.result import PGEEFit as PGEEFit
from .gee.simulate import simulate_repeated as simulate_repeated
from .kernel_exports import (
    L1 as L1,
    L1L2 as L1L2,
    MCP as MCP,
    SCAD as SCAD,
    AbstractProcess as AbstractProcess,
    AbstractShrinkagePrior as AbstractShrinkagePrior,
    AbstractSmoothProcess as AbstractSmoothProcess,
    AdaptiveLasso as AdaptiveLasso,
    Brownian as Brownian,
    ElasticNet as ElasticNet,
    Exponential as Exponential,
    GroupLasso as GroupLasso,
    Horseshoe as Horseshoe,
    IntegratedBrownian as IntegratedBrownian,
    Lasso as Lasso,
    NormalGamma as NormalGamma,
    Ridge as Ridge,
    Scales as Scales,
    SpikeAndSlab as SpikeAndSlab,
)
from .lmm.comparison import compare as compare
from .lmm.fit import fit_lmm as fit_lmm
from .lmm.glmm_result import GLMMFit as GLMMFit
from .lmm.method import LMM as LMM
from .lmm.refits import Sensitivity as Sensitivity, sensitivity as sensitivity
from .lmm.result import LMMFit as LMMFit
from .lmm.simulate import simulate_cohort as simulate_cohort
from .lmm.simulate_outcomes import simulate_outcomes as simulate_outcomes
from .loading import load as load
from .network.gls import fit_network_gls as fit_network_gls
from .network.graph import fit_graph as fit_graph
from .network.graph_result import GraphFit as GraphFit
from .network.method import (
    NetworkGLS as NetworkGLS,
    PooledOLS as PooledOLS,
    SparseGraph as SparseGraph,
)
from .network.result import NetworkGLSFit as NetworkGLSFit
from .network.simulate import simulate_network as simulate_network
from .paired.fit import fit_paired as fit_paired
from .paired.isotopes import summarize_isotopes as summarize_isotopes
from .paired.lasso import fit_sparse_group_lasso as fit_sparse_group_lasso
from .paired.lasso_result import SparseGroupFit as SparseGroupFit
from .paired.method import Paired as Paired, SparseGroupLasso as SparseGroupLasso
from .paired.result import PairedFit as PairedFit
from .paired.simulate import simulate_pairs as simulate_pairs
from .power.estimate import estimate_power as estimate_power
from .power.result import PowerResult as PowerResult
from .runtime.method_protocol import Dataset as Dataset
from .screening.fit import screen as screen
from .screening.method import Screen as Screen
from .screening.result import ScreenResult as ScreenResult
from .sweeps.metrics import Trial as Trial
from .sweeps.result import SweepResult as SweepResult
from .sweeps.run import plan_sweep as plan_sweep, rebuild as rebuild, sweep as sweep
from .sweeps.study import Study as Study

__version__: str
