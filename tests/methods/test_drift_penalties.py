"""Corrections for drift that act on the gradient."""

import numpy as np
import pytest
from fixtures import (
    MLP,
    blobs,
    federation,
    on_quadratics,
    same,
    scheduled,
    starting,
    train,
    vector,
    weight,
    weights,
    wire,
    with_updates,
)
from pytest import approx

import unalike as ua
from unalike.methods import fedcl, fedcurv, fednar

A, B = np.array([1, 4, 2, 3, 0.5]), np.array([-1, 2, 0, 5, 3])
PARTIAL = {"sizes": [1, 2, 3, 4, 5], "cohort": 3, "rounds": 6, "fleet": "ideal:dropout=0.3"}


def cohorts(seen):
    """Those who answered in each round."""
    rounds = sorted({c.round for c in seen})
    return [[c.client for c in seen if c.round == r and c.trains] for r in rounds]


# FedDyn


def test_feddyn_reaches_the_optimum_that_fedavg_misses():
    a, b, settings = A[:2], B[:2], {"epochs": 8, "lr": 0.25, "rounds": 20}
    best = a @ b / a.sum()
    assert weight(on_quadratics("feddyn:alpha=1", a, b, **settings)) == approx(best, abs=1e-3)
    assert abs(weight(on_quadratics("fedavg", a, b, **settings)) - best) > 0.5


def test_feddyn_server_term_is_the_mean_over_all_clients_whoever_answers():
    with wire() as seen:
        run = on_quadratics("feddyn:alpha=0.7", A, B, epochs=3, **PARTIAL)
    w, g = 0.0, np.zeros(5)
    for ids in cohorts(seen):
        v = np.full(len(ids), w)
        for _ in range(3):
            v -= 0.1 * (A[ids] * (v - B[ids]) - g[ids] + 0.7 * (v - w))
        g[ids] -= 0.7 * (v - w)
        w = v.mean() - g.mean() / 0.7
    assert weight(run) == approx(w)
    assert len(seen) < 3 * 6


@pytest.mark.parametrize("method", ["feddyn:alpha=0.5", "fedcurv:lam=0.01"])
def test_sums_are_all_that_the_server_needs(method):
    plain, hidden = (
        on_quadratics(m, A, B, epochs=2, rounds=3) for m in (method, f"{method}+secagg")
    )
    assert weight(hidden) == approx(weight(plain), abs=1e-3)


# FedNAR


def test_fednar_without_a_clip_is_weight_decay():
    settings = {"model": MLP, "rounds": 2, "batch_size": 4}
    decayed = train(blobs(), optimizer="sgd:weight_decay=0.3", **settings)
    assert same(train(blobs(), "fednar:decay=0.3,clip=none", **settings).model, decayed.model)


def test_fednar_clips_gradient_and_decay_as_one_vector():
    # From w = (0.6, 0.8), the second step is along (3, 4) − 20w = (−9, −12).
    run = with_updates(fednar(decay=20, clip=10), [[3, 4]], epochs=2, lr=0.2)
    assert weights(run) == approx([0.6 - 0.2 * 6, 0.8 - 0.2 * 8])


def test_fednar_bounds_an_update_where_clipping_the_gradient_alone_does_not():
    settings = {"start": 1.0, "epochs": 3, "lr": 0.1}
    together = on_quadratics("fednar:decay=100,clip=1", [1], [0], **settings)
    apart = on_quadratics("fedavg", [1], [0], optimizer="sgd:clip=1,weight_decay=100", **settings)
    assert weight(together) == approx(1 - 3 * 0.1)
    assert abs(weight(apart) - 1) > 100


def test_fednar_refuses_a_second_weight_decay():
    with pytest.raises(ua.InputError, match="weight_decay=0"):
        train(blobs(), "fednar", optimizer="adamw")


# FedCurv


