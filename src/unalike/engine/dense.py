"""The gradient of a plain dense network, written out.

Such a step is so little arithmetic that `vmap` and autograd would take most of its time.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unalike.core.model import Architecture
from unalike.core.setup import Task
from unalike.engine.batches import Batch
from unalike.engine.factored import Factored
from unalike.engine.step import Gradient


class Layer(NamedTuple):
    """A linear layer, by the names of its parameters, and whether a ReLU follows it."""

    weight: str
    bias: str
    rectified: bool = False


def layers_of(architecture: Architecture) -> tuple[Layer, ...]:
    """The module's layers, or none if it is anything but a chain of `Linear` and `ReLU`."""
    module, flat = architecture.module, architecture.sample.ndim == 2
    children = module._modules if type(module) is nn.Sequential else {"": module}
    if any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in module.modules()):
        return ()
    layers: list[Layer] = []
    for name, child in children.items():
        if type(child) is nn.Flatten and (child.start_dim, child.end_dim) == (1, -1):
            flat = True
        elif type(child) is nn.Linear and flat:
            layers.append(Layer(f"{name}.weight".lstrip("."), f"{name}.bias".lstrip(".")))
        elif type(child) is nn.ReLU and layers:
            layers[-1] = layers[-1]._replace(rectified=True)
        else:
            return ()
    names = tuple(name for layer in layers for name in layer[:2])
    return tuple(layers) if names == tuple(architecture.initial) else ()


def gradient(
    layers: tuple[Layer, ...],
    params: Mapping[str, Tensor],
    factored: Mapping[str, Factored],
    batch: Batch,
    task: Task,
) -> tuple[Tensor, Gradient]:
    """Each client's loss on the batch, and its gradient."""
    values = [batch.x.flatten(2).to(params[layers[0].bias].dtype)]
    for weight, bias, rectified in layers:
        if weight in factored:
            y = factored[weight].linear(values[-1], params[bias].unsqueeze(1), batch.live)
        else:
            y = torch.baddbmm(params[bias].unsqueeze(1), values[-1], params[weight].mT)
        values.append(y.relu_() if rectified else y)
    shares = batch.shares.to(y.dtype)
    losses, grad = task.slope(y.flatten(0, 1), batch.y.flatten(0, 1))
    grad = (grad * shares.reshape(-1, 1)).contiguous().view(y.shape)
    found = Gradient({}, [])
    for depth, (weight, bias, rectified) in reversed(list(enumerate(layers))):
        if rectified:
            grad = torch.ops.aten.threshold_backward(grad, values[depth + 1], 0)
        found.dense[bias] = grad.sum(1)
        found.factors.append((weight, grad.mT, values[depth]))
        if depth and weight in factored:
            grad = factored[weight].backward(grad, batch.live)
        elif depth:
            grad = torch.bmm(grad, params[weight])
    return (losses.view(shares.shape) * shares).sum(1), found
