"""A model for rows that have several modalities."""

import math

import torch
from torch import Tensor, nn

from unalike.core.errors import InputError
from unalike.core.options import Count
from unalike.core.rows import Schema
from unalike.models.zoo import MODELS, Blueprint, dense


class Encoders(nn.Module):
    """One encoder for each modality, side by side."""

    def __init__(self, shapes: list[tuple[int, ...]], width: int) -> None:
        super().__init__()
        self.sizes = [math.prod(shape) for shape in shapes]
        self.encoders = nn.ModuleList(_encoder(shape, width) for shape in shapes)

    def forward(self, x: Tensor) -> Tensor:
        views = x.split(self.sizes, 1)
        return torch.cat([encode(v) for encode, v in zip(self.encoders, views, strict=True)], 1)


@MODELS.register(family="several modalities")
def fusion(width: Count = 32, hidden: Count = 64) -> Blueprint:
    """Encodes each modality in `width` values, pictures by convolutions, and reads all together."""

    def build(data: Schema) -> nn.Module:
        if not data.views:
            raise InputError("fusion needs several modalities. Name a table's with --modality.")
        encoders = Encoders([shape for _, shape in data.views], width)
        return nn.Sequential(encoders, *dense(width * len(data.views), (hidden,), data))

    return Blueprint(build=build)


def _encoder(shape: tuple[int, ...], width: int) -> nn.Module:
    layers: list[nn.Module] = []
    size = math.prod(shape)
    if len(shape) == 3:
        layers += [nn.Unflatten(1, shape), nn.Conv2d(shape[0], 16, 5, 2, 2), nn.ReLU()]
        layers += [nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU(), nn.Flatten()]
        size = 16 * math.ceil(shape[1] / 4) * math.ceil(shape[2] / 4)
    return nn.Sequential(*layers, nn.Linear(size, width), nn.LayerNorm(width), nn.ReLU())
