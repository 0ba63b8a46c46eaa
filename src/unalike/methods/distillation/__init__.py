"""Models teach each other through their outputs, so their architectures may differ."""

from unalike.methods.distillation.feddf import feddf
from unalike.methods.distillation.fml import fml

__all__ = ["feddf", "fml"]
