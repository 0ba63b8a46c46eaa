from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fixtures import blobs, federation, network, train, weight, weights, with_updates
from pytest import approx
from torch import nn

from unalike.methods import fedadagrad, fedadam, fedavgm, fedyogi
from unalike.parts import Params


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


def steps(method, updates):
    """Each move of the method's server step under these updates, and its state after each."""
    (part,), server = method.parts, SimpleNamespace(state={})
    moves, seconds = [], []
    for update in updates:
        moves.append(part.step(Params(w=torch.tensor(update).double()), server)["w"].item())
        seconds.append(server.state["v"]["w"].item())
    return np.array(moves), np.array(seconds)


def test_fedavgm_moves_by_a_geometric_series_under_a_constant_update():
    moves = 2 * (1 - 0.8 ** np.arange(1, 5)) / (1 - 0.8)
    assert steps(fedavgm(beta=0.8), [2.0] * 4)[0] == approx(moves)
    assert weight(with_updates(fedavgm(beta=0.8), [2], rounds=4)) == approx(moves.sum())
    assert weight(with_updates(fedavgm(beta=0), [1, 2], sizes=[1, 3], rounds=4)) == approx(7)


@pytest.mark.parametrize("nesterov", [False, True])
def test_fedavgm_is_torchs_momentum(nesterov):
    updates, w = [1.0, -3.0, 0.5, 2.0], torch.zeros(())
    optimizer = torch.optim.SGD([w], lr=0.7, momentum=0.9, nesterov=nesterov)
    for update in updates:
        w.grad = torch.tensor(-update)
        optimizer.step()
    assert steps(fedavgm(lr=0.7, nesterov=nesterov), updates)[0].sum() == approx(w.item(), 1e-5)


def test_after_a_large_update_fedyogi_holds_its_second_moment_where_fedadam_lets_it_shrink():
    yogi, adam = (steps(m(beta2=0.9), [10.0, 0.0, 0.0])[1] for m in (fedyogi, fedadam))
    assert yogi == approx([10] * 3, rel=1e-5)
    assert adam == approx([10, 9, 8.1], rel=1e-5)


def test_fedyogi_moves_its_second_moment_toward_the_square_and_never_below_zero():
    moves, seconds = steps(fedyogi(lr=1, beta1=0.5, beta2=0.5, tau=1), [4.0, 2.0])
    assert seconds == approx([1 + 8, 9 - 2])
    assert moves == approx([2 / (3 + 1), 2 / (7**0.5 + 1)])
    updates = np.random.default_rng(0).normal(size=200) * np.geomspace(10, 1e-6, 200)
    assert steps(fedyogi(beta2=0), updates)[1].min() >= 0


def test_fedadagrad_moves_by_the_rate_over_the_root_of_the_round():
    moves = 0.01 / np.sqrt(np.arange(1, 5))
    assert steps(fedadagrad(), [5.0] * 4)[0] == approx(moves, rel=1e-3)
    assert weight(with_updates(fedadagrad(), [5], rounds=4)) == approx(moves.sum(), rel=1e-3)
    assert steps(fedadagrad(tau=1), [3.0, 0.0, -2.0])[1] == approx([10, 10, 14])
