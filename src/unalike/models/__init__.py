"""Models that size themselves from the data, for `model=`."""

from unalike.models.zoo import cnn, lenet, linear, mlp

__all__ = ["cnn", "lenet", "linear", "mlp"]
