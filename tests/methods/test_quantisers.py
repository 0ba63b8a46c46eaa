"""qsgd, lfl, signsgd, z-signfedavg and stc."""

import functools
import math

import numpy as np
import pytest
from fixtures import (
    MLP,
    NORMALISED,
    blobs,
    flat,
    network,
    on_quadratics,
    same,
    scheduled,
    starting,
    train,
    watching,
    weight,
    weights,
    wire,
    with_updates,
)
from pytest import approx
from scipy.stats import norm

import unalike as ua
from unalike import methods
from unalike.core.message import size
from unalike.methods import lfl, qsgd, signsgd, stc, z_signfedavg

DRAWN = np.random.default_rng(0).normal(size=64)


def arrivals(method, update, copies=1000):
    """What the server makes of an update that is laid end to end many times: a row for each."""
    run = with_updates(method, [np.tile(update, copies)])
    return np.array(weights(run)).reshape(copies, -1)


def starts(method, updates, **settings):
    """The weights with which each (round, client) began, and the run."""
    began = {}

    def note(client):
        began[client.round, client.id] = client.received.flatten().numpy()

    return began, with_updates(starting(method, note), updates, **settings)


@pytest.mark.parametrize("levels", [1, 4, 15])
def test_qsgd_is_unbiased_within_the_papers_variance_and_on_the_grid(levels):
    length, got = np.linalg.norm(DRAWN), arrivals(qsgd(levels=levels, bucket=64), DRAWN)
    steps = got * levels / length
    assert np.allclose(steps, steps.round()) and np.abs(got - DRAWN).max() < length / levels
    assert got.mean(0) == approx(DRAWN, abs=4 * length / levels / 2 / math.sqrt(len(got)))
    error = np.square(got - DRAWN).sum(1).mean()
    assert error <= min(64 / levels**2, 8 / levels) * length**2


def test_each_bucket_has_its_own_norm_and_one_of_zeros_stays_so():
    update = [3, -4, 0, 0, 600, 800, -7]
    assert weights(with_updates(qsgd(levels=5, bucket=2), [update])) == approx(update)


def test_qsgd_refuses_feedback_that_could_grow():
    with pytest.raises(ua.InputError, match="Keep bucket below"):
        train(blobs(), "qsgd:levels=1,direction=down")


def test_lfl_rounds_without_bias_between_the_smallest_and_largest_magnitude():
    got, sizes = arrivals(lfl(levels=3), DRAWN), np.abs(DRAWN)
    grid = np.linspace(sizes.min(), sizes.max(), 4)
    assert np.abs(np.abs(got)[..., None] - grid).min(-1).max() < 1e-12
    assert got.mean(0) == approx(DRAWN, abs=4 * np.diff(grid)[0] / 2 / math.sqrt(len(got)))


def test_lfl_clients_hold_one_estimate_and_the_model_is_that_plus_the_mean_update():
    # Two magnitudes are sent exactly, so only the way down loses anything.
    updates = np.where(np.random.default_rng(1).random((3, 64)) < 0.5, 1.0, 5.0) * np.sign(DRAWN)
    cohorts = scheduled([0, 1, 2], [0, 1], [0, 1], [0, 1, 2])
    began, run = starts(lfl(levels=1) + cohorts, updates, rounds=4)
    assert all(np.array_equal(w, began[round, 0]) for (round, _), w in began.items())
    assert set(np.abs(began[2, 0]).round(9)) == {1, 5}
    assert weights(run) == approx(began[4, 0] + updates.mean(0))


def test_lfl_adds_what_an_upload_lost_to_the_next():
    total = weights(with_updates(lfl(direction="up"), [DRAWN], rounds=30))
    assert total == approx(30 * DRAWN, abs=np.abs(DRAWN).max() / 6)


def test_lfl_with_many_levels_is_fedavg():
    runs = [train(blobs(), m, model=MLP, rounds=3) for m in ("lfl:levels=1000000", "fedavg")]
    assert same(runs[0].model, runs[1].model)


def test_each_weight_moves_by_the_rate_with_the_majority_or_not_at_all():
    updates = [[9, 1, 1, 0], [-1, 1, 2, 0], [-1, 1, -3, 0], [-1, -9, -4, 0]]
    began, run = starts(signsgd(lr=0.1), updates, sizes=[50, 1, 1, 1], rounds=4, epochs=3)
    vote = np.array([-0.1, 0.1, 0, -0.1])
    assert weights(run) == approx(4 * vote)
    assert all(w == approx((round - 1) * vote) for (round, _), w in began.items())


@pytest.mark.parametrize("a", [[1, 1, 1], [1, 1, 8]])
def test_signsgd_ends_at_the_median_whatever_the_scale_of_a_loss(a):
    run = on_quadratics("signsgd:lr=0.125", a, [-1, 1.3, 9], rounds=14)
    assert weight(run) == approx(1.25)  # eleven steps up, and then back and forth


