"""Corrections for clients that drift apart while they train."""

from unalike.methods.drift.fedcl import fedcl
from unalike.methods.drift.fedcurv import fedcurv
from unalike.methods.drift.feddyn import feddyn
from unalike.methods.drift.fedgkd import fedgkd
from unalike.methods.drift.fedlc import fedlc
from unalike.methods.drift.fedmlb import fedmlb
from unalike.methods.drift.fednar import fednar
from unalike.methods.drift.fednova import fednova
from unalike.methods.drift.fedntd import fedntd
from unalike.methods.drift.fedprox import fedprox
from unalike.methods.drift.fedsam import fedsam
from unalike.methods.drift.moon import moon
from unalike.methods.drift.scaffold import scaffold

__all__ = [
    "fedcl",
    "fedcurv",
    "feddyn",
    "fedgkd",
    "fedlc",
    "fedmlb",
    "fednar",
    "fednova",
    "fedntd",
    "fedprox",
    "fedsam",
    "moon",
    "scaffold",
]
