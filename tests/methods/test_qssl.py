import math

import pytest
import torch
from fixtures import blob_clients, blobs, federation, flat, images, starting, train, watching, wire

import unalike as ua
from unalike.engine.coordinator import Coordinator
from unalike.methods import fed_qssl
from unalike.parts import Method, Part

SMALL = {"bits": (3, 6), "steps": 1, "width": 8, "head_steps": 1}
SETTINGS = {"model": "mlp:hidden=64", "public": ua.Dataset(*blob_clients([10], seed=2)[0])}


def distinct(weights):
    return max(len(value.unique()) for value in weights.values())


def test_weights_cross_in_the_clients_own_bits_both_ways():
    found = []
    method = starting(fed_qssl(**SMALL), lambda c: found.append((c.id, c.inbox["model"])))
    method = watching(method, lambda c: found.append((c.id, c.outbox["model"])))
    with wire() as seen:
        run = train(blobs((12, 9)), method, rounds=2, **SETTINGS)
    assert len(found) == 8
    for client, weights in found:
        assert 2 ** (3, 6)[client] / 2 < distinct(weights) <= 2 ** (3, 6)[client]
    count = found[0][1].layout.size
    for way in ("bytes_up", "bytes_down"):
        assert run.history[-1][way] <= count * (3 + 6) / 8 + 2 * (5 * 7 + 4)  # scales and loss
    assert all(crossing.up["model"]["values"] == {} for crossing in seen)


def test_gradients_have_two_more_bits_than_weights():
    found = []

    class Note(Part):
        def transform(self, grads, step):
            found.append(distinct(grads))
            return grads

    train(blobs([12]), fed_qssl(**SMALL) + Method(Note()), **SETTINGS)
    assert 2**4 < found[-1] <= 2**5


def test_labels_reach_the_head_alone():
    clients, test = blob_clients((12, 9)), blob_clients([9], seed=1)[0]
    models = [
        train(federation(own, test=test), fed_qssl(**SMALL), **SETTINGS).client_model(0)
        for own in (clients, [(x, y[::-1].copy()) for x, y in clients])
    ]
    bodies, heads = ([flat(model[part]) for model in models] for part in (slice(-1), -1))
    assert torch.equal(*bodies) and not torch.equal(*heads)


def test_the_server_weighs_tuned_uploads_by_their_loss_then_tunes_for_each_width(monkeypatch):
    fit, tunings, uploads, starts = Coordinator.fit, [], {}, {}

    def noting(server, phase):
        before, loss = phase.model.params, fit(server, phase)
        tunings.append((phase.given["bits"], before, phase.model.params, loss))
        return loss

    monkeypatch.setattr(Coordinator, "fit", noting)
    method = watching(fed_qssl(**SMALL), lambda c: uploads.setdefault(c.id, c.outbox["model"]))
    method = starting(method, lambda c: starts.update({c.id: c.inbox["model"]}))
    train(blobs((12, 9, 6)), method, rounds=2, **SETTINGS)
    assert [tuning[0] for tuning in tunings[:5]] == [None, None, None, 3, 6]
    for client, (_, before, _, _) in zip((0, 2, 1), tunings, strict=False):
        assert torch.equal(before.only(uploads[client]).flatten(), uploads[client].flatten())
    shares = torch.tensor([-tuning[3] for tuning in tunings[:3]]).softmax(0)
    mean = shares @ torch.stack([tuning[2].flatten() for tuning in tunings[:3]])
    assert shares.std() > 1e-3 and torch.allclose(tunings[3][1].flatten(), mean, atol=1e-6)
    for name, value in starts[1].items():
        tuned = tunings[4][2][name]
        nearest = torch.fake_quantize_per_tensor_affine(
            tuned, tuned.abs().max().item() / 31, 0, -31, 31
        )
        assert torch.allclose(value, nearest, atol=1e-6)


def test_views_of_pictures_come_to_agree_in_a_stack():
    settings = {"model": "cnn:channels=4,hidden=16", "public": 0.2, "epochs": 4, "width": 2}
    run = train(images((20, 20)), fed_qssl(**SMALL | {"bits": 8}), rounds=3, lr=0.3, **settings)
    assert -1 < run.history[-1]["train_loss"] < min(run.history[0]["train_loss"], -math.sqrt(1 / 8))
    assert run._built.backend.worker.trainer.obstacles == []


def test_a_single_bit_is_refused():
    with pytest.raises(ua.InputError, match="from 2 to 16 bits"):
        train(blobs(), "fed-qssl:bits=1x4", **SETTINGS)
