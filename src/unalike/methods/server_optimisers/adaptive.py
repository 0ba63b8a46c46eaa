"""Adaptive server steps."""

from dataclasses import dataclass

import torch

from unalike.core.method import Method, method
from unalike.core.options import BelowOne, Positive
from unalike.core.params import Params
from unalike.core.part import Part
from unalike.core.server import Server


@dataclass(frozen=True, kw_only=True)
class ServerAdagrad(Part):
    """Divides by the root of a second moment v. The others differ only in how they keep it."""

    lr: float
    beta1: float
    tau: float

    def second_moment(self, v: Params, squares: Params) -> Params:
        return v + squares

    def step(self, update: Params, server: Server) -> Params:
        state = server.state or {"m": update.zeros(), "v": update.zeros() + self.tau**2}
        m = self.beta1 * state["m"] + (1 - self.beta1) * update
        v = self.second_moment(state["v"], update * update)
        server.state.update(m=m, v=v)
        return self.lr * m / (v.map(torch.sqrt) + self.tau)


@dataclass(frozen=True, kw_only=True)
class ServerAdam(ServerAdagrad):
    beta2: float

    def second_moment(self, v: Params, squares: Params) -> Params:
        return self.beta2 * v + (1 - self.beta2) * squares


@dataclass(frozen=True, kw_only=True)
class ServerYogi(ServerAdagrad):
    beta2: float

    def second_moment(self, v: Params, squares: Params) -> Params:
        return v - (1 - self.beta2) * squares * (v - squares).map(torch.sign)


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


@method(
    family="server optimisers",
    paper="Reddi et al., 2021",
    basis="code: KarhouTam/FL-bench",
    tuned=("lr",),
)
def fedyogi(
    lr: Positive = 0.01, beta1: BelowOne = 0.9, beta2: BelowOne = 0.99, tau: Positive = 1e-3
) -> Method:
    """Like `fedadam`, but the server's step cannot grow abruptly when updates turn small.

    The second moment moves by v ← v − (1−β₂) · Δ² · sign(v − Δ²).
    """
    return Method(ServerYogi(lr=lr, beta1=beta1, beta2=beta2, tau=tau))


@method(
    family="server optimisers",
    paper="Reddi et al., 2021",
    basis="code: KarhouTam/FL-bench",
    tuned=("lr",),
)
def fedadagrad(lr: Positive = 0.01, beta1: BelowOne = 0.0, tau: Positive = 1e-3) -> Method:
    """The server divides the mean update Δ by the root of the sum of all its squares so far.

    v ← v + Δ² and w ← w + lr · Δ / (√v + τ), from v = τ². `beta1` adds momentum as in `fedadam`.
    """
    return Method(ServerAdagrad(lr=lr, beta1=beta1, tau=tau))
