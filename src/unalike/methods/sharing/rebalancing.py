"""Augmentation that evens out the classes of the whole federation."""

from dataclasses import dataclass

import numpy as np
import torch

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.options import Share
from unalike.core.params import Params
from unalike.core.part import task
from unalike.core.rows import Rows
from unalike.core.server import Server
from unalike.methods.blocks.classes import class_counts
from unalike.methods.blocks.handouts import Handout, collect, joined
from unalike.methods.blocks.inputs import NUMBERS, numbers, varied


@dataclass(frozen=True, kw_only=True)
class Rebalancing(Handout):
    alpha: float
    channels = (
        Channel(
            "tallies", "its number of rows of each class, once", up="each", reveals="statistics"
        ),
        Channel("growth", "the factor by which each class is to grow, once", down=True),
    )
    requires = (needs.CLASSES, NUMBERS)

    @task
    def count(self, client: Client) -> None:
        client.outbox["tallies"] = Params(counts=class_counts(client)[None])

    def make(self, server: Server) -> Params:
        if not (sent := joined(collect(server, self.count, "tallies"))):
            return sent
        totals = sent["counts"].sum(0).double()
        ratios = torch.where(totals > 0, totals[totals > 0].mean() / totals, 1)
        return Params(factors=ratios.clamp(min=1) ** self.alpha)

    def receive(self, client: Client) -> None:
        if not (kept := self.kept(client)):
            return
        rows, draw = client.data, client.rng()
        copies = (kept["factors"][rows.y] - 1).cpu().numpy() + draw.random(len(rows))
        if len(which := np.repeat(np.arange(len(rows)), copies.astype(int))):
            x = varied(numbers(rows, client.setup), which, client.setup.schema, draw)
            client.data = Rows.join([rows, Rows.of(x, rows[which].y)])


@method(family="data augmentation", paper="Duan et al., 2019", basis="recalled")
def vanilla_aug(alpha: Share = 0.67) -> Method:
    """Clients add varied copies of their rows of the classes that are rare across the federation.

    They send their class counts once. A class whose total n is under the mean n̄ then grows by a
    factor of (n̄ / n)^alpha, rounded at random. Pictures are shifted, turned and zoomed; other rows
    get a little Gaussian noise. Unlike the paper's, the copies are new in each round, and vary in
    contrast in place of shear. This is the first half of Astraea, without its mediators.
    """
    return Method(Rebalancing(alpha=alpha))
