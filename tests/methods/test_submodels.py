import pytest
import torch
from fixtures import (
    blobs,
    descended,
    flat,
    images,
    network,
    rows_of,
    same,
    scheduled,
    starting,
    train,
    wire,
)
from pytest import approx
from torch import nn
from torch.nn import functional as F

import unalike as ua
from unalike.methods import heterofl


def half_step(model, x, y):
    """One step of the first half of the hidden units, whose outputs are doubled."""

    def loss(module):
        hidden = (2 * module[0](x)[:, :3]).tanh()
        return F.cross_entropy(F.linear(hidden, module[2].weight[:, :3], module[2].bias), y)

    return descended(model, x, y, loss=loss)


def test_each_entry_is_the_plain_mean_of_the_clients_that_held_it():
    data, model = blobs([6, 15, 9]), network(4, 6, 3)
    run = train(data, "heterofl:rates=0.5x1", model=model)
    whole = descended(model, *rows_of(data, 1))
    holders = [whole, *(half_step(model, *rows_of(data, k)) for k in (0, 2))]
    for layer, shared, single in [
        (0, slice(3), slice(3, None)),
        (2, (..., slice(3)), (..., slice(3, None))),
    ]:
        found, mean = run.model[layer].weight, sum(m[layer].weight for m in holders) / 3
        assert torch.allclose(found[single], whole[layer].weight[single], atol=1e-6)
        assert torch.allclose(found[shared], mean[shared], atol=1e-6)


def test_entries_that_nobody_held_stay():
    data, model = blobs(), network(4, 6, 3)
    run = train(data, heterofl(rates=(0.5, 1.0)) + scheduled([0]), model=model)
    assert same(run.model, half_step(model, *rows_of(data, 0)))
    assert torch.equal(run.model[0].weight[3:], model[0].weight[3:])


def test_hidden_to_hidden_traffic_falls_with_the_square_of_the_rate():
    with wire() as seen:
        train(blobs([6] * 5), "heterofl", model=network(4, 32, 32, 3))
    for crossing in seen:
        width = 32 >> crossing.client
        for message in (crossing.down, crossing.up):
            shapes = [tuple(message["model"][f"{layer}.weight"].shape) for layer in (0, 2, 4)]
            assert shapes == [(width, 4), (width, width), (3, width)]
    assert len(seen) == 5


def test_convolutions_are_narrowed_with_widths_rounded_up():
    run = train(images(), "heterofl:rates=1x0.3", model="cnn:channels=4x8,hidden=10,norm=group")
    shapes = [tuple(p.shape[:2]) for p in run.client_model(1).parameters() if p.ndim > 1]
    assert shapes == [(2, 1), (3, 2), (3, 3 * 4), (3, 3)]


def test_batchnorm_statistics_are_not_sent_but_measured_for_scoring():
    data = blobs([30, 12])
    with wire() as seen:
        run = train(data, "heterofl:rates=1x0.5", model=network(4, 6, 3, norm=True), rounds=2)
    assert not any({"buffers", "counters"} & {*c.up, *c.down} for c in seen)
    inputs = [run.model[0](rows_of(data, k)[0]) for k in range(2)]
    assert torch.allclose(run.model[1].running_mean, torch.cat(inputs).mean(0), atol=1e-5)
    variance = (30 * inputs[0].var(0) + 12 * inputs[1].var(0)) / 42
    assert torch.allclose(run.model[1].running_var, variance, atol=1e-5)
    own = run.client_model(1)
    assert torch.allclose(own[1].running_mean, own[0](rows_of(data, 1)[0]).mean(0), atol=1e-5)


def test_a_slice_without_statistics_normalises_by_the_batch_when_other_parts_run_it():
    data, model, losses = blobs([12, 1]), network(4, 6, 3, norm=True), {}

    def note(client):
        losses[client.id] = client.mean_loss(client.model)

    run = train(data, starting(heterofl(rates=(1.0,)), note), model=model)
    x, y = rows_of(data, 0)
    assert losses[0] == approx(F.cross_entropy(model.train()(x), y).item(), abs=1e-5)
    assert flat(run.model).isfinite().all() and 1 in losses


def test_a_model_that_cannot_be_narrowed_is_refused_with_the_layer():
    model = nn.Sequential(nn.Linear(4, 6), nn.PReLU(6), nn.Linear(6, 3))
    with pytest.raises(ua.InputError, match=r"heterofl: .* layer 1 \(PReLU\).* --model"):
        train(blobs(), "heterofl", model=model)
