import numpy as np
import pandas as pd
import pytest
import torch
from fixtures import (
    blob_clients,
    blobs,
    descended,
    federation,
    flat,
    images,
    network,
    rows_of,
    same,
    train,
    watching,
    wire,
)
from pytest import approx
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional as F

import unalike as ua
from unalike.methods import furl, unsup_pretrain
from unalike.methods.blocks import self_supervised
from unalike.methods.unsupervised import pretraining
from unalike.parts import Params

PUBLIC = ua.Dataset(*blob_clients([30], seed=2)[0])
QUICK = {"width": 4, "align_steps": 3, "probe_steps": 2}


def relabelled():
    """`blobs`, with other labels on the clients."""
    clients = [(x, np.sort(y)) for x, y in blob_clients()]
    return federation(clients, test=blob_clients([60], seed=1)[0])


def dense(weights):
    """The layers on top of the features, from their weights."""
    layers = []
    for weight, bias in zip(*[iter(weights.values())] * 2, strict=True):
        layers += [layer := nn.Linear(*weight.shape[::-1]), nn.ReLU()]
        layer.load_state_dict({"weight": weight, "bias": bias})
    return nn.Sequential(*layers[:-1])


def after(crossing):
    """The layers on top, as the client left them."""
    return dense(crossing.down["top"] + crossing.up["top"])


# FURL


def test_furl_reads_no_label_of_a_client():
    settings = {"model": network(4, 5, 3), "public": PUBLIC, "rounds": 2}
    one, other = (train(data, furl(**QUICK), **settings) for data in (blobs(), relabelled()))
    assert same(one.model, other.model, 0)
    assert not same(one.model[0], settings["model"][0])


