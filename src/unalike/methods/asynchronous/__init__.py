"""Nobody waits for the slowest client."""

from unalike.methods.asynchronous.fedbuff import fedbuff

__all__ = ["fedbuff"]
