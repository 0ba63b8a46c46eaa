"""Narrower copies of a model, which keep the first channels of every hidden layer."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from unalike.core.errors import InputError
from unalike.core.model import Architecture, Model, once_for_each

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def corner(like: Tensor) -> tuple[slice, ...]:
    """Where a narrowed tensor lies in the whole one."""
    return tuple(map(slice, like.shape))


def sliced(whole: Model, rate: float, *, tracks: bool = True) -> Model:
    """The first ⌈rate · width⌉ channels of each hidden layer, whose outputs are divided by `rate`.

    Args:
        tracks: Whether BatchNorm has running statistics. If not, it always goes by the batch.
    """
    blank = _narrowed(whole.architecture, rate, tracks)
    return blank.having({n: whole.weights[n][corner(v)] for n, v in blank.weights.items()})


@once_for_each
def _narrowed(architecture: Architecture, rate: float, tracks: bool) -> Model:
    module = Model(architecture, architecture.initial).to_module()
    reached = ["the input"]

    def fit(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # A layer that runs twice is cut the first time.
        if (place := f"layer {name} ({type(layer).__name__})") not in reached:
            reached.append(place)
            _narrow(layer, inputs[0], 1.0 if name == architecture.head_layer else rate)

    layers = [
        (name, layer)
        for name, layer in module.named_modules()
        if layer._parameters or isinstance(layer, _BatchNorm)
    ]
    hooks = [m.register_forward_pre_hook(functools.partial(fit, name)) for name, m in layers]
    try:
        logits = module(architecture.sample.cpu().clone())
        if logits.shape != architecture.output.logits.shape:
            raise ValueError("the output has changed its shape")
    except Exception as error:
        raise InputError(f"the model cannot be narrowed at {reached[-1]}: {error}.") from error
    for hook, (name, layer) in zip(hooks, layers, strict=True):
        hook.remove()
        if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) and name != architecture.head_layer:
            if rate < 1:
                layer.register_forward_hook(functools.partial(_scale, 1 / rate))
        elif isinstance(layer, _BatchNorm) and not tracks:
            _stop_tracking(layer)
    return Model.of(module, architecture.sample)


def _narrow(layer: Any, x: Tensor, rate: float) -> None:
    """Cut a layer down to take `x`."""
    shape: tuple[int, ...]
    if isinstance(layer, nn.Linear):
        shape = layer.out_features, layer.in_features = _share(layer, rate), x.shape[-1]
    elif isinstance(layer, _CONVOLUTIONS) and layer.groups == 1:
        shape = layer.out_channels, layer.in_channels = _share(layer, rate), x.shape[1]
    elif isinstance(layer, _BatchNorm):
        shape = (layer.num_features,) = (x.shape[1],)
    elif isinstance(layer, nn.GroupNorm):
        shape = (layer.num_channels,) = (x.shape[1],)
        layer.num_groups = math.gcd(layer.num_groups, x.shape[1])
    elif isinstance(layer, nn.LayerNorm):
        shape = layer.normalized_shape = x.shape[-len(layer.normalized_shape) :]
    else:
        raise ValueError("only linear, plain convolution and normalisation layers can be")
    for value in (*layer.parameters(False), *layer.buffers(False)):
        value.data = value.data[tuple(map(slice, shape[: value.ndim]))].clone()


def _share(layer: Any, rate: float) -> int:
    return math.ceil(rate * len(layer.weight) - 1e-9)


def _scale(factor: float, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output * factor


def _stop_tracking(layer: _BatchNorm) -> None:
    """Make the running statistics constants, which are then neither trained nor sent."""
    layer.momentum, layer.num_batches_tracked = 0.0, None
    for name in ("running_mean", "running_var"):
        if (value := getattr(layer, name)) is not None:
            layer.register_buffer(name, torch.clone(value), persistent=False)
    layer.register_forward_pre_hook(_go_by_batch)


def _go_by_batch(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Also in evaluation mode, unless a channel has one value, which has no variance."""
    layer.training = inputs[0].numel() > inputs[0].shape[1]
