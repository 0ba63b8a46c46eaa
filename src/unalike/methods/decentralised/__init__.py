"""Clients talk to each other, and no server holds a model."""

from unalike.methods.decentralised.gossip import gossip_learning

__all__ = ["gossip_learning"]
