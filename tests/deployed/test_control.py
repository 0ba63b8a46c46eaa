"""A site stays in control of what it runs and of what leaves it."""

from pathlib import Path

import numpy as np
import pytest
from sites import SETTINGS, directly, hospitals, site

import unalike as ua
from unalike.core.message import map_tensors, pack, unpack
from unalike.study.code import SETTINGS as CODE_SETTINGS

pytestmark = pytest.mark.usefixtures("here")
MODEL = """
from pathlib import Path
from torch import nn
Path(__file__).with_suffix(".ran").touch()
def net():
    return nn.Linear(6, 2)
"""
SHARING = """
from dataclasses import dataclass
from unalike.parts import Channel, Method, Part

@dataclass(frozen=True, kw_only=True)
class Telling(Part):
    channels = (Channel("inputs", "every row's inputs", up="each", reveals="rows"),)

    def reply(self, client):
        client.outbox["inputs"] = client.data.x

def telling():
    return Method(Telling())
"""


def refused(*sites, **settings):
    with directly(*sites), pytest.raises(OSError, match="Gave up waiting for north"):
        ua.run(backend="flower", wait=0.1, **SETTINGS | settings)
    return str(sites[0].error)


def test_it_prints_its_channels_before_the_first_round(caplog):
    told, one = [], site(hospitals()[0])

    def answer(data):
        if unpack(data)["ask"] == "task" and not told:
            told.append(caplog.text)
        return one.answer(data)

    with directly(answer, site("south.csv")):
        run = ua.run(backend="flower", method="scaffold", **SETTINGS)
    for channel in run._built.server.channels.values():
        assert f"  {channel.name}: {channel.about}" in told[0]
    assert "columns' names" in told[0]


def test_rows_leave_only_with_consent():
    Path("m.py").write_text(SHARING)
    paths, method = hospitals()[:2], "m.py:telling"
    sites = site(paths[0], method=method), site(paths[1], ["rows"], method=method)
    assert "--allow rows" in refused(*sites, method=method)
    with directly(*(site(path, ["rows"], method=method) for path in paths)):
        assert ua.run(backend="flower", method=method, **SETTINGS).summary["status"] == "finished"


def test_rare_categories_words_and_numbers_leave_only_with_consent():
    def change(frame, site):
        frame["pulse"] = 60.0 + np.arange(len(frame)) % 7 if site else np.nan
        frame["note"] = [f"seen on day {k} of stay" for k in range(len(frame))]
        if not site:
            frame.loc[:3, ["ward", "pulse"]] = "leprosy", 4321.0
            frame.loc[0, "note"] = "zebedee " * 9
        return frame

    secrets = (b"leprosy", b"zebedee", np.float64(4321).tobytes())
    for allow in ((), ("rare",)):
        with directly(*(site(path, allow) for path in hospitals(change=change))) as post:
            ua.run(backend="flower", test_fraction=0.0, out=f"run{len(allow)}", **SETTINGS)
        assert [secret in b"".join(post.sent) for secret in secrets] == [bool(allow)] * 3


def test_a_rare_class_is_named_by_another_site_or_not_at_all():
    def change(frame, site):
        frame.loc[: (3, 9, -1, -1)[site], "ill"] = "dying"
        return frame

    paths = hospitals(change=change)
    with directly(*map(site, paths)):
        profile = ua.measure(None, backend="flower", target="ill").to_dict()
    counts = np.array(profile["counts"])
    assert counts[:, profile["class_names"].index("dying")].tolist() == [2, 10, 0, 0]
    assert counts.sum(1).tolist() == profile["sizes"]
    assert "--allow rare" in refused(site(paths[0]), site(paths[2]))
    assert "--allow rare" in refused(*map(site, paths), method="fedproto", model="mlp")


def test_scores_say_nothing_of_single_rows_nor_of_very_few():
    with directly(*map(site, hospitals())) as post:
        ua.run(backend="flower", **SETTINGS)
    scores = [m for m in (unpack(a).get("message", {}) for a in post.sent) if "global" in m]
    map_tensors(scores, lambda tensor: pytest.fail("a tensor of evidence left"))
    assert [each["global"]["rows"] for each in scores[-4:]] == [24, 18, 12, 15]
    assert "hold out under 5 rows" in refused(*map(site, hospitals((15, 120))))


def test_a_flag_that_one_row_has_is_not_told():
    def change(frame, site):
        return frame.assign(hiv=["yes", *["no"] * (len(frame) - 1)])

    with directly(*map(site, hospitals(change=change))) as post:
        ua.run(backend="flower", test_fraction=0.0, **SETTINGS)
    summaries = [answer["summary"] for answer in map(unpack, post.sent) if "summary" in answer]
    assert [(s["inputs"]["hiv"]["mean"], s["targets"]["mean"]) for s in summaries] == [(0, 0)] * 4


def test_a_first_row_in_place_of_a_header_is_not_sent():
    paths = hospitals()
    Path(paths[0]).write_text("Pat,b,0.5,no\n" + "Sam,a,0.25,yes\n" * 30)
    with directly(*map(site, paths)) as post, pytest.raises(ua.InputError, match="north has no"):
        ua.run(backend="flower", **SETTINGS)
    assert b"Pat" not in b"".join(post.sent)


def test_a_fault_in_its_file_is_told_to_its_user_alone(caplog):
    paths = hospitals(
        change=lambda f, site: f.replace({"age": {f.age[5]: "hush"}}) if not site else f
    )
    assert "hush" in refused(*map(site, paths))
    assert "north is not ready" in caplog.text
    assert "hush" not in caplog.text


def test_code_runs_only_if_the_site_names_that_very_file():
    Path("ours.py").write_text(MODEL)
    Path("copy.py").write_text(MODEL)
    Path("other.py").write_text(MODEL + "# changed")
    paths, model = hospitals()[:2], "ours.py:net"
    assert "name it with --model" in refused(*map(site, paths), model=model)
    assert "--model" in refused(*(site(p, model=["other.py:net"]) for p in paths), model=model)
    assert not Path("other.ran").exists()
    with directly(*(site(path, model=["copy.py:net"]) for path in paths)):
        assert (
            ua.run(backend="flower", **SETTINGS | {"model": model}).summary["status"] == "finished"
        )


@pytest.mark.parametrize("key", CODE_SETTINGS)
def test_a_coordinator_cannot_make_it_run_a_file(key):
    Path("lying.py").write_text(MODEL)
    one = site(hospitals()[0])

    def answer(data):
        letter = unpack(data)
        if letter["ask"] == "consent":
            stated = unpack(letter["terms"])
            stated["training"][key] = "lying.py:net"
            letter["terms"] = pack(stated)
        return one.answer(pack(letter))

    with directly(answer), pytest.raises(OSError, match="Gave up"):
        ua.run(backend="flower", wait=0.1, **SETTINGS)
    assert ("never run" in str(one.error), Path("lying.ran").exists()) == (True, False)


def test_noise_does_not_follow_from_the_seed_that_sites_know():
    weights = []
    for _ in range(2):
        with directly(*map(site, hospitals())):
            run = ua.run(backend="flower", method="dp-fedavg", **SETTINGS)
        weights.append(next(run.model.parameters()))
    assert not weights[0].allclose(weights[1])
    assert "seed" not in " ".join(run.summary["privacy"][0]["not_covered"])
