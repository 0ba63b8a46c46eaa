"""Methods that make up rows or features."""

import copy
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from fixtures import (
    FULL_BATCH,
    MLP,
    NORMALISED,
    blob_clients,
    blobs,
    descended,
    dropping,
    federation,
    flat,
    images,
    network,
    rows_of,
    same,
    starting,
    train,
    watching,
    wire,
)
from pytest import approx
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel
from torch import nn
from torch.nn import functional as F

import unalike as ua
from unalike.core.model import Model
from unalike.core.params import Params
from unalike.engine.step import StepView
from unalike.methods import fa_fdg, faug, fed_zdac, fed_zdas, fl_gan, fraug
from unalike.methods.blocks.generators import NOISE, Critic, Gan
from unalike.methods.blocks.inversion import Inversion
from unalike.methods.blocks.weights import PrivateNorms
from unalike.methods.sharing.fl_gan import PassedGan, clipped_sum, row_gradients
from unalike.methods.sharing.fraug import _partners, discrepancy
from unalike.parts import Method

SETTINGS = {"model": MLP, "batch_size": 8}
CENTRES = torch.tensor([[2.0, 0], [-1, 2], [-1, -2]])


def around(*clients, offsets=None):
    """Clients with so many rows around each of the centres, moved by the client's offset."""
    draw, made = np.random.default_rng(0), []
    for counts, offset in zip(clients, offsets or [0] * len(clients), strict=True):
        y = np.repeat(np.arange(3), counts)
        x = CENTRES.numpy()[y] + offset + 0.2 * draw.normal(size=(len(y), 2))
        made.append((x.astype("f"), y))
    return federation(made)


def nearest(x):
    return torch.cdist(x, CENTRES).argmin(1)


def test_faug_evens_out_classes_with_rows_near_the_class_asked_for():
    data, rows = around([20, 3, 0], [0, 12, 12], [0, 0, 8]), {}
    method = starting(faug(decoys=1, steps=40), lambda c: rows.update({c.id: c.data.take()}))
    with wire() as seen:
        run = train(data, method, **SETTINGS)
    sent = {c.client: c.up["seeds"]["y"] for c in seen if "seeds" in c.up}
    seeds = [sent[client].bincount(minlength=3).tolist() for client in range(3)]
    assert seeds[0] == [5, 3, 0] and seeds[1] in ([0, 5, 0], [0, 0, 5]) and seeds[2] == [0, 0, 5]
    for client, most in enumerate([20, 12, 8]):
        x, y = rows[client]
        assert y.bincount().tolist() == [most] * 3
        assert torch.equal(nearest(x), y)
    assert run.summary["reveals"][0]["kind"] == "rows"


def test_faug_makes_up_no_class_of_which_nobody_sent_a_row():
    counts = []
    method = starting(
        faug(decoys=0, steps=1), lambda c: counts.append(c.data.y.bincount().tolist())
    )
    train(around([9, 2, 0], [0, 0, 5]), method, **SETTINGS)
    assert counts == [[9, 9], [0, 5, 5]]


@pytest.fixture(scope="module")
def taught():
    """A model with BatchNorm that has learned the blobs."""
    x, y = map(torch.tensor, blob_clients([90])[0])
    return descended(network(4, 8, 3, norm=True), x, y, steps=60, lr=0.3)


def mismatch(model, x):
    hidden, norm = model[0](x), model[1]
    deviation, wanted = ((v + norm.eps).sqrt() for v in (hidden.var(0, False), norm.running_var))
    return (hidden.mean(0) - norm.running_mean).square().sum() + (deviation - wanted).square().sum()


def inversions(monkeypatch):
    """Fills a list with each inversion, and the inputs that it began from."""
    made, begin = [], Inversion.__init__

    def noting(inversion, *args, **options):
        begin(inversion, *args, **options)
        made.append((inversion, inversion.rows.x))

    monkeypatch.setattr(Inversion, "__init__", noting)
    return made


def test_zdac_makes_rows_of_absent_classes_as_plain_adam_would(taught, monkeypatch):
    made, clients = inversions(monkeypatch), []
    data = federation([(x[y == c], y[y == c]) for c, (x, y) in enumerate(blob_clients([9, 6, 6]))])
    method = starting(
        fed_zdac(per_class=4, after=0, steps=30),
        lambda client: clients.append((client.data.take(), client.model.weights)),
    )
    with wire() as seen:
        train(data, method, model=taught, width=3)
    (x, y), weights = clients[0]
    assert all(torch.equal(value, taught.state_dict()[name]) for name, value in weights.items())
    assert y.bincount().tolist() == [7, 4, 4]
    assert (taught(x[3:]).argmax(1) == y[3:]).sum() >= 9  # of 12, where chance gives 4
    expected = made[0][1].clone().requires_grad_()
    before, optimizer = mismatch(taught, expected), torch.optim.Adam([expected], 0.1)
    for _ in range(30):
        optimizer.zero_grad()
        (F.cross_entropy(taught(expected), y[3:]) + mismatch(taught, expected)).backward()
        optimizer.step()
    assert torch.allclose(x[3:], expected, atol=1e-3)
    assert mismatch(taught, x[3:]) < before / 10
    assert [c.up["weight"] for c in seen] == approx([3, 2, 2])


