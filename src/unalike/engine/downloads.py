"""Encoded downloads, on both sides.

Without feedback a download is the payload, encoded. With it, both sides hold an estimate of the
payload, which the server moves by encoding the difference that is left. Each move makes a new
version. A client is sent the moves that it has missed, or the whole estimate if that is smaller.
A *stream* is the run of estimates for one group, or for one client whose payload is its own.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from unalike.core.assembly import Assembly
from unalike.core.client import Scopes
from unalike.core.message import Message, size
from unalike.core.params import Params
from unalike.core.part import Codec
from unalike.core.replies import DROPPED_OUT, Reply
from unalike.core.server import Server
from unalike.engine import coding
from unalike.engine.exchange import Call


class Downloads:
    """The server's side.

    Args:
        view: The server as a codec sees it, with a state for each stream.
        kept: Where streams last between rounds.
        memory: Where the round's last payloads are noted, so that none is encoded twice.
    """

    def __init__(
        self,
        assembly: Assembly,
        view: Callable[[Codec, str], Server],
        kept: Scopes,
        memory: Scopes,
    ) -> None:
        self._chains, self._view = assembly.codecs["down"], view
        self._kept, self._memory = kept, memory

    def encoded(self, message: Message, stream: str, client: int) -> Message:
        """The message as it travels to this client."""
        return {
            channel: self._payload(payload, channel, stream, client)
            if channel in self._chains
            else payload
            for channel, payload in message.items()
        }

    def note(self, calls: Sequence[Call], replies: Iterable[Reply]) -> None:
        """A client that answered holds what it was sent. One that broke down may hold nothing."""
        messages = {call.client: call.message for call in calls}
        for reply in replies:
            for channel, sent in messages[reply.client].items():
                if channel in self._chains and "stream" in sent:
                    held = self._kept[_key(channel, sent["stream"])]["held"]
                    if reply.failure is None:
                        held[reply.client] = sent["version"]
                    elif reply.failure != DROPPED_OUT:
                        held.pop(reply.client, None)

    def _payload(self, payload: Any, channel: str, stream: str, client: int) -> dict[str, Any]:
        chain, key = self._chains[channel], _key(channel, stream)
        feeds_back = any(codec.feedback for codec in chain)
        values, rest = coding.split(payload)
        last = self._memory.setdefault(key, {})
        if not last or list(map(id, last["values"].values())) != list(map(id, values.values())):
            last["values"] = values
            if feeds_back:
                self._advance(values, channel, stream)
            else:
                last["encoded"] = coding.encode(values, chain, lambda c: self._view(c, stream))
        if not feeds_back:
            return {"encoded": last["encoded"], "rest": rest}
        kept = self._kept[key]
        sent = {"stream": stream, "version": kept["version"], "rest": rest}
        moves = kept["moves"]
        if client in kept["held"] and (behind := kept["version"] - kept["held"][client]) <= len(
            moves
        ):
            return sent | {"moves": moves[len(moves) - behind :]}
        return sent | {"whole": kept["estimate"]}

    def _advance(self, values: Params, channel: str, stream: str) -> None:
        chain, key = self._chains[channel], _key(channel, stream)
        old = self._kept.get(key, {"version": 0, "estimate": Params(), "held": {}})
        version, moves = old["version"] + 1, []
        continues = old["held"] and old["estimate"].layout == values.layout
        if continues and (gap := values - old["estimate"]).is_finite():
            move = coding.encode(gap, chain, lambda codec: self._view(codec, stream))
            values = old["estimate"] + coding.decode(move, chain)
            moves = [*old["moves"], move][min(old["held"].values()) - version :]
            excess = size(moves) - size(values)
            while excess > 0:
                excess -= size(moves.pop(0))
        self._kept[key] = old | {"version": version, "estimate": values, "moves": moves}


def decode(
    message: Message, stored: Scopes, assembly: Assembly, known: dict[int, Params]
) -> tuple[Message, Scopes]:
    """A client's inbox, and the estimates that it must keep whatever becomes of its reply.

    Args:
        stored: The client's state.
        known: What has been decoded, by identity, for others that were sent the very same.
    """
    inbox, estimates = dict(message), {}

    def decoded(encoded: coding.Encoded, chain: Sequence[Codec]) -> Params:
        if id(encoded) not in known:
            known[id(encoded)] = coding.decode(encoded, chain)
        return known[id(encoded)]

    for channel, chain in assembly.codecs["down"].items():
        if channel not in message:
            continue
        if "stream" in (sent := message[channel]):
            key = _key(channel, sent["stream"])
            values, moves = _start(sent, stored.get(key))
            for move in moves:
                values += decoded(move, chain)
            estimates[key] = {"version": sent["version"], "estimate": values}
        else:
            values = decoded(sent["encoded"], chain)
        inbox[channel] = coding.join(values, sent["rest"])
    return inbox, estimates


def _start(sent: dict[str, Any], held: dict[str, Any] | None) -> tuple[Params, list[Any]]:
    """An estimate and the moves that it lacks, which after a lost reply are fewer than came."""
    if "whole" in sent:
        return sent["whole"], []
    moves = sent["moves"]
    if held is None or not 0 <= (behind := sent["version"] - held["version"]) <= len(moves):
        raise RuntimeError("The download builds on an earlier one, which this client lacks.")
    return held["estimate"], moves[len(moves) - behind :]


def _key(channel: str, stream: str) -> str:
    return f"download/{channel}/{stream}"
