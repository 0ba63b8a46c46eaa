"""Federated analytics that steer a GAN toward domains that no client has."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.options import Count, NonNegative, Positive
from unalike.core.params import Params, weighted_sum
from unalike.core.part import task
from unalike.core.server import Server
from unalike.core.training import Phases, Step
from unalike.methods.blocks.classes import class_counts
from unalike.methods.blocks.generators import GAN_BATCH, Gan, one_hot
from unalike.methods.blocks.handouts import Handout, collect, joined, payloads
from unalike.methods.blocks.inputs import NUMBERS, channel_moments, numbers, picks

_STOCK = 256  # the rows that a client generates in a round, for its batches to draw from


@dataclass(frozen=True, kw_only=True)
class DomainGan(Handout):
    """A code is a label's one-hot form, and then a weight for each client."""

    share: float
    rounds: int
    steps: int
    lr: float
    channels = (
        Channel(
            "analytics",
            "its class counts, and the mean and deviation of each input channel, once",
            up="each",
            reveals="statistics",
        ),
        Channel(
            "domain-gan",
            "a generator that imitates its rows, for all clients to use, and the critic",
            up="each",
            down=True,
            reveals="statistics",
        ),
    )
    requires = (needs.CLASSES, NUMBERS)

    @task
    def describe(self, client: Client) -> None:
        x = numbers(client.data, client.setup)
        means, deviations = (x, 0 * x) if x.ndim == 2 else channel_moments(x, client.setup.schema)
        variance = deviations.square().mean(0) + means.var(0, correction=0)
        found = Params(counts=class_counts(client), mean=means.mean(0), deviation=variance.sqrt())
        client.outbox["analytics"] = found.map(lambda value: value[None])

    def make(self, server: Server) -> Params:
        if not (sent := collect(server, self.describe, "analytics")):
            return Params()
        setup, facts, domains = server.setup, joined(sent), torch.tensor(list(sent))
        classes = setup.schema.outputs
        weights = Gan.of(setup, classes + setup.clients).weights()
        templates = weights["generator/templates"].clone()
        templates[classes + domains] = facts["mean"].expand(-1, *setup.schema.shape).flatten(1)
        weights["generator/templates"] = templates
        for turn in range(self.rounds):
            cohort = np.sort(server.rng().permutation(list(sent))[: setup.cohort]).tolist()
            replies = server.ask(
                self.play, cohort, {"domain-gan": weights | {"turn": torch.tensor(turn)}}
            )
            changes = payloads(replies, "domain-gan").values()
            weights += weighted_sum((change, 1 / len(changes)) for change in changes)
        totals, moments = facts["counts"].sum(0), torch.cat([facts["mean"], facts["deviation"]], 1)
        return Gan.of(setup, classes + setup.clients, weights).weights("generator") | {
            "rarity": torch.where(totals > 0, 1 / totals, 0),
            "domains": domains,
            "moments": moments.flatten(1),
        }

    @task
    def play(self, client: Client) -> Phases:
        setup, sent = client.setup, client.inbox["domain-gan"]
        purpose = f"gan {int(sent['turn'])}"
        rows = client.data[client.rng(purpose).choice(len(client.data), self.steps * GAN_BATCH)]
        x, y = numbers(rows, setup), rows.y
        domain = one_hot(torch.full_like(y, client.id), setup.clients, x)
        codes = torch.cat([one_hot(y, setup.schema.outputs, x), domain], 1)
        gan = Gan.of(setup, codes.shape[1], sent)
        contest = gan.contest(x, codes, self.steps, self.lr)
        moments = client.memory.setdefault("moments", {})
        yield replace(contest, memory=moments, purpose=purpose)
        client.outbox["domain-gan"] = gan.weights() - sent

    def parcel(self, made: Params, server: Server, client: int) -> Params:
        """Each domain's pull, by its distance; even for a client that gave no moments."""
        moments, domains = made["moments"], made["domains"].to(server.setup.device)
        distances = (moments - moments[domains == client][:, None]).norm(dim=2).sum(0)
        pull = moments.new_zeros(server.setup.clients)
        pull[domains] = distances if distances.any() else 1
        return made.without(("moments", "domains")) | {"pull": pull / pull.sum()}

    def receive(self, client: Client) -> None:
        if not (self.share and (kept := self.kept(client))):
            return
        setup, draw, pull = client.setup, client.rng(), kept["pull"]
        chances, concentration = (v.double().cpu().numpy() for v in (kept["rarity"], pull))
        y = draw.choice(len(chances), _STOCK, p=chances / chances.sum())
        mixtures = np.zeros((_STOCK, len(pull)))
        mixtures[:, concentration > 0] = draw.dirichlet(concentration[concentration > 0], _STOCK)
        codes = torch.as_tensor(np.hstack([np.eye(len(chances))[y], mixtures])).to(pull)
        x = Gan.of(setup, codes.shape[1], kept).sample(codes, setup, client.infer, draw)
        client.given.update(x=x, y=torch.as_tensor(y, device=x.device))

    def loss(self, step: Step) -> Tensor | float:
        if not step.given:
            return 0.0
        # BatchNorm needs two rows.
        count = min(max(math.ceil(self.share * step.setup.batch_size), 2), _STOCK)
        pick = picks(step, _STOCK, count)
        x, y = step.given["x"][pick], step.given["y"][pick]
        return self.share * step.setup.task.loss(step.run(step.model(), x).logits, y).mean()


@method(
    family="data augmentation",
    paper="inspired by Zhang et al., 2024",
    basis="outline",
    scenario={"rounds": 2, "cohort": 3, "batch_size": 10, "options": {"rounds": 2, "steps": 1}},
    tuned=("share",),
)
def fa_fdg(
    share: NonNegative = 0.5, rounds: Count = 10, steps: Count = 3, lr: Positive = 0.01
) -> Method:
    """Batches gain generated rows of rare classes, from mixtures of the other clients' domains.

    Each client is a domain, and first sends its class counts and its inputs' moments, by channel or
    by column. Before the first round, a small dense GAN, conditioned on label and domain, is
    averaged `rounds` times, after `steps` steps of each of a cohort. A batch then gains `share`
    times as many rows, and the loss `share` times their CE. A label's chance is inverse to its
    total. Domains mix by a Dirichlet draw, in proportion to their distance from the client's own.

    The design is this project's own, from a short description of the paper.
    """
    return Method(DomainGan(share=share, rounds=rounds, steps=steps, lr=lr))
