import pytest
import torch
from fixtures import (
    MLP,
    blob_clients,
    blobs,
    descended,
    federation,
    images,
    network,
    quadratics,
    rows_of,
    same,
    scheduled,
    train,
    wire,
)
from torch.nn import functional as F

import unalike as ua
from unalike.methods import fedproto


def two_classes_each():
    clients = blob_clients([12, 21, 30])
    return federation([(x[y != k], y[y != k]) for k, (x, y) in enumerate(clients)])


def class_means(features, y):
    return torch.stack([features[y == c].mean(0) for c in range(3)]).detach()


def test_the_upload_is_one_vector_for_each_class_held_whatever_the_model():
    traffic = set()
    for model in ("mlp:hidden=6", "mlp:hidden=90x6"):
        with wire() as seen:
            traffic.add(train(two_classes_each(), "fedproto", model=model).summary["bytes_up"])
        assert all(set(c.up) == {"prototypes", "weight", "loss"} for c in seen)
        assert [tuple(c.up["prototypes"]["means"].shape) for c in seen] == [(2, 6)] * 3
    assert len(traffic) == 1


def test_without_a_pull_the_bodies_train_as_locals_do():
    settings = {"model": MLP, "rounds": 3, "batch_size": 4}
    proto, local = (train(blobs(), m, **settings) for m in ("fedproto:lam=0", "local"))
    assert all(same(proto.client_model(k)[:-1], local.client_model(k)[:-1]) for k in range(4))


def test_with_one_unmoving_body_prototypes_are_the_pooled_class_means():
    data, model = two_classes_each(), network(4, 5, 3)
    with wire() as seen:
        train(data, "fedproto", model=model, rounds=2, lr=1e-12)
    wanted = class_means(model[:-1](data.dataset.train.x), data.dataset.train.y)
    assert torch.allclose(seen[-1].down["prototypes"]["means"], wanted, atol=1e-6)


def test_a_class_that_nobody_reports_keeps_its_prototype():
    with wire() as seen:
        train(two_classes_each(), fedproto() + scheduled([0], [1], [2]), model=MLP, rounds=3)
    _, second, third = (c.down["prototypes"] for c in seen)
    assert second["known"].tolist() == [False, True, True] and third["known"].all()
    assert torch.equal(third["means"][1], second["means"][1])
    assert not torch.equal(third["means"][2], second["means"][2])


def test_training_and_prediction_follow_the_paper_in_plain_pytorch():
    data, model = blobs([12]), network(4, 5, 3)
    x, y = rows_of(data, 0)
    first = descended(model, x, y, steps=2)
    targets = class_means(first[:-1](x), y)[y]

    def loss(module):
        return F.cross_entropy(module(x), y) + 4 * F.mse_loss(module[:-1](x), targets)

    body = descended(first, x, y, steps=2, loss=loss)[:-1]
    found = train(data, "fedproto:lam=4", model=model, rounds=2, epochs=2).client_model(0)
    assert same(found[:-1], body)
    probes = 3 * torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    nearest = torch.cdist(body(probes), class_means(body(x), y)).argmin(1)
    assert torch.equal(found(probes).argmax(1), nearest)


def test_architectures_of_different_widths_share_prototypes():
    models = ["cnn:channels=4x4,hidden=8", "mlp:hidden=20"]
    with wire() as seen:
        run = train(images(), "fedproto", model=models, rounds=6, epochs=8, lr=0.2)
    assert {c.up["prototypes"]["means"].shape[1] for c in seen} == {8}
    assert run.summary["personal"]["accuracy"] > 0.9


def test_regression_is_refused():
    with pytest.raises(ua.InputError, match="fedproto needs a classification task"):
        train(quadratics([1, 2], [0, 1]), "fedproto", model=MLP)
