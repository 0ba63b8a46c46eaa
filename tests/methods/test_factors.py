"""fedhm and factorized-fl."""

import copy

import numpy as np
import pytest
import torch
from fixtures import (
    MLP,
    blobs,
    descended,
    dropping,
    federation,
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
from torch import nn
from torch.nn import functional as F

import unalike as ua
from unalike.methods import factorized_fl, fedhm
from unalike.methods.blocks.factors import LowRank, factors, unfolded
from unalike.methods.compression.factorized import M, U, V

CNN = "cnn:channels=4x8,hidden=8"


def test_the_squared_error_of_factors_is_that_of_the_singular_values_left_out():
    matrix = np.random.default_rng(0).normal(size=(9, 7))
    left, right = factors(torch.tensor(matrix), 3)
    sizes = np.linalg.svd(matrix, compute_uv=False)
    assert np.square(matrix - (left @ right).numpy()).sum() == approx(np.square(sizes[3:]).sum())
    assert (left.T @ left).numpy() == approx(np.diag(sizes[:3]))


@pytest.mark.parametrize(
    "options", [{"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}, {"padding": "same"}]
)
def test_two_thin_convolutions_of_full_rank_are_the_convolution(options):
    layer, x = nn.Conv2d(2, 4, (3, 5), **options), torch.randn(2, 2, 9, 9)
    pair = LowRank(layer, 10)
    pair.left.data, pair.right.data = factors(unfolded(layer.weight.data), 10)
    assert torch.allclose(pair(x), layer(x), atol=1e-5)
    assert torch.allclose(pair.weight, layer.weight, atol=1e-5)


def test_fedhm_at_full_rank_is_fedavg():
    runs = [train(blobs([9] * 3), m, model=MLP, rounds=2) for m in ("fedhm:rates=1", "fedavg")]
    assert same(runs[0].model, runs[1].model)


def trained_at_rank(model, rank, x, y, *, decay, weight_decay):
    """Two steps on the factors of the middle layer, which are then multiplied back."""
    u, s, vt = torch.linalg.svd(model[2].weight.data)
    first, second = nn.Linear(8, rank, bias=False), nn.Linear(rank, 8)
    first.weight.data = s[:rank, None].sqrt() * vt[:rank]
    second.weight.data, second.bias = u[:, :rank] * s[:rank].sqrt(), model[2].bias

    def loss(m):
        others = [m[0].weight, m[0].bias, m[3].bias, m[5].weight, m[5].bias]
        penalty = decay * (m[3].weight @ m[2].weight).square().sum()
        penalty += weight_decay * sum(p.square().sum() for p in others)
        return F.cross_entropy(m(x), y) + penalty / 2

    thin = descended(nn.Sequential(*model[:2], first, second, *model[3:]), x, y, steps=2, loss=loss)
    thin[3].weight.data = thin[3].weight.data @ thin[2].weight.data
    return nn.Sequential(*thin[:2], *thin[3:])


def test_fedhm_averages_the_products_by_the_softmax_of_the_rates():
    data, model = blobs((12, 6, 9)), network(4, 8, 8, 3)
    method = fedhm(rates=(0.375, 0.125), decay=0.5, tau=0.2)
    run = train(data, method, model=model, epochs=2, optimizer="sgd:weight_decay=0.3")
    ends = [
        trained_at_rank(model, rank, *rows_of(data, k), decay=0.5, weight_decay=0.3).state_dict()
        for k, rank in enumerate((3, 1, 3))
    ]
    shares, mean = (torch.tensor([0.375, 0.125, 0.375]) / 0.2).softmax(0), copy.deepcopy(model)
    mean.load_state_dict({n: sum(map(torch.mul, shares, (e[n] for e in ends))) for n in ends[0]})
    assert same(run.model, mean)
    assert torch.linalg.matrix_rank(run.client_model(1)[2].weight, rtol=1e-4) == 1


def test_a_low_rank_client_sends_less_and_convolutions_stack():
    with wire() as seen:
        run = train(images([9] * 4), "fedhm:rates=1x0.25", model=CNN, width=4)
    sent = {c.client: c.up["model"] for c in seen}
    assert [tuple(v.shape) for n, v in sent[1].items() if n.endswith(("left", "right"))] == [
        *[(8 * 5, 2), (2, 4 * 5)],
        *[(8, 2), (2, 32)],
    ]
    assert sent[1].layout.size < sent[0].layout.size / 3
    assert run._built.backend.worker.trainer.obstacles == []


@pytest.mark.parametrize(("method", "remedy"), [("fedhm", "whole=0"), ("factorized-fl", "mlp")])
def test_a_model_with_nothing_to_factorise_is_refused(method, remedy):
    with pytest.raises(ua.InputError, match=remedy):
        train(blobs(), method, model="linear")


def test_a_factorised_model_starts_as_the_plain_one_and_drops_small_corrections_when_scoring():
    model = network(4, 6, 3)
    for l1 in (0, 0.2):
        layer = train(blobs([6]), factorized_fl(l1=l1), model=model, lr=1e-30).client_model(0)[0]
        product = torch.matmul(*factors(model[0].weight.data, 1))
        rest = F.hardshrink(model[0].weight - product, l1)
        assert torch.allclose(layer.weight, product + rest, atol=1e-6)


def test_the_correction_has_an_l1_penalty():
    def correction(l1):
        run = train(blobs([6]), factorized_fl(l1=l1), model=model)
        return run.client_model(0).state_dict()[f"0{M}"]

    model = network(4, 6, 3)
    start = model[0].weight.data - torch.matmul(*factors(model[0].weight.data, 1))
    assert torch.allclose(correction(0.5) - correction(0), -0.1 * 0.5 * start.sign(), atol=1e-6)


def two_rounds(method):
    """The weights with which five clients end the first round, and begin the second."""
    ended, began = {}, {}
    method = watching(method, lambda c: ended.setdefault(c.id, c.model.weights))
    method = starting(method, lambda c: began.update({c.id: c.model.weights}))
    data = blobs([12] * 5)
    clients = [
        (x.numpy(), (y.numpy() + k // 2) % 3) for k in range(5) for x, y in [rows_of(data, k)]
    ]
    with dropping(lambda client, round, exchange: (client, round) == (4, 1)):
        train(federation(clients), method, model=network(4, 6, 5, 3), rounds=2, epochs=5, lr=0.3)
    return ended, began


@pytest.mark.parametrize(
    ("threshold", "least", "peers", "beta"), [(1, 2, 2, False), (-1, 1, 4, False), (1, 3, 3, True)]
)
def test_a_client_gets_the_softmax_mix_of_its_closest_peers(threshold, least, peers, beta):
    ended, began = two_rounds(factorized_fl(threshold=threshold, least=least, beta=beta))
    signatures = torch.stack([ended[k][f"2{V}"] for k in range(4)])
    for client in range(4):
        cosines, closest = F.cosine_similarity(signatures, signatures[client]).topk(peers)
        for name, value in began[client].items():
            expected = ended[client][name]
            if name.endswith((U, V, M) if beta else U):
                others = [ended[k][name] for k in closest.tolist()]
                expected = sum(map(torch.mul, (20 * cosines).softmax(0), others))
            assert torch.allclose(value, expected, atol=1e-5), name
    everyones = torch.stack([ended[k][f"0{U}"] for k in range(4)]).mean(0)
    assert torch.allclose(began[4][f"0{U}"], everyones, atol=1e-6)


def test_of_a_convolution_only_a_kernel_is_shared():
    with wire() as seen:
        run = train(images([9] * 2), "factorized-fl", model=CNN, width=2)
    assert [len(u) for u in seen[0].up["factors"].values()] == [25, 25, 32]
    assert run.summary["bytes_up"] == 2 * (4 * (25 + 25 + 32 + 8) + 8 + 4)  # with weight and loss
    assert run._built.backend.worker.trainer.obstacles == []
