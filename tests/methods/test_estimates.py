"""The blocks that estimate something from rows: Fisher's diagonal and class statistics."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fixtures import network
from torch import nn
from torch.nn import functional as F

from unalike.core.model import Model
from unalike.core.rows import Rows
from unalike.methods.blocks import fisher as block
from unalike.methods.blocks.classes import ClassMoments, class_means
from unalike.methods.blocks.distillation import soft_cross_entropy
from unalike.models.tasks import Classification


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(2, 3, batch_first=True), nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.cell(x.view(-1, 2, 2))[0][:, -1])


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.unused = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x[:, :3] * self.gain if x.isfinite().all() else x[:, 1:]


def reusing():
    twice = nn.Linear(4, 4)
    return nn.Sequential(twice, nn.Tanh(), twice, nn.Linear(4, 3))


def convolving():
    first = nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Dropout()
    return nn.Sequential(*first, nn.Linear(2, 5), nn.ReLU(inplace=True), nn.Linear(5, 3))


@pytest.mark.parametrize(
    "build", [lambda: network(4, 5, 3, norm=True), reusing, convolving, Recurrent, Branching]
)
def test_fisher_is_the_mean_of_each_rows_squared_gradient(build, monkeypatch):
    monkeypatch.setattr(block, "_VALUES_AT_ONCE", 40)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, x, y = build().eval(), torch.randn(11, 4), torch.arange(11) % 3
    setup = SimpleNamespace(task=Classification(3), seed=0)
    with torch.no_grad():
        found = block.fisher(Model.of(module, x[:2]), Rows.of(x, y), setup)
    losses = F.cross_entropy(module(x), y, reduction="none")
    for name, value in module.named_parameters():
        each = [
            torch.autograd.grad(loss, value, None, True, materialize_grads=True) for loss in losses
        ]
        wanted = torch.stack([slope for (slope,) in each]).square().mean(0)
        assert torch.allclose(found[name], wanted, atol=1e-6), name
        assert not found[name].requires_grad


def test_class_moments_of_any_partition_pool_to_those_of_all_rows():
    draw = np.random.default_rng(0)
    x, y = draw.normal(size=(20, 3)), np.array([0] * 9 + [1] * 10 + [3])
    pieces = np.split(draw.permutation(20), [1, 4, 12])
    found = ClassMoments.pooled(
        ClassMoments.of(torch.tensor(x[rows]), torch.tensor(y[rows]), 4) for rows in pieces
    )
    assert found.counts.tolist() == [9, 10, 0, 1]
    assert np.allclose(found.means, [x[:9].mean(0), x[9:19].mean(0), np.zeros(3), x[19]])
    assert np.allclose(found.covariances[:2], [np.cov(x[:9].T), np.cov(x[9:19].T)])
    assert not found.covariances[2:].any()


def test_class_means_keep_the_shape_of_a_row():
    pictures = torch.arange(12.0).view(3, 2, 2)
    means = class_means(pictures, torch.tensor([0, 2, 0]), 3)
    assert torch.equal(means, torch.stack([pictures[::2].mean(0), 0 * pictures[0], pictures[1]]))


def test_soft_cross_entropy_is_torchs():
    logits, chances = torch.tensor([[1.0, -2, 0.5]]), torch.tensor([[0.2, 0, 0.8]])
    assert torch.allclose(soft_cross_entropy(chances, logits), F.cross_entropy(logits, chances))
