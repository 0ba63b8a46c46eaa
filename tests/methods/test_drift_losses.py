"""Corrections for drift that act on the loss."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fixtures import (
    MLP,
    NORMALISED,
    blob_clients,
    blobs,
    descended,
    federation,
    flat,
    network,
    rows_of,
    same,
    train,
)
from pytest import approx
from torch import nn
from torch.nn import functional as F

import unalike as ua
from unalike.core.model import Model
from unalike.methods import fedntd
from unalike.methods.blocks.cutting import even_cuts


def kl(teacher, student):
    logs = student.log_softmax(1), teacher.log_softmax(1)
    return F.kl_div(*logs, reduction="batchmean", log_target=True)


def lopsided(*counts):
    """One client with so many rows of each of three classes."""
    (x, _), y = blob_clients([sum(counts)])[0], np.repeat(np.arange(len(counts)), counts)
    return federation([(x, y)], test=blob_clients([6], classes=len(counts))[0])


@pytest.mark.parametrize(
    "method", ["fedlc:tau=0", "fedntd:beta=0", "fedgkd:gamma=0", "fedmlb:lam1=0,lam2=0"]
)
def test_a_strength_of_zero_is_fedavg(method):
    runs = [train(blobs(), m, model=MLP, rounds=2, batch_size=4) for m in (method, "fedavg")]
    assert same(runs[0].model, runs[1].model)


# FedLC


def test_fedlc_with_equal_counts_is_fedavg():
    assert same(*(train(blobs(), m, model=MLP, epochs=2).model for m in ("fedlc", "fedavg")))


def test_fedlc_lowers_each_logit_by_the_fourth_root_of_its_count():
    data, model = lopsided(16, 1, 81), network(4, 5, 3)
    x, y = rows_of(data, 0)
    margins = 3 * torch.tensor([1 / 2, 1, 1 / 3])
    wanted = descended(model, x, y, loss=lambda m: F.cross_entropy(m(x) - margins, y))
    assert same(train(data, "fedlc:tau=3", model=model, batch_size=98).model, wanted)


def test_fedlc_calibrates_a_lone_logit_by_the_difference():
    data, model = lopsided(16, 1), network(4, 5, 1)
    x, y = rows_of(data, 0)
    bce = F.binary_cross_entropy_with_logits
    wanted = descended(model, x, y, loss=lambda m: bce(m(x)[:, 0] - (1 - 1 / 2), y.float()))
    assert same(train(data, "fedlc", model=model).model, wanted)


def test_fedlc_leaves_the_head_of_an_absent_class_alone_where_fedavg_pushes_it_down():
    model = network(4, 5, 3)
    calibrated, plain = (
        train(lopsided(5, 0, 7), m, model=model).model[-1] for m in ("fedlc", "fedavg")
    )
    assert torch.equal(calibrated.weight[1], model[-1].weight[1])
    assert calibrated.bias[1] == model[-1].bias[1] > plain.bias[1] + 0.01


# FedNTD


def not_true_term(student, teacher, y):
    step = SimpleNamespace(
        output=SimpleNamespace(logits=student),
        y=torch.tensor(y),
        given={"teacher": None},
        infer=lambda model: SimpleNamespace(logits=teacher),
    )
    return fedntd().parts[0].loss(step)


def test_fedntd_term_ignores_the_true_class_and_so_vanishes_for_two():
    student = torch.tensor([[1.0, 2, 0], [3, -1, 1]], requires_grad=True)
    terms = not_true_term(student, torch.zeros(2, 3), [0, 2])
    terms.sum().backward()
    assert (terms > 0.1).all()
    assert (student.grad == 0).tolist() == [[True, False, False], [False, False, True]]
    for width in (1, 2):
        assert not_true_term(student[:, :width], torch.zeros(2, width), [0, 1]).tolist() == [0, 0]


def test_fedntd_follows_the_paper_in_plain_pytorch():
    data, model = blobs([12]), network(4, 5, 3)
    x, y = rows_of(data, 0)

    def others(module):
        return module(x)[F.one_hot(y) == 0].view(12, 2) / 2

    def loss(module):
        return F.cross_entropy(module(x), y) + 3 * 2**2 * kl(others(model).detach(), others(module))

    run = train(data, "fedntd:beta=3,tau=2", model=model, epochs=3, lr=0.5)
    assert same(run.model, descended(model, x, y, steps=3, lr=0.5, loss=loss))


# FedGKD


@pytest.mark.parametrize(("models", "vote"), [(1, False), (3, False), (3, True)])
def test_fedgkd_learns_from_the_last_models(models, vote):
    data, history = blobs([12]), [network(4, 5, 3)]
    x, y = rows_of(data, 0)
    method = ua.methods.fedgkd(gamma=2, models=models, vote=vote)
    run = train(data, method, model=history[0], rounds=5, epochs=2, lr=0.5)
    for _ in range(5):
        recent, mean = history[-models:], copy.deepcopy(history[0])
        nn.utils.vector_to_parameters(sum(map(flat, recent)) / len(recent), mean.parameters())
        lessons = [teacher(x).detach() for teacher in (recent if vote else [mean])]

        def loss(module, lessons=lessons):
            gaps = [kl(lesson, module(x)) for lesson in lessons]
            return F.cross_entropy(module(x), y) + 2 * sum(gaps) / len(gaps)

        history.append(descended(history[-1], x, y, steps=2, lr=0.5, loss=loss))
    assert same(run.model, history[-1])


@pytest.mark.parametrize(
    ("options", "sent"),
    [("models=1", [1] * 4), ("models=3", [2] * 4), ("models=3,vote=true", [1, 2, 3, 3])],
)
def test_fedgkd_downloads_so_many_models(options, sent):
    run = train(blobs([6]), f"fedgkd:{options}", model=MLP, rounds=4)
    assert [r["bytes_down"] / (4 * len(flat(run.model))) for r in run.history] == sent


# FedMLB


def test_fedmlb_first_loss_is_the_cross_entropy_counted_again():
    runs = [train(blobs(), m, model=MLP) for m in ("fedmlb:lam1=0.5,lam2=9", "fedavg")]
    assert runs[0].history[0]["train_loss"] == approx(1.5 * runs[1].history[0]["train_loss"])


def test_fedmlb_follows_the_paper_in_plain_pytorch():
    data, model = blobs([12]), network(4, 6, 5, 3)
    x, y = rows_of(data, 0)
    frozen = copy.deepcopy(model).requires_grad_(False)

    def loss(module):
        z, hybrids = module(x), [frozen[cut:](module[:cut](x)) for cut in (2, 4)]
        terms = [0.5 * F.cross_entropy(h, y) + 3 * kl(h / 2, z / 2) for h in hybrids]
        return F.cross_entropy(z, y) + sum(terms) / 2

    run = train(data, "fedmlb:lam1=0.5,lam2=3,tau=2", model=model, epochs=3, lr=0.5)
    assert same(run.model, descended(model, x, y, steps=3, lr=0.5, loss=loss))


def test_fedmlb_moves_running_statistics_by_the_models_own_path_alone():
    found, wanted = (
        dict(train(blobs(), m, model=NORMALISED).model.named_buffers())
        for m in ("fedmlb", "fedavg")
    )
    torch.testing.assert_close(found, wanted)


def test_blocks_are_even_and_each_has_a_layer_to_train():
    def cuts(module, count):
        return even_cuts(Model.of(module, torch.zeros(2, 4)).architecture, count)

    deep = network(*[4] * 11)
    assert cuts(deep, 5) == (2, 6, 10, 14)
    deep[:14].requires_grad_(False)
    assert cuts(deep, 5) == (16, 18)


@pytest.mark.parametrize(
    ("model", "why"), [("linear", "one block"), (nn.Linear(4, 3), "Sequential")]
)
def test_fedmlb_refuses_a_model_that_it_cannot_cut(model, why):
    with pytest.raises(ua.InputError, match=why):
        train(blobs(), "fedmlb", model=model)
