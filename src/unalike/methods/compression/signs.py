"""One bit for each entry."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from unalike.core import needs
from unalike.core.channels import MODEL
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.options import BelowOne, Positive
from unalike.core.params import Layout, Params
from unalike.core.part import Direction, Reducer, Sender
from unalike.core.replies import Replies
from unalike.core.server import Server
from unalike.core.training import Phase, Phases
from unalike.methods.blocks.bits import packed_signs, unpacked_signs
from unalike.methods.blocks.quantisers import Lossy, as_vector, uniform
from unalike.methods.blocks.ternary import Ternary
from unalike.methods.blocks.weights import EqualWeights


@dataclass(frozen=True, kw_only=True)
class Signs(Lossy):
    """Each entry arrives as 1 or −1."""

    packs = True

    def encode(self, values: Params, sender: Sender) -> tuple[Params, Any]:
        return Params(), packed_signs(values.flatten())

    def decode(self, values: Params, note: Any, layout: Layout) -> Params:
        return layout.unflatten(unpacked_signs(note, layout.size))


@dataclass(frozen=True, kw_only=True)
class MajorityVote(Reducer):
    lr: float
    momentum: float
    denies = (needs.ENCODING, needs.TRUE_UPDATES)

    def train(self, client: Client) -> Phases:
        yield Phase(steps=1)

    def reply(self, client: Client) -> None:
        if self.momentum and MODEL.name in client.outbox:
            slope = client.outbox[MODEL.name] / client.setup.rate(client.id, client.round)
            before = client.state.get(client.group, slope.zeros())
            mean = (1 - self.momentum) * slope + self.momentum * before
            client.state[client.group] = client.outbox[MODEL.name] = mean

    def reduce(self, channel: str, replies: Replies, server: Server) -> Params:
        factor = server.setup.schedules[0].factor(server.round - 1, server.setup.rounds)
        return replies.sum(channel).total.map(torch.sign) * (self.lr * factor)


@dataclass(frozen=True, kw_only=True)
class Votes(Ternary):
    """For steps of one size or none, between which lies only the rounding of the weights."""

    def chosen(self, values: Params) -> Params:
        half = values.flatten().abs().max() / 2
        return values.map(lambda value: value * (value.abs() > half))


@method(
    family="compression",
    paper="Bernstein et al., 2019",
    basis="code: jiaweizzhao/signSGD-with-Majority-Vote",
    tuned=("lr",),
)
def signsgd(lr: Positive = 1e-3, momentum: BelowOne = 0.0) -> Method:
    """Clients send the signs of one batch's gradient, and each weight moves `lr` with the majority.

    A gradient of zero counts as positive, and a tied weight stays. Only the vote goes back down.
    With `momentum=0.9` it is Signum: the sign is that of the client's running mean of gradients.
    The run's schedule scales `lr`, and its `epochs` do not apply. A round is one step, so it needs
    many more rounds than other methods.
    """
    vote = MajorityVote(lr=lr, momentum=momentum)
    return Method(vote, EqualWeights(), Signs(), Votes(direction="down", feedback=True))


@dataclass(frozen=True, kw_only=True)
class NoisySigns(Lossy):
    noise: float
    gaussian: bool
    packs = True

    def encode(self, values: Params, sender: Sender) -> tuple[Params, Any]:
        vector = as_vector(values)
        client = sender.id if isinstance(sender, Client) else 0
        spread = self.noise * sender.setup.rate(client, sender.round)
        drawn, gain = 2 * uniform(vector, sender) - 1, 1.0
        if self.gaussian:
            drawn, gain = math.sqrt(2) * drawn.erfinv(), math.sqrt(math.pi / 2)
        return Params(), [vector.new_tensor(gain * spread), packed_signs(vector + spread * drawn)]

    def decode(self, values: Params, note: Any, layout: Layout) -> Params:
        size, signs = note
        return layout.unflatten(size * unpacked_signs(signs, layout.size))


@method(family="compression", paper="Tang et al., 2024", basis="recalled", tuned=("noise",))
def z_signfedavg(
    noise: Positive = 0.05,
    distribution: Literal["gaussian", "uniform"] = "gaussian",
    channel: str = "model",
    direction: Direction = "up",
) -> Method:
    """Clients add noise to their update and send its signs, whose mean then follows the update.

    With local rate η, a client sends sign(Δ/η + noise · ξ), and the model moves by η · κ · noise
    times the plain mean of the signs. For a Gaussian ξ (the paper's z = 1) κ is √(π/2); for one
    that is uniform on [−1, 1] (z = ∞) it is 1. Entries of Δ/η beyond `noise` are in effect clipped.
    The model going down is sent as its difference from what clients hold.
    """
    gaussian, feedback = distribution == "gaussian", (channel, direction) == (MODEL.name, "down")
    where: dict[str, Any] = {"channel": channel, "direction": direction, "feedback": feedback}
    plain = [EqualWeights()] if (channel, direction) == (MODEL.name, "up") else []
    return Method(NoisySigns(noise=noise, gaussian=gaussian, **where), *plain)
