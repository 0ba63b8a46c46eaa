"""IFCA."""

import math
from dataclasses import dataclass
from typing import ClassVar

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.message import Message
from unalike.core.method import Method, method
from unalike.core.model import Model
from unalike.core.options import Count
from unalike.core.params import Params, weighted_sum
from unalike.core.part import Router, weights_in
from unalike.core.replies import Sum
from unalike.core.server import Server
from unalike.methods.blocks.weights import EqualWeights


@dataclass(frozen=True, kw_only=True)
class LowestLoss(Router):
    """Candidates after the first hold only the weights in which they may differ from it."""

    clusters: int
    channels = (Channel("candidates", "every cluster's model", down=True),)
    denies: ClassVar[tuple[needs.Need, ...]] = (needs.ONE_MODEL,)

    def start(self, server: Server) -> None:
        for k in range(1, self.clusters):
            drawn = server.setup.fresh(k).weights.without(self._common(server))
            server.models[str(k)] = server.model.having(drawn)

    def extract(self, server: Server, group: str) -> None:
        return None

    def send(self, server: Server) -> Message:
        first, *others = (weights_in(server.shared(model)) for model in server.models.values())
        return {"candidates": [first, *(other.without(self._common(server)) for other in others)]}

    def load(self, client: Client) -> Model:
        sent = client.inbox["candidates"]
        models = [client.assemble(client.own, sent[0] | weights) for weights in sent]
        losses = [math.inf if math.isnan(loss) else loss for loss in map(client.mean_loss, models)]
        client.group = str(best := losses.index(min(losses)))
        return models[best]

    def _common(self, server: Server) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True, kw_only=True)
class LowestLossHead(LowestLoss):
    """The body moves by the mean over all clusters' clients."""

    requires = (needs.HEAD, needs.WHOLE_MODEL)
    denies = (needs.ONE_MODEL, needs.ONE_REDUCTION)

    def merge(self, server: Server, updates: dict[str, Sum]) -> dict[str, Params]:
        own = super().merge(server, updates)
        everyone = sum(update.clients for update in updates.values())
        body = weighted_sum((u.total, u.clients / everyone) for u in updates.values())
        first = next(iter(own.values()))
        body = body.only(self._common(server))
        return {group: own.get(group, first.zeros()) | body for group in server.models}

    def _common(self, server: Server) -> tuple[str, ...]:
        return server.model.architecture.body


@method(
    family="clustering",
    paper="Ghosh et al., 2020",
    basis="code: jichan3751/ifca",
    suits=("feature",),
)
def ifca(clusters: Count = 2, share_body: bool = False) -> Method:
    """The server keeps several models, and each client trains the one with its lowest loss.

    All are sent down and one comes back. A model moves by the plain mean of its clients' updates,
    and stays as it is if nobody picks it. With `share_body` only the heads differ. The outcome
    depends on the initial weights, so try a few seeds.
    """
    return Method((LowestLossHead if share_body else LowestLoss)(clusters=clusters), EqualWeights())
