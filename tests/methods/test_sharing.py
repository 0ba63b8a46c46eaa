"""Methods that share rows, mixtures of rows or their statistics."""

import numpy as np
import pytest
import torch
from fixtures import (
    FULL_BATCH,
    MLP,
    blob_clients,
    blobs,
    descended,
    dropping,
    federation,
    flat,
    network,
    rows_of,
    same,
    starting,
    train,
    watching,
    wire,
)
from pytest import approx
from torch import nn
from torch.nn import functional as F

import unalike as ua
from unalike.methods import data_sharing, fedmix, statmix, vanilla_aug, xor_mixup
from unalike.parts import Method, Part

SETTINGS = {"model": MLP, "batch_size": 4}


def trained_on(data, method, **settings):
    """By (round, client), the inputs and labels that it trained on."""
    seen = {}
    method = starting(method, lambda c: seen.update({(c.round, c.id): c.data.take()}))
    train(data, method, **SETTINGS | settings)
    return seen


def with_counts(*clients, shape=(4,)):
    """Clients with so many rows of each class, which lie around the class's number."""
    draw = np.random.default_rng(0)
    labels = [np.repeat(np.arange(len(counts)), counts) for counts in clients]
    spread = [(0.1 * draw.normal(size=(*shape, len(y))) + y).astype("f") for y in labels]
    return federation([(np.moveaxis(x, -1, 0), y) for x, y in zip(spread, labels, strict=True)])


def public_blobs(rows):
    return ua.Dataset(*blob_clients([rows], seed=2)[0])


@pytest.mark.parametrize(
    "method", ["data-sharing:alpha=0,warmup=0", "vanilla-aug", "fedmix:lam=0", "statmix:chance=0"]
)
def test_with_nothing_to_add_it_is_fedavg(method):
    runs = [train(blobs(), m, public=public_blobs(9), **SETTINGS) for m in (method, "fedavg")]
    assert same(runs[0].model, runs[1].model)


def test_each_client_gets_its_own_balanced_share_of_the_public_rows():
    x, y = blob_clients([60], seed=2)[0]
    kept = (y > 0) | (np.arange(60) < 36)
    public = ua.Dataset(x[kept][:48], y[kept][:48])
    seen = trained_on(with_counts([6, 0, 0], [0, 6, 0], [0, 0, 6]), data_sharing(), public=public)
    for client in range(3):
        inputs, labels = seen[1, client]
        assert labels.bincount().tolist() == [8 + 6 * (c == client) for c in range(3)]
        assert torch.cdist(inputs[6:].double(), public.train.x.double()).min(1).values.max() < 1e-6
    assert not torch.equal(seen[1, 0][0][6:], seen[1, 1][0][6:])


def test_the_model_is_warmed_up_on_the_public_rows_and_they_are_sent_once():
    model, public = network(4, 5, 3), public_blobs(12)
    settings = {"model": model, "public": public, "batch_size": FULL_BATCH, "rounds": 2}
    with wire() as seen:
        run = train(blobs(), watching(data_sharing(warmup=3), id), **settings)
    warmed = descended(model, public.train.x, public.train.y, steps=3)
    first = next(c for c in seen if c.trains)
    assert torch.allclose(first.down["model"].flatten(), flat(warmed), atol=1e-6)
    down = [record["bytes_down"] for record in run.history]
    assert down[0] - down[1] == 4 * 6 * (4 * 4 + 8)


def test_shared_rows_beat_fedavg_where_each_client_has_one_class(digits):
    settings = {"skew": "pathological:classes=1", "clients": 10, "public": 0.1, "rounds": 2}
    settings |= {"model": "mlp:hidden=32", "batch_size": 20, "lr": 0.3}
    runs = [train(digits, method, **settings) for method in ("data-sharing:warmup=0", "fedavg")]
    shared, plain = (run.summary["global"]["accuracy"] for run in runs)
    assert shared > plain + 0.1


def test_a_client_that_missed_its_handout_trains_without_and_gets_it_later():
    with dropping(lambda client, round, exchange: (client, round, exchange) == (1, 1, 1)):
        seen = trained_on(blobs((6, 6)), data_sharing(), public=public_blobs(12), rounds=2)
    sizes = {key: len(y) for key, (_, y) in seen.items()}
    assert sizes == {(1, 0): 12, (1, 1): 6, (2, 0): 12, (2, 1): 12}


