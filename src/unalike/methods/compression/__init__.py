"""Fewer bytes for each message."""

from unalike.methods.compression.factorized import factorized_fl
from unalike.methods.compression.fedhm import fedhm
from unalike.methods.compression.qssl import fed_qssl
from unalike.methods.compression.quantised import lfl, qsgd
from unalike.methods.compression.signs import signsgd, z_signfedavg
from unalike.methods.compression.sparse import stc, topk_ef
from unalike.methods.compression.sparse_models import sparse_recon

__all__ = [
    "factorized_fl",
    "fed_qssl",
    "fedhm",
    "lfl",
    "qsgd",
    "signsgd",
    "sparse_recon",
    "stc",
    "topk_ef",
    "z_signfedavg",
]
