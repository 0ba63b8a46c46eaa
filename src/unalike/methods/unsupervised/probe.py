"""A head for features that were learned without labels."""

from collections.abc import Iterable
from dataclasses import dataclass

from unalike.core import needs
from unalike.core.part import Part
from unalike.core.replies import Replies
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.methods.blocks.probing import probe_obstacles, probing


@dataclass(frozen=True, kw_only=True)
class LinearProbe(Part):
    """After each round, the server fits the head afresh to the labelled public rows' features."""

    steps: int
    requires = (needs.PUBLIC_LABELS, needs.BODY, needs.WHOLE_MODEL)

    def check(self, setup: Setup) -> Iterable[str]:
        return probe_obstacles(setup)

    def conclude(self, replies: Replies, server: Server) -> None:
        for lesson in probing(server, server.model, server.setup.labelled_public, self.steps):
            server.fit(lesson)
