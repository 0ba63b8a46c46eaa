"""FedAvg as anyone would write it in PyTorch: the engine's independent reference."""

import copy

import numpy as np
import torch
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

import unalike as ua
from unalike.engine.batches import batch_order

SIZES = (23, 17, 12, 9, 5, 2)


def federation(shape, *, tokens=False, sizes=SIZES, classes=3):
    draw, rows = np.random.default_rng(0), sum(sizes)
    x = draw.integers(7, size=(rows, *shape)) if tokens else draw.normal(size=(rows, *shape))
    y = draw.integers(classes, size=rows) if classes else draw.normal(size=rows)
    data = ua.Dataset(x, y, test=(x, y))
    return ua.Federation.from_indices(data, np.split(np.arange(rows), np.cumsum(sizes)[:-1]))


def sgd(params, client, number):
    return torch.optim.SGD(params, lr=0.1)


def fedavg(fed, make, *, rounds=2, epochs=2, batch_size=4, optimizer=sgd, clip=None, loss=None):
    torch.manual_seed(0)
    model = make()
    for number in range(1, rounds + 1):
        states, sizes = [], []
        for client in range(len(fed)):
            own, rows = copy.deepcopy(model).train(), fed.indices(client)
            stepper = optimizer([p for p in own.parameters() if p.requires_grad], client, number)
            for epoch in range(epochs):
                order = rows[batch_order((0, "", number, client, 0), len(rows), epoch)]
                for batch in _batches(own, order, batch_size):
                    x, y = fed.dataset.train.x[batch], fed.dataset.train.y[batch]
                    stepper.zero_grad()
                    (loss or F.cross_entropy)(own(x), y).backward()
                    if clip:
                        torch.nn.utils.clip_grad_norm_(own.parameters(), clip)
                    stepper.step()
            states.append(own.state_dict())
            sizes.append(len(rows))
        model.load_state_dict({k: _mean([s[k] for s in states], sizes) for k in states[0]})
    return model


def assert_same(found, expected, tolerance=1e-8):
    torch.testing.assert_close(
        found.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance
    )


def _batches(model, order, size):
    normalises = any(isinstance(layer, _BatchNorm) for layer in model.modules())
    return np.split(order, range(size, len(order) - normalises, size))


def _mean(values, sizes):
    if not values[0].is_floating_point():
        return torch.stack(values).amax(0)
    return sum(value * size for value, size in zip(values, sizes, strict=True)) / sum(sizes)
