"""A method that sends rows, or statistics of them, says so."""

import html
import json
from pathlib import Path

import pytest
from commands import unalike

pytestmark = pytest.mark.usefixtures("here")
QUICK = "digits --clients 2 --model mlp:hidden=8x6 --rounds 1 --batch-size 500 --workers 1"
STATISTICS = "statistics of a client's data (each class's mean feature and count)"
ROWS = "data from single rows (each row's values at a cut; each row's gradient at a cut"
STAY = "Rows stay with their clients"


def page(folder):
    return html.unescape(Path(folder, "report.html").read_text(encoding="utf-8"))


def test_explain_says_what_is_revealed():
    assert f"Reveals: {STATISTICS}" in unalike("explain fedproto").out
    assert f"Reveals: {ROWS}" in unalike("explain split-learning").out
    assert "Reveals" not in unalike("explain fedavg").out


def test_explain_says_it_in_json():
    plain, telling = (
        unalike(f"explain {name} --json").json["items"][0] for name in ("fedavg", "fedproto")
    )
    about = "each class's mean feature and count"
    assert plain["reveals"] == []
    assert telling["reveals"] == [{"channel": "prototypes", "about": about, "kind": "statistics"}]


def test_a_run_that_sends_rows_does_not_claim_that_they_stay():
    assert ROWS in unalike(f"run {QUICK} --method split-learning --out run").out
    assert f"has clients send {ROWS}" in page("run") and STAY not in page("run")


def test_a_comparison_names_the_methods_that_reveal():
    unalike(f"compare {QUICK} --method fedavg --method fedproto --seeds 1 --out both")
    assert f"<b>fedproto</b> has clients send {STATISTICS}" in page("both")
    assert page("both").count("has clients send") == 1 and STAY in page("both")


def test_an_advice_says_what_the_recommended_method_reveals():
    assert unalike(f"advise {QUICK} --splits 2 --out advice").status == 0
    stored = Path("advice/advice.json")
    advice = json.loads(stored.read_bytes())
    reveals = [{"channel": "shared", "about": "a few rows", "kind": "rows"}]
    stored.write_text(json.dumps(advice | {"recommended": "sharer", "reveals": reveals}))
    unalike("report advice")
    assert "<b>sharer</b> has clients send data from single rows (a few rows)" in page("advice")
    assert STAY not in page("advice")
