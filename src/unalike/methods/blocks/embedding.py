"""A short vector for each row, made without labels: principal components of a frozen encoding."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from unalike.core import needs
from unalike.core.client import Client
from unalike.core.params import Params
from unalike.core.part import Part
from unalike.core.seeds import generator
from unalike.core.setup import Setup

Encoder = Literal["inputs", "model"]
"""A row's own values, or its features under the initial model, which may be pre-trained."""

_PASSES, _SPARE_AXES = 4, 8


@dataclass(frozen=True, kw_only=True)
class Embedding(Part):
    """The base of parts that compare rows by `width` principal components of their encoding."""

    encoder: Encoder
    width: int
    requires: ClassVar[tuple[needs.Need, ...]] = (needs.CLASSES,)

    def check(self, setup: Setup) -> Iterable[str]:
        shape = setup.model.architecture
        if self.encoder == "inputs" and not shape.input_dtype.is_floating_point:
            yield "tokens have no distances. Use encoder=model, at best with a pre-trained model."
        if self.encoder == "model" and shape.output.features is None:
            yield "encoder=model reads the input of a linear head, and the model has none. Add one."

    def encoded(self, client: Client) -> Tensor:
        """The encoding of each of the client's training rows."""
        by_model = self.encoder == "model"
        values = client.infer(client.setup.model).features if by_model else client.data.x
        return values.reshape(len(values), -1).to(self._example(client.setup))

    def axes(self, setup: Setup, ask: Callable[[Tensor], Sequence[Params]]) -> Params | None:
        """The leading axes, by subspace iteration, so that no covariance matrix is ever formed.

        Args:
            ask: Gives, for some directions, the `spread` of each party that answers.

        Returns:
            What `embedded` needs to give components with a mean variance of one; None if nobody
            ever answered.
        """
        example, found = self._example(setup), None
        shape = len(example), min(len(example), self.width + _SPARE_AXES)
        product = torch.from_numpy(generator(setup.seed, "axes").normal(size=shape)).to(example)
        for _ in range(_PASSES if shape[1] < shape[0] else 1):
            directions = torch.linalg.qr(product).Q.contiguous()
            if pieces := ask(directions):
                mean, product = _pooled(pieces, directions)
                variances, turns = torch.linalg.eigh(directions.T @ product)
                scale = variances[-self.width :].mean().clamp(min=1e-12).rsqrt()
                found = Params(mean=mean, basis=scale * directions @ turns[:, -self.width :])
        return found

    def _example(self, setup: Setup) -> Tensor:
        """One encoding, for its size, type and device."""
        shape = setup.model.architecture
        values = shape.output.features if self.encoder == "model" else shape.sample
        return values[0].flatten().to(torch.promote_types(shape.output.logits.dtype, torch.float32))


def spread(values: Tensor, directions: Tensor) -> Params:
    """The number of rows, their mean, and their scatter matrix times `directions`."""
    centred = values - (mean := values.mean(0))
    rows = torch.tensor(len(values), device=values.device)
    return Params(rows=rows, mean=mean, product=centred.T @ (centred @ directions))


def embedded(values: Tensor, axes: Params) -> Tensor:
    return (values.reshape(len(values), -1).to(axes["mean"].dtype) - axes["mean"]) @ axes["basis"]


def _pooled(pieces: Sequence[Params], directions: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of all the pieces' rows, and their covariance matrix times `directions`."""
    rows, means, products = (torch.stack([piece[name] for piece in pieces]) for name in pieces[0])
    shares = rows[:, None].to(means) / rows.sum()
    offsets = means - (mean := (shares * means).sum(0))
    return mean, products.sum(0) / rows.sum() + (shares * offsets).T @ (offsets @ directions)