def test_signum_follows_the_running_mean_and_the_schedule_scales_the_step():
    w, mean = 0.0, 0.0
    for done in range(8):
        mean = 0.9 * mean + 0.1 * (w - 2.2)
        w -= 0.9**done * np.sign(mean)
    method, schedule = "signsgd:lr=1,momentum=0.9", "exponential:factor=0.9"
    assert weight(on_quadratics(method, [1], [2.2], rounds=8, schedule=schedule)) == approx(w)


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        ("uniform", lambda u: np.clip(u, -2, 2)),
        ("gaussian", lambda u: 2 * math.sqrt(math.pi / 2) * (2 * norm.cdf(u / 2) - 1)),
    ],
)
def test_the_mean_of_noisy_signs_follows_the_update(distribution, expected):
    u, method = np.array([-1.5, 0, 0.2, 2, 5]), z_signfedavg(noise=2, distribution=distribution)
    got = np.array(weights(with_updates(method, [np.tile(u, 10_000)], lr=0.1))).reshape(-1, 5) / 0.1
    assert len(set(np.abs(got).flatten())) == 1
    assert got.mean(0) == approx(expected(u), abs=0.1)


def test_noisy_signs_find_the_mean_where_plain_ones_find_the_median():
    def time_average(method, rounds):
        seen = []
        watched = starting(method, lambda client: seen.append(client.received.flatten().item()))
        on_quadratics(watched, [1] * 3, [0, 0, 9], rounds=rounds, lr=0.3, sizes=[1, 1, 4])
        return np.mean(seen[15:])

    # The time average has a deviation of about 12 / √(3 · 150).
    assert time_average(z_signfedavg(noise=12, distribution="uniform"), 150) == approx(3, abs=1.2)
    assert time_average(signsgd(lr=0.3), 15) == approx(0, abs=0.3)


def sparse_ternary(vector, count):
    kept = np.argsort(-np.abs(vector), kind="stable")[:count]
    sent = np.zeros_like(vector)
    sent[kept] = np.sign(vector[kept]) * np.abs(vector[kept]).mean()
    return sent


def test_stc_follows_the_papers_algorithm_with_a_residual_on_each_side():
    updates = np.random.default_rng(2).normal(size=(3, 20))
    began, run = starts(stc(ratio=0.2), updates, rounds=5)
    w, own, servers = np.zeros(20), np.zeros((3, 20)), np.zeros(20)
    for round in range(1, 6):
        assert all(began[round, client] == approx(w) for client in range(3))
        sent = np.array([sparse_ternary(u, 4) for u in own + updates])
        own += updates - sent
        broadcast = sparse_ternary(servers + sent.mean(0), 4)
        w, servers = w + broadcast, servers + sent.mean(0) - broadcast
    assert weights(run) == approx(w + servers)


def test_stc_gives_each_tensor_its_own_entries_and_magnitude():
    model, updates = network(4, 10, 3).double(), {}
    method = watching(stc(ratio=0.1), lambda client: updates.update(client.outbox["model"]))
    trained = train(blobs([12]), method, model=model).model
    for name, before in model.state_dict().items():
        expected = sparse_ternary(updates[name].flatten().numpy(), math.ceil(before.numel() / 10))
        assert (trained.state_dict()[name] - before).flatten().numpy() == approx(expected)


@functools.cache
def traffic(method):
    """The bytes that cross each way in a second round, with 11,000 weights."""
    data = blobs((12, 9, 15))
    last = train(data, method, model=network(4, 100, 100, 3), rounds=2).history[-1]
    return np.array([last["bytes_up"], last["bytes_down"]])


@pytest.mark.parametrize(
    ("method", "up", "down"),
    [
        ("topk-ef:ratio=0.01", (0.02, 0.025), (1, 1)),
        ("signsgd", (1 / 32, 1 / 31), (1 / 32, 1 / 30)),
        ("z-signfedavg", (1 / 32, 1 / 31), (1, 1)),
        ("qsgd", (1 / 32, 5 / 32), (1, 1)),
        ("lfl", (1 / 32, 4 / 32), (1 / 32, 4 / 32)),
        ("stc", (1 / 400, 1 / 200), (1 / 400, 1 / 200)),
        ("sparse-recon", (0.1, 0.14), (0.1, 0.14)),
        ("qsgd+topk-ef:ratio=0.01", (0.01, 0.013), (1, 1)),
    ],
)
def test_traffic_as_a_share_of_fedavgs(method, up, down):
    shares = traffic(method) / traffic("fedavg")
    assert up[0] <= shares[0] <= up[1] and down[0] <= shares[1] <= down[1]


@pytest.mark.parametrize("codec", [qsgd, lfl, stc, z_signfedavg], ids=lambda f: f.__name__)
@pytest.mark.parametrize(
    ("base", "channel", "direction"),
    [
        (methods.fedper, "model", "down"),
        (methods.scaffold, "variate", "up"),
        (methods.split_learning, "gradient", "down"),
    ],
)
def test_other_channels_and_directions_shrink(codec, base, channel, direction):
    def sent(method):
        with wire() as seen:
            run = train(blobs((12, 12)), method, model=network(4, 40, 3), rounds=2)
        assert flat(run.client_model(0)).isfinite().all()
        messages = [getattr(crossing, direction) for crossing in seen]
        return size([message[channel] for message in messages if channel in message][-1])

    assert sent(base() + codec(channel=channel, direction=direction)) < sent(base()) / 3


@pytest.mark.parametrize("method", ["qsgd", "lfl", "stc", "z-signfedavg"])
def test_running_statistics_are_never_rounded(method):
    with pytest.raises(ua.InputError, match="variance"):
        train(blobs(), f"{method}:channel=buffers", model=NORMALISED)


@pytest.mark.parametrize("method", [qsgd(), lfl(), stc()], ids=str)
def test_an_update_of_zeros_moves_nothing(method):
    assert weights(with_updates(method, [[0, 0, 0]], rounds=2)) == [0, 0, 0]
