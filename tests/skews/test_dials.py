"""Levels that are asked for are reached, and the others stay near 0."""

import re

import numpy as np
import pytest
from sklearn.metrics import adjusted_mutual_info_score

import unalike as ua

DRAW = np.random.default_rng(0)
Y = DRAW.choice(10, 20_000, p=np.arange(6, 16) / 105)
DATA = ua.Dataset((DRAW.normal(size=(10, 12))[Y] + DRAW.normal(size=(len(Y), 12))).astype("f"), Y)
TOLERANCES = {"label": 0.02, "quantity": 0.02, "feature": 0.05}


def assert_lands(data, clients, **wanted):
    skew = "+".join(f"{axis}:level={level}" for axis, level in wanted.items())
    found = ua.measure(ua.split(data, skew, clients=clients)).to_dict()
    for axis, tolerance in TOLERANCES.items():
        expected = pytest.approx(wanted.get(axis, 0), abs=tolerance if axis in wanted else 0.02)
        assert found[axis]["level"] == expected, axis


@pytest.mark.parametrize("clients", [10, 100, 1000])
@pytest.mark.parametrize(
    "wanted",
    [
        {"label": 0.5, "quantity": 0.3, "feature": 0.2},
        {"label": 0.8},
        {"quantity": 0.6},
        {"feature": 0.4},
    ],
    ids=str,
)
def test_levels_land(clients, wanted):
    assert_lands(DATA, clients, **wanted)


@pytest.mark.parametrize("clients", [10, 1000])
def test_levels_land_on_pictures(large, clients):
    assert_lands(large("fashion-mnist"), clients, label=0.5, quantity=0.3, feature=0.2)


@pytest.mark.parametrize("name", ["hellinger", "jensen_shannon"])
def test_distances_land(name):
    fed = ua.split(DATA, f"label:{name}=0.5", clients=20)
    assert ua.measure(fed).label[name] == pytest.approx(0.5, abs=0.02)
    assert set(fed.members.sizes) == {1000}


def test_an_unreachable_level_names_the_nearest():
    # Two clients can tell one bit of the three that eight even classes have.
    data = ua.Dataset(np.zeros(8000), np.arange(8000) % 8)
    with pytest.raises(ua.InputError, match=r"The nearest that can is 0\.33"):
        ua.split(data, "label:level=0.9", clients=2)


@pytest.mark.parametrize("axis", ["quantity", "feature"])
def test_the_nearest_level_can_be_reached(axis):
    clients = 5000 if axis == "quantity" else 4
    with pytest.raises(ua.InputError) as refusal:
        ua.split(DATA, f"{axis}:level=0.95", clients=clients)
    nearest = re.search(r"is (0\.\d+)", str(refusal.value))[1]
    assert len(ua.split(DATA, f"{axis}:level={nearest}", clients=clients)) == clients


def test_a_level_lands_where_one_class_is_rare():
    y = (np.arange(10_000) < 100).astype(int)
    assert_lands(ua.Dataset(DATA.train.x[:10_000], y), 1000, label=0.9)


@pytest.mark.parametrize("sizes", ["square", "quantity-dirichlet:alpha=0.05"])
def test_a_level_lands_where_sizes_fall_under_min_size(sizes):
    data = ua.Dataset(DATA.train.x[:2000], Y[:2000])
    fed = ua.split(data, f"label:level=0.3,min_size=10+{sizes}", clients=100)
    assert fed.members.sizes.min() == 10
    assert any("rows were moved" in note for note in fed.notes)
    clients, labels = fed.members.owners, Y[fed.members.rows]
    found = adjusted_mutual_info_score(labels, clients, average_method="min")
    assert found == pytest.approx(0.3, abs=0.02)
