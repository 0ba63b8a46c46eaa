import numpy as np
import pytest
import torch
from fixtures import (
    FULL_BATCH,
    blob_clients,
    blobs,
    descended,
    federation,
    flat,
    images,
    network,
    on_quadratics,
    same,
    train,
    weight,
)
from pytest import approx

A, B = np.array([1.0, 4.0]), np.array([-1.0, 2.0])


def pooled_descent(data, model, steps):
    return descended(model, data.dataset.train.x, data.dataset.train.y, steps=steps)


@pytest.mark.parametrize("method", ["fedavg", "centralized"])
@pytest.mark.parametrize("sizes", [(12, 9, 6, 15), (40, 2)])
def test_one_full_batch_a_round_is_pooled_gradient_descent(method, sizes):
    data, model = blobs(sizes), network(4, 5, 3)
    run = train(data, method, model=model, rounds=3, batch_size=FULL_BATCH)
    assert same(run.model, pooled_descent(data, model, 3))


def test_fedavg_settles_where_each_client_counts_for_how_far_it_gets():
    c = 1 - (1 - 0.1 * A) ** 10
    assert weight(on_quadratics("fedavg", A, B, epochs=10, rounds=12)) == approx(c @ B / c.sum())


def test_local_takes_each_client_to_its_own_optimum_and_sends_nothing():
    run = on_quadratics("local", A, B, epochs=30, rounds=2, lr=0.3)
    assert [weight(run, 0), weight(run, 1)] == approx(B)
    assert run.summary["bytes_up"] == run.summary["bytes_down"] == 0
    assert run.model is None


def test_local_models_do_not_depend_on_other_clients_rows():
    clients, model = blob_clients(), network(4, 5, 3)
    changed = [blob_clients(seed=5)[0], *clients[1:]]
    one, other = (
        train(federation(each), "local", model=model, rounds=2, batch_size=4)
        for each in (clients, changed)
    )
    alike = [same(one.client_model(k), other.client_model(k), 0) for k in range(4)]
    assert alike == [False, True, True, True]


def test_local_trains_different_architectures():
    models = ["cnn:channels=4x4,hidden=8", "mlp:hidden=16"]
    run = train(images(), "local", model=models, epochs=25, lr=0.2)
    sizes = [len(flat(run.client_model(k))) for k in range(4)]
    assert sizes == [104 + 404 + 136 + 27, 1040 + 51] * 2
    assert run.summary["personal"]["accuracy"] > 0.9


def test_centralized_reaches_the_pooled_optimum_and_reports_no_traffic():
    run = on_quadratics("centralized", A, B, epochs=30, rounds=2)
    assert weight(run) == approx(A @ B / A.sum())
    assert run.summary["bytes_up"] is None and run.summary["bytes_down"] is None


def test_centralized_keeps_its_momentum_between_rounds():
    w = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0.1, momentum=0.9)
    for _ in range(4):
        w.grad = torch.tensor((A * (w.item() - B)).mean())
        optimizer.step()
    run = on_quadratics("centralized", A, B, rounds=4, optimizer="sgd:momentum=0.9")
    assert weight(run) == approx(w.item())
