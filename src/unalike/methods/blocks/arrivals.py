"""Clients that train at their own pace, and whose replies arrive in simulated time."""

from typing import Any

from unalike.core.channels import BUFFERS
from unalike.core.replies import Reply
from unalike.core.server import Server


class Arrivals:
    """The clients at work, within one round. Leave the block before the server's models change.

    A client's training is put off until its reply could be the next, so that many train as a stack.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._sent: list[dict[str, Any]] = list(server.state.get("under way", ()))
        self._put_off: dict[int, float] = {}
        self._earliest = float("inf")

    def __enter__(self) -> "Arrivals":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:
            self._train()
            self._server.state["under way"] = self._sent

    def __len__(self) -> int:
        return len(self._sent) + len(self._put_off)

    def refill(self) -> None:
        """Send the model to idle clients, until a whole cohort is at work."""
        server = self._server
        busy = [*(sent["reply"]["client"] for sent in self._sent), *self._put_off]
        for client in server.select(server.setup.cohort - len(busy), busy=busy):
            self._put_off[client] = server.now
            soonest = server.seconds(client, down=server.least_download(client))
            self._earliest = min(self._earliest, server.now + soonest)

    def next(self) -> Reply:
        """Move the clock to the next reply, accept it, and return it."""
        if self._earliest <= min((sent["due"] for sent in self._sent), default=self._earliest):
            self._train()
        first = min(self._sent, key=lambda sent: sent["due"])
        self._sent = [sent for sent in self._sent if sent is not first]
        self._server.wait_until(first["due"])
        reply = Reply(**first["reply"])
        self._server.accept(self._server.replies([reply]))
        return self._shifted(reply, -1)

    def _train(self) -> None:
        replies = self._server.train(sorted(self._put_off), wait=False)
        for reply in sorted([*replies, *replies.failed], key=lambda reply: reply.client):
            reply = self._shifted(reply, 1)
            due = self._put_off[reply.client] + reply.seconds
            self._sent.append({"due": due, "reply": reply.plain()})
        self._put_off, self._earliest = {}, float("inf")

    def _shifted(self, reply: Reply, sign: int) -> Reply:
        """Running statistics travel as values: a stale change could make a variance negative."""
        if BUFFERS.name not in reply.message:
            return reply
        # A group may be a slice of the one model, and have none of its own.
        model = self._server.models.get(reply.group, self._server.model)
        held = model.weights.only(reply.message[BUFFERS.name])
        return reply.having(buffers=reply.message[BUFFERS.name] + sign * held)


class RealArrivals(Arrivals):
    """The same at real sites, whose replies arrive when they do. A resumed run asks them anew."""

    def __exit__(self, kind: object, *error: object) -> None:
        pass

    def __len__(self) -> int:
        return len(self._server.under_way)

    def refill(self) -> None:
        server = self._server
        # A site that fails at once would otherwise use up the round.
        resting = server.memory.get("failed", ()) if len(self) else ()
        idle = server.select(server.setup.cohort - len(self), busy={*server.under_way, *resting})
        server.dispatch(idle)
        shape = server.model.architecture
        for client in idle:
            sent = {"at": server.now, "buffers": server.model.weights.only(shape.buffers)}
            server.state.setdefault("dispatched", {})[client] = sent

    def next(self) -> Reply:
        server = self._server
        reply = server.arrival()
        sent = server.state["dispatched"].pop(reply.client)
        if reply.failure is not None:
            server.memory.setdefault("failed", set()).add(reply.client)
        server.wait_until(sent["at"] + reply.seconds)
        server.accept(server.replies([reply]))
        change = reply.message.get(BUFFERS.name)
        if change is None or change.layout != sent["buffers"].layout:
            return reply
        return self._shifted(reply.having(buffers=change + sent["buffers"]), -1)


def arrivals_at(server: Server) -> Arrivals:
    return (RealArrivals if server.setup.deployed else Arrivals)(server)
