"""Send only the largest entries."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from unalike.core.channels import BUFFERS
from unalike.core.method import Method, method
from unalike.core.options import PositiveShare
from unalike.core.params import Layout, Params
from unalike.core.part import Codec, Direction, Sender
from unalike.core.setup import Setup


def largest(vector: Tensor, count: int) -> Tensor:
    """The positions, in rising order, of the `count` largest magnitudes. Ties go to the first."""
    sizes = vector.abs()
    least = sizes.topk(count, sorted=False).values.min()
    above, tied = sizes > least, sizes == least
    return (above | (tied & (tied.cumsum(0) <= count - above.sum()))).nonzero()[:, 0]


@dataclass(frozen=True, kw_only=True)
class TopK(Codec):
    ratio: float

    def check(self, setup: Setup) -> Iterable[str]:
        if self.channel == BUFFERS.name:
            yield "changes that are held back could make a variance negative. Use another channel."

    def encode(self, values: Params, sender: Sender) -> tuple[Params, Tensor]:
        vector = values.flatten()
        chosen = largest(vector, math.ceil(self.ratio * len(vector) * (1 - 1e-12)))
        return Params(values=vector[chosen]), chosen.int()

    def decode(self, values: Params, note: Tensor, layout: Layout) -> Params:
        sent = values["values"]
        return layout.unflatten(sent.new_zeros(layout.size).index_copy_(0, note.long(), sent))


@method(family="compression", paper="Stich et al., 2018", basis="recalled", suits=("traffic",))
def topk_ef(
    ratio: PositiveShare = 0.01, channel: str = "model", direction: Direction = "up"
) -> Method:
    """A client sends the largest `ratio` of its update's entries, and adds the rest to its next.

    Each entry costs its value and four bytes for its position. With `direction=down` it is the
    server that sends the largest entries, of what clients still lack.
    """
    return Method(TopK(ratio=ratio, channel=channel, direction=direction, feedback=True))
