"""A shared body under a private head."""

from unalike.core.method import Method, method
from unalike.core.options import Whole
from unalike.methods.blocks.weights import PrivateHead


@method(family="personal models", paper="Arivazhagan et al., 2019", basis="code: TsingZ0/PFLlib")
def fedper(layers: Whole = 1) -> Method:
    """The body is shared and the head, the last `layers` linear layers, is private.

    Both train together, and each client is scored with its own head.
    """
    return Method(PrivateHead(layers=layers))
