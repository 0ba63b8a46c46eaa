"""Clients in this process that are cut off from the server, as they would be by a network."""

from collections.abc import Sequence
from typing import Any

from unalike.backends.local import LocalBackend
from unalike.core.message import body_size, pack, unpack
from unalike.core.replies import Reply
from unalike.engine.exchange import Call, Request


class IsolatedBackend(LocalBackend):
    """Every message crosses as bytes. Give it a worker with a method and models of its own.

    Attributes:
        crossed: The direction and the body's size of each message outside an evaluation.
    """

    by_reference = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.crossed: list[tuple[str, int]] = []

    def answer(self, request: Request, calls: Sequence[Call]) -> list[Reply]:
        def cross(message: Any, direction: str, *, charged: bool = True) -> Any:
            data = pack(message)
            if charged and not request.observing:
                self.crossed.append((direction, body_size(data)))
            return unpack(data, self.worker.setup.device)

        copies = [call._replace(message=cross(call.message, "down")) for call in calls]
        replies = self.worker.answer(request, copies)
        for reply in replies:
            reply.message = cross(reply.message, "up", charged=reply.bytes_up > 0)
        return replies
