"""What the server makes of updates, with weights, buffers and failures."""

import logging
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from plain_loop import assert_same, federation
from torch import nn

import unalike as ua
from unalike.parts import Method, Part


def scalar(dtype=torch.float32):
    layer = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.zeros_(layer.weight)
    return layer


def holding(*targets):
    """Clients whose one step at a rate of 0.5 takes the weight to their mean target."""
    y = np.concatenate(targets).astype("f")
    cuts = np.cumsum([len(t) for t in targets])[:-1]
    data = ua.Dataset(np.ones((len(y), 1), "f"), y)
    return ua.Federation.from_indices(data, np.split(np.arange(len(y)), cuts))


def test_clients_count_by_their_rows_and_not_their_batches():
    run = ua.run(holding([0], [4, 4, 4]), model=scalar, rounds=1, lr=0.5)
    assert run.model.weight.item() == 3


@pytest.mark.parametrize("method", ["fedavg", "median", "topk-ef", "scaffold"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_an_update_that_is_not_finite_is_dropped_and_logged(method, bad, caplog):
    with caplog.at_level(logging.WARNING, "unalike"):
        run = ua.run(holding([1], [3], [bad]), model=scalar, method=method, rounds=1, lr=0.5)
    assert run.model.weight.item() == 2
    assert run.history[0]["dropped"] == [{"client": 2, "reason": "its update was not finite"}]
    assert "client 2" in caplog.text


def test_when_all_are_rejected_the_model_stays_and_the_run_says_so():
    run = ua.run(holding([math.nan], [math.nan]), model=scalar, rounds=3)
    assert (run.summary["status"], run.model.weight.item()) == ("diverged", 0)


def test_a_thousand_bfloat16_ones_average_to_one():
    run = ua.run(holding(*[[1]] * 1000), model=lambda: scalar(torch.bfloat16), rounds=1, lr=0.5)
    assert (run.model.weight.item(), run.model.weight.dtype) == (1, torch.bfloat16)


def normalising():
    return nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 2))


def constant_inputs(*blocks):
    x = np.concatenate([np.full(rows, value, "f") for value, rows in blocks])
    data = ua.Dataset(x, np.arange(len(x)) % 2, test=(x, np.arange(len(x)) % 2))
    cuts = np.cumsum([rows for _, rows in blocks])[:-1]
    return ua.Federation.from_indices(data, np.split(np.arange(len(x)), cuts))


def test_running_means_are_averaged_by_rows():
    run = ua.run(constant_inputs((0, 10), (4, 30)), model=normalising, rounds=1)
    assert run.model[0].running_mean.item() == 3


def test_batch_counters_take_the_largest():
    run = ua.run(constant_inputs((0, 6), (0, 16)), model=normalising, rounds=1, batch_size=2)
    counter = run.model[0].num_batches_tracked
    assert (counter.item(), counter.dtype, counter.shape) == (8, torch.int64, ())


@pytest.mark.parametrize("rows", [1, 5, 33])
def test_small_and_one_row_batches_with_batchnorm_take_one_step(rows):
    run = ua.run(constant_inputs((1, rows)), model=normalising, rounds=1, batch_size=32)
    assert run.model[0].num_batches_tracked.item() == 1
    fed = run._built.federation
    x, y = fed.dataset.test.x, fed.dataset.test.y
    right = (run.model(x).argmax(1) == y).sum().item()
    assert run.summary["global"]["accuracy"] == right / rows


def tied():
    net = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Tanh(), nn.Linear(3, 3, bias=False))
    net[2].weight = net[0].weight
    return net


def test_tied_weights_are_counted_and_clipped_once_and_stay_tied(tmp_path):
    from safetensors.torch import load_file

    fed = federation((3,), sizes=[4])
    run = ua.run(fed, model=tied, rounds=1, lr=1, optimizer="sgd:clip=0.01", out=tmp_path)
    torch.manual_seed(0)
    fresh = tied()
    assert (run.model[0].weight - fresh[0].weight).norm().item() == pytest.approx(0.01, rel=1e-3)
    assert run.summary["bytes_down"] == 9 * 4
    assert run.model[0].weight is run.model[2].weight
    fresh.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert fresh[0].weight is fresh[2].weight
    assert_same(fresh, run.model, 0)


@pytest.mark.parametrize("method", ["fedadam", "dp-fedavg", "scaffold"])
def test_frozen_parameters_keep_every_bit(method):
    def make():
        return nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 3))

    run = ua.run(
        federation((3,)), model=make, method=method, optimizer="sgd:weight_decay=0.1", rounds=2
    )
    torch.manual_seed(0)
    start = make()
    assert_same(run.model[0], start[0], 0)
    assert not torch.equal(run.model[1].weight, start[1].weight)


def test_training_one_client_touches_neither_the_users_module_nor_another_client():
    module = scalar()
    run = ua.run(holding([8], [0]), model=module, method="local", rounds=1, lr=0.5, width=1)
    assert [run.client_model(k).weight.item() for k in (0, 1)] == [8, 0]
    assert module.weight.item() == 0


def cohorts(**settings):
    seen = []

    @dataclass(frozen=True, kw_only=True)
    class Watch(Part):
        def conclude(self, replies, server):
            seen.append(replies.clients)

    method = settings.pop("method", Method()) + Method(Watch())
    ua.run(holding(*[[1]] * 10), model=scalar, method=method, cohort=2, **settings)
    return seen


def test_everyone_is_sampled():
    seen = cohorts(rounds=200)
    assert {len(set(cohort)) for cohort in seen} == {2}
    assert {client for cohort in seen for client in cohort} == set(range(10))


def test_cohorts_depend_on_the_seed_alone():
    usual = cohorts(rounds=8)
    assert cohorts(rounds=8, method=ua.methods.scaffold(), eval_every=3) == usual
    assert cohorts(rounds=8, seed=1) != usual


def test_traffic_and_time_follow_the_model():
    def make():
        return nn.Linear(1000, 1000, bias=False)

    data = ua.Dataset(np.zeros((2, 1000), "f"), np.array([0, 1]))
    fed = ua.Federation.from_indices(data, [[0, 1]])
    plain, doubled = (
        ua.run(fed, model=make, method=m, rounds=1, fleet="ideal:mbits=8,gflops=0.012").summary
        for m in ("fedavg", "scaffold")
    )
    # Beside the weights go a loss and a row count. Two rows cost 3 · 2 · 2·10⁶ operations.
    assert (plain["bytes_down"], plain["bytes_up"]) == (4_000_000, 4_000_012)
    assert plain["simulated_seconds"] == pytest.approx(4 + 1 + 4, abs=1e-3)
    assert doubled["bytes_down"] == 8_000_000


@pytest.mark.parametrize("rule", [ua.methods.fedavg, ua.methods.median])
def test_a_client_that_is_left_no_rows_sends_no_update(rule):
    @dataclass(frozen=True, kw_only=True)
    class Emptying(Part):
        def receive(self, client):
            client.data = client.data[: 0 if client.id == 2 else None]

    method = Method(Emptying()) + rule()
    run = ua.run(holding([2], [4], [9]), model=scalar(), method=method, rounds=1, lr=0.5)
    assert run.model.weight.item() == pytest.approx(3)
    assert run.history[0]["dropped"] == [{"client": 2, "reason": "the method left it no rows"}]
