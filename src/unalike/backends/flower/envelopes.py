"""Bytes as Flower's messages, and addresses as users write them."""

import secrets
import time
from urllib.parse import urlsplit

from flwr.app import ConfigRecord, Message, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID

from unalike.core.errors import InputError

DEFAULT_PORT = 8470
# Protobuf's limit is 2 GiB.
LARGEST = 2000 * 10**6
# The longest that the link holds a request for letters before it says that there is none.
HOLD = 20.0
# Content travels within a message, so Flower's store of objects is given only this empty one.
NO_OBJECT = "0" * 64
_FOREVER = 1e9


def letter(data: bytes, run: int, node: int) -> Message:
    if len(data) > LARGEST:
        raise InputError(f"A message to a site would take over {LARGEST // 10**6:,} MB, the limit.")
    return _message(data, run, (SUPERLINK_NODE_ID, node), "", time.time(), _FOREVER)


def answer(data: bytes, to: Message) -> Message:
    """It bears the letter's time, so that the two machines' clocks need not agree."""
    asked = to.metadata
    ends = asked.dst_node_id, asked.src_node_id
    return _message(data, asked.run_id, ends, asked.message_id, asked.created_at, asked.ttl)


def content(message: Message) -> bytes:
    """Empty if it is no message of ours."""
    record = message.content.config_records.get("unalike") if message.has_content() else None
    data = None if record is None else record.get("bytes")
    return data if isinstance(data, bytes) else b""


def host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host:
        raise InputError(f"An address is HOST or HOST:PORT, not {address!r}.")
    return host, DEFAULT_PORT if port is None else port


def written(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _message(
    data: bytes, run: int, ends: tuple[int, int], reply_to: str, made: float, ttl: float
) -> Message:
    metadata = Metadata(
        run_id=run,
        message_id=secrets.token_hex(32),
        src_node_id=ends[0],
        dst_node_id=ends[1],
        reply_to_message_id=reply_to,
        group_id="",
        created_at=made,
        ttl=ttl,
        message_type="query",
    )
    return make_message(metadata, RecordDict({"unalike": ConfigRecord({"bytes": data})}))
