"""Corrections for clients that drift apart while they train."""

from unalike.methods.drift.fednova import fednova
from unalike.methods.drift.fedprox import fedprox
from unalike.methods.drift.fedsam import fedsam
from unalike.methods.drift.moon import moon
from unalike.methods.drift.scaffold import scaffold

__all__ = ["fednova", "fedprox", "fedsam", "moon", "scaffold"]