def test_counts_that_were_lost_are_asked_for_again():
    data = with_counts([9, 0], [0, 3])
    with dropping(lambda client, round, exchange: round == 1 and exchange <= 3):
        seen = trained_on(data, vanilla_aug(alpha=1), rounds=2)
    assert [len(seen[round, 1][1]) for round in (1, 2)] == [3, 6]
    with dropping(lambda client, round, exchange: client == 0 and exchange <= 2):
        assert len(trained_on(data, vanilla_aug(alpha=1))[1, 1][1]) == 6


@pytest.mark.parametrize(("alpha", "shape"), [(1.0, (4,)), (0.5, (1, 6, 6))])
def test_rare_classes_grow_toward_the_mean_total_only_where_they_are_held(alpha, shape):
    data = with_counts([900, 130, 0], [500, 0, 270], shape=shape)
    seen = trained_on(data, vanilla_aug(alpha=alpha), batch_size=FULL_BATCH)
    first, second = (seen[1, client][1].bincount(minlength=3).tolist() for client in (0, 1))
    assert (first[0], first[2], second[0], second[1]) == (900, 0, 500, 0)
    assert [first[1], second[2]] == approx([n * (600 / n) ** alpha for n in (130, 270)], abs=25)
    own, copies = seen[1, 0][0].flatten(1).split([1030, first[1] - 130])
    assert torch.cdist(copies.double(), own.double()).min() > 1e-3
    assert float(copies.mean()) == approx(1, abs=0.05)


def mixed_step(method, data, model):
    return train(data, method, model=model, batch_size=FULL_BATCH).model


def test_fedmix_sends_means_of_whole_groups_and_all_get_the_pool():
    data = blobs((8, 3, 9))
    with wire() as seen:
        train(data, fedmix(group=4, pool=3), **SETTINGS)
    sent = {c.client: c.up["mixes"] for c in seen if "mixes" in c.up}
    assert {client: len(mixes["y"]) for client, mixes in sent.items()} == {0: 2, 2: 2}
    x, y = rows_of(data, 0)
    assert torch.allclose(sent[0]["x"].mean(0), x.mean(0), atol=1e-6)
    assert sent[0]["y"].mean(0).tolist() == approx((y.bincount() / 8).tolist())
    assert [len(c.down["mixes"]["y"]) for c in seen if "mixes" in c.down] == [3] * 3


@pytest.mark.parametrize("kind", ["taylor", "naive"])
def test_fedmix_descends_the_loss_of_the_paper(kind, caplog):
    data, model, lam = blobs((8, 7)), network(4, 5, 3), 0.3
    mean, label = rows_of(data, 0)[0].mean(0), rows_of(data, 0)[1].bincount() / 8

    def loss(module, x, y):
        if kind == "naive":
            soft = (1 - lam) * F.one_hot(y) + lam * label
            return F.cross_entropy(module((1 - lam) * x + lam * mean), soft)
        logits = module(scaled := ((1 - lam) * x).requires_grad_())
        own = F.cross_entropy(logits, y)
        slope = torch.autograd.grad(own, scaled, create_graph=True)[0]
        other = F.cross_entropy(logits, label.expand_as(logits))
        return (1 - lam) * own + lam * other + lam * (slope @ mean).sum()

    pairs = [rows_of(data, client) for client in (0, 1)]
    ends = [flat(descended(model, *p, loss=lambda m, p=p: loss(m, *p))) for p in pairs]
    found = mixed_step(fedmix(lam=lam, group=8, kind=kind), data, model)
    assert torch.allclose(flat(found), (8 * ends[0] + 7 * ends[1]) / 15, atol=1e-6)
    assert "one at a time" not in caplog.text


def test_fedmix_differs_from_mixup_by_the_square_of_lambda():
    def gap(lam):
        methods = [fedmix(lam=lam, group=8, kind=kind) for kind in ("taylor", "naive")]
        a, b = (mixed_step(m, blobs((8,)), network(4, 5, 3).double()) for m in methods)
        return float((flat(a) - flat(b)).norm())

    assert gap(0.02) / gap(0.01) == approx(4, rel=0.05)


def test_local_mixup_mixes_rows_of_the_batch_and_sends_nothing():
    x, y = blob_clients([2], classes=2)[0]
    model, method = network(4, 5, 2), fedmix(lam=0.3, kind="local")
    run = train(federation([(x, y)]), method, model=model, batch_size=2)
    mixing = torch.tensor([[0.7, 0.3], [0.3, 0.7]])
    expected = descended(model, mixing @ torch.tensor(x), mixing @ torch.eye(2)[y])
    assert same(run.model, expected) and run.summary["reveals"] == []


