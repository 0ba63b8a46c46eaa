"""Nearest-neighbour mixing."""

from dataclasses import dataclass

import torch

from unalike.core.method import Method, method
from unalike.core.options import Whole
from unalike.core.replies import Replies
from unalike.core.server import Server
from unalike.methods.blocks.outliers import Tolerant


@dataclass(frozen=True, kw_only=True)
class NeighbourMixing(Tolerant):
    def filter(self, replies: Replies, server: Server) -> Replies:
        rows, layout = replies.matrix("model")
        kept = len(rows) - self.bad(len(rows))
        # In double precision, so that one huge update does not drown the distances between others.
        nearest = torch.cdist(rows.double(), rows.double()).argsort(dim=1, stable=True)[:, :kept]
        mixed = rows.new_zeros(len(rows), len(rows)).scatter_(1, nearest, 1 / kept) @ rows
        pairs = zip(replies, mixed, strict=True)
        return replies.instead(
            r.having(model=layout.unflatten(row), weight=1.0) for r, row in pairs
        )


@method(
    family="robust aggregation",
    paper="Allouah et al., 2023",
    basis="code: LPD-EPFL/byzfl",
    scenario={"cohort": 5},
)
def nnm(f: Whole | None = None) -> Method:
    """Each of m updates is replaced by the mean of the m − f nearest to it, itself among them.

    It prepares for a robust rule, as in `nnm+trimmed-mean`. By default f is a fifth of the updates,
    rounded down. Row counts are ignored.
    """
    return Method(NeighbourMixing(f=f))
