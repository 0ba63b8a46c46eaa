"""The server treats the mean update as a gradient."""

from unalike.methods.server_optimisers.adaptive import fedadam

__all__ = ["fedadam"]
