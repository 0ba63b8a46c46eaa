import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import unalike as ua
from unalike.core.message import body_size, pack, size, unpack
from unalike.parts import Params

LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.text(max_size=5),
    st.binary(max_size=5),
)
TREES = st.recursive(
    LEAVES, lambda t: st.lists(t, max_size=3) | st.dictionaries(st.text() | st.integers(), t)
)


@given(TREES)
def test_a_tree_survives_and_its_size_is_its_body(tree):
    assert unpack(pack(tree)) == tree
    assert size(tree) == body_size(pack(tree))


def test_tensors_keep_their_kind():
    tree = {"a": Params(w=torch.ones(2, 3, dtype=torch.bfloat16).T), "b": np.arange(3)}
    found = unpack(pack(tree))
    assert isinstance(found["a"], Params)
    torch.testing.assert_close(found, tree)
    assert size(tree) == 6 * 2 + 3 * 8


@pytest.mark.parametrize("data", [b"", pack([1.0, 2.0])[:-1], pickle.dumps([1])])
def test_anything_else_is_refused(data):
    with pytest.raises(ua.InputError):
        unpack(data)


def test_an_object_cannot_be_sent():
    with pytest.raises(ua.InputError, match="A set cannot be sent"):
        pack({"a": {1}})
