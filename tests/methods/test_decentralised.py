from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fixtures import (
    MLP,
    blobs,
    dropping,
    flat,
    on_quadratics,
    train,
    vector,
    weight,
    wire,
)
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import unalike as ua
from unalike.methods import gossip_learning
from unalike.methods.decentralised.gossip import waves
from unalike.parts import Model

SIZES, B = [30, 10, 20, 10], [4.0, -4.0, 1.0, 8.0]


def test_nodes_merge_by_age_and_then_train():
    with wire() as seen:
        run = on_quadratics("gossip-learning", [1] * 4, B, sizes=SIZES, cohort=2, rounds=30)
    w, age, mixes = [0.0] * 4, [0] * 4, set()
    for crossing in seen:
        k = crossing.client
        if not crossing.trains:
            sent = crossing.up["gossip"]
            assert (sent["values"].item(), sent["age"]) == approx((w[k], age[k]))
            continue
        theirs, their_age = (crossing.down["gossip"][key] for key in ("values", "age"))
        trust = their_age / (age[k] + their_age) if age[k] + their_age else 0.5
        merged = (1 - trust) * w[k] + trust * theirs.item()
        w[k], age[k] = merged - 0.1 * (merged - B[k]), max(age[k], their_age) + SIZES[k]
        mixes.add(trust)
    assert [weight(run, k) for k in range(4)] == approx(w)
    assert weight(run) == approx(np.mean(w)) and len(mixes) > 10


def merged(own_age, sent):
    """The weights and the age of a node at (4, 8) that receives a message."""
    model = Model.of(vector([4.0, 8.0]), torch.zeros(2, 2))
    node = SimpleNamespace(model=model, state={"age": own_age}, inbox={"gossip": sent})
    gossip_learning().parts[0].receive(node)
    return node.model.weights.flatten().tolist(), node.state["age"]


@pytest.mark.parametrize(
    ("own", "theirs", "wanted"), [(30, 10, [3, 6]), (0, 10, [0, 0]), (0, 0, [2, 4])]
)
def test_ages_set_the_mix_and_the_larger_is_kept(own, theirs, wanted):
    sent = {"values": torch.zeros(2).double(), "where": None, "age": theirs}
    assert merged(own, sent) == (wanted, max(own, theirs))


def test_only_the_coordinates_sent_are_merged():
    sent = {"values": torch.zeros(1).double(), "where": torch.tensor([1]).int(), "age": 10}
    assert merged(30, sent) == ([4, 6], 30)


def test_a_share_sends_that_part_of_the_coordinates_drawn_anew_each_time():
    with wire() as seen:
        run = train(blobs(), "gossip-learning:share=0.1", model=MLP, rounds=2)
    drawn = [frozenset(c.up["gossip"]["where"].tolist()) for c in seen if not c.trains]
    assert len(flat(run.model)) == 115
    assert len(set(drawn)) == 8 and {len(where) for where in drawn} == {12}


@pytest.mark.parametrize(("graph", "hops"), [("ring", {1, 4}), ("complete", {1, 2, 3, 4})])
def test_messages_follow_the_graph(graph, hops):
    with wire() as seen:
        on_quadratics(f"gossip-learning:graph={graph}", [1] * 5, [0] * 5, cohort=1, rounds=40)
    pairs = zip(seen[::2], seen[1::2], strict=True)
    assert {(receiver.client - sender.client) % 5 for sender, receiver in pairs} == hops


@pytest.mark.parametrize("lost", range(4))
def test_learning_survives_the_loss_of_any_node_of_a_ring(lost):
    with dropping(lambda client, round, exchange: client == lost and round > 1):
        run = on_quadratics("gossip-learning:graph=ring", [1] * 4, [3] * 4, lr=0.7, rounds=25)
    assert [weight(run, k) for k in range(4) if k != lost] == approx([3] * 3, abs=0.01)


@given(st.permutations(range(6)), st.lists(st.integers(1, 5), min_size=6, max_size=6))
def test_waves_give_the_result_of_taking_messages_in_turn(senders, hops):
    messages = [(sender, (sender + hop) % 6) for sender, hop in zip(senders, hops, strict=True)]
    in_turn, in_waves = list(range(6)), list(range(6))
    for sender, receiver in messages:
        in_turn[receiver] = (in_turn[receiver], in_turn[sender])
    for wave in waves(messages):
        before = list(in_waves)
        for sender, receiver in wave.items():
            in_waves[receiver] = (before[receiver], before[sender])
    assert in_waves == in_turn


def test_one_node_is_refused():
    with pytest.raises(ua.InputError, match="nobody to talk to"):
        on_quadratics("gossip-learning", [1], [0])
