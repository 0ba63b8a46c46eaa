"""Aggregation that withstands some bad updates."""

from unalike.methods.robust.coordinatewise import median, trimmed_mean
from unalike.methods.robust.nnm import nnm

__all__ = ["median", "nnm", "trimmed_mean"]