def batches_under(method, data, **settings):
    """The inputs of every step, as the model sees them."""
    seen = []

    class Looking(Part):
        def vary(self, step):
            if len(step.x) > 4:  # not the trial of whether it stacks
                seen.append(step.x.clone())
            return step.x

    with wire() as crossed:
        train(data, method + Method(Looking()), width=1, batch_size=FULL_BATCH, **settings)
    return seen, crossed


@pytest.mark.parametrize(("shape", "channels"), [((3, 4, 4), 3), ((6,), 1)])
def test_a_restyled_batch_has_the_moments_of_one_row_of_the_pool(shape, channels):
    data = with_counts([3, 2], [2, 3], shape=shape)
    batches, crossed = batches_under(statmix(chance=0.5), data, model=MLP, epochs=20)

    def moments(x):
        x = x.numpy().reshape(len(x), channels, -1)
        return np.hstack([x.mean(2), x.std(2)])

    pool, drawn = moments(data.dataset.train.x), []
    for found in map(moments, batches):
        matches = np.abs(found[:, None] - pool).max(2) < 1e-5
        assert matches.sum(1).tolist() == [1] * 5
        rows = set(matches.argmax(1))
        assert len(rows) in (1, 5)
        drawn += list(rows) if len(rows) == 1 else []
    assert 10 <= len(drawn) <= 30 and len(set(drawn)) > 5
    assert crossed[0].up["styles"].layout.size == 5 * 2 * channels


def test_statmix_refuses_rows_of_one_number():
    with pytest.raises(ua.InputError, match="no deviation"):
        train(with_counts([3, 3], shape=(1,)), "statmix")


@pytest.mark.parametrize("name", ["vanilla-aug", "fedmix", "statmix", "faug", "fl-gan", "fa-fdg"])
def test_tokens_are_refused(name):
    data = federation([(np.arange(24).reshape(6, 4), np.arange(6) % 2)])
    model = nn.Sequential(nn.Embedding(24, 2), nn.Flatten(), nn.Linear(8, 2))
    with pytest.raises(ua.InputError, match="not tokens"):
        train(data, name, model=model)


def server_rows(monkeypatch, data, method, public, **settings):
    """What the server last trained on, and all that crossed."""
    rows, kind = [], type(method.parts[0])
    material = kind.material
    monkeypatch.setattr(kind, "material", lambda *a: rows.append(material(*a)) or rows[-1])
    with wire() as seen:
        train(data, method, public=public, **SETTINGS | settings)
    return *rows[-1].take(), seen


@pytest.mark.parametrize("dummy", [[7, 200], [5, 201]])
def test_a_code_is_decoded_with_the_servers_own_dummy(dummy, monkeypatch):
    data = federation([(np.array([[33, 90], dummy], "f"), np.array([0, 1]))])
    # These span 0 to 255, so that a value is its own 8-bit form.
    x = np.array([[0, 0], [255, 255], [7, 200], [7, 200], [7, 200]], "f")
    public = ua.Dataset(x, np.array([0, 0, 1, 1, 1]))
    x, y, seen = server_rows(monkeypatch, data, xor_mixup(), public, lr=1e-4)
    assert seen[0].up["codes"]["code"].tolist() == [[33 ^ dummy[0], 90 ^ dummy[1]]]
    assert y.tolist() == [0, 0, 1, 1, 1, 0]
    assert x[-1].tolist() == [33 ^ dummy[0] ^ 7, 90 ^ dummy[1] ^ 200]
    assert (x[-1].tolist() == [33, 90]) == (dummy == [7, 200])


@pytest.mark.parametrize(("per_class", "each"), [(None, 5), (7, 7)])
def test_the_server_asks_for_no_more_than_evens_out_its_classes(per_class, each, monkeypatch):
    data = with_counts([4, 4, 4], [4, 4, 4], [0, 9, 0], [4, 4, 4])
    public = with_counts([5, 1, 2]).dataset
    method = xor_mixup(per_class=per_class, blend=2)
    _, y, seen = server_rows(monkeypatch, data, method, public, rounds=3)
    assert y.bincount().tolist() == [each] * 3
    codes = [(c.client, c.up["codes"]) for c in seen if "codes" in c.up]
    assert sum(len(sent["y"]) for _, sent in codes) == 3 * each - 8
    assert all(client != 2 and (sent["y"] != sent["dummy"]).all() for client, sent in codes)
    assert [(c.round, c.trains) for c in seen if "model" in c.down] == [(3, False)] * 4