def test_zdac_waits_for_its_round_and_takes_pictures(caplog):
    sizes, model = [], "cnn:channels=2,hidden=4,norm=batch"
    method = starting(fed_zdac(per_class=2, steps=1), lambda c: sizes.append(len(c.data)))
    train(images((6, 6)), method, model=model, rounds=2, augment="flip")
    assert sizes == [6, 6, 12, 12] and "one at a time" not in caplog.text


def test_zdas_trains_the_mean_on_rows_made_from_every_clients_model(taught, monkeypatch):
    made, data = inversions(monkeypatch), blobs((9, 6))
    settings = {"model": taught, "batch_size": FULL_BATCH}
    methods = fed_zdas(per_class=4, after=0, steps=5), fed_zdas(per_class=0, after=0), "fedavg"
    tuned, idle, plain = (train(data, method, **settings) for method in methods)
    x, y = (torch.cat(column) for column in zip(*(i.rows.take() for i, _ in made), strict=True))
    assert y.bincount().tolist() == [8] * 3
    assert same(tuned.model, descended(plain.model, x, y, lr=0.01), 1e-6) and same(
        idle.model, plain.model
    )
    after, before = (F.cross_entropy(copy.deepcopy(r.model).train()(x), y) for r in (tuned, plain))
    assert after < before
    for cost in ("bytes_up", "bytes_down", "simulated_seconds"):
        assert tuned.summary[cost] == plain.summary[cost]
    for client, (inversion, _) in enumerate(made):
        own = descended(taught, *rows_of(data, client))[0].weight
        assert torch.allclose(inversion.phase.model.weights["network.0.weight"], own, atol=1e-6)


@pytest.mark.parametrize("name", ["fed-zdac", "fed-zdas"])
def test_zero_shot_methods_name_the_missing_batchnorm(name):
    with pytest.raises(ua.InputError, match=r"needs a model with BatchNorm\. Try"):
        train(blobs(), name, model=MLP)


def test_fraug_with_no_strength_is_fedbn_and_sends_only_its_generator():
    settings = {"model": NORMALISED, "batch_size": FULL_BATCH, "rounds": 2}
    with wire() as seen:
        idle = train(blobs((9, 9)), fraug(strength=0), **settings)
    assert same(
        idle.client_model(1),
        train(blobs((9, 9)), Method(PrivateNorms()), **settings).client_model(1),
    )
    assert not torch.equal(*(idle.client_model(k)[2].weight for k in (0, 1)))
    assert set(seen[0].up) == {"model", "embedder", "loss", "weight"}
    assert seen[0].up["embedder"]["0.weight"].shape[1] == NOISE + 3
    mean = (seen[0].up["embedder"] + seen[1].up["embedder"]) / 2
    moved = seen[2].down["embedder"] - seen[0].down["embedder"]
    assert (moved - mean).norm() < 1e-3 * mean.norm()


def test_the_discrepancy_is_scikit_learns_kernels():
    a, b = np.random.default_rng(0).normal(size=(2, 5, 3))
    typical = euclidean_distances(np.vstack([a, b]), squared=True).sum() / 90
    expected = sum(
        sign * rbf_kernel(u, v, 1 / (typical * width)).mean()
        for width in (0.25, 0.5, 1, 2, 4)
        for u, v, sign in [(a, a, 1), (b, b, 1), (a, b, -2)]
    )
    assert discrepancy(torch.tensor(a)[None], torch.tensor(b)[None]).item() == approx(expected)


