"""Stacks on long-lived actors.

An actor holds the data and the method, and nothing that changes: clients' state goes with each
call, and comes back with the reply. So any actor can take over the work of one that dies.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from unalike.backends import parcels
from unalike.backends.local import LocalBackend
from unalike.backends.ray.cluster import RETRIES, Cluster
from unalike.core.errors import InputError
from unalike.core.message import pack, unpack
from unalike.core.replies import Replies, Reply, Sum
from unalike.engine import wire
from unalike.engine.exchange import Call, Request
from unalike.engine.store import Loan
from unalike.engine.worker import Worker

log = logging.getLogger("unalike")

Batch = list[list[Call]]
"""The stacks that one actor is given."""


class Actor:
    def start(self, make: Callable[[torch.device], Worker], device: str) -> None:
        worker = make(torch.device(device))
        self._backend = LocalBackend(worker, worker.assembly, width=1, workers=1)
        self._open = ExitStack()
        self._open.enter_context(self._backend.running())

    def answer(self, common: bytes, parcel: bytes) -> bytes | None:
        """The replies and their sums; None if clients now hold what cannot be sent."""
        worker = self._backend.worker
        given = unpack(parcel, worker.setup.device)
        payloads = unpack(common, worker.setup.device) | given["payloads"]
        stacks = [
            [Call(k, {c: payloads[p] for c, p in sent.items()}, *rest) for k, sent, *rest in s]
            for s in given["stacks"]
        ]
        request = parcels.request_of(given["request"], [call for s in stacks for call in s])
        loan = worker.store = Loan(given["states"], given["memories"])
        order = [call.client for call in request.calls]
        replies = wire.join((self._backend.run(request, s) for s in stacks), order, worker.assembly)
        answer = {
            "replies": [reply.plain() for reply in (*replies, *replies.failed)],
            "sums": [[*key, *made] for key, made in replies.sums.items()],
            "kept": loan.kept,
            "held": loan.held,
            "memories": {k: memories for k, memories in loan.remembered.items() if memories},
            "obstacles": worker.trainer.obstacles,
        }
        try:
            return pack(answer)
        except InputError:
            return None


class RayBackend(LocalBackend):
    """An exchange whose clients hold what cannot be sent, as an open step is, stays here.

    Args:
        make: Builds a worker like `worker` on a device.
    """

    def __init__(
        self, worker: Worker, make: Callable[[torch.device], Worker], cluster: Cluster, width: int
    ) -> None:
        super().__init__(worker, worker.assembly, width=width, workers=1)
        self._make, self._cluster, self._ray = make, cluster, cluster.ray
        self._placed: Any = None
        self.actors: list[Any] = []
        self._starting: dict[Any, Any] = {}
        self._staying: set[str] = set()
        self._depth = self._deaths = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        self._depth += 1
        try:
            with super().running():
                yield
        finally:
            self._depth -= 1
            if not self._depth:
                for actor in (*self.actors, *self._starting.values()):
                    self._ray.kill(actor)
                self.actors, self._starting, self._placed = [], {}, None

    def exchange(self, request: Request) -> Replies:
        if request.task in self._staying or not request.calls:
            return super().exchange(request)
        batches = self._batches(request)
        try:
            common, own = self._parcels(request, batches)
        except InputError:
            return super().exchange(request)
        answers = self._answers(self._ray.put(common), own)
        if None in answers:
            self._staying.add(request.task)
            return super().exchange(request)
        order = [call.client for call in request.calls]
        return wire.join((self._taken(unpack(each)) for each in answers), order, self._assembly)

    def _batches(self, request: Request) -> list[Batch]:
        """Each stack, from the largest, goes where there is least work."""
        sizes, stacks = self.worker.federation.train.sizes, self.stacks(request)
        batches: list[Batch] = [[] for _ in range(min(self._cluster.workers, len(stacks)))]
        loads = [0] * len(batches)
        for stack in stacks:
            batches[lightest := loads.index(min(loads))].append(stack)
            loads[lightest] += sum(1 + int(sizes[call.client]) for call in stack)
        return batches

    def _parcels(self, request: Request, batches: Sequence[Batch]) -> tuple[bytes, list[bytes]]:
        """The payloads that several batches have in common, and the rest of each."""
        used = [
            {id(p): p for s in batch for c in s for p in c.message.values()} for batch in batches
        ]
        users = Counter(key for payloads in used for key in payloads)
        common = {key: p for payloads in used for key, p in payloads.items() if users[key] > 1}
        own = []
        for batch, payloads in zip(batches, used, strict=True):
            clients = [call.client for stack in batch for call in stack]
            states = {k: self.store.state(k, observing=request.observing) for k in clients}
            memories = {k: self.store.memories(k) for k in clients if not request.observing}
            parcel = {
                "request": parcels.heading(request),
                "payloads": {key: p for key, p in payloads.items() if key not in common},
                "stacks": [[c._replace(message=_keys(c)) for c in stack] for stack in batch],
                "states": {k: state for k, state in states.items() if state},
                "memories": {k: held for k, held in memories.items() if held},
            }
            own.append(pack(parcel))
        return pack(common), own

    def _answers(self, common: Any, own: Sequence[bytes]) -> list[Any]:
        answers: dict[int, bytes | None] = {}
        while missing := [k for k in range(len(own)) if k not in answers]:
            ready = self._ready()
            asked = {k: ready[place % len(ready)] for place, k in enumerate(missing)}
            promised = {k: actor.answer.remote(common, own[k]) for k, actor in asked.items()}
            for k, promise in promised.items():
                try:
                    answers[k] = self._cluster.get(promise)
                except self._ray.exceptions.RayError as error:
                    self._lose(asked[k], error)
        self._deaths = 0
        return [answers[k] for k in range(len(own))]

    def _ready(self) -> list[Any]:
        """The actors that can work now, at least one. Others are on their way."""
        cluster = self._cluster
        self._placed = self._placed or cluster.place(self._make)
        while True:
            for _ in range(cluster.workers - len(self.actors) - len(self._starting)):
                actor = self._ray.remote(**cluster.resources)(Actor).remote()
                self._starting[actor.start.remote(self._placed, cluster.device)] = actor
            if starting := list(self._starting):
                started = self._ray.wait(starting, num_returns=len(starting), timeout=0)[0]
                for promise in started if started or self.actors else [cluster.first(starting)]:
                    self.actors.append(actor := self._starting.pop(promise))
                    try:
                        cluster.get(promise)
                    except self._ray.exceptions.RayError as error:
                        self._lose(actor, error)
            if self.actors:
                return list(self.actors)

    def _lose(self, actor: Any, error: Exception) -> None:
        if isinstance(error, self._ray.exceptions.RayTaskError):
            raise error
        if actor in self.actors:
            self.actors.remove(actor)
            self._ray.kill(actor)
            self._deaths += 1
            log.warning("A worker died. Another takes over its work.")
        if self._deaths > RETRIES * self._cluster.workers:
            raise OSError(f"Ray's workers keep dying, perhaps for lack of memory: {error}")

    def _taken(self, answer: dict[str, Any]) -> Replies:
        for client, changed in answer["kept"].items():
            self.store.keep(client, changed)
        for client, changed in answer["held"].items():
            self.store.hold(client, changed)
        for client, memories in answer["memories"].items():
            self.store.memories(client).update(memories)
        for obstacle in answer["obstacles"]:
            self.worker.trainer.report(obstacle)
        sums = {(group, channel): Sum(*made) for group, channel, *made in answer["sums"]}
        return Replies((Reply(**each) for each in answer["replies"]), self._assembly.channels, sums)


def _keys(call: Call) -> dict[str, int]:
    return {channel: id(payload) for channel, payload in call.message.items()}
