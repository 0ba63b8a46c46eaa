"""Pre-training on masked inputs, then learning from the labels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unalike.core import needs
from unalike.core.client import Client
from unalike.core.message import Message
from unalike.core.method import Method, method
from unalike.core.optimizers import Adam
from unalike.core.options import BelowOne, Count, Positive, PositiveShare
from unalike.core.replies import Replies
from unalike.core.seeds import generator
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.core.training import Phase, Phases, Step
from unalike.methods.blocks.self_supervised import TOP, Topped, on_top
from unalike.methods.blocks.views import hiding


@dataclass(frozen=True, kw_only=True)
class MaskedThenLabelled(Topped):
    pretrain: float
    mask: float
    lr: float
    epochs: int | None
    freeze: bool
    labelled: float
    holders: float
    denies = (needs.GRADIENT_DESCENT,)

    def check(self, setup: Setup) -> Iterable[str]:
        if not setup.model.architecture.input_dtype.is_floating_point:
            yield "it reconstructs numbers, and these inputs are tokens. Choose another method."

    def widths(self, setup: Setup) -> Iterable[int]:
        return (math.prod(setup.schema.shape),)

    def start(self, server: Server) -> None:
        # Settled once, so that a run which is extended does not go back to pre-training.
        server.state["until"] = math.floor(self.pretrain * server.setup.rounds + 1e-9)

    def send(self, server: Server) -> Message:
        return super().send(server) if server.round <= server.state["until"] else {}

    def receive(self, client: Client) -> None:
        if TOP in client.inbox:
            client.given["pretrains"] = True
        else:
            client.data = client.data[self._with_labels(client)]

    def train(self, client: Client) -> Phases:
        if TOP in client.inbox:
            for phase in self.train_both(client, self.top(client.setup, client.inbox)):
                yield replace(phase, optimizer=Adam(lr=self.lr), epochs=self.epochs)
        else:
            yield Phase(trainable=client.model.architecture.head if self.freeze else None)

    def objective(self, step: Step) -> Tensor:
        if "pretrains" not in step.given:
            return super().objective(step)
        hidden = hiding(step.x, self.mask, step.setup.schema, step.random)
        features = step.run(step.model(), torch.where(hidden, 0, step.x)).features.flatten(1)
        errors, hidden = on_top(step, features) - step.x.flatten(1), hidden.flatten(1)
        return (errors.square() * hidden).sum(1) / hidden.sum(1)

    def conclude(self, replies: Replies, server: Server) -> None:
        if server.round < server.state["until"]:
            super().conclude(replies, server)
        else:
            server.state.pop(TOP, None)

    def _with_labels(self, client: Client) -> Tensor:
        """Which of the client's rows have a label: the same ones in every round."""
        holds = client.id < self.holders * client.setup.clients
        count = math.ceil(self.labelled * len(client.data) - 1e-9) * holds
        order = generator(client.setup.seed, "labelled", client.id).permutation(len(client.data))
        return torch.as_tensor(order < count)


@method(family="unsupervised", paper="inspired by Yan et al.", basis="outline", tuned=("lr",))
def unsup_pretrain(
    pretrain: BelowOne = 0.5,
    mask: Annotated[float, Field(gt=0, lt=1)] = 0.6,
    lr: Positive = 3e-3,
    epochs: Count | None = None,
    freeze: bool = False,
    labelled: PositiveShare = 1.0,
    holders: PositiveShare = 1.0,
) -> Method:
    """Clients first learn to fill in hidden parts of their inputs, and only then read labels.

    For the share `pretrain` of the rounds, the share `mask` of each row's columns or patches is set
    to zero. The body and a linear decoder minimise the squared error there, and both are averaged.
    That loss has small gradients, so it has Adam at its own `lr`, for `epochs` or else the run's.
    Then the decoder is dropped and FedAvg follows, on the head alone with `freeze`.

    To study scarce labels, let only the first `holders` of the clients have any, and for only the
    share `labelled` of their rows. With `pretrain=0` that is FedAvg on the same labels. A method
    that trains a model of its own beside this one, such as `fedavg-ft`, may still read the others.
    """
    shares = {"pretrain": pretrain, "mask": mask, "labelled": labelled, "holders": holders}
    return Method(MaskedThenLabelled(**shares, lr=lr, epochs=epochs, freeze=freeze))
