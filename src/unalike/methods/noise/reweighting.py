"""A learned map from a row's loss to its weight."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.message import Message
from unalike.core.method import Method, method
from unalike.core.model import Architecture, Model, once_for_each
from unalike.core.optimizers import Adam
from unalike.core.options import Count, NonNegative, PositiveShare
from unalike.core.params import weighted_sum
from unalike.core.part import Part
from unalike.core.replies import Replies
from unalike.core.rows import Rows
from unalike.core.seeds import seeded
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.core.training import Phase, Phases, Step


@dataclass(frozen=True, kw_only=True)
class LearnedWeights(Part):
    owners: float
    hidden: int
    lr: float
    channels = (Channel("weigher", "a network from loss to weight", up="each", down=True),)
    requires = (needs.PUBLIC_DATA,)
    couples_rows = True

    def check(self, setup: Setup) -> Iterable[str]:
        if not len(_clean(setup)):
            yield "no public row has a label of the clients' classes. Name public data that do."

    def send(self, server: Server) -> Message:
        return {"weigher": server.state.get("weights", self._blank(server.setup).weights)}

    def receive(self, client: Client) -> None:
        client.given["weigher"] = self._blank(client.setup).having(client.inbox["weigher"])

    def objective(self, step: Step) -> Tensor:
        losses = super().objective(step)
        return losses * len(losses) * _shares(step, step.given["weigher"], losses)

    def reply(self, client: Client) -> Phases:
        setup, owners = client.setup, math.ceil(self.owners * client.setup.clients)
        if client.id >= owners or not self.lr or not len(own := _clean(setup)[client.id :: owners]):
            return
        x, y = own[np.resize(client.rng().permutation(len(own)), len(client.data))].take()
        weigher = client.given["weigher"].having()
        yield Phase(
            model=weigher,
            columns={"x": x, "y": y},
            parts=(TrialStep(rate=setup.rate(client.id, client.round)),),
            given={"classifier": client.model},
            optimizer=Adam(lr=self.lr),
        )
        client.outbox["weigher"] = weigher.weights

    def conclude(self, replies: Replies, server: Server) -> None:
        sent = [(r.message["weigher"], r.weight) for r in replies if "weigher" in r.message]
        if total := sum(weight for _, weight in sent):
            server.state["weights"] = weighted_sum(sent) / total

    def _blank(self, setup: Setup) -> Model:
        return _constant_weigher(setup.model.architecture, self.hidden, setup.seed)


@dataclass(frozen=True, kw_only=True)
class TrialStep(Part):
    """Descends the loss that one weighted step of the classifier would leave on clean rows."""

    rate: float
    couples_rows = True

    def objective(self, step: Step) -> Tensor:
        classifier = step.given["classifier"]
        start, layout = classifier.params.flatten(), classifier.params.layout

        def losses(at: Tensor, x: Tensor, y: Tensor) -> Tensor:
            model = classifier.having(layout.unflatten(at))
            return step.setup.task.loss(step.run(model, x, training=False).logits, y)

        def weighted(at: Tensor) -> Tensor:
            each = losses(at, step.x, step.y)
            return each * _shares(step, step.model(), each)

        moved = start - self.rate * step.input_gradient(weighted, start)
        x, y = step.columns["x"], step.columns["y"]
        # Taken apart by the chain rule, since cuDNN cannot differentiate in evaluation mode.
        slope = step.input_gradient(lambda at: losses(at, x, y), moved)
        return (slope.detach() * moved).sum() / len(x)


def _shares(step: Step, weigher: Model, losses: Tensor) -> Tensor:
    """The sigmoid of the weigher's output for each loss, scaled to sum to one."""
    return F.logsigmoid(step.run(weigher, losses.detach()[:, None]).logits[:, 0]).softmax(0)


def _clean(setup: Setup) -> Rows:
    assert setup.public is not None
    y = setup.public.y.reshape(len(setup.public), -1)
    return setup.public[(y.isfinite() if y.is_floating_point() else y >= 0).any(1)]


@once_for_each
def _constant_weigher(architecture: Architecture, hidden: int, seed: int) -> Model:
    like = architecture.output.logits
    with seeded(seed, "weigher"):
        layers = nn.Linear(1, hidden), nn.ReLU(), (last := nn.Linear(hidden, 1))
    nn.init.zeros_(last.weight)
    return Model.of(nn.Sequential(*layers).to(like), like.new_zeros(2, 1))


@method(
    family="label noise",
    paper="inspired by Chen et al., 2023",
    basis="outline",
    scenario={"rounds": 2, "batch_size": 12},
    tuned=("lr",),
)
def loss_reweight(
    owners: PositiveShare = 0.2, hidden: Count = 100, lr: NonNegative = 1e-3
) -> Method:
    """A small shared network weighs each row by its loss, and learns from clients with clean rows.

    Its sigmoid outputs are normalised in each batch, and start out equal. The labelled public rows
    are the clean ones, and are dealt to the `owners`, the first share of the clients. After its
    training, an owner passes over its rows again: Adam moves the network to lower the clean loss
    that one weighted step of the classifier would leave. The server averages the owners' networks.
    """
    return Method(LearnedWeights(owners=owners, hidden=hidden, lr=lr))
