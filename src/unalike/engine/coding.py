"""Payloads through their channels' codecs, and back.

Codecs get a payload's floating-point tensors, wherever in it they are. The rest travels as it is.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from unalike.core.assembly import Assembly
from unalike.core.client import Client
from unalike.core.message import Message, map_tensors
from unalike.core.params import Layout, Params
from unalike.core.part import Codec, Sender

Encoded = dict[str, Any]
"""What the last codec of a chain gave as `values`, and each codec's note and layout as `notes`."""

_GAP = Layout(())


def split(payload: Any) -> tuple[Params, Any]:
    """The floating-point tensors, and the payload with gaps for them, or None if they are all."""
    if isinstance(payload, Params) and all(v.is_floating_point() for v in payload.values()):
        return payload, None
    values = Params()

    def take(tensor: Tensor) -> Any:
        if not tensor.is_floating_point():
            return tensor
        values[str(len(values))] = tensor
        return _GAP

    return values, [map_tensors(payload, take)]


def join(values: Params, rest: Any) -> Any:
    """The payload that `split` was given."""
    return values if rest is None else _filled(rest[0], iter(values.values()))


def encode(values: Params, chain: Sequence[Codec], sender: Callable[[Codec], Sender]) -> Encoded:
    """Values that are not finite stay as they are: once encoded, nobody could tell."""
    notes = []
    for codec in chain if values.layout.size and values.is_finite() else ():
        layout = values.layout
        values, note = codec.encode(values, sender(codec))
        notes.append([note, layout])
    return {"values": values, "notes": notes}


def decode(encoded: Encoded, chain: Sequence[Codec]) -> Params:
    values: Params = encoded["values"]
    for codec, (note, layout) in reversed(list(zip(chain, encoded["notes"], strict=False))):
        values = codec.decode(values, note, layout)
    return values


def encode_upload(client: Client, assembly: Assembly) -> None:
    """Encode the outbox. With feedback, a client keeps a residual for each model that it trains."""

    def sender(codec: Codec) -> Client:
        client.scope = assembly.scope(codec)
        return client

    for channel, chain in assembly.codecs["up"].items():
        if channel not in client.outbox:
            continue
        values, rest = split(client.outbox[channel])
        if feeds_back := any(codec.feedback for codec in chain):
            residuals = client.state_of(f"residual/{channel}")
            values += residuals.get(client.group, Params())
        encoded = client.outbox[channel] = encode(values, chain, sender) | {"rest": rest}
        if feeds_back and encoded["notes"]:
            residuals[client.group] = values - decode(encoded, chain)


def decode_upload(message: Message, assembly: Assembly) -> None:
    for channel, chain in assembly.codecs["up"].items():
        if channel in message:
            message[channel] = join(decode(message[channel], chain), message[channel]["rest"])


def _filled(tree: Any, values: Iterator[Tensor]) -> Any:
    if isinstance(tree, dict):
        return type(tree)({key: _filled(item, values) for key, item in tree.items()})
    if isinstance(tree, list):
        return [_filled(item, values) for item in tree]
    return next(values) if isinstance(tree, Layout) and tree == _GAP else tree
