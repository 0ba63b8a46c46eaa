"""The built-in models. Each is a plain `nn.Sequential`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import nn

from unalike.core.errors import InputError
from unalike.core.options import BelowOne, Count, Counts
from unalike.core.registry import Named, Registry
from unalike.core.rows import Schema

Norm = Literal["none", "batch", "group"]


@dataclass(frozen=True, kw_only=True)
class Blueprint(Named):
    """Builds a module for data of a given schema."""

    build: Callable[[Schema], nn.Module]


MODELS: Registry[Blueprint] = Registry("model")


@MODELS.register(family="any data")
def linear() -> Blueprint:
    """One linear layer: logistic or linear regression."""
    return Blueprint(build=lambda data: nn.Sequential(*_dense(math.prod(data.shape), (), data)))


@MODELS.register(family="any data")
def mlp(hidden: Counts = (200, 200), norm: Norm = "none", dropout: BelowOne = 0.0) -> Blueprint:
    """Dense layers with ReLU."""

    def build(data: Schema) -> nn.Module:
        return nn.Sequential(*_dense(math.prod(data.shape), hidden, data, norm, dropout))

    return Blueprint(build=build)


@MODELS.register(family="images", paper="LeCun et al., 1998")
def lenet(norm: Norm = "none") -> Blueprint:
    """Convolutions of 6 and 16 channels, each pooled, then dense layers of 120 and 84.

    Images under 16 pixels a side are padded.
    """

    def build(data: Schema) -> nn.Module:
        padding = 0 if min(data.shape[-2:]) >= 16 else 2
        layers, features = _convolutions("lenet", data, (6, 16), padding, norm)
        return nn.Sequential(*layers, *_dense(features, (120, 84), data))

    return Blueprint(build=build)


@MODELS.register(family="images", paper="McMahan et al., 2017")
def cnn(
    channels: Counts = (32, 64), hidden: Count = 512, norm: Norm = "none", dropout: BelowOne = 0.0
) -> Blueprint:
    """Padded 5 × 5 convolutions, each pooled, then one dense layer."""

    def build(data: Schema) -> nn.Module:
        layers, features = _convolutions("cnn", data, channels, 2, norm)
        return nn.Sequential(*layers, *_dense(features, (hidden,), data, dropout=dropout))

    return Blueprint(build=build)


def default_model(data: Schema) -> str:
    """The spec of the model to use when none is named."""
    return "lenet" if len(data.shape) == 3 and min(data.shape[1:]) >= 16 else "mlp"


def _dense(
    width: int, hidden: Sequence[int], data: Schema, norm: Norm = "none", dropout: float = 0.0
) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for size in hidden:
        layers += [nn.Linear(width, size), *normalisation(norm, size, nn.BatchNorm1d), nn.ReLU()]
        layers += [nn.Dropout(dropout)] if dropout else []
        width = size
    return [*layers, nn.Linear(width, data.outputs)]


def _convolutions(
    name: str, data: Schema, channels: Sequence[int], padding: int, norm: Norm
) -> tuple[list[nn.Module], int]:
    """The layers, and the number of values that they leave."""
    if len(data.shape) not in (2, 3):
        raise InputError(f"{name} needs images, but a row has shape {data.shape}. Try --model mlp.")
    depth, height, width = (1, *data.shape)[-3:]
    layers: list[nn.Module] = [nn.Unflatten(1, (1, height))] if len(data.shape) == 2 else []
    for size in channels:
        layers += [nn.Conv2d(depth, size, 5, padding=padding)]
        layers += [*normalisation(norm, size, nn.BatchNorm2d), nn.ReLU(), nn.MaxPool2d(2)]
        depth, height, width = size, *((side + 2 * padding - 4) // 2 for side in (height, width))
        if min(height, width) < 1:
            raise InputError(
                f"Images of shape {data.shape}, read as channels × height × width, are too small "
                f"for {name}'s {len(channels)} poolings."
            )
    return layers, depth * height * width


def normalisation(norm: Norm, size: int, batch: Callable[[int], nn.Module]) -> list[nn.Module]:
    """The layer, if any, that normalises `size` channels."""
    if norm == "none":
        return []
    return [batch(size) if norm == "batch" else nn.GroupNorm(math.gcd(size, 2), size)]
