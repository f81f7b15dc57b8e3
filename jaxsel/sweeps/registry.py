"""The simulators and methods that a study file can name."""

from collections.abc import Callable

from jaxsel.differential.method import Differential
from jaxsel.differential.simulate import ExpressionSimulator
from jaxsel.gee.method import PGEE, PGS
from jaxsel.gee.simulate import RepeatedSimulator
from jaxsel.lmm.method import LMM
from jaxsel.lmm.simulate import CohortSimulator
from jaxsel.lmm.simulate_blocks import BlockSimulator
from jaxsel.lmm.simulate_outcomes import OutcomeSimulator
from jaxsel.network.method import NetworkGLS, PooledOLS, SparseGraph
from jaxsel.network.simulate import GraphSimulator, NetworkSimulator
from jaxsel.paired.method import Paired, SparseGroupLasso
from jaxsel.paired.simulate import PairsSimulator
from jaxsel.runtime.method_protocol import AbstractMethod, AbstractSimulator
from jaxsel.screening.method import Screen

SIMULATORS: dict[str, Callable[..., AbstractSimulator]] = {
    "cohort": CohortSimulator,
    "blocks": BlockSimulator,
    "outcomes": OutcomeSimulator,
    "pairs": PairsSimulator,
    "repeated": RepeatedSimulator,
    "graph": GraphSimulator,
    "network": NetworkSimulator,
    "expression": ExpressionSimulator,
}
METHODS: dict[str, Callable[..., AbstractMethod]] = {"lmm": LMM, "differential": Differential} | {
    method.name: method
    for method in (Paired, SparseGroupLasso, Screen, PGEE, PGS, SparseGraph, NetworkGLS, PooledOLS)
}
