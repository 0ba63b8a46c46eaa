"""Signs that a label is wrong, or that a client has many wrong ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unalike.core.client import Client
from unalike.core.model import Model
from unalike.core.params import Params
from unalike.core.rows import Rows
from unalike.models.tasks import class_logits

_DISTANCES_AT_ONCE = 2**22
# Without it a component could shrink onto the many rows whose loss is nearly zero.
_ADDED_VARIANCE = 5e-4
_EM_STEPS, _EM_TOLERANCE = 100, 1e-3


def logits_of(client: Client, model: Model, rows: Rows | None = None) -> Tensor:
    """Exactly one logit for each class, on `rows` or else the client's training rows."""
    return class_logits(client.infer(model, rows).logits)[:, : client.setup.schema.outputs]


def outlying(values: Tensor, deviations: float) -> Tensor:
    """Which values lie more than so many median absolute deviations above the median."""
    above = values.double() - values.double().quantile(0.5)
    return above > deviations * above.abs().quantile(0.5)


def nearest(points: Tensor, count: int, *, itself: bool) -> Tensor:
    """For each point, the positions of the `count` nearest, or of all if there are fewer."""
    size, found = max(1, _DISTANCES_AT_ONCE // len(points)), []
    for start in range(0, len(points), size):
        distances = torch.cdist(points[start : start + size], points)
        distances.diagonal(start).fill_(-1 if itself else torch.inf)
        found.append(distances.topk(min(count, len(points) - (not itself)), largest=False).indices)
    return torch.cat(found)


def votes(neighbours: Tensor, y: Tensor, classes: int, voters: Tensor | None = None) -> Tensor:
    """How many of each row's neighbours have each label. `voters` marks the rows that count."""
    cast = torch.ones_like(neighbours) if voters is None else voters[neighbours].long()
    return y.new_zeros(len(y), classes).scatter_add_(1, y[neighbours], cast)


class LossMixture(NamedTuple):
    """Two Gaussians over rows' losses. The first has the lower mean, and holds the right labels."""

    means: np.ndarray
    variances: np.ndarray
    shares: np.ndarray

    @classmethod
    def fitted(cls, losses: Tensor, start: "LossMixture | None" = None) -> "LossMixture":
        """By expectation-maximisation, from `start` or else from the lowest and highest loss."""
        values, before = _plain(losses), -np.inf
        spread = np.full(2, values.var() + _ADDED_VARIANCE)
        mixture = start or cls(np.array([values.min(), values.max()]), spread, np.full(2, 0.5))
        for _ in range(_EM_STEPS):
            joint = mixture._joint(values)
            total = np.logaddexp(*joint)
            # A component that no row belongs to takes the moments of all, with no share.
            members = np.exp(joint - total) + 1e-12
            sizes = members.sum(1)
            means = members @ values / sizes
            variances = (members * (values - means[:, None]) ** 2).sum(1) / sizes
            mixture = cls(means, variances + _ADDED_VARIANCE, sizes / sizes.sum())
            if not abs(total.mean() - before) > _EM_TOLERANCE:
                break
            before = total.mean()
        return cls(*(pair[mixture.means.argsort()] for pair in mixture))

    @classmethod
    def of(cls, params: Params) -> "LossMixture":
        return cls(**{name: _plain(pair) for name, pair in params.items()})

    @property
    def params(self) -> Params:
        """The form in which it travels, and is averaged."""
        return Params({name: torch.from_numpy(pair) for name, pair in self._asdict().items()})

    def suspects(self, losses: Tensor) -> Tensor:
        """Which rows more likely belong to the second component."""
        low, high = self._joint(_plain(losses))
        return torch.as_tensor(high > low, device=losses.device)

    def _joint(self, values: np.ndarray) -> np.ndarray:
        means, variances, shares = (pair[:, None] for pair in self)
        return np.asarray(np.log(shares / variances**0.5) - (values - means) ** 2 / (2 * variances))


def _plain(values: Tensor) -> np.ndarray:
    return values.double().cpu().numpy()
