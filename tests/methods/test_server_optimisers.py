import numpy as np
import pytest
import torch
from fixtures import blobs, federation, network, train, weight, weights, with_updates
from pytest import approx
from torch import nn

from unalike.methods import fedadam


@pytest.mark.parametrize("scale", [10, 1e4])
def test_first_move_is_the_rate_whatever_the_scale(scale):
    run = with_updates(fedadam(lr=0.01), [scale * np.array([1, -5, 0.3])])
    assert weights(run) == approx([0.01, -0.01, 0.01], rel=0.01)


def test_there_is_no_bias_correction():
    assert weight(with_updates(fedadam(lr=0.1), [1])) == approx(0.09901, abs=1e-5)


def test_moments_last_between_rounds_and_start_from_tau_squared():
    w, m, v, delta = 0.0, 0.0, 0.5**2, (1 * 1 + 3 * 2) / 4
    for _ in range(4):
        m, v = 0.8 * m + 0.2 * delta, 0.9 * v + 0.1 * delta**2
        w += 0.3 * m / (v**0.5 + 0.5)
    method = fedadam(lr=0.3, beta1=0.8, beta2=0.9, tau=0.5)
    assert weight(with_updates(method, [1, 2], sizes=[1, 3], rounds=4)) == approx(w)


def test_running_statistics_are_averaged_and_not_optimised():
    pairs = [np.sqrt(variance / 2) * np.array([[-1.0], [1.0]]) for variance in (0.01, 0.03)]
    data = federation([(x.astype(np.float32), np.array([0, 1])) for x in pairs])
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 2))
    run = train(data, "fedadam:lr=10", model=model)
    assert run.model[0].running_var.item() == approx(0.02, abs=1e-6)


@pytest.mark.parametrize("method", ["fedadam", "dp-fedavg"])
def test_frozen_layers_stay_as_they_are(method):
    model = network(4, 5, 3)
    model[0].requires_grad_(False)
    run = train(blobs(), method, model=model, rounds=2, optimizer="sgd:weight_decay=0.1")
    assert torch.equal(run.model[0].weight, model[0].weight)
    assert not torch.equal(run.model[2].weight, model[2].weight)
