import numpy as np
import pytest
import torch

import unalike as ua


def test_a_share_of_each_client_and_class_is_held_out(digits):
    fed = ua.split(digits, "dirichlet", test_fraction=0.25)
    for client in range(len(fed)):
        held, every = (
            np.bincount(digits.train.y[g[client]], minlength=10) for g in (fed.test, fed.members)
        )
        assert abs(held - 0.25 * every).max() <= 1.5
        assert not set(fed.indices(client)) & set(fed.test[client])


def test_official_test_rows_never_train_and_follow_each_clients_classes():
    y = np.arange(1000) % 10
    data = ua.Dataset(np.zeros(1000), y, test=(np.ones(200), y[:200]))
    fed = ua.split(data, "pathological:classes=2")
    assert sorted(fed.train.rows) == list(range(1000))
    assert sorted(fed.test.rows) == list(range(200))
    for client in range(10):
        assert set(y[fed.test[client]]) == set(y[fed.indices(client)])


def test_from_indices_trains_on_exactly_those_rows(digits):
    fed = ua.Federation.from_indices(digits, [[5, 3, 3], np.array([7])])
    assert [fed.indices(k).tolist() for k in (0, 1)] == [[5, 3, 3], [7]]


@pytest.mark.parametrize("indices", [[], [[]], [[0.5]], [[-1]], [[1797]]])
def test_bad_indices_are_refused(digits, indices):
    with pytest.raises(ua.InputError):
        ua.Federation.from_indices(digits, indices)


def test_public_and_validation_rows_leave_the_training_rows(digits):
    fed = ua.split(digits)
    made = fed.reserving(validation=0.2, public=0.1, seed=0, device=torch.device("cpu"))
    pieces = [made.train.rows, made.validation.rows, made.public.index]
    assert sorted(np.concatenate(pieces)) == sorted(fed.train.rows)
    assert len(made.public) == pytest.approx(0.1 * len(fed.train.rows), abs=10)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.zeros((3, 2)), [0, 1], "3 rows, but its y has 2"),
        (np.zeros((0, 2)), [], "no rows"),
        ([["a"]], [0], "numbers"),
        ([[1, 2], [1]], [0, 1], "one shape"),
        (np.zeros((2, 2)), ["a", None], "Row 1 has no label"),
    ],
)
def test_bad_arrays_are_refused(x, y, message):
    with pytest.raises(ua.InputError, match=message):
        ua.Dataset(x, y)