def test_each_of_fraugs_three_networks_descends_its_own_loss(monkeypatch):
    # Every draw is 0.4, which is then all of the noise, and picks the second of three classes.
    monkeypatch.setattr(StepView, "random", lambda step, *shape: torch.full(shape, 0.4))
    data, model, ends = blobs((9,)), network(4, 5, 3), []
    method = fraug(strength=0.4, ramp=0.5, alpha=2, beta=3)
    method = watching(method, lambda c: ends.append((c, c.state_of("FeatureAugmentation"))))
    train(data, method, model=model, batch_size=FULL_BATCH, rounds=2)
    (client, state), r = ends[0], 0.4 * np.exp(-0.5)
    generator, adapter, _ = (m.to_module() for m in _partners(client.setup).values())

    x, y = rows_of(data, 0)
    head, real, labels = model[-1], model[:-1](x).detach(), torch.cat([y, torch.ones_like(y)])
    codes, bases = F.one_hot(labels).float(), torch.cat([real, real[y == 1].mean(0).expand(9, -1)])
    seeds = torch.cat([torch.full((18, NOISE), 0.4), codes], 1)
    given = torch.cat([generator(seeds).detach(), codes], 1)

    def mmd(a, b):
        return discrepancy(a[None], b[None])[0]

    def of_model(m):
        made_up = m[-1](bases + r * adapter(given).detach())
        return (1 - r) * F.cross_entropy(m(x), y) + r * F.cross_entropy(made_up, labels)

    def of_generator(g):
        return F.cross_entropy(head(g(seeds[9:])), labels[9:]) - 2 * mmd(g(seeds[9:]), real)

    def of_adapter(a):
        adapted = bases + a(given)
        entropy = torch.distributions.Categorical(logits=head(adapted)).entropy().mean()
        return 3 * (mmd(adapted[:9], bases[:9]) + mmd(adapted[9:], bases[9:])) / 2 - entropy

    for found, module, loss in [
        (client.model.params, model, of_model),
        (client.inbox["embedder"] + client.outbox["embedder"], generator, of_generator),
        (state["adapter"], adapter, of_adapter),
    ]:
        assert torch.allclose(found.flatten(), flat(descended(module, x, y, loss=loss)), atol=1e-5)
    later = client.model.to_module()[:-1](x)[y == 1].mean(0)
    running = ends[1][1]["means"]["means"][1]
    assert torch.allclose(running, 0.7 * bases[-1] + 0.3 * later, atol=1e-5)


def test_each_holder_of_the_gan_starts_from_the_last_answer_and_stops_at_its_budget():
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = [(1.0, 0.05, 10)]
    spent = accountant.get_epsilon(1e-5)
    method = fl_gan(epsilon=spent + 0.05, rows=6)
    with wire() as seen, dropping(lambda client, round, _: (client, round) == (1, 1)):
        run = train(blobs((9, 9)), method, rounds=3, **SETTINGS)
    turns = [c for c in seen if "gan" in c.down]
    assert sorted((c.round, c.client) for c in turns) == [(1, 0), (2, 0), (2, 1)]
    for first, second in itertools.pairwise(turns):
        assert torch.equal(first.up["gan"].flatten(), second.down["gan"].flatten())
        assert not torch.equal(first.up["gan"].flatten(), first.down["gan"].flatten())
    assert all(set(c.up) <= {"gan"} for c in seen)
    (promise,) = run.summary["privacy"]
    assert (promise["epsilon"], promise["unit"]) == (approx(spent, rel=1e-3), "row")


def test_a_budget_that_allows_no_turn_is_refused():
    with pytest.raises(ua.InputError, match=r"over its budget\. Raise epsilon"):
        train(blobs(), "fl-gan:noise=0")


def test_each_rows_gradient_is_autograds_and_counts_for_at_most_the_bound():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, (real, fake, between) = Critic(7, 3), torch.randn(3, 5, 4)
    codes, expected = torch.eye(3)[[0, 1, 2, 1, 1]], []
    for k in range(5):
        rows = torch.stack([fake[k], real[k], between[k]]).requires_grad_()
        scores = module(torch.cat([rows, codes[k].expand(3, -1)], 1))
        slope = torch.autograd.grad(scores[2], rows, create_graph=True)[0]
        loss = scores[0] - scores[1] + 10 * (slope.norm() - 1) ** 2
        grads = torch.autograd.grad(loss, list(module.parameters()))
        expected.append(torch.cat([grad.flatten() for grad in grads]))
    each = row_gradients(Model.of(module, torch.zeros(2, 7)), real, fake, between, codes)
    found = torch.cat([value.flatten(1) for value in each.values()], 1)
    assert torch.allclose(found, torch.stack(expected), atol=1e-4)
    rows = Params(a=torch.tensor([[3.0], [0.1], [np.nan]]), b=torch.tensor([[4.0], [0], [1]]))
    assert clipped_sum(rows, 1).flatten().tolist() == approx([0.6 + 0.1, 0.8])


def private_gradients(monkeypatch, data, method):
    found, release = [], PassedGan.private_gradient
    monkeypatch.setattr(
        PassedGan, "private_gradient", lambda *a: found.append(release(*a)) or found[-1]
    )
    train(data, method, **SETTINGS)
    return torch.stack([gradient.flatten() for gradient in found])


