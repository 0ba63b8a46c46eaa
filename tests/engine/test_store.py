"""Clients' state may be anywhere between memory and disk, and no result shows it."""

import sqlite3
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import unalike
from hypothesis import given
from hypothesis import strategies as st
from plain_loop import assert_same

import unalike as ua
from unalike.core.message import pack, unpack
from unalike.engine import shelf, store
from unalike.study import measuring, run_folder

pytestmark = pytest.mark.usefixtures("here")
SETTINGS = {"method": "scaffold", "model": "linear", "clients": 40, "cohort": 5, "device": "cpu"}


def rows_in(folder):
    with sqlite3.connect(Path(folder, run_folder.STATES)) as database:
        return database.execute("SELECT client, round FROM states").fetchall()


@pytest.mark.parametrize("limit", [("MOST_CLIENTS", 3), ("MOST_BYTES", 6000)])
@pytest.mark.parametrize("out", [None, "run"])
def test_spilling_changes_no_bit_and_bounds_memory(digits, monkeypatch, limit, out):
    whole = ua.run(digits, rounds=20, **SETTINGS)
    monkeypatch.setattr(store, *limit)
    spilled = ua.run(digits, rounds=20, out=out, **SETTINGS)
    assert_same(spilled.model, whole.model, 0)
    assert len(spilled._built.backend.store._kept) <= 3 < len(whole._built.backend.store._kept)


def test_a_checkpoint_writes_only_the_clients_that_trained_since_the_last(digits, monkeypatch):
    monkeypatch.setattr(run_folder, "_PATIENCE", 0)
    monkeypatch.setattr(run_folder, "_FIRST_COST", 0)
    run = ua.run(digits, rounds=30, out="run", **SETTINGS)
    rows, trained = rows_in("run"), np.flatnonzero(run._built.server.kept.attended)
    assert sum(round == 30 for _, round in rows) == 5
    assert {client for client, _ in rows} == set(trained)
    assert len(rows) <= len(trained) + 5


@given(st.lists(st.one_of(st.sets(st.integers(0, 5)), st.sampled_from(["save", "crash"]))))
def test_after_any_crash_it_holds_what_the_last_checkpoint_did(tmp_path_factory, events):
    path = tmp_path_factory.mktemp("store") / "clients.sqlite"

    def opened(snapshot):
        made = store.Store(6, torch.device("cpu"))
        made.keep_in(path)
        made.restore(snapshot and unpack(snapshot))
        return made

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "MOST_CLIENTS", 2)
        patch.setattr(shelf, "_PIECE", 64)
        kept, expected, saved = opened(None), {}, (None, {})
        for step, event in enumerate(events):
            if event == "save":
                saved = pack(kept.snapshot()), dict(expected)
            elif event == "crash":
                kept.release()
                kept, expected = opened(saved[0]), dict(saved[1])
            else:
                for client in event:
                    kept.keep(client, {"part": {"step": step}})
                    expected[client] = {"part": {"step": step}}
                kept.forget_round()
            assert [kept.state(k, observing=True) for k in range(6)] == [
                expected.get(k, {}) for k in range(6)
            ]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"scraps" * 999)])
def test_lost_states_are_named(damage):
    unalike("run digits --method scaffold --model linear --rounds 1 --out a")
    damage(Path("a", run_folder.STATES))
    result = unalike("resume a --rounds 2")
    assert (result.status, "is damaged or gone" in result.err) == (2, True)


def test_a_sample_of_clients_is_scored_but_the_shared_model_on_all_rows(digits, monkeypatch):
    monkeypatch.setattr(measuring, "_FEWEST_PROFILED", 1)
    settings = SETTINGS | {"method": "ditto", "rounds": 2}
    everyone = ua.run(digits, **settings)
    some = ua.run(digits, eval_clients=7, out="run", **settings)
    assert some.summary["global"] == pytest.approx(everyone.summary["global"])
    theirs, ours = (np.array(run._built.rounds.client_scores) for run in (everyone, some))
    assert (some.summary["scored_clients"], np.isfinite(ours).sum()) == (7, 7)
    assert some.summary["personal"]["mean"] == pytest.approx(theirs[np.isfinite(ours)].mean())
    assert "7 of the 40 clients" in Path("run/report.html").read_text()
