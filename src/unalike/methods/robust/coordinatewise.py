"""Rules that treat each coordinate alone."""

from collections.abc import Iterable
from dataclasses import dataclass

from unalike.core.channels import BUFFERS, MODEL
from unalike.core.method import Method, method
from unalike.core.options import BelowOne, Whole
from unalike.core.params import Params
from unalike.core.part import Reducer
from unalike.core.replies import Replies
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.methods.blocks.outliers import Tolerant


@dataclass(frozen=True, kw_only=True)
class TrimmedMean(Tolerant, Reducer):
    """Trims `f` values from each end, or else this `share` of them."""

    share: float | None = None
    reduces = (MODEL.name, BUFFERS.name)

    def check(self, setup: Setup) -> Iterable[str]:
        yield from super().check(setup)
        if self.f is not None and self.share is not None:
            yield "f and share both say how much to trim. Give one."
        if (self.share or 0) > 0.5:
            yield f"share must be at most a half, not {self.share}. Lower it."

    def reduce(self, channel: str, replies: Replies, server: Server) -> Params:
        rows, layout = replies.matrix(channel)
        cut = self.bad(len(rows))
        if self.share is not None:
            cut = min(int(self.share * len(rows) + 1e-9), (len(rows) - 1) // 2)
        return layout.unflatten(rows.sort(0).values[cut : len(rows) - cut].mean(0))


@method(
    family="robust aggregation",
    paper="Yin et al., 2018",
    basis="code: LPD-EPFL/byzfl",
    scenario={"cohort": 5},
)
def trimmed_mean(f: Whole | None = None, share: BelowOne | None = None) -> Method:
    """In each coordinate, drop the `f` smallest and the `f` largest values, and average the rest.

    By default f is a fifth of the updates, rounded down; `share` names another part of them. Row
    counts are ignored.
    """
    return Method(TrimmedMean(f=f, share=share))


@method(family="robust aggregation", paper="Yin et al., 2018", basis="code: LPD-EPFL/byzfl")
def median() -> Method:
    """Each coordinate moves by its median over the updates. Row counts are ignored.

    Of an even number, it takes the mean of the middle two.
    """
    return Method(TrimmedMean(share=0.5))
