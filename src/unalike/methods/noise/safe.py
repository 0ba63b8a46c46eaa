"""Suspending the clients that pull hardest against a consensus, and cleaning their rows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from unalike.core.channels import FEWEST, Channel
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.options import Count, NonNegative, Positive, PositiveShare
from unalike.core.part import task
from unalike.core.server import Server
from unalike.methods.blocks.classes import class_means
from unalike.methods.blocks.detectors import outlying
from unalike.methods.blocks.embedding import Encoder
from unalike.methods.blocks.handouts import insist
from unalike.methods.blocks.screening import Screening

_LLOYD_STEPS = 20


@dataclass(frozen=True, kw_only=True)
class Suspension(Screening):
    steps: int
    rho: float
    deviations: float
    clusters: int
    coverage: float
    channels = (
        *Screening.channels,
        Channel("probe", "a linear classifier", up="each", down=True, reveals="statistics"),
        Channel(
            "clusters",
            "the centres and radii of clusters in each class, for suspended clients to see",
            up="each",
            down=True,
            reveals="statistics",
        ),
    )

    def screen(self, server: Server, clients: list[int]) -> None:
        if not (duals := self._duals(server, clients)):
            return
        far = outlying(torch.stack([dual.norm() for dual in duals.values()]), self.deviations)
        if suspended := [client for client, out in zip(duals, far.tolist(), strict=True) if out]:
            trusted = insist(server, self.describe, sorted(duals.keys() - set(suspended)))
            if found := [each for answer in trusted.values() for each in answer["clusters"]]:
                insist(server, self.cleanse, suspended, {"clusters": found})

    def _duals(self, server: Server, clients: list[int]) -> dict[int, Tensor]:
        """Consensus ADMM. It holds each xᵢ + uᵢ, and reuses it when the client fails."""
        held: dict[int, Tensor] = {}
        duals: dict[int, Tensor] = {}
        anchors: dict[int, Tensor] = {}
        for _ in range(self.steps):
            for reply in server.ask(self.solve, clients, lambda k: {"probe": anchors.get(k)}):
                held[reply.client] = reply.message["probe"] + duals.get(reply.client, 0)
            if held:
                consensus = torch.stack(list(held.values())).mean(0)
                duals = {client: each - consensus for client, each in held.items()}
                anchors.update({client: consensus - duals.get(client, 0) for client in clients})
        return duals

    @task
    def solve(self, client: Client) -> None:
        """Minimise ½ · mean‖xθ − onehot(y)‖² + ρ/2 · ‖θ − anchor‖²."""
        if "system" not in client.memory:
            x = F.pad(client.memory["points"], (0, 1), value=1.0)
            y = F.one_hot(client.data.y, client.setup.schema.outputs).to(x)
            curvature = x.T @ x / len(x) + self.rho * torch.eye(x.shape[1]).to(x)
            client.memory["system"] = curvature.inverse(), x.T @ y / len(x)
        (inverse, pull), anchor = client.memory["system"], client.inbox["probe"]
        client.outbox["probe"] = inverse @ (pull if anchor is None else pull + self.rho * anchor)

    @task
    def describe(self, client: Client) -> None:
        y, found = client.data.y, []
        for label in y.unique().tolist():
            for members in _k_means(
                client.memory["points"][y == label], self.clusters, client.rng()
            ):
                centre = members.mean(0)
                radius = (members - centre).norm(dim=1).quantile(self.coverage)
                found.append({"label": label, "centre": centre, "radius": radius})
        client.outbox["clusters"] = found

    @task
    def cleanse(self, client: Client) -> None:
        sent, y = client.inbox["clusters"], client.data.y
        centres, radii = (torch.stack([each[key] for each in sent]) for key in ("centre", "radius"))
        own = y[:, None] == y.new_tensor([each["label"] for each in sent])
        inside = torch.cdist(client.memory["points"], centres) <= radii
        self.reject(client, ~(own & inside).any(1))


def _k_means(points: Tensor, count: int, draw: np.random.Generator) -> list[Tensor]:
    """The points of each cluster that is large enough for its centre to hide them."""
    count = max(1, min(count, len(points) // FEWEST))
    centres = points[draw.permutation(len(points))[:count].tolist()]
    for _ in range(_LLOYD_STEPS):
        owners = torch.cdist(points, centres).argmin(1)
        before, centres = centres, class_means(points, owners, count)[owners.unique()]
        if torch.equal(before, centres):
            break
    clusters = (points[owners == k] for k in range(count))
    return [members for members in clusters if len(members) >= FEWEST]


@method(
    family="label noise",
    paper="inspired by Xu et al., 2023",
    basis="outline",
    scenario={"options": {"steps": 2, "deviations": 0}},
)
def safe(
    steps: Count = 20,
    rho: Positive = 1.0,
    deviations: NonNegative = 3.0,
    clusters: Count = 3,
    coverage: PositiveShare = 0.95,
    encoder: Encoder = "inputs",
    width: Count = 32,
) -> Method:
    """Before training, clients far from a consensus keep only the rows that others vouch for.

    Rows are embedded as in `fed-dr-filter`, but stay on the client. All fit one least-squares
    classifier by `steps` of consensus ADMM. A client is suspended if the norm of its dual variable
    is so many median absolute `deviations` above the median. The others upload `clusters` k-means
    centres for each class, with radii that hold the `coverage` of their rows; a cluster of
    under five is left out. A suspended client keeps its rows that lie in a cluster of their own
    label. Most clients must be sound, and an honest one with unusual data is suspended too.
    """
    return Method(
        Suspension(
            steps=steps,
            rho=rho,
            deviations=deviations,
            clusters=clusters,
            coverage=coverage,
            encoder=encoder,
            width=width,
        )
    )
