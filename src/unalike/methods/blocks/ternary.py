"""Sparse messages in which each tensor has a single magnitude."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unalike.core.params import Layout, Params
from unalike.core.part import Sender
from unalike.methods.blocks import bits
from unalike.methods.blocks.quantisers import Lossy, as_vector


@dataclass(frozen=True, kw_only=True)
class Ternary(Lossy):
    """Sends the positions and signs of the `chosen` entries, and each tensor's mean magnitude."""

    packs = True

    def chosen(self, values: Params) -> Params:
        """The values, with zero for those that are left out."""
        return values

    def encode(self, values: Params, sender: Sender) -> tuple[Params, Any]:
        vector = as_vector(self.chosen(values))
        tensors = vector.split([value.numel() for value in values.values()])
        means = [each.abs().sum() / each.count_nonzero().clamp(min=1) for each in tensors]
        places = vector.nonzero()[:, 0]
        codes = bits.packed_positions(places), bits.packed_signs(vector[places])
        return Params(), [torch.stack(means), len(places), *codes]

    def decode(self, values: Params, note: Any, layout: Layout) -> Params:
        means, count, places, signs = note
        vector: Tensor = means.new_zeros(layout.size)
        vector[bits.unpacked_positions(places, count)] = bits.unpacked_signs(signs, count).to(means)
        tensors = vector.split([math.prod(shape) for _, shape, _ in layout.entries])
        return layout.unflatten(torch.cat(list(map(torch.mul, tensors, means))))
