"""FedAvgM."""

from dataclasses import dataclass

from unalike.core.method import Method, method
from unalike.core.options import BelowOne, Positive
from unalike.core.params import Params
from unalike.core.part import Part
from unalike.core.server import Server


@dataclass(frozen=True, kw_only=True)
class ServerMomentum(Part):
    beta: float
    lr: float
    nesterov: bool

    def step(self, update: Params, server: Server) -> Params:
        v = server.state["v"] = update + self.beta * server.state.get("v", Params())
        return self.lr * (update + self.beta * v if self.nesterov else v)


@method(
    family="server optimisers",
    paper="Hsu et al., 2019",
    basis="code: KarhouTam/FL-bench",
    tuned=("lr",),
)
def fedavgm(beta: BelowOne = 0.9, lr: Positive = 1.0, nesterov: bool = False) -> Method:
    """The server applies momentum to the mean update Δ.

    v ← βv + Δ and w ← w + lr · v, from v = 0. With `nesterov` the move is lr · (Δ + βv). Buffers
    are simply averaged.
    """
    return Method(ServerMomentum(beta=beta, lr=lr, nesterov=nesterov))
