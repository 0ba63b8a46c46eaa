"""Learning each client's noise matrix beside the classifier."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unalike.core import needs
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.options import NonNegative, Positive, PositiveShare, Whole
from unalike.core.part import Part
from unalike.core.training import Phases, Step
from unalike.methods.blocks.detectors import logits_of
from unalike.methods.blocks.screening import one_epoch, warm_up
from unalike.models.tasks import class_logits


@dataclass(frozen=True, kw_only=True)
class NoiseMatrix(Part):
    """Rows of the counts are true classes, and columns are labels."""

    diagonal: float
    elsewhere: float
    decay: float
    warmup: int | None
    requires = (needs.CLASSES,)

    def train(self, client: Client) -> Phases:
        setup, y = client.setup, client.data.y
        if (counts := client.state.get("counts")) is None:
            shape = (setup.schema.outputs,) * 2
            counts = y.new_full(shape, self.elsewhere, dtype=torch.float64)
            counts.fill_diagonal_(self.diagonal)
        moments: dict[str, Any] = {}
        for epoch in range(setup.epochs):
            # The floor keeps a label possible that the client has not seen for long.
            floored = counts.clamp(min=1e-30)
            client.given["logs"] = (floored / floored.sum(1, keepdim=True)).log()
            yield one_epoch(epoch, moments)
            if client.round > warm_up(setup, self.warmup, 10):
                logits = logits_of(client, client.model)
                luck = torch.from_numpy(client.rng(str(epoch)).gumbel(size=logits.shape))
                drawn = (logits + luck.to(logits)).argmax(1)
                seen = torch.bincount(drawn * len(counts) + y, minlength=counts.numel())
                counts = client.state["counts"] = self.decay * counts + seen.view_as(counts)

    def objective(self, step: Step) -> Tensor:
        logs = class_logits(step.output.logits).log_softmax(1)[:, : step.setup.schema.outputs]
        return -(logs + step.given["logs"].T[step.y].to(logs.dtype)).logsumexp(1)


@dataclass(frozen=True, kw_only=True)
class Diversity(Part):
    lam: float
    couples_rows = True

    def loss(self, step: Step) -> Tensor:
        chances = class_logits(step.output.logits).softmax(1)
        others = (chances.sum(0) - chances) / max(len(chances) - 1, 1)
        return self.lam * (chances * others).sum(1)


@method(
    family="label noise", paper="inspired by Zhou and Wang, 2024", basis="outline", tuned=("lam",)
)
def fedlnl(
    lam: NonNegative = 0.1,
    diagonal: Positive = 10.0,
    elsewhere: NonNegative = 0.1,
    decay: PositiveShare = 0.9,
    warmup: Whole | None = None,
) -> Method:
    """Each client learns a private matrix M of P(label | true class), and trains through it.

    The loss is −log (Mᵀp)[label], plus lam times the mean of p·p′ over pairs of rows in the batch,
    which favours diverse predictions. M normalises counts that start at `diagonal` and `elsewhere`.
    After each epoch they `decay`, and every row adds one for its label and a class drawn from p. An
    untrained model would make M uniform and the gradient vanish, so the counts rest during the
    `warmup` (10 rounds, or a quarter of the run).
    """
    matrix = NoiseMatrix(diagonal=diagonal, elsewhere=elsewhere, decay=decay, warmup=warmup)
    return Method(matrix, Diversity(lam=lam))
