"""Inputs made from a model alone, which match its labels and BatchNorm's running statistics."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from unalike.core.model import Architecture, Model, once_for_each
from unalike.core.needs import Need
from unalike.core.optimizers import Adam
from unalike.core.part import Part
from unalike.core.rows import Rows
from unalike.core.training import Phase, Step
from unalike.methods.blocks.inputs import normal
from unalike.models.tasks import class_logits

RUNNING_STATISTICS = Need(
    "a model with BatchNorm",
    "Try --model cnn:norm=batch or mlp:norm=batch.",
    lambda setup: all(_tracking(m.architecture.module) for m in setup.models.values()),
)

_INPUTS = "inputs.weight"


class Inversion:
    """Inputs for the labels `y`: noise at first, and the model's own once `phase` has run."""

    def __init__(
        self, model: Model, y: Tensor, draw: np.random.Generator, *, steps: int, lr: float
    ) -> None:
        blank = _canvas(model.architecture, len(y))
        noise = normal(draw, blank.weights[_INPUTS], *blank.weights[_INPUTS].shape)
        weights = {f"network.{name}": value for name, value in model.weights.items()}
        self._model = blank.having(weights | {_INPUTS: noise})
        self._y, self._shape = y, model.architecture.sample.shape[1:]
        self.phase = Phase(
            model=self._model,
            trainable=(_INPUTS,),
            data=Rows.of(torch.arange(len(y), device=y.device), y),
            columns={"label": y},  # with columns, the run's augmentation leaves the rows alone
            parts=(Matching(),),
            steps=steps,
            batch_size=len(y),
            shuffle=False,
            optimizer=Adam(lr=lr),
        )

    @property
    def rows(self) -> Rows:
        return Rows.of(self._model.weights[_INPUTS].reshape(-1, *self._shape), self._y)


@dataclass(frozen=True, kw_only=True)
class Matching(Part):
    def objective(self, step: Step) -> Tensor:
        output = step.output.logits
        return nn.functional.cross_entropy(output[:, 1:], step.y, reduction="none") + output[:, 0]


class _Canvas(nn.Module):
    """Holds inputs as weights. Given their numbers, returns the batch's mismatch, then logits."""

    def __init__(self, architecture: Architecture, count: int) -> None:
        super().__init__()
        self.shape = architecture.sample.shape[1:]
        blank = architecture.sample.new_zeros(count, math.prod(self.shape))
        self.inputs = nn.Embedding.from_pretrained(blank, freeze=False)
        self.network = architecture.replica().eval()

    def train(self, mode: bool = True) -> "_Canvas":
        for layer in self.modules():
            # cuDNN has no gradient for a recurrent layer in evaluation mode.
            layer.training = mode and isinstance(layer, nn.RNNBase) and not layer.dropout
        return self

    def forward(self, index: Tensor) -> Tensor:
        x = self.inputs(index).reshape(len(index), *self.shape)
        gaps = [x.new_zeros(())]

        def compare(layer: _BatchNorm, given: tuple[Tensor, ...]) -> None:
            assert layer.running_mean is not None and layer.running_var is not None
            over = (0, *range(2, given[0].ndim))
            mean = given[0].mean(over, keepdim=True)
            variances = (given[0] - mean).square().mean(over), layer.running_var.clamp(min=0)
            found, wanted = ((variance + layer.eps).sqrt() for variance in variances)
            shift = mean.flatten() - layer.running_mean
            gaps.append(shift.square().sum() + (found - wanted).square().sum())

        hooks = [layer.register_forward_pre_hook(compare) for layer in _tracking(self.network)]
        try:
            logits = class_logits(self.network(x))
        finally:
            for hook in hooks:
                hook.remove()
        return torch.cat([torch.stack(gaps).sum().expand(len(x), 1), logits], 1)


@once_for_each
def _canvas(architecture: Architecture, count: int) -> Model:
    index = torch.arange(2, device=architecture.sample.device)
    return Model.of(_Canvas(architecture, count), index % count)


def _tracking(module: nn.Module) -> list[_BatchNorm]:
    layers = (layer for layer in module.modules() if isinstance(layer, _BatchNorm))
    return [layer for layer in layers if layer.running_mean is not None]
