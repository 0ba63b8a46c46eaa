"""Who takes part in a round."""

from unalike.methods.selection.power_of_choice import power_of_choice

__all__ = ["power_of_choice"]
