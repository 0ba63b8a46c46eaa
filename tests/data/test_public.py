"""Other data as public rows: read as the clients' is, with classes matched by name."""

from pathlib import Path

import numpy as np
import pytest
from commands import unalike

import unalike as ua

pytestmark = pytest.mark.usefixtures("here")


def public_rows(data, public, **settings):
    return ua.run(data, public=public, rounds=1, **settings)._built.server.setup.public


def test_a_public_table_takes_the_clients_encoding_and_needs_no_target():
    Path("a.csv").write_text("v,kind,y\n" + "0.5,1,no\n2.5,x,so\n" * 10)
    unalike("split a.csv --target y --clients 2 --test-fraction 0 --out fed")
    Path("p.csv").write_text("kind,v,y\n1,3.5,SO\n1,1.5,\n")
    x, y = public_rows("fed", "p.csv").take()
    assert (x.tolist(), y.tolist()) == ([[0, 1, 0, 2], [0, 1, 0, 0]], [1, -1])
    Path("p.csv").write_text("kind,v\n1,3.5\n")
    assert unalike("run fed --public p.csv --method feddf --rounds 1").status == 0


def test_public_classes_are_matched_by_name():
    clients, public = (ua.Dataset(np.ones(8), list(names) * 4) for names in ("ab", "bc"))
    assert public_rows(clients, public, clients=2).y.tolist() == [1, -1] * 4


def test_only_public_rows_of_a_known_class_count_as_labelled():
    clients, public = (ua.Dataset(np.ones(8), list(names) * 4) for names in ("ab", "bc"))
    setup = ua.run(clients, public=public, rounds=1, clients=2)._built.server.setup
    assert setup.labelled_public.index.tolist() == [0, 2, 4, 6]
