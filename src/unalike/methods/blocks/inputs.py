"""Inputs as numbers: their channels, varied copies of them, and draws among rows."""

import numpy as np
import torch
from torch import Tensor

from unalike.core.needs import Need
from unalike.core.rows import Rows, Schema
from unalike.core.setup import Setup
from unalike.core.training import Step
from unalike.methods.blocks.views import is_picture, view

NUMBERS = Need(
    "inputs that are numbers, not tokens",
    "Choose a method that makes no inputs of its own.",
    lambda setup: all(m.architecture.input_dtype.is_floating_point for m in setup.models.values()),
)

_JITTER = 0.1


def numbers(rows: Rows, setup: Setup) -> Tensor:
    """The rows' inputs, in the type that the model takes."""
    return rows.x.to(setup.model.architecture.input_dtype)


def channel_moments(x: Tensor, schema: Schema) -> tuple[Tensor, Tensor]:
    """The mean and the deviation of each channel of each row, in a shape that broadcasts to `x`.

    Channels are a picture's colours or a series' variables. Any other row is a single one.
    """
    first = 2 if is_picture(schema) and x.ndim == 4 else 1
    within = (1,) if schema.inputs == "series" else tuple(range(first, x.ndim))
    return x.mean(within, keepdim=True), x.std(within, correction=0, keepdim=True)


def varied(x: Tensor, which: np.ndarray, schema: Schema, draw: np.random.Generator) -> Tensor:
    """Copies of the rows `which` of `x`. Of a picture, that is a `view`.

    Other rows get Gaussian noise, of a tenth of each value's deviation over `x`.
    """
    copies = x[torch.as_tensor(which, device=x.device)]
    if not len(copies):
        return copies
    if not is_picture(schema):
        return copies + _JITTER * x.std(0, correction=0) * normal(draw, copies, *copies.shape)
    return view(copies, schema, lambda *shape: torch.as_tensor(draw.random(shape)).to(x))


def normal(draw: np.random.Generator, like: Tensor, *shape: int) -> Tensor:
    """Standard normal numbers, of the type and on the device of `like`."""
    return torch.as_tensor(draw.standard_normal(shape)).to(like)


def places_in_class(y: Tensor, draw: np.random.Generator) -> np.ndarray:
    """Each row's place, from 0, in a random order of the rows of its class."""
    labels = y.cpu().numpy()
    order = np.lexsort((draw.random(len(labels)), labels))
    places = np.empty(len(labels), int)
    places[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return places


def picks(step: Step, among: int | Tensor, count: int = 1) -> Tensor:
    """`count` whole numbers from 0 to just under `among`, drawn within a step."""
    return (step.random(count).double() * among).long() % among