@pytest.mark.parametrize(("size", "beta"), [(0, 0), (5, 0.3)], ids=["simclr", "whole"])
def test_furl_follows_its_loss_in_plain_pytorch(size, beta, monkeypatch):
    """The views are x + 1 and −x. The public rows are alike, so any may be drawn."""

    def view(x, *_):
        return torch.cat([x[: len(x) // 2] + 1, -x[len(x) // 2 :]])

    monkeypatch.setattr(self_supervised, "view", view)
    data, model, anchor = blobs([6, 6]), network(4, 5, 3), torch.ones(1, 4)
    public = ua.Dataset(anchor.expand(3, 4).numpy(), np.arange(3))
    method = furl(tau=0.3, beta=beta, dictionary=size, **QUICK)
    with wire() as seen:
        train(data, method, model=model, public=public, rounds=2, epochs=2)
    crossing, x = seen[2], rows_of(data, 0)[0]
    model.load_state_dict(crossing.down["model"])
    both = nn.Sequential(model[:-1], dense(crossing.down["top"]))
    others = crossing.down["dictionary"]["vectors"] if size else torch.zeros(0, 4)

    def loss(both):
        z = F.normalize(both(torch.cat([x + 1, -x])))
        scores = torch.cat([z @ z.T - 1e9 * torch.eye(12), z @ others.T], 1)
        total = F.cross_entropy(scores / 0.3, torch.arange(12).roll(6))
        if beta:
            outputs = torch.cat([both[0](anchor), both(anchor)], 1)
            total += beta * (outputs - crossing.down["targets"]["outputs"][0]).square().sum()
        return total

    wanted = descended(both, x, None, steps=2, loss=loss)
    assert same(after(crossing), wanted[1])
    assert torch.allclose(
        crossing.up["model"].flatten()[:25], flat(wanted[0]) - flat(both[0]), 0, 1e-5
    )
    mean = Params(seen[0].up["top"]) / 2 + Params(seen[1].up["top"]) / 2
    assert same(both[1], dense(seen[0].down["top"] + mean))
    assert len(others) == size and ("dictionary" in crossing.up) == bool(size)


def test_furl_draws_its_dictionary_from_running_means_of_the_projections():
    data, model, bodies = blobs([6, 9]), network(4, 5, 3), []
    method = watching(furl(dictionary=10, keep=0.75, **QUICK), lambda c: bodies.append(c.model))
    with wire() as seen:
        train(data, method, model=model, public=PUBLIC, rounds=2, width=1)
    x, own = rows_of(data, 0)[0], [k for k, c in enumerate(seen) if c.client == 0]
    first, second = (after(seen[k])(bodies[k].to_module()[:-1](x)) for k in own)
    uploaded = seen[own[1]].up["dictionary"]["vectors"]
    assert torch.allclose(uploaded, F.normalize(0.75 * first + second), atol=1e-5)
    pool = {tuple(v) for c in seen[:2] for v in c.up["dictionary"]["vectors"].tolist()}
    drawn = set(map(tuple, seen[2].down["dictionary"]["vectors"].tolist()))
    assert len(drawn) == 10 and drawn < pool


def test_furl_aligns_on_a_model_that_was_trained_on_the_public_rows():
    model = network(4, 5, 3)
    untrained = model[:-1](PUBLIC.train.x)
    for steps in (0, 3):
        with wire() as seen:
            train(blobs([6]), furl(**QUICK | {"align_steps": steps}), model=model, public=PUBLIC)
        targets = seen[0].down["targets"]["outputs"][:, :5]
        assert torch.allclose(targets, untrained, atol=1e-5) == (steps == 0)


def test_furl_probe_does_as_well_as_a_logistic_regression_on_its_features(digits):
    run = train(digits, furl(beta=0), model="mlp:hidden=32", public=0.3, augment="crop")
    setup, body = run._built.server.setup, run.model[:-1].requires_grad_(False)
    (x, y), (test, truth) = (
        setup.public.take(),
        run._built.federation.sources[1].take(torch.as_tensor(run._built.federation.test.rows)),
    )
    reference = LogisticRegression(C=100, max_iter=500).fit(body(x), y).score(body(test), truth)
    assert run.summary["global"]["accuracy"] == approx(reference, abs=0.04) and reference > 0.8


# Pre-training


def test_pretraining_reads_no_label_and_hands_its_body_to_fedavg():
    model, settings = network(4, 5, 3), {"rounds": 4, "batch_size": 100}
    runs = []
    for data in (blobs(), relabelled()):
        with wire() as seen:
            runs.append((train(data, "unsup-pretrain", model=model, **settings), seen))
    (run, seen), (_, other) = runs
    assert ["top" in c.down for c in seen] == ["top" in c.up for c in seen] == [1] * 8 + [0] * 8
    handed = seen[8].down["model"]
    assert torch.equal(handed.flatten(), other[8].down["model"].flatten())
    assert torch.equal(handed["2.weight"], model[2].weight)
    assert not torch.equal(handed["0.weight"], model[0].weight)
    model.load_state_dict(handed)
    assert same(run.model, train(blobs(), model=model, rounds=2, batch_size=100).model)


def test_pretraining_takes_the_error_on_the_hidden_values_alone(monkeypatch):
    hidden = torch.tensor([True, False, True, True])
    monkeypatch.setattr(pretraining, "hiding", lambda x, *_: hidden.expand(x.shape))
    data, model = blobs([9]), network(4, 5, 3)
    with wire() as seen:
        run = train(data, unsup_pretrain(lr=0.05, epochs=3, freeze=True), model=model, rounds=2)
    x, both = rows_of(data, 0)[0], nn.Sequential(model[:-1], dense(seen[0].down["top"]))
    optimizer = torch.optim.Adam(both.parameters(), lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(both(x * ~hidden)[:, hidden], x[:, hidden]).backward()
        optimizer.step()
    assert same(run.model[:-1], both[0]) and same(after(seen[0]), both[1])
    assert not same(run.model[-1], model[-1])


def test_with_few_labels_on_structured_data_pretraining_beats_starting_from_scratch():
    """Four classes differ slightly in each of 100 columns, which 20 labels cannot show."""
    draw, y = np.random.default_rng(0), np.arange(800) % 4
    x = (0.45 * draw.normal(size=(4, 100))[y] + draw.normal(size=(800, 100))).astype(np.float32)
    data = federation([(x[:200], y[:200]), (x[200:400], y[200:400])], test=(x[400:], y[400:]))
    settings = {"model": "mlp:hidden=8", "rounds": 10, "epochs": 5, "batch_size": 100}
    methods = (unsup_pretrain(pretrain=share, labelled=0.05, lr=0.01) for share in (0.5, 0))
    first, scratch = (train(data, m, **settings).summary["global"]["accuracy"] for m in methods)
    assert first > scratch + 0.1


def test_only_the_labelled_rows_train_and_count_in_every_round():
    used = []
    method = unsup_pretrain(pretrain=0, labelled=0.3, holders=0.5)
    method = watching(method, lambda client: used.append((client.id, *client.data.index)))
    data, model = blobs(), network(4, 5, 3)
    run = train(data, method, model=model, rounds=2)
    rows = sorted(set(used))
    assert [len(each) - 1 for each in rows] == [4, 3]
    assert [dropped["client"] for dropped in run.history[0]["dropped"]] == [2, 3]
    x, y = data.dataset.train.take(torch.tensor([*rows[0][1:], *rows[1][1:]]))
    assert same(run.model, descended(model, x, y, steps=2))


@pytest.mark.parametrize("method", [furl(**QUICK), unsup_pretrain()], ids=["furl", "pretrain"])
def test_pictures_stack(method):
    settings = {"model": "cnn:channels=2,hidden=6", "public": 0.2, "rounds": 2}
    stacked, alone = (train(images([9, 9]), method, width=width, **settings) for width in (4, 1))
    assert not stacked._built.backend.worker.trainer.obstacles
    assert same(stacked.model[:-1], alone.model[:-1], 1e-4)


@pytest.mark.parametrize("method", [furl(beta=0), unsup_pretrain()], ids=["furl", "pretrain"])
def test_a_table_with_a_number_to_predict_is_learned(method):
    x = blob_clients([120])[0][0]
    table = pd.DataFrame(x, columns=list("abcd")).assign(y=3 * x[:, 0] + 50)
    settings = {"model": "mlp:hidden=16", "clients": 2, "public": 0.3, "rounds": 2, "epochs": 3}
    run = train(ua.load(table, target="y"), method, batch_size=12, **settings)
    assert run.summary["global"]["r2"] > 0.5
