"""Every registered method enters these by itself."""

import math

import pytest

import unalike as ua
from unalike.study.catalogue import listing

NAMES = [item["name"] for item in listing("methods")]
MODELS = dict.fromkeys(["fed-zdac", "fed-zdas"], "cnn:norm=batch")


@pytest.mark.parametrize("name", NAMES)
def test_conforms(name):
    assert "passed" in ua.check_method(name).values()


@pytest.mark.parametrize("name", NAMES)
def test_runs_with_its_defaults_on_digits(name, digits):
    run = ua.run(digits, model=MODELS.get(name, "cnn"), public=0.1, method=name, rounds=1)
    assert run.summary["status"] == "finished"
    assert math.isfinite(run.summary["personal"]["loss"])
