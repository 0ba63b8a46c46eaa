"""Send every entry, rounded at random onto a few levels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch.nn import functional as F

from unalike.core import needs
from unalike.core.channels import MODEL
from unalike.core.method import Method, method
from unalike.core.options import Count
from unalike.core.params import Layout, Params
from unalike.core.part import Direction, Part, Sender
from unalike.core.replies import Replies
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.methods.blocks.bits import packed, packed_signs, unpacked, unpacked_signs
from unalike.methods.blocks.quantisers import Lossy, as_vector, divided, rounded_at_random

Levels = Annotated[int, Field(ge=1, le=2**24)]


@dataclass(frozen=True, kw_only=True)
class SharesOfNorm(Lossy):
    levels: int
    bucket: int
    packs = True

    def check(self, setup: Setup) -> Iterable[str]:
        yield from super().check(setup)
        # The squared error can reach bucket / (4 · levels²) of the squared norm.
        if self.feedback and self.bucket >= 4 * self.levels**2:
            yield "errors could grow from round to round. Keep bucket below 4 · levels²."

    def encode(self, values: Params, sender: Sender) -> tuple[Params, Any]:
        vector = as_vector(values)
        width = min(self.bucket, len(vector))
        buckets = F.pad(vector, (0, -len(vector) % width)).view(-1, width)
        norms = buckets.norm(dim=1, keepdim=True, dtype=torch.float64).to(vector.dtype)
        shares = divided(buckets.abs(), norms).flatten()[: len(vector)]
        levels = rounded_at_random(shares, self.levels, sender)
        return Params(), [norms[:, 0], packed(levels), packed_signs(vector[levels > 0])]

    def decode(self, values: Params, note: Any, layout: Layout) -> Params:
        norms, levels, signs = note
        levels = unpacked(levels, layout.size)
        signed = levels.nonzero()[:, 0]
        levels[signed] *= unpacked_signs(signs, len(signed))
        norms = norms.repeat_interleave(min(self.bucket, layout.size))[: layout.size]
        return layout.unflatten(norms * levels / self.levels)


@method(family="compression", paper="Alistarh et al., 2017", basis="recalled")
def qsgd(
    levels: Levels = 15, bucket: Count = 512, channel: str = "model", direction: Direction = "up"
) -> Method:
    """Each entry is rounded, without bias, to a multiple of its bucket's norm divided by `levels`.

    A bucket is `bucket` entries in a row. Norms, levels and the signs of levels above zero are
    sent, the levels in a Rice code where the paper has Elias's. What is lost is not made up for,
    except when the model goes down: it is then sent as its difference from what clients hold.
    """
    feedback = (channel, direction) == (MODEL.name, "down")
    where: dict[str, Any] = {"channel": channel, "direction": direction, "feedback": feedback}
    return Method(SharesOfNorm(levels=levels, bucket=bucket, **where))


@dataclass(frozen=True, kw_only=True)
class BetweenExtremes(Lossy):
    levels: int
    packs = True

    def encode(self, values: Params, sender: Sender) -> tuple[Params, Any]:
        vector = as_vector(values)
        least, most = vector.abs().aminmax()
        levels = rounded_at_random(divided(vector.abs() - least, most - least), self.levels, sender)
        # Zero has no sign.
        return Params(), [least, most, packed(levels), packed_signs(vector[levels + least > 0])]

    def decode(self, values: Params, note: Any, layout: Layout) -> Params:
        least, most, levels, signs = note
        levels = unpacked(levels, layout.size)
        vector = least + (most - least) * levels.to(least.dtype) / self.levels
        signed = (levels + least > 0).nonzero()[:, 0]
        vector[signed] *= unpacked_signs(signs, len(signed))
        return layout.unflatten(vector)


@dataclass(frozen=True, kw_only=True)
class Rebased(BetweenExtremes):
    """For the model going down: the server gives up whatever the clients' estimate lacks."""

    requires = (needs.ONE_MODEL,)

    def encode(self, values: Params, sender: Sender) -> tuple[Params, Any]:
        passed, note = super().encode(values, sender)
        sender.state["lacking"] = values - self.decode(passed, note, values.layout)
        return passed, note

    def conclude(self, replies: Replies, server: Server) -> None:
        if "lacking" in server.state:
            server.model.weights -= server.state.pop("lacking")


@method(family="compression", paper="Amiri et al., 2020", basis="recalled")
def lfl(
    levels: Levels = 7,
    levels_down: Levels | None = None,
    channel: str = "model",
    direction: Literal["up", "down", "both"] = "both",
) -> Method:
    """Both ways are quantised: all parties track an estimate of the model, and clients train that.

    Magnitudes are rounded without bias onto `levels` + 1 values, from the smallest to the largest.
    The server sends the model's difference from the estimate, with `levels_down` if that is given,
    and its next model is the estimate plus the mean update. A client adds what rounding lost to its
    next update. One that missed rounds is sent what it missed, or the whole estimate.
    """
    parts: list[Part] = []
    if direction != "down":
        parts.append(BetweenExtremes(levels=levels, channel=channel, feedback=True))
    if direction != "up":
        kind = Rebased if channel == MODEL.name else BetweenExtremes
        levels = levels_down or levels
        parts.append(kind(levels=levels, channel=channel, direction="down", feedback=True))
    return Method(*parts)
