"""Each client keeps part of a model, or a whole one, to itself."""

from unalike.methods.personal.decoupled import fedper

__all__ = ["fedper"]
