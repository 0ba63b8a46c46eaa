"""The engine's own forms of common layers, where `vmap`'s are slow, missing or not repeatable."""

from unalike.engine.rules import dropout, layers, sequences
from unalike.engine.rules.mode import Masks, Rules, Use

__all__ = ["Masks", "Rules", "Use", "dropout", "layers", "sequences"]
