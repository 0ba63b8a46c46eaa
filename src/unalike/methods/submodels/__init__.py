"""Each client trains the share of a model that it can afford."""

from unalike.methods.submodels.heterofl import heterofl

__all__ = ["heterofl"]