def test_fedcurv_begins_as_fedavg_and_sends_three_models_for_any_number_of_clients():
    for sizes in ([6] * 2, [6] * 5):
        plain, run = (train(blobs(sizes), m, model=MLP, epochs=2) for m in ("fedavg", "fedcurv"))
        assert same(run.model, plain.model)
        assert run.summary["bytes_down"] == 3 * plain.summary["bytes_down"]


def test_fedcurv_follows_the_explicit_penalty_over_the_others_latest_uploads():
    with wire() as seen:
        run = on_quadratics(fedcurv(lam=0.002), A, B, epochs=2, **PARTIAL)
    w, last, fishers = 0.0, np.zeros(5), np.zeros(5)
    for ids in cohorts(seen):
        v = np.full(len(ids), w)
        for _ in range(2):
            pulls = (1 - np.eye(5))[ids] * fishers * (v[:, None] - last)
            v -= 0.1 * (A[ids] * (v - B[ids]) + 2 * 0.002 * pulls.sum(1))
        last[ids], fishers[ids] = v, (A[ids] * (v - B[ids])) ** 2
        w = np.average(v, weights=np.add(ids, 1))
    assert weight(run) == approx(w)


def test_fedcurv_never_pulls_a_client_toward_itself():
    runs = [m + scheduled([0], [0], [0]) for m in (fedcurv(lam=5), ua.methods.fedavg())]
    pulled, plain = (weight(on_quadratics(m, A, B, rounds=3)) for m in runs)
    assert pulled == approx(plain)


# FedCL


def with_public(method, x, y, **settings):
    """From zero, on one client whose loss is ½‖w − (1, 1)‖², with these public rows."""
    data = federation([(np.eye(2), np.ones(2))])
    public = ua.Dataset(np.array(x, float), np.array(y, float))
    return train(data, method, model=vector([0.0, 0.0]), public=public, epochs=4, **settings)


def test_fedcl_with_an_importance_of_one_is_fedprox():
    rows = [[1, 1], [1, -1]], [0.5, -0.5]  # each row's gradient at zero is ±1 in both weights
    pulled, proximal = (with_public(m, *rows) for m in ("fedcl:lam=0.8", "fedprox:mu=1.6"))
    assert weights(pulled) == approx(weights(proximal))
    assert weights(pulled)[0] < weights(with_public("fedavg", *rows))[0] - 0.05


def test_fedcl_holds_back_the_weight_that_matters_more():
    stiffness = 1 + 2 * 0.5 * np.array([4.0, 1.0])
    run = with_public("fedcl", [[2, 1]] * 2, [0.5, -0.5])
    assert weights(run) == approx((1 - (1 - 0.1 * stiffness) ** 4) / stiffness)


def test_a_pull_too_stiff_for_the_rate_goes_to_its_anchor_and_no_further():
    # Each step returns to zero, and adds the gradient at the place that it left.
    assert weights(with_public("fedcl:lam=1e6", [[1, 1]] * 2, [0.5, -0.5])) == approx([0.0909] * 2)
    a, b = A[:2], B[:2]
    first = 0.1 * a * b
    second = first[::-1] - 0.1 * a * (first.mean() - b)
    assert weight(on_quadratics("fedcurv:lam=1e6", a, b, rounds=2)) == approx(second.mean())


def test_fedcl_measures_anew_only_as_often_as_asked():
    seen = []
    method = starting(fedcl(every=2), lambda client: seen.append(client.inbox))
    with_public(method, [[1, 0]] * 2, [0.5, 0.5], rounds=4)
    w, sent = ([m[name]["weight"][0, 0].item() for m in seen] for name in ("model", "importance"))
    assert sent == approx([4 * (w[k] - 0.5) ** 2 for k in (0, 0, 2, 2)])


@pytest.mark.parametrize("method", ["fedcl", "furl"])
def test_public_rows_without_the_clients_labels_are_refused(method):
    clients, public = (ua.Dataset(np.ones((8, 2)), list(names) * 4) for names in ("ab", "cd"))
    with pytest.raises(ua.InputError, match="public data with labels"):
        train(clients, method, public=public, clients=2, model=MLP)
