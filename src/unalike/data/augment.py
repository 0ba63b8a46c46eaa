"""Random crops and flips of a whole batch of images at once."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from unalike.core import spec
from unalike.core.errors import InputError
from unalike.core.registry import Registry
from unalike.core.rows import Schema
from unalike.core.setup import Augment

AUGMENTATIONS: Registry[Augment] = Registry("augmentation")


def augmentation(text: str, schema: Schema) -> Augment:
    """The augmentations that a spec joins."""
    steps = [AUGMENTATIONS[term.name](term.options) for term in spec.parse(text)]
    if len(schema.shape) not in (2, 3) or schema.inputs not in ("image", "array"):
        raise InputError(f"augment is for images, but a row has shape {schema.shape}.")

    def augment(x: Tensor, y: Tensor, bits: np.ndarray) -> tuple[Tensor, Tensor]:
        for step in steps:
            x, y = step(x, y, bits.astype(np.int64))
        return x, y

    return augment


@AUGMENTATIONS.register()
def crop(padding: Annotated[int, Field(ge=1, le=32)] | None = None) -> Augment:
    """Shift each image by up to `padding` pixels each way, by default an eighth of its side."""

    def shift(x: Tensor, y: Tensor, bits: np.ndarray) -> tuple[Tensor, Tensor]:
        margin = padding or min(max(min(x.shape[-2:]) // 8, 1), 32)
        offsets = torch.as_tensor(bits // 2, device=x.device)
        down, across = offsets % (2 * margin + 1), offsets // (2 * margin + 1) % (2 * margin + 1)

        def cut(images: Tensor) -> Tensor:
            height, width = images.shape[-2:]
            padded = F.pad(images.reshape(len(x), -1, height, width), [margin] * 4)
            windows = padded.unfold(2, height, 1).unfold(3, width, 1)
            rows = torch.arange(len(x), device=x.device)
            return windows[rows, :, down, across].reshape(images.shape)

        return cut(x), cut(y) if y.ndim == 3 else y

    return shift


@AUGMENTATIONS.register()
def flip() -> Augment:
    """Mirror half of the images, left to right."""

    def mirror(x: Tensor, y: Tensor, bits: np.ndarray) -> tuple[Tensor, Tensor]:
        chosen = torch.as_tensor(bits % 2 == 1, device=x.device)

        def turn(images: Tensor) -> Tensor:
            return torch.where(chosen.view(-1, *[1] * (images.ndim - 1)), images.flip(-1), images)

        return turn(x), turn(y) if y.ndim == 3 else y

    return mirror
