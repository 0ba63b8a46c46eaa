"""The server treats the mean update as a gradient."""

from unalike.methods.server_optimisers.adaptive import fedadagrad, fedadam, fedyogi
from unalike.methods.server_optimisers.momentum import fedavgm

__all__ = ["fedadagrad", "fedadam", "fedavgm", "fedyogi"]
