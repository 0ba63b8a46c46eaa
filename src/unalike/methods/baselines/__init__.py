"""FedAvg, and the two references that it lies between."""

from unalike.methods.baselines.finetuned import fedavg_ft
from unalike.methods.baselines.references import centralized, fedavg, local

__all__ = ["centralized", "fedavg", "fedavg_ft", "local"]
