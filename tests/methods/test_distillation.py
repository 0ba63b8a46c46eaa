import copy

import numpy as np
import pytest
import torch
from fixtures import (
    MLP,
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
)
from torch.nn import functional as F

import unalike as ua

SETTINGS = {"rounds": 3, "batch_size": 4}
PUBLIC = ua.Dataset(*blob_clients([60], seed=2)[0])
MIXED = ["cnn:channels=4x4,hidden=8", "mlp:hidden=16"]


def kl(teacher, student):
    wanted = teacher.detach().softmax(1)
    return F.kl_div(student.log_softmax(1), wanted, reduction="batchmean")


# FML


@pytest.mark.parametrize("model", [MLP, [MLP, "mlp:hidden=5"]], ids=["one", "two"])
def test_fml_private_models_that_ignore_the_shared_one_are_locals(model):
    fml, local = (train(blobs(), m, model=model, **SETTINGS) for m in ("fml:alpha=1", "local"))
    assert all(same(fml.client_model(k), local.client_model(k)) for k in range(4))


def test_fml_shared_model_that_ignores_the_private_ones_is_fedavgs():
    runs = [train(blobs([8] * 3), m, model=MLP, **SETTINGS) for m in ("fml:beta=1", "fedavg")]
    assert same(runs[0].model, runs[1].model)


def test_fml_follows_the_paper_in_plain_pytorch():
    data, models = blobs([9, 15]), [network(4, 5, 3), network(4, 7, 6, 3, seed=1)]
    run = train(data, "fml:alpha=0.3,beta=0.8", model=models, epochs=3)
    memes = []
    for k in range(2):
        (x, y), meme, own = rows_of(data, k), models[0], models[k]
        for _ in range(3):

            def blend(share, teacher, x=x, y=y):
                return lambda m: (
                    share * F.cross_entropy(m(x), y) + (1 - share) * kl(teacher(x), m(x))
                )

            meme, own = (
                descended(meme, x, y, loss=blend(0.8, own)),
                descended(own, x, y, loss=blend(0.3, meme)),
            )
        assert same(run.client_model(k), own)
        memes.append(flat(meme))
    assert torch.allclose(flat(run.model), (memes[0] + memes[1]) / 2, atol=1e-5)


def test_fml_traffic_does_not_depend_on_the_private_models():
    small, large = (
        train(images(), "fml", model=[MIXED[0], own]) for own in ("mlp:hidden=2", "mlp:hidden=99")
    )
    for way in ("bytes_up", "bytes_down"):
        assert small.summary[way] == large.summary[way]
    assert large.summary["bytes_down"] == 4 * 4 * len(flat(large.model))
    assert len(flat(large.client_model(1))) == 65 * 99 + 100 * 3


# FedDF


def test_feddf_without_steps_is_fedavg():
    settings = SETTINGS | {"model": MLP, "public": PUBLIC}
    assert same(*(train(blobs(), m, **settings).model for m in ("feddf:steps=0", "fedavg")))


def one_class_each():
    x, y = blob_clients([45])[0]
    return federation([(x[y == c][: 5 + 5 * c], y[y == c][: 5 + 5 * c]) for c in range(3)])


def test_feddf_distils_the_mean_logits_into_the_mean_model_with_annealed_adam():
    data, model, x = one_class_each(), network(4, 5, 3), PUBLIC.train.x
    settings = {"model": model, "public": PUBLIC, "epochs": 5, "lr": 0.5}
    trained = [descended(model, *rows_of(data, k), steps=5, lr=0.5) for k in range(3)]
    ensemble = torch.stack([module(x) for module in trained]).mean(0)
    averaged = train(data, "fedavg", **settings).model
    student = copy.deepcopy(averaged)
    adam = torch.optim.Adam(student.parameters(), lr=0.01)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 20)
    for _ in range(20):
        adam.zero_grad()
        kl(ensemble, student(x)).backward()
        adam.step()
        cosine.step()
    distilled = train(data, "feddf:steps=20,lr=0.01", **settings).model
    assert same(distilled, student, 1e-4)
    assert kl(ensemble, distilled(x)) < kl(ensemble, averaged(x)) / 2


def test_feddf_reads_no_public_label():
    relabelled = ua.Dataset(PUBLIC.train.x, (PUBLIC.train.y + 1) % 3)
    runs = [train(blobs(), "feddf:steps=5", model=MLP, public=p) for p in (PUBLIC, relabelled)]
    assert same(runs[0].model, runs[1].model, 0)


def test_feddf_teaches_an_architecture_a_class_that_only_anothers_clients_hold():
    x, y = blob_clients([90])[0]
    data = federation([(x[y != 2], y[y != 2]), (x, y)])
    settings = {"model": [network(4, 8, 3), network(4, 6, 6, 3)], "public": PUBLIC, "lr": 0.5}

    def recall(steps):
        run = train(data, f"feddf:steps={steps},lr=0.03", rounds=3, epochs=5, **settings)
        return np.mean(run.client_model(0)(torch.tensor(x[y == 2])).argmax(1).numpy() == 2)

    assert recall(0) < 0.1 and recall(40) > 0.6


def test_feddf_joins_convolutional_and_dense_models():
    settings = {"model": MIXED, "public": 0.2, "epochs": 2}
    taught, alone = (train(images(), f"feddf:steps={steps}", **settings) for steps in (3, 0))
    for k in (0, 1):
        assert same(taught.client_model(k), taught.client_model(k + 2), 0)
        assert not same(taught.client_model(k), alone.client_model(k))


def test_feddf_without_public_data_says_how_to_get_some():
    with pytest.raises(ua.InputError, match="--public"):
        train(blobs(), "feddf")
