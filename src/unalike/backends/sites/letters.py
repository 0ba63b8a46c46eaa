"""Letters to sites and their answers, whatever carries them."""

import hashlib
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from unalike.core.message import Message, pack, unpack
from unalike.core.replies import MALFORMED

LATE = "it missed the deadline"
ABSENT = "it has not been heard from since it missed a deadline"
TOO_LARGE = "its reply was too large"
# What a site answers with, in place of what it was asked.
LACKS_TERMS, DECLINED = "lacks terms", "declined"


class Post(Protocol):
    """Carries bytes to sites and back. A site that connects again gets its open letters again.

    Attributes:
        limit: The most bytes in an answer.
    """

    limit: int

    @property
    def names(self) -> Sequence[str]: ...

    def send(self, site: int, data: bytes) -> str:
        """Returns the letter's ticket."""

    def take(self, tickets: Collection[str], until: float) -> tuple[str, bytes | None] | None:
        """The first of these to be answered, with None for too large an answer."""

    def withdraw(self, ticket: str) -> None: ...

    def heard(self, site: int) -> float:
        """When the site last made contact, by `time.monotonic`."""

    def joined(self, site: int) -> float:
        """When it last connected."""


class Terms:
    """What a site must know to do a task. It is sent only when a site lacks it."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self.data = pack(dict(content))
        self.digest = hashlib.sha256(self.data).hexdigest()


@dataclass
class _Open:
    site: int
    letter: Message
    terms: Terms
    due: float
    ticket: str = ""
    repeated: bool = False


class Letters:
    """The coordinator's open letters. Each is known by a number until it is answered or due."""

    def __init__(self, post: Post) -> None:
        self.post = post
        self._open: dict[int, _Open] = {}
        self._told: dict[int, str] = {}
        self._count = 0

    def send(self, site: int, letter: Message, terms: Terms, seconds: float) -> int:
        self._count += 1
        self._open[self._count] = sent = _Open(site, letter, terms, time.monotonic() + seconds)
        self._post(sent)
        return self._count

    def next(self, numbers: Collection[int], until: float) -> tuple[int, Message | str] | None:
        """The first of these to be answered, or why it will not be; None at the time `until`."""
        while True:
            tickets = {self._open[number].ticket: number for number in numbers}
            first = min(numbers, key=lambda number: self._open[number].due)
            if (taken := self.post.take(tickets, min(until, self._open[first].due))) is None:
                if until < self._open[first].due:
                    return None
                self.withdraw(first)
                return first, LATE
            sent, answer = self._open[number := tickets[taken[0]]], _read(taken[1])
            if isinstance(answer, dict) and LACKS_TERMS in answer and not sent.repeated:
                sent.repeated, self._told[sent.site] = True, ""
                self._post(sent)
                continue
            del self._open[number]
            return number, answer

    def withdraw(self, number: int) -> None:
        if (sent := self._open.pop(number, None)) is not None:
            self.post.withdraw(sent.ticket)

    def _post(self, sent: _Open) -> None:
        known, self._told[sent.site] = self._told.get(sent.site), sent.terms.digest
        terms = None if known == sent.terms.digest else sent.terms.data
        heading = {"site": sent.site, "digest": sent.terms.digest, "terms": terms}
        sent.ticket = self.post.send(sent.site, pack(sent.letter | heading))


def reason_in(answer: Message) -> str:
    """Why a site declined, as one short line that a terminal shows as it is."""
    return "".join(c if c.isprintable() else " " for c in str(answer[DECLINED])[:200])


def _read(data: bytes | None) -> Message | str:
    if data is None:
        return TOO_LARGE
    try:
        answer = unpack(data)
    except Exception:  # whatever bytes from outside can cause
        return MALFORMED
    return answer if isinstance(answer, dict) else MALFORMED
