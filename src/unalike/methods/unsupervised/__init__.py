"""Features that are learned without labels."""

from unalike.methods.unsupervised.furl import furl
from unalike.methods.unsupervised.pretraining import unsup_pretrain

__all__ = ["furl", "unsup_pretrain"]
