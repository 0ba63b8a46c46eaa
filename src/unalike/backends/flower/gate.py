"""What stands before the SuperLink: it admits invited sites to three routes, and nothing else."""

import asyncio
import base64
import contextlib
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any, Protocol

from fastapi import HTTPException, Request, Response
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PushMessagesRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from google.protobuf.message import DecodeError
from starlette.requests import ClientDisconnect

from unalike.backends.flower import envelopes

ACTIVATE, PULL, PUSH = (
    f"/v1/fleet/{route}" for route in ("activate-node", "pull-messages", "push-messages")
)
# The most bytes in a request that carries no answer, and in what surrounds one.
_SMALL = 4096


class Desk(Protocol):
    """What the gate needs to know of sites and their letters."""

    limit: int

    @property
    def keys(self) -> Mapping[bytes, int]: ...

    @property
    def nodes(self) -> Sequence[int]: ...

    def note(self, site: int) -> None:
        """The site has made contact."""

    def rejoin(self, site: int) -> None:
        """Forget the site's last connection, and that any open letter was delivered to it."""

    def joined(self, site: int) -> float: ...

    def awaited(self, site: int, *, delivered: bool | None = None) -> list[str]:
        """The tickets of its letters that have no answer, from the oldest."""

    def answered(self, ticket: str, *, fits: bool) -> None: ...


class Gate:
    """An ASGI application. No request's body is read before its sender is known."""

    def __init__(self, app: Any, desk: Desk) -> None:
        self._app, self._desk = app, desk
        self._loop: asyncio.AbstractEventLoop | None = None
        self._bells = [asyncio.Event() for _ in desk.nodes]

    def wake(self, site: int) -> None:
        """There is a letter for the site. Any thread may say so."""
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._bells[site].set)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            await self._serve(Request(scope, receive), send)
        except HTTPException as refusal:
            closing = Response(status_code=refusal.status_code, headers={"connection": "close"})
            await closing(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _serve(self, request: Request, send: Any) -> None:
        route, desk = request.scope["path"], self._desk
        if request.method != "POST" or route not in (ACTIVATE, PULL, PUSH):
            raise HTTPException(HTTPStatus.FORBIDDEN)
        desk.note(site := self._sender(request))
        body, ticket = await self._body(request, site, route), None
        if route == ACTIVATE:
            desk.rejoin(site)
            self._bells[site].set()
        elif route == PULL:
            await self._hold(site)
        else:
            ticket = self._ticket(body, site)
        pieces = [{"type": "http.request", "body": body}]

        async def replay() -> Any:
            return pieces.pop() if pieces else await request.receive()

        await self._app(request.scope, replay, send)
        if ticket is not None:
            desk.answered(ticket, fits=True)

    def _sender(self, request: Request) -> int:
        try:
            key = base64.b64decode(request.headers[FLEET_HTTP_PUBLIC_KEY_HEADER])
            site = self._desk.keys[key]
        except (KeyError, ValueError):
            raise HTTPException(HTTPStatus.FORBIDDEN) from None
        request.state.protobuf_request = ActivateNodeRequest(public_key=key)
        authenticate_node(request)
        del request.state.protobuf_request
        return site

    async def _body(self, request: Request, site: int, route: str) -> bytes:
        length = request.headers.get("content-length", "")
        if not length.isdecimal() or "transfer-encoding" in request.headers:
            raise HTTPException(HTTPStatus.LENGTH_REQUIRED)
        if int(length) > _SMALL + (self._desk.limit if route == PUSH else 0):
            for ticket in self._desk.awaited(site, delivered=True)[:1] if route == PUSH else ():
                self._desk.answered(ticket, fits=False)
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        return await request.body()

    async def _hold(self, site: int) -> None:
        """Wait until there is a letter, so that sites need not ask again and again."""
        joined, bell = self._desk.joined(site), self._bells[site]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(envelopes.HOLD):
                while self._desk.joined(site) == joined:
                    bell.clear()
                    if self._desk.awaited(site, delivered=False):
                        break
                    await bell.wait()
        if self._desk.joined(site) != joined:
            raise HTTPException(HTTPStatus.CONFLICT)

    def _ticket(self, body: bytes, site: int) -> str:
        """Flower would also let a site answer for another, or send letters of its own."""
        try:
            pushed = PushMessagesRequest.FromString(body)
            (message,), (tree,) = pushed.messages_list, pushed.message_object_trees
        except (DecodeError, ValueError):
            raise HTTPException(HTTPStatus.BAD_REQUEST) from None
        ticket: str = message.metadata.reply_to_message_id
        if ticket not in self._desk.awaited(site):
            raise HTTPException(HTTPStatus.GONE)
        if tree != ObjectTree(object_id=envelopes.NO_OBJECT):
            raise HTTPException(HTTPStatus.BAD_REQUEST)
        return ticket
