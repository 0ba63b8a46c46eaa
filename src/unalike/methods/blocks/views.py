"""Random changes to a batch's inputs, from which a model can learn without labels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from unalike.core.rows import Schema

Random = Callable[..., Tensor]
"""Uniform numbers in [0, 1) of the shape given, such as `step.random`."""

# The most that a view turns a picture (in radians), and the shares by which it changes the rest.
_TURN, _ZOOM, _SHIFT, _CONTRAST = 0.3, 0.2, 0.125, 0.4
_SWAPPED = 0.3
_PATCHES_A_SIDE = 7


def is_picture(schema: Schema) -> bool:
    return schema.inputs == "image" or (schema.inputs == "array" and len(schema.shape) == 3)


def view(x: Tensor, schema: Schema, random: Random) -> Tensor:
    """Each row, changed in a way that should leave its meaning as it is.

    A picture is turned, zoomed, shifted and given another contrast, but never mirrored. Any other
    row takes 30% of its values from random rows of the batch, so a part must set `couples_rows`.
    """
    if is_picture(schema):
        return _warped(x, 2 * random(len(x), 5) - 1)
    donors = (random(*x.shape) * len(x)).long().clamp(max=len(x) - 1)
    return torch.where(random(*x.shape) < _SWAPPED, x.gather(0, donors), x)


def hiding(x: Tensor, share: float, schema: Schema, random: Random) -> Tensor:
    """A mask like `x` that marks this share of each row's values, or of a picture's patches.

    A picture has up to 7 × 7 patches. At least one is marked, and one is left if there are two.
    """
    if not is_picture(schema):
        return _some(random(len(x), x[0].numel()), share).reshape(x.shape)
    (down, rows), (across, columns) = (_patches(side, x.device) for side in x.shape[-2:])
    marked = _some(random(len(x), rows * columns), share)[:, down[:, None] * columns + across]
    return (marked[:, None] if x.ndim == 4 else marked).expand(x.shape)


def _patches(side: int, device: torch.device) -> tuple[Tensor, int]:
    """The patch of each pixel along a side, and their number."""
    size = math.ceil(side / _PATCHES_A_SIDE)
    return torch.arange(side, device=device) // size, math.ceil(side / size)


def _some(draws: Tensor, share: float) -> Tensor:
    count = max(1, min(round(share * draws.shape[1]), draws.shape[1] - 1))
    return draws.argsort(1) < count


def _warped(x: Tensor, draws: Tensor) -> Tensor:
    """`draws` holds five numbers in [−1, 1) for each picture."""
    height, width = x.shape[-2:]
    turn, zoom, right, down, contrast = draws[:, :, None, None].unbind(1)
    cos, sin = ((1 + _ZOOM * zoom) * f(_TURN * turn) for f in (torch.cos, torch.sin))
    v, u = ((2 * torch.arange(side).to(draws) + 1) / side - 1 for side in (height, width))
    grid = [
        cos * u - sin * v[:, None] * (height / width) + 2 * _SHIFT * right,
        sin * u * (width / height) + cos * v[:, None] + 2 * _SHIFT * down,
    ]
    pictures = x.to(draws.dtype).reshape(len(x), math.prod(x.shape[1:-2]), height, width)
    moved = F.grid_sample(pictures, torch.stack(grid, -1), "bilinear", "border", False)
    return (moved * (1 + _CONTRAST * contrast[:, None])).reshape(x.shape)
