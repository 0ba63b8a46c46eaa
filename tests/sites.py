"""Real sites for tests: in this process with no network, or in threads on loopback."""

import contextlib
import itertools
import logging
import re
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

from unalike.backends.flower import keys, link
from unalike.backends.flower.node import SuperNode
from unalike.core.message import pack, unpack
from unalike.study.deployed.site import Site

NAMES = ("north", "south", "east", "west")
SETTINGS = {"target": "ill", "model": "linear", "rounds": 3, "batch_size": 16, "device": "cpu"}


def hospitals(sizes=(120, 90, 60, 75), change=lambda frame, site: frame):
    """Writes a file for each of some sites, whose patients differ."""
    draw, paths = np.random.default_rng(0), []
    for site, rows in enumerate(sizes):
        age, ward = draw.normal(50 + 5 * site, 10, rows).round(1), draw.choice(list("abc"), rows)
        risk = (age - 55) / 8 + (ward == "a") + draw.normal(size=rows)
        frame = pd.DataFrame({"age": age, "ward": ward, "dose": draw.random(rows).round(3)})
        paths.append(f"{NAMES[site]}.csv")
        change(frame.assign(ill=np.where(risk > 0, "yes", "no")), site).to_csv(
            paths[-1], index=False
        )
    return paths


def site(path, allow=(), **own):
    return Site({"data": [str(path)], "device": "cpu", **own}, allow, Path(f"at-{Path(path).stem}"))


def tampered(answer, change):
    """A site whose answers to training go through `change`, which may also return bytes."""

    def answering(data):
        letter, reply = unpack(data), answer(data)
        if letter["ask"] != "task" or letter["request"]["task"] != "train":
            return reply
        changed = change(tree := unpack(reply), letter["request"]["round"])
        return changed if isinstance(changed, bytes) else pack(tree)

    return answering


class Direct:
    """A post that hands each letter to its site at once.

    Attributes:
        sent: Every answer, as bytes.
    """

    def __init__(self, answers):
        self.names, self.limit, self.sent = NAMES[: len(answers)], 0, []
        self._answers, self._waiting, self._tickets = answers, {}, map(str, itertools.count())

    def send(self, site, data):
        self.sent.append(self._answers[site](data))
        self._waiting[ticket := next(self._tickets)] = self.sent[-1]
        return ticket

    def take(self, tickets, until):
        return next((t, self._waiting.pop(t)) for t in self._waiting if t in tickets)

    def withdraw(self, ticket):
        self._waiting.pop(ticket, None)

    def heard(self, site):
        return 0.0

    joined = heard


@contextlib.contextmanager
def directly(*sites):
    """While this lasts, the flower backend reaches these sites, or functions that answer."""
    post = Direct([getattr(each, "answer", each) for each in sites])
    with mock.patch.object(link, "serving", lambda *_: contextlib.nullcontext(post)):
        yield post


@contextlib.contextmanager
def in_threads(*sites):
    """Invites the sites, each of which connects once a coordinator says where it listens.

    Each is a `Site`, or one with the function that answers for it.
    """
    paths, threads, over = keys.invite(Path("keys"), NAMES[: len(sites)]), [], threading.Event()

    def serve(address, path, own):
        own, answer = own if isinstance(own, tuple) else (own, own.answer)
        with contextlib.suppress(OSError):
            node = SuperNode(address, keys.Invitation.read(path), wait=1)
            node.serve(answer, lambda: own.ended or over.is_set())

    class Listener(logging.Handler):
        def emit(self, record):
            if found := re.match(r"Listening at (\S+)", record.getMessage()):
                for pair in zip(paths, sites, strict=True):
                    threads.append(threading.Thread(target=serve, args=(found[1], *pair)))
                    threads[-1].start()

    log = logging.getLogger("unalike")
    with mock.patch.object(log, "handlers", [Listener()]):
        log.setLevel(logging.INFO)
        try:
            yield {"backend": "flower", "address": "127.0.0.1:0", "wait": 60}
        finally:
            over.set()
            for thread in threads:
                thread.join()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
