"""Each client keeps part of a model, or a whole one, to itself."""

from unalike.methods.personal.decoupled import fedper, fedrep
from unalike.methods.personal.ditto import ditto

__all__ = ["ditto", "fedper", "fedrep"]
