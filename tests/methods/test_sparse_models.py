import copy
import math

import pytest
import torch
from fixtures import blobs, descended, network, rows_of, same, starting, train, wire
from torch.nn import functional as F

from unalike.methods import sparse_recon
from unalike.methods.compression.sparse_models import measured, recovered


def pruned(module, ratio):
    module = copy.deepcopy(module)
    for matrix in (p.data for p in module.parameters() if p.ndim > 1):
        least = matrix.abs().flatten().sort().values[-math.ceil(ratio * matrix.numel())]
        matrix *= matrix.abs() >= least
    return module


def test_a_round_prunes_then_steps_with_a_soft_threshold_then_prunes_and_averages():
    data, model, ends = blobs((12, 6)), network(4, 10, 3), []
    with wire() as seen:
        run = train(data, sparse_recon(ratio=0.25, l1=0.3), model=model, epochs=2)
    for client in range(2):
        own = pruned(model, 0.25)
        for _ in range(2):
            own = descended(own, *rows_of(data, client))
            for layer in (own[0], own[2]):
                layer.weight.data = F.softshrink(layer.weight.data, 0.1 * 0.3)
        ends.append(pruned(own, 0.25).state_dict())
    model.load_state_dict({name: (2 * ends[0][name] + ends[1][name]) / 3 for name in ends[0]})
    assert same(run.model, model)
    assert [len(v) for v in seen[0].up["model"]["values"].values()] == [10, 10, 8, 3]


def test_the_sensing_matrix_has_512_orthonormal_rows():
    transposed = measured(torch.eye(1024))
    assert torch.allclose(transposed.T @ transposed, torch.eye(512), atol=1e-5)


def test_a_block_of_fifty_entries_is_recovered():
    draw = torch.Generator().manual_seed(0)
    places = torch.rand(4, 1024, generator=draw).argsort()[:, :50]
    blocks = torch.zeros(4, 1024).scatter(1, places, torch.randn(4, 50, generator=draw))
    assert (
        (recovered(measured(blocks), 50) - blocks).norm(dim=1) < 1e-3 * blocks.norm(dim=1)
    ).all()


def test_clients_reconstruct_a_sparse_model_from_half_as_many_numbers():
    model, began = pruned(network(4, 64, 33, 3), 0.05), []
    method = starting(sparse_recon(reconstruct=True), lambda c: began.append(c.received))
    run = train(blobs([12]), method, model=model)
    for name, value in model.state_dict().items():
        assert began[0][name] == pytest.approx(value, abs=1e-4)
    weights = sum(p.numel() for p in model.parameters())
    assert run.summary["bytes_down"] == 4 * (weights - 2 * 512)
