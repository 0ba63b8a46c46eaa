"""Differential privacy for whole clients, with noise that a trusted server adds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from unalike.core import needs
from unalike.core.channels import MODEL, SIZE
from unalike.core.client import Client
from unalike.core.errors import require
from unalike.core.params import Params
from unalike.core.part import Guarantee, Reducer
from unalike.core.replies import Replies
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.privacy.accounting import sampled_gaussian_epsilon


@dataclass(frozen=True, kw_only=True)
class NoisyMean(Guarantee, Reducer):
    """Samples, clips, adds noise and accounts in one place, so that the four cannot disagree."""

    noise: float
    clip: float
    delta: float
    covers = (MODEL.name,)
    when_empty = True
    requires = (needs.ROUNDS, needs.ONE_MODEL)
    denies = (needs.SINGLE_UPDATES, needs.ENCODING, needs.ROUTING)

    def check(self, setup: Setup) -> Iterable[str]:
        require("dp_accounting", extra="privacy")
        return ()

    def select(self, server: Server, available: np.ndarray, count: int) -> Sequence[int]:
        return list(available[server.secret_rng().random(len(available)) < _rate(server.setup)])

    def protect(self, client: Client) -> None:
        if MODEL.name in client.outbox:
            share = float(self.shares(np.array(len(client.data))))
            client.outbox[MODEL.name] = client.outbox[MODEL.name].clipped(self.clip) * share

    def reduce(self, channel: str, replies: Replies, server: Server) -> Params:
        like = server.shared(server.model).get(channel, Params())
        draw = server.secret_rng("noise")
        noise = like.map(lambda value: torch.as_tensor(draw.standard_normal(value.shape)).to(value))
        total = noise * (self.noise * self.clip) + replies.sum(channel).total
        return total / (_rate(server.setup) * self.population(server))

    def shares(self, rows: np.ndarray) -> np.ndarray:
        """What the update of a client with so many rows counts for; at most 1."""
        return np.ones_like(rows)

    def population(self, server: Server) -> float:
        """All clients' shares, added up."""
        return server.setup.clients

    def guarantee(self, server: Server, rounds: int) -> dict[str, Any]:
        rate = _rate(server.setup)
        seeded = "anyone who knows the seed, from which the noise is derived"
        return {
            "epsilon": sampled_gaussian_epsilon(self.noise, rate, rounds, self.delta),
            "delta": self.delta,
            "unit": "client",
            "relation": "add or remove",
            "sampling": f"Poisson at a rate of {rate:.4g}",
            "trusted": "the server",
            "accountant": "RDP (dp-accounting)",
            "not_covered": [
                "evaluation scores",
                "the profile of the split, row counts and the shared encoding",
                "who took part or dropped out, as traffic, times and abandoned secure sums show it",
                "the models and layers that clients keep to themselves",
                "tuning",
                *([] if server.setup.deployed else [seeded]),
            ],
        }


@dataclass(frozen=True, kw_only=True)
class WeightedNoisyMean(NoisyMean):
    """A client counts for its rows over `cap`, up to 1. The sum of these is taken to be public."""

    cap: int
    channels = (SIZE,)

    def shares(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(np.minimum(rows / self.cap, 1))

    def population(self, server: Server) -> float:
        return float(self.shares(server.sizes()).sum())


def _rate(setup: Setup) -> float:
    return setup.cohort / setup.clients
