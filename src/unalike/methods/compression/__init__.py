"""Fewer bytes for each message."""

from unalike.methods.compression.sparse import topk_ef

__all__ = ["topk_ef"]
