"""StatMix."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.options import Share
from unalike.core.params import Params
from unalike.core.part import task
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.core.training import Step
from unalike.methods.blocks.handouts import Handout, collect, joined
from unalike.methods.blocks.inputs import NUMBERS, channel_moments, numbers, picks

_FLAT = 1e-4  # a smaller deviation is rounding, and is not stretched


@dataclass(frozen=True, kw_only=True)
class Restyling(Handout):
    chance: float
    channels = (
        Channel(
            "styles",
            "each row's mean and deviation by channel, once, for all clients to see",
            up="each",
            down=True,
            reveals="rows",
        ),
    )
    requires = (NUMBERS,)

    def check(self, setup: Setup) -> Iterable[str]:
        sample = setup.model.architecture.sample
        if channel_moments(sample, setup.schema)[0].shape == sample.shape:
            yield "each channel of a row is one number, which has no deviation. Try fedmix."

    @task
    def describe(self, client: Client) -> None:
        mean, deviation = channel_moments(numbers(client.data, client.setup), client.setup.schema)
        client.outbox["styles"] = Params(mean=mean, deviation=deviation)

    def make(self, server: Server) -> Params:
        styles = joined(collect(server, self.describe, "styles"))
        order = server.secret_rng().permutation(len(styles.get("mean", ())))
        return styles.map(lambda values: values[torch.as_tensor(order)])

    def receive(self, client: Client) -> None:
        client.given.update(self.kept(client))

    def vary(self, step: Step) -> Tensor:
        if not (styles := step.given):
            return step.x
        x, pick = step.x.to(styles["mean"].dtype), picks(step, len(styles["mean"]))
        mean, deviation = channel_moments(x, step.setup.schema)
        plain = (x - mean) / deviation.clamp(min=_FLAT)
        restyled = plain * styles["deviation"][pick] + styles["mean"][pick]
        return torch.where(step.random(1) < self.chance, restyled, x)


@method(family="data augmentation", paper="Lewy et al., 2022", basis="recalled")
def statmix(chance: Share = 0.5) -> Method:
    """Some batches take on the brightness and contrast of a picture from anywhere else.

    Clients send once the mean and the deviation of each channel of each picture, and all get them
    all. With this `chance`, a batch draws one such pair, and its pictures are shifted and scaled to
    match. A series has a channel for each variable. Any other row counts as one channel, which
    makes sense only if its columns share a unit.
    """
    return Method(Restyling(chance=chance))
