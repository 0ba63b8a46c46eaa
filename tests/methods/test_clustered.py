import numpy as np
import torch
from fixtures import (
    blob_clients,
    blobs,
    federation,
    flat,
    network,
    on_quadratics,
    same,
    train,
    vector,
    weight,
    wire,
)
from pytest import approx


def candidates(seen, round):
    sent = next(c for c in seen if c.round == round).down["candidates"]
    return [model["weight"].item() for model in sent]


def test_clients_of_two_regression_mixtures_are_told_apart():
    draw, truths = np.random.default_rng(0), np.array([[3.0, -2.0], [-3.0, 2.0]])
    inputs = draw.normal(size=(6, 20, 2))
    data = federation([(x, x @ truths[k % 2]) for k, x in enumerate(inputs)])
    with wire() as seen:
        run = train(data, "ifca", model=vector([0.0, 0.0]), rounds=8, epochs=5, lr=0.2)
    groups = dict(sorted((c.client, c.group) for c in seen if c.round == 8))
    assert "".join(groups.values()) in ("010101", "101010")
    for k in range(6):
        assert flat(run.client_model(k)).tolist() == approx(truths[k % 2], abs=1e-3)


def test_every_model_goes_down_and_one_comes_back():
    model = network(4, 50, 3)
    run, size = train(blobs(), "ifca:clusters=3", model=model), 4 * len(flat(model))
    assert run.summary["bytes_down"] == 4 * 3 * size
    assert run.summary["bytes_up"] == approx(4 * size, rel=0.01)


def test_the_picked_model_takes_the_plain_mean_and_the_other_stays():
    with wire() as seen:
        run = on_quadratics("ifca", [1, 1], [10, 14], sizes=[1, 5], start=9.0, rounds=2)
    (_, unpicked), after = candidates(seen, 1), candidates(seen, 2)
    assert after == approx([9 + 0.1 * 3, unpicked])
    assert weight(run, 0) == approx(9.3 + 0.1 * 2.7)


def test_a_shared_body_is_sent_once_and_moves_by_the_mean_over_all_clusters():
    data = federation([(x, (y + k) % 3) for k, (x, y) in enumerate(blob_clients([12] * 5))])
    with wire() as seen:
        run = train(data, "ifca:share_body=true", model=network(4, 5, 3), rounds=2)
    first = [c for c in seen if c.round == 1]
    before, after = first[0].down["candidates"], seen[-1].down["candidates"]
    assert set(before[1]) == {"2.weight", "2.bias"}
    assert {c.group for c in first} == {"0", "1"}

    def mean(name, group=None):
        return torch.stack([c.up["model"][name] for c in first if group in (None, c.group)]).mean(0)

    assert torch.allclose(after[0]["0.weight"], before[0]["0.weight"] + mean("0.weight"))
    for k in range(2):
        assert torch.allclose(after[k]["2.bias"], before[k]["2.bias"] + mean("2.bias", str(k)))
    assert all(same(run.client_model(0)[0], run.client_model(k)[0], 0) for k in range(5))
