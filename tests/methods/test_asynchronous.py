import math

import numpy as np
import pytest
from fixtures import (
    MLP,
    blobs,
    dropping,
    federation,
    same,
    train,
    weight,
    weights,
    wire,
    with_updates,
)
from pytest import approx
from torch import nn

from unalike.methods import fedbuff
from unalike.methods.blocks.weights import EqualWeights
from unalike.parts import Method

# On these links a message takes no time to speak of, and a client as long as it has rows.
BY_ROWS = "ideal:gflops=1e-6,mbits=1e9"


def test_the_model_moves_once_for_each_full_buffer():
    """Each client moves a coordinate of its own, so the model counts the arrivals."""
    settings = {"sizes": [10] * 5, "cohort": 1, "rounds": 4}
    with wire() as seen:
        run = with_updates(fedbuff(buffer=3, server_lr=0.5), np.eye(5), **settings)
    assert [c.round for c in seen] == [1] * 3 + [2] * 3 + [3] * 3 + [4] * 3
    sent = [c.down["model"]["weight"].sum().item() for c in seen]
    assert sent == approx(np.repeat([0, 0.5, 1, 1.5], 3))
    assert weights(run) == approx(0.5 * np.bincount([c.client for c in seen], minlength=5) / 3)


@pytest.mark.parametrize("cohort", [2, 4])
def test_a_buffer_of_the_whole_cohort_refilled_after_each_update_is_unweighted_fedavg(cohort):
    settings = {"model": MLP, "rounds": 3, "cohort": cohort, "batch_size": 4}
    buffered = train(blobs(), f"fedbuff:buffer={cohort},refill=update", **settings)
    assert same(buffered.model, train(blobs(), Method(EqualWeights()), **settings).model)


def test_a_stale_update_is_divided_by_the_root_of_one_plus_its_staleness():
    """The fast client arrives at times 10, 20, 30 and 40, and the slow one at 35."""
    settings = {"sizes": [10, 35], "fleet": BY_ROWS, "rounds": 5}
    run = with_updates(fedbuff(buffer=1), np.eye(2), **settings)
    assert weights(run) == approx([3 + 1 / math.sqrt(2), 1 / math.sqrt(4)])
    seconds = np.array([record["simulated_seconds"] for record in run.history])
    assert seconds / seconds[0] == approx([1, 1, 1, 0.5, 0.5], abs=1e-3)


@pytest.mark.parametrize(("refill", "wanted"), [("arrival", [1, 0]), ("update", [0.5, 0.5])])
def test_a_fast_client_fills_the_buffer_alone_only_if_it_is_replaced_on_arrival(refill, wanted):
    method = fedbuff(buffer=2, refill=refill)
    assert weights(with_updates(method, np.eye(2), sizes=[10, 35], fleet=BY_ROWS)) == approx(wanted)


def test_a_buffer_that_cannot_fill_is_applied_as_it_is():
    assert weight(with_updates(fedbuff(buffer=10, refill="update"), [1, 2, 6])) == approx(3)


def test_a_run_in_which_nothing_arrives_stops_with_a_reason():
    with dropping(lambda client, round, exchange: True):
        run = with_updates(fedbuff(buffer=10), [1, 2, 6], rounds=2)
    assert run.summary["status"] == "failed" and "usable update" in run.summary["message"]


def test_stale_running_statistics_count_as_values_so_that_variances_stay_positive():
    """Added as a change from 1, the slow client's variance would come out near -1."""
    draw = np.random.default_rng(0)
    inputs = [(0.1 * draw.normal(size=(n, 1))).astype(np.float32) for n in (10, 25)]
    data = federation([(x, np.arange(len(x)) % 2) for x in inputs])
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 2))
    run = train(data, "fedbuff:buffer=1", model=model, fleet=BY_ROWS, rounds=3)
    assert run.model[0].running_var.item() == approx(inputs[1].var(ddof=1), abs=1e-6)
