"""Clients share what their features are like, and keep their models."""

from unalike.methods.prototypes.fedproto import fedproto

__all__ = ["fedproto"]
