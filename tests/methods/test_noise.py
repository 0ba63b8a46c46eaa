"""Methods for wrong labels, and the detectors that they share."""

import copy
import math

import numpy as np
import pytest
import torch
from fixtures import (
    FULL_BATCH,
    MLP,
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
from scipy.stats import entropy, norm
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from torch import nn
from torch.nn import functional as F

import unalike as ua
from unalike import methods as m
from unalike.core.rows import Rows
from unalike.methods.blocks import detectors
from unalike.methods.blocks.screening import fingerprints
from unalike.methods.noise.sample_selection import purchase

NET = network(4, 8, 3)
SETTINGS = {"model": NET, "batch_size": 20, "lr": 0.3}


def clients(*rates, rows=60, pairs=False, seed=0):
    """Three classes far apart. Client k has this share of its labels changed to another class."""
    draw, made = np.random.default_rng(seed), []
    for rate, size in zip(rates, np.broadcast_to(rows, len(rates)), strict=True):
        y = np.arange(size) % 3
        x = 3 * np.eye(4)[y] + 0.4 * draw.normal(size=(size, 4))
        shifts = 1 if pairs else 1 + np.arange(size) // 3 % 2
        made.append((x.astype(np.float32), (y + shifts * (np.arange(size) < rate * size)) % 3))
    return made


def noisy(*rates, **options):
    return federation(clients(*rates, **options), test=clients(0, seed=1)[0])


PUBLIC = ua.Dataset(*clients(0, seed=2)[0])


def right(x, y):
    return x[:, :3].argmax(1) == y


def trained_on(data, method, **settings):
    """The rows with which each client last began its training."""
    seen = {}
    train(data, starting(method, lambda c: seen.update({c.id: c.data.take()})), **settings)
    return seen


def states(data, method, part, **settings):
    """The run, and what a part held on each client after each round."""
    seen = {}

    def note(client):
        seen[client.round, client.id] = dict(client.state_of(part))

    return train(data, watching(method, note), **settings), seen


def moved(module, update):
    module = copy.deepcopy(module)
    module.load_state_dict({n: v + update[n] for n, v in module.state_dict().items()})
    return module.requires_grad_(False)


def mean_update(updates, weights):
    return sum(w * u.flatten() for u, w in zip(updates, weights, strict=True)) / sum(weights)


@pytest.mark.parametrize(
    "method",
    [
        "loss-reweight:lr=0",
        "fedln-nnc",
        "fedln-akd",
        "fedln-na:warmup=2",
        "feddiv:warmup=2,mixup=false",
        "fedned:ratio=100",
        "fedlnl:lam=0,elsewhere=0,warmup=2",
        "safe:deviations=1000,steps=2",
        "fed-dr-filter",
    ],
)
def test_with_nothing_to_act_on_it_is_fedavg(method):
    data, settings = noisy(0, 0, rows=(45, 60)), SETTINGS | {"rounds": 2, "public": PUBLIC}
    assert same(train(data, method, **settings).model, train(data, **settings).model)


# Detectors


def test_the_mixture_is_scikit_learns():
    draw = np.random.default_rng(0)
    losses = np.concatenate([draw.normal(0.3, 0.1, 70), draw.normal(2, 0.5, 30)])
    found = detectors.LossMixture.fitted(torch.tensor(losses))
    wanted = GaussianMixture(2, reg_covar=5e-4, means_init=[[0], [2]], random_state=0)
    wanted.fit(losses[:, None])
    pairs = wanted.means_[:, 0], wanted.covariances_[:, 0, 0], wanted.weights_
    assert np.array(found) == approx(np.array(pairs), abs=2e-3)
    assert found.suspects(torch.tensor(losses)).tolist() == wanted.predict(losses[:, None]).tolist()


def test_equal_losses_give_a_mixture_that_suspects_none():
    mixture = detectors.LossMixture.fitted(torch.ones(5))
    assert mixture.params.is_finite() and not mixture.suspects(torch.ones(5)).any()


def test_neighbours_found_in_pieces_are_scikit_learns(monkeypatch):
    monkeypatch.setattr(detectors, "_DISTANCES_AT_ONCE", 100)
    points = np.random.default_rng(0).normal(size=(30, 3))
    wanted = NearestNeighbors(n_neighbors=4).fit(points).kneighbors(return_distance=False)
    assert detectors.nearest(torch.tensor(points), 4, itself=False).tolist() == wanted.tolist()


def test_outliers_are_above_the_median_by_its_absolute_deviations():
    values = torch.tensor([-50, 1, 2, 3, 4, 9, 9.5])  # the median is 3, and its deviation 2
    assert detectors.outlying(values, 3).tolist() == [False] * 6 + [True]


def test_a_fingerprint_follows_its_row_and_tells_labels_apart():
    x, y = torch.eye(3).repeat(2, 1), torch.tensor([0, 0, 0, 1, 1, 1])
    prints = fingerprints(Rows.of(x, y))
    assert len(prints.unique()) == 6
    assert fingerprints(Rows.of(x.flip(0), y.flip(0))[1:]).tolist() == prints.flip(0)[1:].tolist()


def test_the_shared_axes_are_the_principal_components_of_the_pooled_rows():
    draw = np.random.default_rng(0)
    xs = [
        draw.normal(size=(n, 20)) * 0.7 ** np.arange(20) + np.eye(20)[5] * n / 9 for n in (20, 50)
    ]
    data = federation([(x.astype(np.float32), np.arange(len(x)) % 2) for x in xs])
    with wire() as seen:
        train(data, "fed-dr-filter:width=3", model="linear")
    axes = next(c.down["axes"] for c in seen if c.task.endswith("embed"))
    found = (np.concatenate(xs) - axes["mean"].numpy()) @ axes["basis"].numpy()
    wanted = PCA(3).fit_transform(np.concatenate(xs))
    assert abs(found[:, ::-1]) == approx(abs(wanted) / wanted.var(0).mean() ** 0.5, abs=1e-3)


# Sample selection


def test_each_lot_bought_gains_the_most_for_its_cost():
    draw = np.random.default_rng(0)
    counts, prices = draw.multinomial(8, [0.6, 0.3, 0.1], 6), draw.uniform(0.5, 1, 6)
    s = (sketches := draw.normal(size=(6, 3))) - sketches.mean(0)
    s /= np.linalg.norm(s, axis=1, keepdims=True)

    def worth(q):
        similarity = np.sqrt(np.outer(q, q)) * (s @ s.T)
        return entropy(q @ counts) + np.linalg.slogdet(np.eye(6) + similarity)[1] if q.any() else 0

    wanted = np.zeros(6, int)
    while (lots := np.minimum((15 - wanted @ prices) // prices, np.minimum(2, 8 - wanted))).any():
        steps = [lot for lot in np.diag(lots).astype(int) if lot.any()]
        wanted += max(steps, key=lambda lot: (worth(wanted + lot) - worth(wanted)) / (lot @ prices))
    assert purchase(counts, prices, sketches, 15).tolist() == wanted.tolist()


def test_quotas_stay_within_the_budget_and_weigh_the_updates():
    x, y = clients(0)[0]
    data = federation([*clients(0, 0, 0), (x[y == 0], y[y == 0])])
    with wire() as seen:
        train(data, "sample-selection:prices=1x0.3,min_classes=2,deviations=0", **SETTINGS)
    quotas = {c.client: c.down["quota"] for c in seen if "quota" in c.down}
    cost, funds = sum(q * (1, 0.3)[k % 2] for k, q in quotas.items()), (120 + 0.3 * 80) / 2
    assert funds - 1 < cost <= funds and 3 not in quotas
    assert {c.client: c.up["weight"] for c in seen if c.trains} == approx(quotas)


def test_wrong_labels_are_rarer_among_the_selected_rows_once_the_warm_up_is_over():
    data = noisy(0.2, 0.2, 0.2)
    fitted = descended(NET, *rows_of(noisy(0), 0), steps=30, lr=0.5)

    def wrong(warmup):
        seen = trained_on(data, m.sample_selection(warmup=warmup), model=fitted)
        return 1 - torch.cat([right(*rows) for rows in seen.values()]).float().mean()

    assert wrong(0) < 0.02 and wrong(1) > 0.2


def test_a_budget_that_buys_nothing_says_so():
    with pytest.raises(ua.InputError, match="Raise budget"):
        train(blobs(), "sample-selection:budget=0.001")


# Loss reweighting


def weigher(weights):
    module = nn.Sequential(nn.Linear(1, len(weights["0.bias"])), nn.ReLU())
    module.append(nn.Linear(len(weights["0.bias"]), 1)).to(weights["0.bias"])
    module.load_state_dict(weights)
    return module


def weighted_loss(net, losses):
    weights = net(losses.detach()[:, None])[:, 0].sigmoid()
    return weights @ losses / weights.sum()


def test_the_weigher_descends_the_clean_loss_after_a_trial_step_and_then_weighs_the_rows():
    # In double precision, since Adam turns the rounding of a vanishing gradient into a step.
    data, start = noisy(0.3), copy.deepcopy(NET).double()
    settings = {"model": start, "batch_size": FULL_BATCH, "epochs": 3, "lr": 0.5}
    with wire() as seen:
        run = train(data, "loss-reweight:hidden=5,lr=0.05", public=PUBLIC, rounds=2, **settings)
    (x, y), net = rows_of(data, 0), weigher(seen[0].down["weigher"])
    x = x.double()
    model, adam = descended(start, x, y, steps=3, lr=0.5), torch.optim.Adam(net.parameters(), 0.05)
    for _ in range(3):
        loss = weighted_loss(net, F.cross_entropy(model(x), y, reduction="none"))
        slopes = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
        trial = {n: p - 0.5 * g for (n, p), g in zip(model.named_parameters(), slopes, strict=True)}
        adam.zero_grad()
        logits = torch.func.functional_call(model, trial, PUBLIC.train.x.double())
        F.cross_entropy(logits, PUBLIC.train.y).backward()
        adam.step()
    assert same(weigher(seen[1].down["weigher"]), net)

    def loss(module):
        return weighted_loss(net, F.cross_entropy(module(x), y, reduction="none"))

    assert same(run.model, descended(model, x, y, steps=3, lr=0.5, loss=loss))


def test_wrong_labels_weigh_less_on_a_client_with_no_clean_rows():
    data = noisy(0.3, 0.3)
    with wire() as seen:
        run = train(data, "loss-reweight:lr=0.01", public=PUBLIC, rounds=4, **SETTINGS)
    assert {c.client for c in seen if "weigher" in c.up} == {0}
    x, y = rows_of(data, 1)
    losses = F.cross_entropy(run.model(x), y, reduction="none")
    weights = weigher(seen[-1].down["weigher"])(losses[:, None]).sigmoid()
    assert weights[~right(x, y)].mean() < 0.7 * weights[right(x, y)].mean()


# Fed-DR-Filter


def test_the_filter_keeps_right_labels_and_drops_a_small_client_that_has_none():
    data = noisy(0.3, 0.3, 0.3, 1, rows=(90, 90, 90, 9))
    seen = trained_on(data, m.fed_dr_filter(), model=NET)
    kept = torch.cat([right(*rows) for rows in seen.values()])
    assert kept.float().mean() > 0.95 and kept.sum() > 0.9 * 189 and 3 not in seen


def test_the_second_vote_counts_only_the_rows_that_passed_the_first():
    with wire() as seen:
        train(noisy(0.5, 0.5), "fed-dr-filter:neighbours=5", model=NET)
    x, y = (np.concatenate([c.up["points"][k] for c in seen if "points" in c.up]) for k in "xy")
    graph = NearestNeighbors(n_neighbors=5).fit(x).kneighbors(return_distance=False)
    passes = [np.ones(len(y), bool)]
    for _ in range(2):
        tallies = [np.bincount(y[near[passes[-1][near]]], minlength=3) for near in graph]
        passes.append(np.array([0 < t[c] == t.max() for t, c in zip(tallies, y, strict=True)]))
    masks = np.concatenate([c.down["kept"] for c in seen if "kept" in c.down])
    assert masks.tolist() == passes[2].tolist() != passes[1].tolist()


def test_uploaded_points_have_length_one_before_their_laplace_noise():
    with wire() as seen:
        for noise in (0, 0.2):
            train(noisy(0, rows=300), m.fed_dr_filter(noise=noise), model=NET)
    plain, blurred = (c.up["points"]["x"] for c in seen if "points" in c.up)
    assert plain.norm(dim=1) == approx(1, abs=1e-5)
    assert (blurred - plain).abs().mean() == approx(0.2, rel=0.1)


def test_a_client_is_asked_again_and_keeps_its_rows_if_it_never_answers():
    with dropping(lambda k, round, exchange: round == 1 and (k == 0 or k == exchange % 2)):
        seen = trained_on(noisy(0.2, 0.2, 0.2), m.fed_dr_filter(), model=NET, rounds=2)
    assert len(seen[0][1]) == 60 and right(*seen[1]).all()


# FedLN


def test_a_noisy_client_takes_scikit_learns_votes_and_a_clean_one_keeps_its_labels():
    data = noisy(0.3, 0.1, rows=150)
    seen, (x, y) = trained_on(data, m.fedln_nnc(), model=NET), rows_of(data, 0)
    assert seen[0][1].tolist() == KNeighborsClassifier(10).fit(x, y).predict(x).tolist()
    assert (seen[0][1] != y).float().mean() == approx(0.3, abs=0.05)
    assert right(*seen[0]).float().mean() > 0.9
    assert torch.equal(seen[1][1], rows_of(data, 1)[1])


def test_a_client_votes_anew_when_its_rows_change():
    data, skew = ua.Dataset(*clients(0, rows=240)[0]), "label-noise:rate=0.25+drift:every=1"
    seen = trained_on(data, m.fedln_nnc(), model=NET, clients=1, skew=skew, rounds=2)
    assert right(*seen[0]).float().mean() > 0.9


def test_the_encoder_can_be_the_initial_model():
    x, y = clients(0.25, rows=120)[0]
    x[:, 3] *= 100
    blind = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3))
    blind[0].weight.data = torch.eye(3, 4)
    data = federation([(x, y)], test=(x, y))
    found = trained_on(data, m.fedln_nnc(encoder="model"), model=blind, lr=1e-6)[0]
    assert right(*found).float().mean() > 0.95


def test_only_a_noisy_client_distils_the_embedding_through_its_own_projection():
    data, settings = noisy(0.4, 0), {"model": NET, "batch_size": FULL_BATCH, "rounds": 2}
    with wire() as seen:
        _, held = states(data, m.fedln_akd(lam=2), "EmbeddingDistillation", **settings)
    seen.sort(key=lambda c: (c.round, c.client))
    (x, y), axes = rows_of(data, 0), held[1, 0]["verdict"]["axes"]
    start, projection = copy.deepcopy(NET), nn.Linear(8, 4)
    start.load_state_dict(seen[2].down["model"])
    projection.load_state_dict(held[1, 0]["projection"])

    def error(both):
        return F.l1_loss(both[1](both[0][:-1](x)), (x - axes["mean"]) @ axes["basis"])

    before = nn.ModuleList([start, projection])
    after = descended(before, x, y, loss=lambda b: F.cross_entropy(b[0](x), y) + 2 * error(b))
    assert same(moved(start, seen[2].up["model"]), after[0]) and error(after) < error(before)
    assert torch.allclose(held[2, 0]["projection"].flatten(), flat(after[1]), atol=1e-5)
    assert same(moved(start, seen[3].up["model"]), descended(start, *rows_of(data, 1)))


def test_a_client_counts_by_the_share_of_its_energies_under_the_threshold():
    data = noisy(0, 0, 2 / 3)
    with wire() as seen:
        run = train(data, "fedln-na:warmup=2", rounds=4, epochs=5, **SETTINGS)
    assert [c.round for c in seen if "energies" in c.up] == [3] * 3
    seen.sort(key=lambda c: (c.round, c.client))
    third, last, received = seen[6:9], seen[9:], copy.deepcopy(NET).requires_grad_(False)
    received.load_state_dict(third[0].down["model"])
    xs = [rows_of(data, k)[0] for k in range(3)]
    bar = np.percentile(-received(torch.cat(xs)).logsumexp(1).numpy(), 75)
    own = [-moved(received, c.up["model"])(xs[c.client]).logsumexp(1) for c in third]
    weights = [float((energies <= bar).sum()) for energies in own]
    assert weights[2] < weights[0] / 2
    ends = last[0].down["model"].flatten(), flat(run.model)
    for sent, end in zip((third, last), ends, strict=True):
        step = mean_update([c.up["model"] for c in sent], weights)
        assert torch.allclose(end, sent[0].down["model"].flatten() + step, atol=1e-5)


def test_a_client_that_misses_the_estimation_round_is_judged_in_its_next():
    with wire() as seen, dropping(lambda k, round, exchange: (k, round) == (1, 1)):
        train(noisy(0, 0), "fedln-na:warmup=0", rounds=3, **SETTINGS)
    assert [(c.round, c.client) for c in seen if "energies" in c.up] == [(1, 0), (2, 1)]


# FedDiv


def test_the_shared_filter_is_the_mean_of_the_latest_mixtures_by_size():
    with wire() as seen, dropping(lambda k, round, exchange: (k, round) == (1, 2)):
        train(noisy(0.2, 0.4, rows=(30, 90)), "feddiv:warmup=1", rounds=3, **SETTINGS)
    sent = {(c.round, c.client): c.up["mixture"] for c in seen}
    wanted = mean_update([sent[2, 0], sent[1, 1]], [30, 90])
    assert torch.allclose(seen[-1].down["mixture"].flatten(), wanted)


def test_the_shared_filter_exposes_a_wholly_noisy_client_that_its_own_would_split():
    data, fitted = noisy(0.2, 0.2, 0.2, 1), descended(NET, *rows_of(noisy(0), 0), steps=30, lr=0.5)
    with wire() as seen:
        train(data, "feddiv:warmup=1", model=fitted, rounds=2, lr=0.01)
    seen.sort(key=lambda c: (c.round, c.client))
    x, y = rows_of(data, 3)
    losses = F.cross_entropy(fitted(x), y, reduction="none").detach()
    shared, own = map(detectors.LossMixture.of, (seen[4].down["mixture"], seen[3].up["mixture"]))
    assert shared.suspects(losses).all() and own.suspects(losses).float().mean() < 0.8


def test_a_noisy_client_trains_on_clean_and_relabelled_rows_that_the_debiased_model_agrees_on():
    data = noisy(0.25, rows=120)
    method = m.feddiv(warmup=1, mixup=False, confidence=0.5, debias=30)
    settings = {"model": NET, "batch_size": FULL_BATCH, "epochs": 4, "lr": 0.5, "rounds": 2}
    with wire() as seen:
        run = train(data, method, **settings)
    (x, y), sent = rows_of(data, 0), seen[1].down["mixture"]
    model = descended(NET, x, y, steps=4, lr=0.5)
    chances = model(x).softmax(1).detach()
    losses, bias = -chances[range(120), y, None].log(), 0.2 / 3 + 0.8 * chances.mean(0)
    odds = sent["shares"].numpy() * norm.pdf(losses, sent["means"], sent["variances"].sqrt())
    suspect, (sureness, guess) = torch.tensor(odds[:, 1] > odds[:, 0]), chances.max(1)
    usable = ~suspect | (sureness >= 0.5)
    for _ in range(4):
        rows = usable & ((model(x) - 30 * bias.log()).argmax(1) == guess)
        model = descended(model, x[rows], guess.where(suspect, y)[rows], lr=0.5)
    assert (suspect & rows).any() and rows.sum() < usable.sum() < 120
    assert same(run.model, model)


def test_mixup_blends_inputs_and_labels_by_one_ratio():
    # From zero weights, those of class 0 move by ±(ratio − ½)².
    model = nn.Linear(2, 2, bias=False)
    nn.init.zeros_(model.weight)
    data = federation([(np.eye(2, dtype=np.float32), np.arange(2))] * 100)
    with wire() as seen:
        train(data, "feddiv:warmup=9", model=model, lr=1)
    steps = torch.stack([c.up["model"]["weight"][0] for c in seen])
    assert steps.sum(1) == approx(0, abs=1e-6) and steps[:, 0].min() >= 0
    assert steps[:, 0].mean() == approx(1 / 12, abs=0.02)  # the variance of a uniform ratio


def test_balance_adds_the_divergence_of_the_mean_prediction_from_uniform():
    x, y = rows_of(data := noisy(0), 0)

    def loss(module):
        mean = module(x).softmax(1).mean(0)
        return F.cross_entropy(module(x), y) + 2 * (-(3 * mean).log() / 3).sum()

    run = train(data, "feddiv:mixup=false,balance=2", model=NET, batch_size=FULL_BATCH)
    assert same(run.model, descended(NET, x, y, loss=loss))


# FedNed

NED = {"model": NET, "public": PUBLIC, "batch_size": FULL_BATCH, "epochs": 15, "lr": 0.5}


def test_a_client_with_mostly_wrong_labels_gets_no_weight_and_the_server_learns_against_it():
    data, x = noisy(0, 0, 0.6), PUBLIC.train.x
    *good, bad = (descended(NET, *rows_of(data, k), steps=15, lr=0.5) for k in range(3))
    mean = train(data, "fedned:steps=0", **NED).model
    assert torch.allclose(flat(mean), (flat(good[0]) + flat(good[1])) / 2, atol=1e-5)
    student = copy.deepcopy(mean)
    adam, teacher = torch.optim.Adam(student.parameters(), 0.01), (-bad(x)).softmax(1).detach()
    for _ in range(5):
        adam.zero_grad()
        F.cross_entropy(student(x), teacher).backward()
        adam.step()
    taught = train(data, "fedned:steps=5,lr=0.01", **NED).model
    assert same(taught, student, 1e-4)
    after, before = (k(x).softmax(1)[range(60), bad(x).argmax(1)].mean() for k in (taught, mean))
    assert after < before


def test_a_client_once_flagged_is_averaged_by_its_model_of_guessed_labels():
    data = noisy(0, 0, 2 / 3)
    with wire() as seen:
        run = train(data, "fedned:steps=0,confidence=0.9", rounds=2, **NED)
    assert [(c.round, c.client) for c in seen if "second" in c.up] == [(2, 2)]
    start, x = copy.deepcopy(NET), rows_of(data, 2)[0]
    start.load_state_dict(seen[-1].down["model"])
    sureness, guess = start(x).softmax(1).max(1)
    rows = [rows_of(data, 0), rows_of(data, 1), (x[sureness >= 0.9], guess[sureness >= 0.9])]
    wanted = sum(flat(descended(start, *each, steps=15, lr=0.5)) for each in rows) / 3
    assert torch.allclose(flat(run.model), wanted, atol=1e-5)


# FedLNL


def test_fedlnl_descends_the_corrected_loss_and_the_likeness_of_pairs():
    x, y = rows_of(data := noisy(0.3, pairs=True), 0)
    settings = {"model": NET, "batch_size": FULL_BATCH, "rounds": 2}
    run, held = states(data, m.fedlnl(lam=0.7, warmup=0), "NoiseMatrix", **settings)
    model, prior = NET, 0.1 + 9.9 * torch.eye(3)
    for counts in (prior, held[1, 0]["counts"].float()):

        def loss(module, counts=counts):
            p, matrix = module(x).softmax(1), counts / counts.sum(1, keepdim=True)
            return F.nll_loss((p @ matrix).log(), y) + 0.7 * (p @ p.T)[torch.eye(60) == 0].mean()

        model = descended(model, x, y, loss=loss)
    assert same(run.model, model)
    assert (counts - 0.9 * prior).sum(0).tolist() == approx(y.bincount().tolist())


def test_the_noise_matrix_marks_each_flip():
    data = noisy(0, 0, 0.3, pairs=True)
    _, held = states(data, m.fedlnl(warmup=3), "NoiseMatrix", rounds=4, epochs=5, **SETTINGS)
    assert held[4, 2]["counts"].clone().fill_diagonal_(0).argmax(1).tolist() == [1, 2, 0]


# Safe


def test_admm_reaches_the_pooled_least_squares_fit_though_clients_fail():
    data = noisy(0, 0.3, 0.6, rows=30)
    with wire() as seen, dropping(lambda k, round, exchange: 2 < exchange == 3 + 2 * k):
        train(data, "safe:steps=60,rho=0.4", model=NET)
    axes = next(c.down["axes"] for c in seen if c.task.endswith("embed"))
    x, y = (torch.cat(column) for column in zip(*(rows_of(data, k) for k in range(3)), strict=True))
    x = F.pad((x - axes["mean"]) @ axes["basis"], (0, 1), value=1)
    wanted = np.linalg.lstsq(x.numpy(), np.eye(3)[y])[0]
    for probe in [c.up["probe"] for c in seen if "probe" in c.up][-3:]:
        assert probe.numpy() == approx(wanted, abs=2e-3)


def test_a_label_flipper_loses_its_poisoned_rows_and_the_others_lose_none():
    data = noisy(0, 0, 0, 0, 0.5, pairs=True)
    seen = trained_on(data, m.safe(), model=NET)
    assert [len(seen[k][1]) for k in range(4)] == [60] * 4
    assert right(*seen[4]).all() and len(seen[4][1]) > 20


# All of them


@pytest.mark.parametrize("name", ["fed-dr-filter", "fedln-nnc", "fedln-akd", "safe"])
def test_tokens_are_compared_by_a_models_features_only(name):
    data = ua.Dataset(np.arange(120).reshape(30, 4) % 7 + 1, np.arange(30) % 2)
    with pytest.raises(ua.InputError, match="encoder=model"):
        train(data, name, model="text", clients=2)
    run = train(data, f"{name}:encoder=model", model="text", clients=2)
    assert run.summary["status"] == "finished"


NAMES = [name.replace("_", "-") for name in m.noise.__all__]


@pytest.mark.parametrize("name", NAMES)
def test_it_outlasts_a_round_in_which_nobody_answers(name):
    with dropping(lambda k, round, exchange: round == 1):
        run = train(blobs(), name, model=MLP, public=0.2, rounds=2)
    assert math.isfinite(run.summary["personal"]["loss"])


@pytest.mark.parametrize("name", ["fed-dr-filter", "safe", "fedln-na", "sample-selection"])
def test_what_a_secure_sum_would_not_hide_is_refused(name):
    with pytest.raises(ua.InputError, match="each client's own message"):
        train(blobs(), f"{name}+secagg", model=MLP)
