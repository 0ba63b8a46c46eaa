"""A filter on rows, by the labels of their neighbours among all clients."""

from dataclasses import dataclass

import torch
from torch.nn import functional as F

from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.options import Count, NonNegative
from unalike.core.part import task
from unalike.core.server import Server
from unalike.methods.blocks.detectors import nearest, votes
from unalike.methods.blocks.embedding import Encoder
from unalike.methods.blocks.handouts import insist
from unalike.methods.blocks.screening import Screening


@dataclass(frozen=True, kw_only=True)
class NeighbourFilter(Screening):
    neighbours: int
    noise: float
    channels = (
        *Screening.channels,
        Channel("points", "each row's embedding and label", up="each", reveals="rows"),
        Channel("kept", "which rows to keep", down=True),
    )

    def screen(self, server: Server, clients: list[int]) -> None:
        sent = {k: answer["points"] for k, answer in insist(server, self.show, clients).items()}
        if not sent:
            return
        points, y = (torch.cat([each[name] for each in sent.values()]) for name in "xy")
        graph, kept = nearest(points, self.neighbours, itself=False), None
        for _ in range(2):
            counts = votes(graph, y, server.setup.schema.outputs, kept)
            kept = counts.gather(1, y[:, None])[:, 0] >= counts.amax(1).clamp(min=1)
        assert kept is not None
        masks = dict(zip(sent, kept.split([len(each["y"]) for each in sent.values()]), strict=True))
        insist(server, self.keep, list(sent), lambda client: {"kept": masks[client]})

    @task
    def show(self, client: Client) -> None:
        # Drawn once, so that a server that asks again cannot average the noise away.
        if "shown" not in client.memory:
            points = F.normalize(client.memory["points"])
            noise = client.secret_rng().laplace(0, self.noise, points.shape)
            client.memory["shown"] = points + torch.from_numpy(noise).to(points)
        client.outbox["points"] = {"x": client.memory["shown"], "y": client.data.y}

    @task
    def keep(self, client: Client) -> None:
        self.reject(client, ~client.inbox["kept"])


@method(family="label noise", paper="inspired by Duan et al., 2022", basis="outline")
def fed_dr_filter(
    neighbours: Count = 10, noise: NonNegative = 0.0, encoder: Encoder = "inputs", width: Count = 32
) -> Method:
    """Before training, rows whose label loses a vote among all clients' nearest rows are dropped.

    Clients find `width` principal components of their pooled `inputs`, or of the initial `model`'s
    features. They upload each row's components, scaled to length one, with its label. A row stays
    if no label is more frequent among its neighbours; the vote is then repeated, counting only
    neighbours that stayed. Laplace `noise` of this scale blurs the components but not the labels,
    and no privacy is accounted for.
    """
    return Method(NeighbourFilter(neighbours=neighbours, noise=noise, encoder=encoder, width=width))
