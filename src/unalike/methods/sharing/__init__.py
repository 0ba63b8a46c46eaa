"""Clients train on more than their own rows: on shared, mixed or generated ones."""

from unalike.methods.sharing.fa_fdg import fa_fdg
from unalike.methods.sharing.faug import faug
from unalike.methods.sharing.fedmix import fedmix
from unalike.methods.sharing.fl_gan import fl_gan
from unalike.methods.sharing.fraug import fraug
from unalike.methods.sharing.rebalancing import vanilla_aug
from unalike.methods.sharing.statmix import statmix
from unalike.methods.sharing.subset import data_sharing
from unalike.methods.sharing.xor_mixup import xor_mixup
from unalike.methods.sharing.zero_shot import fed_zdac, fed_zdas

__all__ = [
    "data_sharing",
    "fa_fdg",
    "faug",
    "fed_zdac",
    "fed_zdas",
    "fedmix",
    "fl_gan",
    "fraug",
    "statmix",
    "vanilla_aug",
    "xor_mixup",
]
