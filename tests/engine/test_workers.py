"""Threads and processes change how long a run takes, and nothing else."""

import os
import signal
import sys

import pytest
import torch
from plain_loop import assert_same

import unalike as ua
from unalike.backends import local
from unalike.study import simulation

SETTINGS = {"model": "lenet", "rounds": 4, "width": 3, "device": "cpu"}
linux = pytest.mark.skipif(sys.platform != "linux", reason="processes are forked on Linux only")


@pytest.fixture
def forks(monkeypatch):
    """The processes that runs start, which they now do however short they are."""
    made = []

    class Noted(local.Fork):
        def __init__(self, worker):
            super().__init__(worker)
            made.append(self)

    monkeypatch.setattr(local, "_WORTH_FORKING", 0)
    monkeypatch.setattr(local, "Fork", Noted)
    monkeypatch.setattr(simulation, "cores", lambda: 4)
    return made


@pytest.mark.parametrize("method", ["fedavg", "fedprox", "scaffold"])
def test_the_number_of_workers_changes_no_bit(digits, forks, method):
    one, four = (ua.run(digits, method=method, workers=n, **SETTINGS) for n in (1, 4))
    assert_same(four.model, one.model, 0)
    assert [r | {"seconds": 0} for r in four.history] == [r | {"seconds": 0} for r in one.history]


@linux
@pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has used a GPU cannot fork")
def test_a_process_that_dies_loses_nothing_and_none_outlives_the_run(digits, forks):
    def kill(record, rounds):
        if record["round"] == 2:
            os.kill(forks[0]._id, signal.SIGKILL)

    run = ua.run(digits, workers=2, progress=kill, **SETTINGS)
    assert_same(run.model, ua.run(digits, workers=1, **SETTINGS).model, 0)
    assert len(forks) == 2
    for fork in forks:
        with pytest.raises(ProcessLookupError):
            os.kill(fork._id, 0)


def test_no_more_workers_than_allotted_cores(digits, forks):
    assert ua.run(digits, workers=128, **SETTINGS)._built.backend._workers == 4
