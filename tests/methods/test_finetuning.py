import numpy as np
import pytest
import torch
from fixtures import MLP, blobs, descended, network, on_quadratics, rows_of, same, train, weight
from pytest import approx

import unalike as ua


def test_each_client_takes_its_tuning_steps_from_the_shared_model():
    a, b = np.array([1.0, 4.0]), np.array([-1.0, 2.0])
    run = on_quadratics("fedavg-ft:epochs=3,lr=0.2", a, b)
    w = 0.1 * (a * b).mean()
    assert weight(run) == approx(w)
    assert [weight(run, k) for k in (0, 1)] == approx(b + (1 - 0.2 * a) ** 3 * (w - b))


def test_the_shared_model_is_fedavgs_however_often_it_is_scored():
    settings = {"model": MLP, "rounds": 3, "batch_size": 4}
    plain = train(blobs(), **settings)
    for every in (1, 3):
        assert same(train(blobs(), "fedavg-ft", eval_every=every, **settings).model, plain.model, 0)


def test_the_head_alone_can_be_tuned_and_other_methods_terms_stay_out_of_it():
    data = blobs()
    run = train(data, "scaffold+fedavg-ft:head_only=true", model=network(4, 5, 3))
    wanted = descended(run.model, *rows_of(data, 1), steps=5, only=lambda module: module[-1])
    assert same(run.client_model(1), wanted)
    assert torch.equal(run.client_model(1)[0].weight, run.model[0].weight)


def test_a_model_without_a_head_is_refused():
    model = network(4, 5, 3)
    model[-1].requires_grad_(False)
    with pytest.raises(ua.InputError, match="to tune the head alone"):
        train(blobs(), "fedavg-ft:head_only=true", model=model)
