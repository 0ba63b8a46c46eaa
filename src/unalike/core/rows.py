"""Rows of data, as training sees them: stored once, and gathered a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

TaskKind = Literal["classification", "regression"]


@dataclass(frozen=True, kw_only=True)
class Schema:
    """What a model must fit: the shape of one input, the task and the number of outputs."""

    shape: tuple[int, ...]
    task: TaskKind
    outputs: int


@dataclass(frozen=True, eq=False)
class Source:
    """Inputs and targets in their stored form.

    Attributes:
        scale: With `shift`, what turns stored inputs into a model's: x · scale + shift. Images
            thus stay bytes until they are batched. None leaves inputs as they are.
    """

    x: Tensor
    y: Tensor
    scale: float | None = None
    shift: float = 0.0

    def __len__(self) -> int:
        return len(self.x)

    def take(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs and targets of the rows `index`, a vector on this source's device."""
        x = self.x.index_select(0, index)
        if self.scale is not None:
            x = x.float().mul_(self.scale)
            if self.shift:
                x.add_(self.shift)
        return x, self.y.index_select(0, index)

    def to(self, device: torch.device) -> "Source":
        return replace(self, x=self.x.to(device), y=self.y.to(device))


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a source. Indexing with a slice, positions or a mask gives fewer."""

    source: Source
    index: np.ndarray

    @classmethod
    def of(cls, x: Tensor, y: Tensor) -> "Rows":
        return cls(Source(x, y), np.arange(len(x)))

    @classmethod
    def join(cls, pieces: Sequence["Rows"]) -> "Rows":
        """All of `pieces`, in order; nothing is copied if they share a source."""
        source = pieces[0].source
        if all(piece.source is source for piece in pieces):
            return cls(source, np.concatenate([piece.index for piece in pieces]))
        xs, ys = zip(*(piece.take() for piece in pieces), strict=True)
        return cls.of(torch.cat(xs), torch.cat(ys))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: slice | np.ndarray | Tensor) -> "Rows":
        positions = which.cpu().numpy() if isinstance(which, Tensor) else which
        return Rows(self.source, self.index[positions])

    def take(self) -> tuple[Tensor, Tensor]:
        """The inputs and the targets."""
        return self.source.take(self._index)

    @property
    def x(self) -> Tensor:
        return self.take()[0]

    @property
    def y(self) -> Tensor:
        return self.source.y.index_select(0, self._index)

    @property
    def _index(self) -> Tensor:
        return torch.as_tensor(self.index, device=self.source.x.device)
