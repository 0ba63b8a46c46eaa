"""Differential privacy and secure sums."""

from unalike.methods.private.recipes import dp_fedavg, secagg

__all__ = ["dp_fedavg", "secagg"]