def test_a_critic_step_with_an_empty_sample_still_gets_its_noise(monkeypatch):
    method = fl_gan(epsilon=None, noise=2, clip=3, rate=1e-9, rows=6)
    gradients = private_gradients(monkeypatch, blobs((9,)), method)
    assert gradients.std(1).tolist() == approx([6] * 5, rel=0.1)
    assert (torch.corrcoef(gradients) - torch.eye(5)).abs().max() < 0.2


def test_the_critic_samples_each_row_by_chance_and_clips_it(monkeypatch):
    method = fl_gan(epsilon=None, noise=0, clip=0.01, rate=0.3, steps=6, rows=6)
    data = federation([(np.ones((1, 4), "f"), np.array([1])), *blob_clients([2], classes=2)])
    with dropping(lambda client, round, exchange: client == 1):
        norms = private_gradients(monkeypatch, data, method).norm(dim=1)
    taken = norms[norms > 0]
    assert 2 <= len(taken) <= 17
    assert taken.tolist() == approx([0.01] * len(taken))


def test_without_noise_the_gan_covers_the_modes_of_different_clients():
    method = fl_gan(epsilon=None, noise=0, rate=1, rows=90)
    run = train(around([8, 0, 0], [0, 8, 0], [0, 0, 8]), method, rounds=10, model="linear")
    assert run.model(CENTRES).argmax(1).tolist() == [0, 1, 2]


def test_fa_fdg_with_no_share_is_fedavg():
    runs = [train(blobs(), m, **SETTINGS) for m in ("fa-fdg:share=0,rounds=1", "fedavg")]
    assert same(runs[0].model, runs[1].model)


def test_fa_fdg_mixes_far_domains_and_rare_classes():
    data, clients = around([24, 6, 0], [24, 6, 0], [23, 6, 1], offsets=[0, 1, 3]), []
    train(data, starting(fa_fdg(), clients.append), **SETTINGS)
    first = clients[0]
    kept, made = first.stored["DomainGan"], first.givens["DomainGan"]
    assert kept["pull"].tolist() == approx([0, 1 / 4, 3 / 4], abs=0.03)
    assert kept["rarity"].tolist() == approx([1 / 71, 1 / 18, 1])
    assert (made["y"] == 2).float().mean() == approx(1 / (1 / 71 + 1 / 18 + 1), abs=0.05)
    gan, draw = Gan.of(first.setup, 6, kept), np.random.default_rng(0)
    for domains, offset in [([1, 0, 0], 0), ([0, 0, 1], 3), ([0.5, 0, 0.5], 1.5)]:
        codes = torch.tensor([1.0, 0, 0, *domains]).expand(200, -1)
        mean = gan.sample(codes, first.setup, first.infer, draw).mean(0)
        assert mean.tolist() == approx((CENTRES[0] + offset).tolist(), abs=0.5)


def test_fa_fdg_adds_its_share_of_the_loss_on_generated_rows():
    (part,) = fa_fdg(share=0.3, rounds=1).parts
    row, label = torch.ones(1, 4), torch.tensor([2])

    class Stocked(type(part)):
        def receive(self, client):
            super().receive(client)
            client.given.update(x=row.expand_as(client.given["x"]), y=label.expand(256))

    data, model = blobs((9,)), nn.Sequential(nn.Flatten(), *network(4, 5, 3))
    run = train(data, Method(Stocked(**dataclasses.asdict(part))), model=model, batch_size=9)
    x, y = rows_of(data, 0)

    def loss(module):
        return F.cross_entropy(module(x), y) + 0.3 * F.cross_entropy(module(row), label)

    assert same(run.model, descended(model, x, y, loss=loss))


@pytest.mark.parametrize(
    "method",
    [
        "vanilla-aug",
        "fedmix:group=3",
        "statmix",
        "xor-mixup:per_class=3",
        "faug:steps=1",
        "fl-gan:rows=6",
        "fa-fdg:rounds=1,steps=1",
    ],
)
def test_pictures_in_colour_are_taken_as_well_as_tables(method, caplog):
    x, y = np.random.default_rng(0).random((20, 3, 4, 5), "f"), np.arange(20) % 5 % 3
    data = federation([(x[:10], y[:10]), (x[10:], y[10:])])
    runs = [train(data, m, public=0.3, **SETTINGS) for m in (method, "fedavg")]
    assert runs[0].summary["status"] == "finished" and not same(runs[0].model, runs[1].model)
    assert "one at a time" not in caplog.text
