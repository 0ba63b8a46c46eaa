"""Local optimisers and rate schedules. Each optimiser steps a whole stack of clients in place."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from unalike.core.options import BelowOne, Count, NonNegative, Positive, PositiveShare
from unalike.core.registry import Named, Registry

Moments = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Optimizer(Named):
    """Stochastic gradient descent, and the base of the others. All follow `torch.optim`.

    Attributes:
        lr: A rate that replaces the run's, for the clients that use this optimiser.
        clip: A bound on the norm of each gradient, applied before weight decay.
    """

    lr: float | None = None
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    clip: float | None = None
    adaptive: ClassVar[bool] = False

    @property
    def moments(self) -> tuple[str, ...]:
        """The names of the running values that are kept for each parameter."""
        return ("velocity",) if self.momentum else ()

    @property
    def is_plain(self) -> bool:
        """Whether a step is exactly −lr · gradient."""
        return not (self.moments or self.weight_decay or self.clip)

    def reach(self, steps: int) -> float:
        """How far `steps` steps move along a constant unit gradient, at a rate of one."""
        rho = self.momentum
        lag = rho * (1 - rho**steps) / (1 - rho)
        return (steps - (rho * lag if self.nesterov else lag)) / (1 - rho)

    def step(self, weight: Tensor, grad: Tensor, moments: Moments, lr: float, t: Tensor) -> None:
        """Update `weight` and `moments`; `t` counts each client's steps, this one included."""
        grad = self._decayed(weight, grad)
        if self.momentum:
            velocity = moments["velocity"].mul_(self.momentum).add_(grad)
            grad = grad.add(velocity, alpha=self.momentum) if self.nesterov else velocity
        weight.add_(grad, alpha=-lr)

    def _decayed(self, weight: Tensor, grad: Tensor) -> Tensor:
        return grad.add(weight, alpha=self.weight_decay) if self.weight_decay else grad


@dataclass(frozen=True, kw_only=True)
class RMSprop(Optimizer):
    alpha: float = 0.99
    eps: float = 1e-8
    adaptive = True

    @property
    def moments(self) -> tuple[str, ...]:
        return ("square", *super().moments)

    def step(self, weight: Tensor, grad: Tensor, moments: Moments, lr: float, t: Tensor) -> None:
        grad = self._decayed(weight, grad)
        square = moments["square"].mul_(self.alpha).addcmul_(grad, grad, value=1 - self.alpha)
        grad = grad / square.sqrt().add_(self.eps)
        if self.momentum:
            grad = moments["velocity"].mul_(self.momentum).add_(grad)
        weight.add_(grad, alpha=-lr)


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    decoupled: bool = False
    adaptive = True

    @property
    def moments(self) -> tuple[str, ...]:
        return ("mean", "square")

    def step(self, weight: Tensor, grad: Tensor, moments: Moments, lr: float, t: Tensor) -> None:
        if self.decoupled:
            weight.mul_(1 - lr * self.weight_decay)
        else:
            grad = self._decayed(weight, grad)
        mean = moments["mean"].lerp_(grad, 1 - self.beta1)
        square = moments["square"].mul_(self.beta2).addcmul_(grad, grad, value=1 - self.beta2)
        t = t.view(-1, *[1] * (weight.ndim - 1))
        first, second = 1 - self.beta1**t, (1 - self.beta2**t).sqrt()
        gain, floor = (first / second).to(weight.dtype), (first * self.eps).to(weight.dtype)
        weight.addcdiv_(mean, torch.addcmul(floor, square.sqrt(), gain), value=-lr)


@dataclass(frozen=True, kw_only=True)
class Schedule(Named):
    """The factor on the learning rate, given the rounds done and the rounds planned."""

    factor: Callable[[int, int], float]


OPTIMIZERS: Registry[Optimizer] = Registry("optimizer")
SCHEDULES: Registry[Schedule] = Registry("schedule")


@OPTIMIZERS.register()
def sgd(
    momentum: BelowOne = 0.0,
    nesterov: bool = False,
    weight_decay: NonNegative = 0.0,
    clip: Positive | None = None,
    lr: Positive | None = None,
) -> Optimizer:
    """Stochastic gradient descent, plain unless given momentum, weight decay or a clip."""
    return Optimizer(
        momentum=momentum, nesterov=nesterov, weight_decay=weight_decay, clip=clip, lr=lr
    )


@OPTIMIZERS.register()
def rmsprop(
    alpha: BelowOne = 0.99,
    momentum: BelowOne = 0.0,
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
    clip: Positive | None = None,
    lr: Positive | None = None,
) -> Optimizer:
    """Divide each gradient by the root of a running mean of its square."""
    return RMSprop(
        alpha=alpha, momentum=momentum, eps=eps, weight_decay=weight_decay, clip=clip, lr=lr
    )


@OPTIMIZERS.register()
def adam(
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
    clip: Positive | None = None,
    lr: Positive | None = None,
) -> Optimizer:
    """Adam, with weight decay added to the gradient. Moments start afresh each round."""
    return Adam(beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay, clip=clip, lr=lr)


@OPTIMIZERS.register()
def adamw(
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.01,
    clip: Positive | None = None,
    lr: Positive | None = None,
) -> Optimizer:
    """Adam, with weight decay applied to the weights directly."""
    return Adam(
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        weight_decay=weight_decay,
        clip=clip,
        lr=lr,
        decoupled=True,
    )


@SCHEDULES.register()
def constant() -> Schedule:
    """The same rate in every round."""
    return Schedule(factor=lambda done, planned: 1.0)


@SCHEDULES.register()
def step(every: Count = 100, factor: PositiveShare = 0.1) -> Schedule:
    """Multiply the rate by `factor` after each `every` rounds."""
    return Schedule(factor=lambda done, planned: factor ** (done // every))


@SCHEDULES.register()
def exponential(factor: PositiveShare = 0.99) -> Schedule:
    """Multiply the rate by `factor` after each round."""
    return Schedule(factor=lambda done, planned: factor**done)


@SCHEDULES.register()
def cosine(rounds: Count | None = None) -> Schedule:
    """Lower the rate along half a cosine, over `rounds` (by default the run's), then hold it."""

    def factor(done: int, planned: int) -> float:
        span = rounds or planned
        return (1 + math.cos(math.pi * min(done, span - 1) / span)) / 2

    return Schedule(factor=factor)
