"""Learning features without labels: losses over two views, and a network on top of the features."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.message import Message
from unalike.core.model import Architecture, Model, once_for_each
from unalike.core.part import Part
from unalike.core.replies import Replies
from unalike.core.seeds import seeded
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.core.training import Phase, Phases, Step
from unalike.methods.blocks.views import view

TOP = "top"


def contrastive(views: Tensor, temperature: float, others: Tensor | None = None) -> Tensor:
    """SimCLR's loss for each row: each of its two views must pick out the other by cosine.

    Args:
        views: The vectors of all rows' first views, then those of their second.
        others: Vectors of length one that are further wrong answers.
    """
    z, count = F.normalize(views, dim=1), len(views)
    itself = torch.eye(count, dtype=torch.bool, device=z.device)
    scores = (z @ z.T / temperature).masked_fill(itself, -torch.inf)
    if others is not None:
        scores = torch.cat([scores, z @ (others.T / temperature)], 1)
    right = (z * z.roll(count // 2, 0)).sum(1) / temperature
    return (scores.logsumexp(1) - right).reshape(2, -1).mean(0)


def siamese(predictions: Tensor, projections: Tensor) -> Tensor:
    """SimSiam's loss for each row: −cosine(one view's prediction, the other's fixed projection).

    Both are laid out as the `views` of `contrastive`.
    """
    wanted = projections.detach().roll(len(projections) // 2, 0)
    return -F.cosine_similarity(predictions, wanted).reshape(2, -1).mean(0)


def features_of_views(step: Step) -> Tensor:
    """The model's features of a view of each row of the batch, then of a second view of each."""
    views = view(torch.cat([step.x, step.x]), step.setup.schema, step.random)
    return step.run(step.model(), views).features.flatten(1)


def on_top(step: Step, features: Tensor) -> Tensor:
    """What the phase's partner `TOP` makes of the features."""
    return step.run(step.model(TOP), features).logits


def perceptron(setup: Setup, *widths: int) -> Model:
    """Dense layers of these widths, with ReLU between them, that take the first model's features.

    Every party gets the same initial weights.
    """
    return _perceptron(setup.model.architecture, setup.seed, widths).having()


@once_for_each
def _perceptron(architecture: Architecture, seed: int, widths: tuple[int, ...]) -> Model:
    features, layers = architecture.output.features.flatten(1), list[nn.Module]()
    with seeded(seed, "perceptron", *widths):
        for before, after in itertools.pairwise((features.shape[1], *widths)):
            layers += [nn.Linear(before, after), nn.ReLU()]
    return Model.of(nn.Sequential(*layers[:-1]).to(features.dtype), features)


@dataclass(frozen=True, kw_only=True)
class Topped(Part):
    """The base of parts that train a network on top of the features, such as a projector.

    The server averages it on a channel of its own, so it is never part of the model that is saved.
    """

    channels: ClassVar[tuple[Channel, ...]] = (
        Channel(TOP, "layers above the features down, their change up", up="mean", down=True),
    )
    requires: ClassVar[tuple[needs.Need, ...]] = (needs.BODY, needs.ONE_MODEL, needs.ROUNDS)

    def widths(self, setup: Setup) -> Iterable[int]:
        """Those of the network's layers."""
        raise NotImplementedError

    def top(self, setup: Setup, holder: Message) -> Model:
        """The network, with the weights in a client's inbox or in the server's state."""
        return perceptron(setup, *self.widths(setup)).having(holder.get(TOP))

    def send(self, server: Server) -> Message:
        return {TOP: self.top(server.setup, server.state).weights}

    def train_both(self, client: Client, top: Model, **columns: Tensor) -> Phases:
        """Train the model's body together with `top`, whose change goes into the outbox."""
        body = client.model.architecture.body
        yield Phase(trainable=body, partners={TOP: top}, columns=columns)
        client.outbox[TOP] = top.weights - client.inbox[TOP]

    def conclude(self, replies: Replies, server: Server) -> None:
        server.state[TOP] = self.top(server.setup, server.state).weights + replies.sum(TOP).mean
