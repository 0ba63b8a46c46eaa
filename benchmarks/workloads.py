"""The speed benchmark's workloads: FedAvg on Fashion-MNIST, Dirichlet 0.5, one epoch of SGD."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

LR = 0.05


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


def mlp():
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, 10),
    )


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()),
        nn.Linear(84, 10),
    )


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    clients: int
    cohort: int
    batch_size: int
    rounds: int


WORKLOADS = {
    "linear": Workload(linear, 1000, 100, 10, 31),
    "mlp": Workload(mlp, 1000, 100, 10, 13),
    "lenet": Workload(lenet, 1000, 100, 10, 9),
    "silo": Workload(lenet, 10, 10, 64, 4),
}
