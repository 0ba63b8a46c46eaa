"""The coordinator's SuperLink, which runs in a thread of its process."""

import logging
import socket
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from flwr.app import Message
from flwr.common.constant import HEARTBEAT_INTERVAL_INF, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.superlink.main import create_app

from unalike.backends.flower import envelopes, keys
from unalike.backends.flower.gate import Gate
from unalike.core.errors import InputError

log = logging.getLogger("unalike")


class Link:
    """Implements `Post`, and the gate's `Desk`. Its one run is made here, not by a request."""

    def __init__(self, sites: dict[str, bytes]) -> None:
        self.names, self.keys = list(sites), {key: k for k, key in enumerate(sites.values())}
        self.limit = envelopes.LARGEST
        app = create_app()
        app.state.enable_supernode_auth = True
        self._state: Any = app.state.linkstate_factory.state()
        self.nodes = [
            self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, 0)
            for key in sites.values()
        ]
        self._run = self._start_run()
        self._changed = threading.Condition()
        self._open: dict[str, tuple[int, Message]] = {}
        self._answered: dict[str, bool] = {}
        self._heard, self._joined = [0.0] * len(sites), [0.0] * len(sites)
        self.gate = Gate(app, self)

    def send(self, site: int, data: bytes) -> str:
        message = envelopes.letter(data, self._run, self.nodes[site])
        ticket: str = message.metadata.message_id
        with self._changed:
            self._state.object_store.preregister(self._run, ObjectTree(object_id=ticket))
            self._state.acknowledge_node_heartbeat(self.nodes[site], HEARTBEAT_INTERVAL_INF)
            self._state.store_message_ins(message)
            self._open[ticket] = site, message
        self.gate.wake(site)
        return ticket

    def take(self, tickets: Collection[str], until: float) -> tuple[str, bytes | None] | None:
        with self._changed:
            while (ticket := next((t for t in self._answered if t in tickets), None)) is None:
                if (left := until - time.monotonic()) <= 0:
                    return None
                self._changed.wait(min(left, 60))
            data = None
            if self._answered[ticket]:
                node = self.nodes[self._open[ticket][0]]
                self._state.acknowledge_node_heartbeat(node, HEARTBEAT_INTERVAL_INF)
                answers = self._state.get_message_res({ticket}, self._run)
                data = b"".join(map(envelopes.content, answers))
            self.withdraw(ticket)
        return ticket, data

    def withdraw(self, ticket: str) -> None:
        with self._changed:
            self._open.pop(ticket, None)
            self._answered.pop(ticket, None)
            self._state.delete_messages({ticket})
            self._state.object_store.delete(ticket)

    def heard(self, site: int) -> float:
        return self._heard[site]

    def joined(self, site: int) -> float:
        return self._joined[site]

    def note(self, site: int) -> None:
        self._heard[site] = time.monotonic()

    def rejoin(self, site: int) -> None:
        with self._changed:
            self._state.deactivate_node(self.nodes[site])
            self._joined[site] = time.monotonic()
            for ticket in self.awaited(site):
                self._open[ticket][1].metadata.delivered_at = ""
        log.info("%s has joined.", self.names[site])

    def awaited(self, site: int, *, delivered: bool | None = None) -> list[str]:
        with self._changed:
            return [
                ticket
                for ticket, (to, message) in self._open.items()
                if to == site
                and ticket not in self._answered
                and delivered in (None, bool(message.metadata.delivered_at))
            ]

    def answered(self, ticket: str, *, fits: bool) -> None:
        with self._changed:
            if ticket in self._open:
                self._answered[ticket] = fits
                self._changed.notify_all()

    def _start_run(self) -> int:
        state, kind = self._state, TaskType.SERVER_APP
        run: int = state.create_run("", "", "", {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, kind)
        task = state.get_run_info(run_ids=[run])[0].primary_task_id
        state.claim_task(task)
        state.activate_task(task)
        del state.task_token_store[task]  # it lasts as long as this process, with no heartbeat
        return run


@contextmanager
def serving(folder: Path, address: str | None) -> Iterator[Link]:
    """A link for the sites that the folder of keys lists. It listens on loopback by default."""
    link = Link(keys.sites_in(folder))
    if not link.names:
        raise InputError(f"{folder / keys.SITES} lists no site. Add some: unalike invite SITE ...")
    host, port = envelopes.host_and_port(address or "127.0.0.1")
    config = uvicorn.Config(
        link.gate,
        ssl_certfile=folder / keys.CERTIFICATE,
        ssl_keyfile=folder / keys.KEY,
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level=logging.CRITICAL,
        access_log=False,
        server_header=False,
        timeout_keep_alive=600,
        timeout_graceful_shutdown=1,
    )
    try:
        config.load()
    except OSError as error:
        raise InputError(f"{folder} lacks a usable {keys.CERTIFICATE} and {keys.KEY}.") from error
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        where = envelopes.written(host, port)
        raise InputError(f"Cannot listen at {where}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    where = envelopes.written(host, listener.getsockname()[1])
    log.info("Listening at %s for %s.", where, ", ".join(link.names))
    with listener:
        thread.start()
        try:
            yield link
        finally:
            server.should_exit = True
            thread.join()
