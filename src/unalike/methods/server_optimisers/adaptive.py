"""Adaptive server steps."""

from dataclasses import dataclass

import torch

from unalike.core.method import Method, method
from unalike.core.options import BelowOne, Positive
from unalike.core.params import Params
from unalike.core.part import Part
from unalike.core.server import Server


@dataclass(frozen=True, kw_only=True)
class ServerAdam(Part):
    lr: float
    beta1: float
    beta2: float
    tau: float

    def step(self, update: Params, server: Server) -> Params:
        state = server.state or {"m": update.zeros(), "v": update.zeros() + self.tau**2}
        m = self.beta1 * state["m"] + (1 - self.beta1) * update
        v = self.beta2 * state["v"] + (1 - self.beta2) * update * update
        server.state.update(m=m, v=v)
        return self.lr * m / (v.map(torch.sqrt) + self.tau)


@method(
    family="server optimisers",
    paper="Reddi et al., 2021",
    basis="code: KarhouTam/FL-bench",
    suits=("any",),
    tuned=("lr",),
)
def fedadam(
    lr: Positive = 0.01, beta1: BelowOne = 0.9, beta2: BelowOne = 0.99, tau: Positive = 1e-3
) -> Method:
    """The server applies Adam to the mean update Δ, without bias correction.

    m ← β₁m + (1−β₁)Δ, v ← β₂v + (1−β₂)Δ², w ← w + lr · m / (√v + τ), from m = 0 and v = τ².
    Buffers are simply averaged.
    """
    return Method(ServerAdam(lr=lr, beta1=beta1, beta2=beta2, tau=tau))
