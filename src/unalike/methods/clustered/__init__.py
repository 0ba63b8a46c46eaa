"""The server keeps a model for each group of like clients."""

from unalike.methods.clustered.ifca import ifca

__all__ = ["ifca"]
