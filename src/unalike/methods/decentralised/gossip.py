"""Gossip learning."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.model import Model
from unalike.core.options import PositiveShare
from unalike.core.params import Params
from unalike.core.part import Driver, task
from unalike.core.seeds import generator
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.methods.blocks.weights import PrivateModel


@dataclass(frozen=True, kw_only=True)
class Gossip(PrivateModel, Driver):
    """The engine's server only carries the messages. A round is one period of the timers."""

    ring: bool
    share: float
    mixes_models = deployable = False
    channels = (Channel("gossip", "a model and its age, for a neighbour", up="each", down=True),)
    requires = (needs.WHOLE_MODEL,)
    denies = (needs.AGGREGATION, needs.ROUNDS, needs.SELECTION)

    def check(self, setup: Setup) -> Iterable[str]:
        if setup.clients < 2:
            yield "one client has nobody to talk to. Use more."

    def drive(self, server: Server) -> None:
        nodes, draw = server.setup.clients, server.rng()
        timers = generator(server.setup.seed, "timers").random(nodes)
        senders = sorted(server.select(), key=lambda node: timers[node])
        hops = (
            draw.choice([1, -1], len(senders))
            if self.ring
            else draw.integers(1, nodes, len(senders))
        )
        busy: defaultdict[int, float] = defaultdict(float)
        for wave in waves(
            [(s, int(s + hop) % nodes) for s, hop in zip(senders, hops, strict=True)]
        ):
            offers = server.ask(self.offer, list(wave), wait=False)
            mail = {wave[offer.client]: offer.message for offer in offers}
            replies = server.train(list(mail), mail.__getitem__, wait=False)
            replies.failed += offers.failed
            server.accept(replies)
            for reply in (*offers, *replies):
                busy[reply.client] += reply.seconds
        server.wait_until(server.now + max(busy.values(), default=0))

    @task
    def offer(self, client: Client) -> None:
        values, where = _floats(client.model).flatten(), None
        if self.share < 1:
            drawn = client.rng().choice(len(values), math.ceil(self.share * len(values)), False)
            where = torch.as_tensor(drawn, dtype=torch.int32, device=values.device)
            values = values[where]
        age = client.state.get("age", 0)
        client.outbox["gossip"] = {"values": values, "where": where, "age": age}

    def receive(self, client: Client) -> None:
        sent, age, own = client.inbox["gossip"], client.state.get("age", 0), _floats(client.model)
        trust = sent["age"] / (age + sent["age"]) if age or sent["age"] else 0.5
        values, where = own.flatten(), slice(None) if sent["where"] is None else sent["where"]
        values[where] = values[where].lerp(sent["values"], trust)
        client.model = client.model.having(own.layout.unflatten(values))
        client.received = client.model.weights
        client.state["age"] = max(age, sent["age"])

    def reply(self, client: Client) -> None:
        client.state["age"] += client.rows_trained

    def observe(self, model: Model | None, server: Server) -> Model:
        shown = server.ask(self.show, range(server.setup.clients))
        rows, layout = shown.matrix("gossip")
        return server.model.having(layout.unflatten(rows.mean(0)))

    @task
    def show(self, client: Client) -> None:
        client.outbox["gossip"] = _floats(client.model)


def waves(messages: Sequence[tuple[int, int]]) -> list[dict[int, int]]:
    """(sender, receiver) pairs in batches that give the same result as taking them in turn."""
    made: list[dict[int, int]] = []
    written: Counter[int] = Counter()
    read: Counter[int] = Counter()
    for sender, receiver in messages:
        wave = max(written[sender], written[receiver], read[receiver])
        made += [{} for _ in range(wave + 1 - len(made))]
        made[wave][sender] = receiver
        written[receiver], read[sender] = wave + 1, wave
    return made


def _floats(model: Model) -> Params:
    return model.weights.without(model.architecture.counters)


@method(family="decentralised", paper="Hegedűs et al., 2021", basis="recalled")
def gossip_learning(
    graph: Literal["complete", "ring"] = "complete", share: PositiveShare = 1.0
) -> Method:
    """On its own timer each node sends its model to a random neighbour, which merges and trains.

    The two models are weighted by their ages, the rows that they have trained on. With a `share`
    under 1, only that part of the coordinates is sent. A round is one period, long enough for the
    busiest node, in which a cohort of timers fire. The shared model that is scored is the nodes'
    mean, which no node holds.
    """
    return Method(Gossip(ring=graph == "ring", share=share))
