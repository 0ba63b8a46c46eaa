import math

import pytest
import torch
from fixtures import (
    MLP,
    NORMALISED,
    blobs,
    dropping,
    flat,
    network,
    same,
    train,
    watching,
    weights,
    wire,
    with_updates,
)
from pytest import approx

import unalike as ua
from unalike.methods import topk_ef


def test_sending_everything_is_fedavg():
    runs = [train(blobs(), m, model=MLP, rounds=3) for m in ("topk-ef:ratio=1", "fedavg")]
    assert same(runs[0].model, runs[1].model)


@pytest.mark.parametrize(("ratio", "count"), [(0.07, 7), (0.101, 11), (1e-6, 1)])
def test_an_upload_has_the_ratio_of_the_entries_rounded_up(ratio, count):
    run = with_updates(topk_ef(ratio=ratio), [list(range(1, 101))])
    assert weights(run) == [0] * (100 - count) + list(range(101 - count, 101))
    assert run.summary["bytes_up"] == count * (8 + 4) + 4  # and the loss


def test_ties_go_to_the_lower_index():
    assert weights(with_updates(topk_ef(ratio=0.5), [[1, -2, 2, -2]])) == [0, -2, 2, 0]


def test_what_was_not_sent_is_added_to_the_next_update():
    assert weights(with_updates(topk_ef(ratio=0.5), [[3, 2]], rounds=2)) == approx([3, 4])


def test_a_round_that_is_missed_leaves_the_residual_as_it_is():
    with dropping(lambda client, round, exchange: round == 2):
        assert weights(with_updates(topk_ef(ratio=0.5), [[3, 2]], rounds=3)) == approx([3, 4])


def test_all_that_was_sent_and_the_residual_add_up_to_all_updates():
    model, updates = network(4, 5, 3), []
    method = watching(topk_ef(ratio=0.1), lambda c: updates.append(c.outbox["model"].flatten()))
    with wire() as seen:
        run = train(blobs([12]), method, model=model, rounds=6)
    assert [len(c.up["model"]["values"]["values"]) for c in seen] == [math.ceil(0.1 * 43)] * 6
    (state,) = run._built.backend.store.snapshot()["kept"][0].values()
    (residual,) = state.values()
    assert torch.allclose(
        flat(run.model) - flat(model) + residual.flatten(), sum(updates), atol=1e-6
    )


def test_running_statistics_cannot_be_held_back():
    with pytest.raises(ua.InputError, match=r"topk-ef: .*variance"):
        train(blobs(), "topk-ef:channel=buffers", model=NORMALISED)
