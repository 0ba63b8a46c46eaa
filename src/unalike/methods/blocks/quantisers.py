"""What codecs share: choosing entries, and rounding them onto a grid."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from unalike.core.channels import BUFFERS
from unalike.core.params import Params
from unalike.core.part import Codec, Sender
from unalike.core.setup import Setup


@dataclass(frozen=True, kw_only=True)
class Lossy(Codec):
    """A codec that may be far off in any one entry."""

    def check(self, setup: Setup) -> Iterable[str]:
        if self.channel == BUFFERS.name:
            yield "what it loses could make a variance negative. Use another channel."


def share_of(count: int, ratio: float) -> int:
    """⌈ratio · count⌉, where a product that is whole but for rounding stays so."""
    return math.ceil(ratio * count * (1 - 1e-12))


def largest(vector: Tensor, count: int) -> Tensor:
    """The positions, in rising order, of the `count` largest magnitudes. Ties go to the first."""
    sizes = vector.abs()
    least = sizes.topk(count, sorted=False).values.min()
    above, tied = sizes > least, sizes == least
    return (above | (tied & (tied.cumsum(0) <= count - above.sum()))).nonzero()[:, 0]


def as_vector(values: Params) -> Tensor:
    """All values, in at least single precision."""
    vector = values.flatten()
    return vector.to(torch.promote_types(vector.dtype, torch.float32))


def uniform(like: Tensor, sender: Sender) -> Tensor:
    """Numbers in [0, 1), the same on any device."""
    return torch.from_numpy(sender.rng().random(like.shape, "float32")).to(like)


def rounded_at_random(shares: Tensor, levels: int, sender: Sender) -> Tensor:
    """levels · shares, for shares in [0, 1], rounded up or down so that the mean is exact."""
    scaled = shares * levels
    below = scaled.floor()
    return (below.long() + (uniform(scaled, sender) < scaled - below)).clamp(max=levels)


def divided(values: Tensor, by: Tensor) -> Tensor:
    """values / by, where 0 / 0 is 0."""
    return values / torch.where(by == 0, 1, by)
