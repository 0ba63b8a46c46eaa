"""FedProto."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.message import Message
from unalike.core.method import Method, method
from unalike.core.options import NonNegative
from unalike.core.params import Params
from unalike.core.part import Part
from unalike.core.replies import Replies
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.core.training import Step
from unalike.methods.blocks import features
from unalike.methods.blocks.weights import PrivateModel


@dataclass(frozen=True, kw_only=True)
class Prototypes(Part):
    lam: float
    channels = (
        Channel(
            "prototypes",
            "each class's mean feature and count",
            up="each",
            down=True,
            reveals="statistics",
        ),
    )
    requires = (needs.CLASSES, needs.BODY)

    def check(self, setup: Setup) -> Iterable[str]:
        return features.nearest_obstacles(setup)

    def start(self, server: Server) -> None:
        classes, like = server.setup.schema.outputs, server.model.architecture.output.features
        server.state["means"] = like.new_zeros(classes, features.common_width(server.setup))
        server.state["known"] = like.new_zeros(classes, dtype=torch.bool)

    def send(self, server: Server) -> Message:
        return {"prototypes": dict(server.state)}

    def receive(self, client: Client) -> None:
        client.given.update(client.inbox["prototypes"])

    def loss(self, step: Step) -> Tensor:
        wanted = step.given["means"][step.y]
        errors = features.pooled(step.output.features, wanted.shape[1]) - wanted
        return self.lam * errors.square().mean(1) * step.given["known"][step.y]

    def reply(self, client: Client) -> None:
        found = client.infer(client.model).features
        found = features.pooled(found, features.common_width(client.setup))
        classes, counts = (y := client.data.y).unique(return_counts=True)
        means = (classes[:, None] == y).to(found) @ found / counts[:, None]
        client.outbox["prototypes"] = Params(classes=classes, means=means, counts=counts)

    def conclude(self, replies: Replies, server: Server) -> None:
        old = server.state["means"]
        sums, counts = torch.zeros_like(old), torch.zeros_like(old[:, :1])
        for sent in (reply.message["prototypes"] for reply in replies):
            sums[sent["classes"]] += sent["means"] * sent["counts"][:, None]
            counts[sent["classes"]] += sent["counts"][:, None]
        server.state["means"] = torch.where(counts > 0, sums / counts, old)
        server.state["known"] = server.state["known"] | (counts[:, 0] > 0)

    def personalise(self, client: Client) -> None:
        sent = client.inbox["prototypes"]
        client.model = features.predicting_nearest(client.model, sent["means"], sent["known"])


@method(
    family="prototypes",
    paper="Tan et al., 2022",
    basis="code: TsingZ0/HtFLlib",
    suits=("label", "traffic"),
    tuned=("lam",),
)
def fedproto(lam: NonNegative = 1.0) -> Method:
    """Clients keep their models, and share only each class's mean feature, its prototype.

    The loss gains lam · MSE(feature, prototype of its class). The server takes the mean by counts,
    and a client predicts the nearest prototype. Features of different widths are averaged down to
    the narrowest.
    """
    return Method(PrivateModel(), Prototypes(lam=lam))
