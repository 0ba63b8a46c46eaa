"""A client fits the shared model to its own rows before it predicts."""

from collections.abc import Iterable
from dataclasses import dataclass

from unalike.core import needs
from unalike.core.client import Client
from unalike.core.part import Part
from unalike.core.setup import Setup
from unalike.core.training import Phase, Phases


@dataclass(frozen=True, kw_only=True)
class FineTune(Part):
    """Train a copy on the plain loss, by default at the round's rate, and then throw it away."""

    epochs: int
    head_only: bool = False
    lr: float | None = None

    def check(self, setup: Setup) -> Iterable[str]:
        if self.head_only and not needs.HEAD.met(setup):
            yield f"to tune the head alone it needs {needs.HEAD.what}. {needs.HEAD.remedy}"

    def personalise(self, client: Client) -> Phases:
        trainable = client.model.architecture.head if self.head_only else None
        yield Phase(trainable=trainable, epochs=self.epochs, lr=self.lr, parts=(), purpose="tune")
