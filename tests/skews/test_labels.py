import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import unalike as ua

SPECS = ["iid", "dirichlet:alpha=0.01", "dirichlet:by=client", "dirichlet:balance=true", "shards"]


def labelled(y):
    return ua.Dataset(np.zeros((len(y), 1)), y)


def members(fed):
    return [fed.members[client].tolist() for client in range(len(fed))]


BALANCED = labelled(np.arange(10_000) % 10)


@given(
    st.sampled_from(SPECS),
    st.lists(st.integers(1, 60), min_size=2, max_size=6),
    st.integers(1, 10),
    st.integers(0, 9),
)
def test_every_row_goes_to_exactly_one_client(skew, totals, clients, seed):
    y = np.repeat(np.arange(len(totals)), totals)
    clients = min(clients, len(y) // 2)
    fed = ua.split(labelled(y), skew, clients=clients, seed=seed)
    assert sorted(fed.members.rows) == list(range(len(y)))
    assert fed.members.sizes.min() >= 2
    assert sorted([*fed.train.rows, *fed.test.rows]) == list(range(len(y)))


def test_a_minimum_size_is_repaired_and_disclosed_or_refused():
    data = labelled(np.arange(1000) % 10)
    fed = ua.split(data, "dirichlet:alpha=0.01,min_size=5", clients=100)
    assert fed.members.sizes.min() == 5
    assert "rows were moved" in fed.notes[0]
    with pytest.raises(ua.InputError, match="1,100 rows"):
        ua.split(data, "dirichlet:alpha=0.01,min_size=11", clients=100)


def test_a_class_that_runs_out():
    fed = ua.split(labelled(np.repeat([0, 1], [98, 2])), "dirichlet:by=client", clients=2)
    assert fed.members.sizes.tolist() == [50, 50]


def test_more_clients_than_rows_is_refused():
    with pytest.raises(ua.InputError, match="the data has 3"):
        ua.split(labelled([0, 1, 0]), clients=5)


def test_skew_falls_as_alpha_rises():
    levels = [
        ua.measure(ua.split(BALANCED, ua.skews.dirichlet(alpha))).label["level"]
        for alpha in (0.1, 1, 100)
    ]
    assert levels[0] > 2 * levels[1] > 20 * levels[2]


def test_dirichlet_shares_have_the_variance_of_their_distribution():
    data = labelled(np.arange(100_000) % 200)
    table = ua.measure(ua.split(data, "dirichlet:alpha=0.5", clients=10)).table
    assert (table / 500).var() == pytest.approx(0.1 * 0.9 / (10 * 0.5 + 1), rel=0.1)


@pytest.mark.parametrize("names", [["cat", "dog"], [3, 70], [9, -1], [True, False]])
def test_what_labels_are_called_changes_nothing(names):
    y = np.random.default_rng(0).integers(2, size=200)
    plain, named = (ua.split(labelled(v), "dirichlet") for v in (y, np.array(names)[y]))
    assert members(named) == members(plain)


def test_continuous_targets_are_binned():
    y = np.linspace(0, 1, 1000)
    fed = ua.split(labelled(y), "pathological:classes=1")
    assert max(np.ptp(y[rows]) for rows in members(fed)) < 0.1


def test_shards_are_equal_and_hold_one_class_each():
    table = ua.measure(ua.split(BALANCED, "shards:per_client=2", clients=100)).table
    assert set(table.sum(1)) == {100}
    assert set(table.flat) <= {0, 50, 100}


@pytest.mark.parametrize("classes", [1, 2, 3, 10])
def test_pathological_clients_hold_exactly_so_many_classes(classes):
    table = ua.measure(ua.split(BALANCED, f"pathological:classes={classes}", clients=25)).table
    assert set((table > 0).sum(1)) == {classes}
    assert table.sum() == 10_000


def test_the_seed_decides():
    first, again, other = (members(ua.split(BALANCED, "dirichlet", seed=s)) for s in (1, 1, 2))
    assert first == again != other
