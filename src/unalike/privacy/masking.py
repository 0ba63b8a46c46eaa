"""The two sides of one masked sum (Bonawitz et al., 2017), apart from how messages travel."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from unalike.privacy import keys

Roster = Mapping[int, Sequence[bytes]]
"""Each member's public keys: for masking, and for the transport of shares."""


class Refused(Exception):
    """The server asked for something that could expose one member's vector."""


class Member:
    """One client. Call its methods once each, in the order written.

    Args:
        memory: Where it keeps what it knows, as plain values. An empty one makes a new member.
    """

    def __init__(self, id: int, round: int, memory: dict[str, Any] | None = None) -> None:
        self.__dict__ = {} if memory is None else memory
        if not vars(self):
            self._id, self._round = id, round
            self._masking, self._transport, self._own = (keys.new_secret() for _ in range(3))
            self._held: dict[int, bytes] = {}
            self._revealed = False

    def advertise(self) -> list[bytes]:
        return [keys.public_key(self._masking), keys.public_key(self._transport)]

    def share(self, roster: Roster, threshold: int) -> dict[int, bytes]:
        """Shares of its masking key and of its own mask, encrypted for each other member."""
        self._roster, self._threshold = roster, threshold
        pairs = zip(
            *(keys.share(s, threshold, len(roster)) for s in (self._masking, self._own)),
            strict=True,
        )
        shares = {other: b"".join(pair) for other, pair in zip(sorted(roster), pairs, strict=True)}
        self._held[self._id] = shares.pop(self._id)
        return {k: keys.encrypt(self._link(k), both, self._id, k) for k, both in shares.items()}

    def mask(self, words: np.ndarray, mail: Mapping[int, bytes]) -> np.ndarray:
        """`words` under its own mask, and one for each member that sent it shares."""
        if len(mail) + 1 < self._threshold:
            raise Refused("too few members have shared their keys")
        self._held |= {k: keys.decrypt(self._link(k), box, k, self._id) for k, box in mail.items()}
        masked = words + keys.mask(self._own, self._round, len(words))
        return masked + _pairwise(
            self._id, self._masking, mail, self._roster, self._round, len(words)
        )

    def reveal(self, uploaded: Collection[int]) -> dict[int, bytes]:
        """For a member that uploaded, the share of its own mask; for any other, of its key."""
        if self._revealed or len(self._held.keys() & set(uploaded)) < self._threshold:
            raise Refused("shares are revealed once, and only if enough members have uploaded")
        self._revealed, cut = True, keys.SECRET_BYTES
        return {k: both[cut:] if k in uploaded else both[:cut] for k, both in self._held.items()}

    def _link(self, other: int) -> bytes:
        return keys.agree(self._transport, self._roster[other][1])


def unmask(
    uploads: Mapping[int, np.ndarray],
    revealed: Mapping[int, Mapping[int, bytes]],
    roster: Roster,
    round: int,
) -> np.ndarray:
    """The sum of the uploaded words, given what a threshold of members revealed."""
    total = np.asarray(np.sum(list(uploads.values()), axis=0, dtype=np.uint64))
    places = {member: place for place, member in enumerate(sorted(roster))}
    for member in next(iter(revealed.values())):
        secret = keys.recover([(places[k], shares[member]) for k, shares in revealed.items()])
        if member in uploads:
            total -= keys.mask(secret, round, len(total))
        else:  # the masks that it would have added cancel those that the others did
            total += _pairwise(member, secret, uploads, roster, round, len(total))
    return total


def _pairwise(
    member: int, secret: bytes, others: Collection[int], roster: Roster, round: int, length: int
) -> np.ndarray:
    total = np.zeros(length, np.uint64)
    for other in others:
        words = keys.mask(keys.agree(secret, roster[other][0]), round, length)
        (np.add if member < other else np.subtract)(total, words, out=total)
    return total
