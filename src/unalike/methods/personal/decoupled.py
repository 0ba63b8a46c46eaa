"""A shared body under a private head."""

from dataclasses import dataclass

from unalike.core import needs
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.options import Whole
from unalike.core.part import Part
from unalike.core.training import Phase, Phases
from unalike.methods.blocks.weights import PrivateHead


@method(
    family="personal models",
    paper="Arivazhagan et al., 2019",
    basis="code: TsingZ0/PFLlib",
    suits=("label", "feature"),
)
def fedper(layers: Whole = 1) -> Method:
    """The body is shared and the head, the last `layers` linear layers, is private.

    Both train together, and each client is scored with its own head.
    """
    return Method(PrivateHead(layers=layers))


@dataclass(frozen=True, kw_only=True)
class HeadThenBody(Part):
    head_epochs: int
    requires = (needs.BODY,)

    def train(self, client: Client) -> Phases:
        shape = client.model.architecture
        yield Phase(trainable=shape.head, epochs=self.head_epochs, purpose="head")
        yield Phase(trainable=shape.body)


@method(
    family="personal models",
    paper="Collins et al., 2021",
    basis="code: TsingZ0/PFLlib",
    suits=("label",),
)
def fedrep(head_epochs: Whole = 10) -> Method:
    """A client first fits its private head to the shared body, then trains the body alone.

    The body trains for the run's `epochs`, and only it is sent.
    """
    return Method(PrivateHead(), HeadThenBody(head_epochs=head_epochs))
