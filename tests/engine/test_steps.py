"""What a step offers beyond its batch: other inputs, other models, slopes and random numbers."""

from dataclasses import dataclass

import pytest
import torch
from fixtures import FULL_BATCH, blobs, descended, flat, images, network, rows_of, same, train
from torch import nn
from torch.nn import functional as F

import unalike as ua
from unalike.methods import fedsam
from unalike.parts import Method, Part


@dataclass(frozen=True, kw_only=True)
class Shift(Part):
    def vary(self, step):
        return step.x + 1


@dataclass(frozen=True, kw_only=True)
class Double(Part):
    def vary(self, step):
        return 2 * step.x


@dataclass(frozen=True, kw_only=True)
class Jitter(Part):
    def vary(self, step):
        return step.x + step.random(*step.x.shape) - step.random(*step.x.shape)


@dataclass(frozen=True, kw_only=True)
class Mirrored(Part):
    def loss(self, step):
        return step.run(step.model(), -step.x).logits.square().mean(1)


@dataclass(frozen=True, kw_only=True)
class Flatten(Part):
    def loss(self, step):
        slope = step.input_gradient(lambda x: step.run(step.model(), x).logits[:, 0], step.x)
        return slope.flatten(1).square().sum(1)


def one_step_each(data, model, loss):
    """The mean of two clients' full-batch steps in plain PyTorch."""
    pairs = [rows_of(data, client) for client in (0, 1)]
    ends = [descended(model, x, y, loss=lambda m, x=x, y=y: loss(m, x, y)) for x, y in pairs]
    return {name: sum(e.state_dict()[name] for e in ends) / 2 for name in model.state_dict()}


def check(method, data, model, loss, caplog):
    found = train(data, method, model=model, batch_size=FULL_BATCH).model.state_dict()
    for name, value in one_step_each(data, model, loss).items():
        assert torch.allclose(found[name].float(), value, atol=1e-5), name
    assert "one at a time" not in caplog.text


def test_variations_chain_in_the_order_written(caplog):
    def loss(module, x, y):
        return F.cross_entropy(module(2 * (x + 1)), y)

    check(Method(Shift(), Double()), blobs((9, 9)), network(4, 5, 3), loss, caplog)


def test_a_second_pass_trains_the_model_and_moves_its_buffers(caplog):
    def loss(module, x, y):
        return F.cross_entropy(module(x), y) + module(-x).square().mean()

    check(Method(Mirrored()), blobs((9, 9)), network(4, 5, 3, norm=True), loss, caplog)


@pytest.mark.parametrize("convolves", [False, True])
def test_a_loss_on_the_input_gradient_is_differentiated_twice(convolves, caplog):
    def loss(module, x, y):
        slope = torch.autograd.grad(module(x.requires_grad_())[:, 0].sum(), x, create_graph=True)
        return F.cross_entropy(module(x), y) + slope[0].square().sum() / len(x)

    with torch.random.fork_rng():
        torch.manual_seed(0)
        first = [nn.Conv2d(1, 4, 3, padding=1), nn.MaxPool2d(2)] if convolves else []
    model = nn.Sequential(*first, nn.Flatten(), *network(64, 20, 3))
    check(Method(Flatten()), images((9, 9)), model, loss, caplog)


def test_random_numbers_belong_to_the_client_whatever_its_stack():
    assert set(ua.check_method(Method(Jitter())).values()) == {"passed"}


def test_each_gradient_of_a_batch_sees_the_same_random_numbers():
    settings = {"model": network(4, 5, 3), "batch_size": 4}
    once = train(blobs(), Method(Jitter()), **settings)
    twice = train(blobs(), Method(Jitter()) + fedsam(rho=1e-7), **settings)
    assert same(once.model, twice.model)
    assert (flat(once.model) - flat(train(blobs(), **settings).model)).abs().max() > 1e-3


def test_attention_is_differentiated_twice_alone_as_in_a_stack():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        attention = nn.TransformerEncoderLayer(8, 2, 4, dropout=0, batch_first=True)
    model = nn.Sequential(nn.Flatten(1, 2), attention, nn.Flatten(), *network(64, 3))
    runs = [train(images((9, 9)), Method(Flatten()), model=model, width=w) for w in (1, 2)]
    assert same(runs[0].model, runs[1].model)
