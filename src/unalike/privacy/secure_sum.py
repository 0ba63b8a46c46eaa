"""A masked sum as a part: four exchanges, of which training is the third."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
import torch

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.errors import InputError, require
from unalike.core.message import Message
from unalike.core.params import Layout, Params
from unalike.core.part import SecureSum, task
from unalike.core.replies import MALFORMED, Replies, Reply, Sum
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.privacy import fixed_point

ABANDONED = "too few clients were left for a secure sum"
_KEY_BYTES, _SHARE_BYTES = 32, 16


@dataclass(frozen=True, kw_only=True)
class MaskedSum(SecureSum):
    threshold: int | None
    channels = (
        Channel("keys", "public keys for this round", up="each", down=True),
        Channel("shares", "shares of the round's secrets", up="each", down=True),
        Channel("masked", "everything that is summed, under masks", up="each"),
    )
    requires = (needs.ROUNDS,)
    denies = (needs.SINGLE_UPDATES, needs.ENCODING, needs.ROUTING)

    def check(self, setup: Setup) -> Iterable[str]:
        _masking()
        if setup.cohort < max(self.threshold or 0, 2):
            yield f"a cohort of {setup.cohort} cannot reach the threshold. Raise --cohort."

    def gather(self, server: Server, clients: Sequence[int]) -> Replies:
        threshold = self.threshold or max(2 * len(clients) // 3 + 1, 2)
        lost: list[Reply] = []

        def enough(replies: Replies) -> bool:
            lost.extend(replies.failed)
            return len(replies) >= threshold

        def abandoned(left: Replies) -> Replies:
            return server.replies([*lost, *(replace(r, failure=ABANDONED) for r in left)])

        if not enough(members := _whole(server.ask(self.advertise, clients), "keys", _are_keys)):
            return abandoned(members)
        roster = {reply.client: reply.message["keys"] for reply in members}
        terms = {"keys": {"roster": roster, "threshold": threshold}}
        members = server.ask(self.share, members.clients, terms)
        members = _whole(members, "shares", lambda k, sent: _are_shares(sent, roster.keys() - {k}))
        if not enough(members):
            return abandoned(members)
        posted = {reply.client: reply.message["shares"] for reply in members}

        def mail(client: int) -> Message:
            return {"shares": {k: boxes[client] for k, boxes in posted.items() if k != client}}

        uploads = _whole(server.train(members.clients, mail), "masked", _is_masked)
        layouts = Counter(reply.message["masked"]["layout"] for reply in uploads)
        if len(layouts) > 1 and not server.setup.deployed:
            raise InputError("A secure sum needs every client to send tensors of the same shapes.")
        layout = max(layouts, key=layouts.__getitem__, default=Layout(()))
        uploads = _whole(uploads, "masked", lambda _, sent: sent["layout"] == layout)
        if not enough(uploads):
            return abandoned(uploads)
        answers = server.ask(self.reveal, uploads.clients, {"shares": uploads.clients})
        answers = _whole(answers, "shares", lambda _, sent: _are_shares(sent, posted, _SHARE_BYTES))
        if len(answers) < threshold:
            return abandoned(uploads)
        revealed = {reply.client: reply.message["shares"] for reply in list(answers)[:threshold]}
        sent = {reply.client: reply.message.pop("masked") for reply in uploads}
        words = {client: masked["words"].view(np.uint64) for client, masked in sent.items()}
        total = fixed_point.decode(_masking().unmask(words, revealed, roster, server.round))
        values = layout.unflatten(torch.as_tensor(total[1:], device=server.setup.device))
        return Replies(
            [*uploads, *lost], server.channels, _sums(values, total[0], len(sent), server)
        )

    @task
    def advertise(self, client: Client) -> None:
        client.memory.clear()
        client.outbox["keys"] = _member(client).advertise()

    @task
    def share(self, client: Client) -> None:
        client.outbox["shares"] = _member(client).share(**client.inbox["keys"])

    def seal(self, client: Client, summands: dict[str, Params], weight: float) -> Message | None:
        flat = Params({f"{c}:{n}": v for c, sent in summands.items() for n, v in sent.items()})
        mail = client.inbox["shares"]
        values = flat.map(lambda value: value.cpu().double()).flatten().numpy()
        if (words := fixed_point.encode(np.append(weight, values), len(mail) + 1)) is None:
            return None
        masked = _member(client).mask(words, mail).view(np.int64)
        return {"masked": {"words": masked, "layout": flat.layout}}

    @task
    def reveal(self, client: Client) -> None:
        client.outbox["shares"] = _member(client).reveal(client.inbox["shares"])


def _sums(values: Params, weight: float, count: int, server: Server) -> dict[tuple[str, str], Sum]:
    totals: dict[str, Params] = {}
    for key, value in values.items():
        channel, name = key.split(":", 1)
        totals.setdefault(channel, Params())[name] = value
    weights = {c: float(weight) if server.channels[c].up == "mean" else count for c in totals}
    return {("0", c): Sum(total, weights[c], count) for c, total in totals.items()}


def _member(client: Client) -> Any:
    return _masking().Member(client.id, client.round, client.memory)


def _whole(replies: Replies, channel: str, fits: Callable[[int, Any], bool]) -> Replies:
    """The replies, of which those with a payload that does not fit have failed."""
    return replies.instead(
        reply
        if fits(reply.client, reply.message.get(channel))
        else replace(reply, message={}, failure=MALFORMED)
        for reply in replies
    )


def _are_keys(client: int, sent: Any) -> bool:
    return isinstance(sent, list) and [_length(key) for key in sent] == [_KEY_BYTES] * 2


def _are_shares(sent: Any, members: Iterable[int], length: int | None = None) -> bool:
    """Whether there is one for each of the members, and all are of one length."""
    if not isinstance(sent, dict) or sent.keys() != set(members):
        return False
    lengths = {*map(_length, sent.values()), *([length] if length else [])}
    return len(lengths) == 1 and 0 not in lengths


def _is_masked(client: int, sent: Any) -> bool:
    if not isinstance(sent, dict) or not isinstance(layout := sent.get("layout"), Layout):
        return False
    words = sent.get("words")
    return isinstance(words, np.ndarray) and (words.dtype, words.shape) == (
        "i8",
        (layout.size + 1,),
    )


def _length(sent: Any) -> int:
    return len(sent) if isinstance(sent, bytes) else 0


def _masking() -> ModuleType:
    for library in ("cryptography", "Crypto"):
        require(library, extra="crypto")
    from unalike.privacy import masking

    return masking
