import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_mutual_info_score

import unalike as ua


def profile_of(table):
    table = np.array(table)
    y = np.concatenate([np.repeat(np.arange(table.shape[1]), row) for row in table])
    rows = np.split(np.arange(len(y)), table.sum(1).cumsum()[:-1])
    return ua.measure(ua.Federation.from_indices(ua.Dataset(np.zeros(len(y)), y), rows))


def test_distances_match_fedartml():
    label = profile_of([[7, 2, 1], [1, 6, 3], [2, 2, 6]]).label
    assert label["hellinger"] == pytest.approx(0.401911817527)
    assert label["jensen_shannon"] == pytest.approx(0.442656510165)


@pytest.mark.parametrize(("table", "value"), [([[50, 0], [0, 50]], 1), ([[5, 9], [5, 9]], 0)])
def test_the_ends_of_the_scales(table, value):
    label = profile_of(table).label
    found = [label[key] for key in ("level", "hellinger", "jensen_shannon")]
    assert found == pytest.approx([value] * 3, abs=1e-7)


@given(st.integers(0, 1000))
def test_the_label_level_is_adjusted_mutual_information(seed):
    draw = np.random.default_rng(seed)
    table = np.array([draw.multinomial(30, draw.dirichlet([0.5] * 3)) for _ in range(8)])
    clients, labels = np.divmod(np.repeat(np.arange(table.size), table.flat), 3)
    expected = adjusted_mutual_info_score(labels, clients, average_method="min")
    assert profile_of(table).label["level"] == pytest.approx(max(expected, 0))


def test_the_quantity_level_is_the_scaled_gini_coefficient():
    sizes = np.array([1, 3, 10, 86])
    gini = abs(sizes[:, None] - sizes).mean() / (2 * sizes.mean())
    assert profile_of(sizes[:, None]).quantity["level"] == pytest.approx(gini * 4 / 3)
