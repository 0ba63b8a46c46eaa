"""The server's side of every exchange: the `Server` that parts are given."""

import copy
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor

from unalike.core.assembly import Assembly
from unalike.core.channels import LOSS, SIZE, Channel
from unalike.core.errors import InputError
from unalike.core.message import Message, size
from unalike.core.model import Model, Output
from unalike.core.params import Params
from unalike.core.part import Part
from unalike.core.replies import DROPPED_OUT, NOT_FINITE, Replies, Reply
from unalike.core.rows import Rows
from unalike.core.seeds import generator
from unalike.core.server import Payload
from unalike.core.setup import Setup
from unalike.core.training import OpenStep, Phase
from unalike.engine import coding, wire
from unalike.engine.aggregation import aggregate
from unalike.engine.downloads import Downloads
from unalike.engine.exchange import COUNT, TRAIN, Asynchronous, Backend, Call, Request
from unalike.engine.job import Job
from unalike.engine.state import Diverged, ServerState, Tally
from unalike.engine.trainer import Trainer
from unalike.fleet.devices import Devices

log = logging.getLogger("unalike")


class Coordinator:
    """Implements `unalike.core.server.Server`, where its methods are documented.

    Attributes:
        observing: Whether exchanges are part of an evaluation: free, lossless and without effect.
    """

    def __init__(
        self,
        assembly: Assembly,
        setup: Setup,
        backend: Backend,
        devices: Devices,
        pooled: Rows | None,
    ) -> None:
        self.assembly, self.setup, self.backend, self.devices = assembly, setup, backend, devices
        self.kept = ServerState(
            models={name: model.having() for name, model in setup.models.items()},
            attended=np.zeros(setup.clients, np.int32),
        )
        self.tally = Tally()
        self.observing = False
        self.trainer = Trainer(setup)
        self._pooled = pooled
        self._scope = ""
        self._focus: str | None = None

    def view(self, part: Part, model: str | None = None) -> "Coordinator":
        """The same server, with the state and the random numbers of one part."""
        view = copy.copy(self)
        view._scope, view._focus = self.assembly.scope(part), model
        return view

    def observer(self) -> "Coordinator":
        """A server on which an evaluation leaves no trace."""
        view = copy.copy(self)
        view.observing, view.tally, view.kept = True, Tally(), copy.copy(self.kept)
        view.kept.parts = {scope: dict(state) for scope, state in self.kept.parts.items()}
        return view

    @property
    def round(self) -> int:
        return self.kept.round

    @property
    def models(self) -> dict[str, Model]:
        return self.kept.models

    @property
    def model(self) -> Model:
        return self.models.get(self._focus or "0") or next(iter(self.models.values()))

    @property
    def state(self) -> dict[str, Any]:
        # The first model shares the part's own state, so a method with one model has one state.
        apart = f"/{self._focus}" if self._focus not in (None, "0") else ""
        return self.kept.parts.setdefault(self._scope + apart, {})

    @property
    def memory(self) -> dict[str, Any]:
        return self.tally.memories.setdefault(self._scope, {})

    @property
    def channels(self) -> Mapping[str, Channel]:
        return self.assembly.channels

    @property
    def pooled(self) -> Rows:
        if self._pooled is None:
            raise InputError("Only a driver that declares pools_data may read server.pooled.")
        return self._pooled

    @property
    def now(self) -> float:
        return self.kept.now

    def wait_until(self, time: float) -> None:
        self.kept.now = max(self.kept.now, time)

    def seconds(self, client: int, *, flops: float = 0, down: int = 0, up: int = 0) -> float:
        return float(self.devices.seconds(np.array([client]), flops, down, up)[0])

    def rng(self, purpose: str = "") -> np.random.Generator:
        key, made = (self._scope, purpose), self.tally.generators
        if key not in made:
            made[key] = generator(self.setup.seed, "server", *key, self.round)
        return made[key]

    def secret_rng(self, purpose: str = "") -> np.random.Generator:
        return np.random.default_rng() if self.setup.deployed else self.rng(purpose)

    def shared(self, model: Model) -> Message:
        names = self.assembly.shared_names(model.architecture)
        return {channel: Params({n: model.weights[n] for n in names[channel]}) for channel in names}

    def least_download(self, client: int) -> int:
        router = self.assembly.router
        model = router.extract(self.view(router), router.assign(self.view(router), client))
        sent = self.shared(model) if model else {}
        return size([sent[name] for name in sent if name not in self.assembly.codecs["down"]])

    def sizes(self) -> np.ndarray:
        if self.kept.sizes is None:
            wire.check_declared({SIZE.name: 0}, self.assembly, up=True)
            replies = self.exchange(COUNT, range(self.setup.clients), reliable=True)
            self.kept.sizes = np.array([reply.message[SIZE.name] for reply in replies])
        return self.kept.sizes

    def select(self, count: int | None = None, *, busy: Collection[int] = ()) -> list[int]:
        available = np.arange(self.setup.clients)
        if busy:
            available = np.delete(available, list(busy))
        count = min(self.setup.cohort if count is None else count, len(available))
        part = self.assembly.one("select")
        return sorted(map(int, part.select(self.view(part), available, count))) if count else []

    def ask(
        self,
        task: Callable[..., Any],
        clients: Sequence[int],
        payload: Payload = None,
        *,
        model: bool = False,
        wait: bool = True,
    ) -> Replies:
        name = f"{self.assembly.scope(task.__self__)}.{task.__name__}"  # type: ignore[attr-defined]
        return self.exchange(name, clients, payload, model=model, wait=wait)

    def train(
        self, clients: Sequence[int], payload: Payload = None, *, wait: bool = True
    ) -> Replies:
        return self.exchange(TRAIN, clients, payload, model=True, wait=wait)

    @property
    def under_way(self) -> Collection[int]:
        return cast(Asynchronous, self.backend).under_way

    def dispatch(self, clients: Sequence[int]) -> None:
        calls = self.calls(clients, None, model=True)
        request = Request(
            task=TRAIN, round=self.round, calls=calls, with_model=True, models=list(self.models)
        )
        cast(Asynchronous, self.backend).dispatch(request)
        self.tally.visits.update(clients)

    def arrival(self) -> Reply:
        call, reply = cast(Asynchronous, self.backend).arrival()
        if (downloads := self._downloads()) is not None:
            downloads.note([call], [reply])
        self._charge([call], [reply], wait=False)
        return reply

    def gather(self, clients: Sequence[int]) -> Replies:
        secure = self.assembly.secure_sum
        return self.train(clients) if secure is None else secure.gather(self.view(secure), clients)

    def accept(self, replies: Replies) -> None:
        self.backend.store.settle(replies.clients, [reply.client for reply in replies.failed])
        self.kept.attended[replies.clients] += 1
        if replies.carry(LOSS.name):
            losses = replies.sum(LOSS.name)
            self.log_loss(float(losses.mean["loss"]), losses.weight)
        self.tally.dropped += [{"client": r.client, "reason": r.failure} for r in replies.failed]
        spoiled = [reply.client for reply in replies.failed if reply.failure == NOT_FINITE]
        if spoiled and not self.setup.deployed:  # there, the backend names the site
            listed = ", ".join(map(str, spoiled[:10])) + (", …" if len(spoiled) > 10 else "")
            log.warning(
                "Round %d: dropped the update of client %s: not finite.", self.round, listed
            )
        self.kept.learned |= bool(replies)
        self.kept.spoiled = 0 if replies else self.kept.spoiled + len(spoiled)
        # One bad client is no divergence, even when it makes up a cohort.
        if self.kept.spoiled >= min(3, self.setup.clients) and (
            len(spoiled) > 1 or self.kept.spoiled >= min(10, self.setup.clients)
        ):
            raise Diverged("no client's update was finite")

    def apply(self, replies: Replies) -> None:
        self.accept(replies)
        self.update(replies)

    def update(self, replies: Replies) -> None:
        self.models.update(aggregate(replies, self.models, self.assembly, self.view))
        for part in self.assembly.filling("conclude"):
            part.conclude(replies, self.view(part))

    def replies(self, replies: Sequence[Reply]) -> Replies:
        return Replies(replies, self.channels)

    def fit(self, phase: Phase) -> float:
        job = Job.for_server(phase, self.setup, self.round)
        before = {prefix: model.weights for prefix, model in job.models.items()}
        self.trainer.fit([job])
        if not all(model.weights.is_finite() for model in job.models.values()):
            for prefix, model in job.models.items():
                model.weights = before[prefix]
            raise Diverged("training on the server gave weights that were not finite")
        self.kept.learned = True
        return job.loss_sum / max(job.rows, 1)

    def begin(self, model: Model, x: Tensor, memory: dict[str, Any]) -> OpenStep:
        lr, purpose = self.setup.rate(0, self.round), f"{self.round} server"
        return self.trainer.begin(Phase(model=model, lr=lr, memory=memory, purpose=purpose), x)

    def infer(self, model: Model, rows: Rows) -> Output:
        return self.trainer.infer(model, rows)

    def log_loss(self, loss: float, weight: float = 1.0) -> None:
        self.tally.loss_sum += loss * weight
        self.tally.loss_weight += weight

    def calls(self, clients: Sequence[int], payload: Payload, *, model: bool) -> list[Call]:
        """What each client is sent. Those sent the same share one message."""
        router = self.assembly.router
        routing = self.view(router)
        common: Message = {}
        for part in self.assembly.filling("send") if model else ():
            common |= self._declared(part.send(self.view(part)))
        if isinstance(payload, dict):
            common |= self._declared(payload)
        by_group: dict[str, Message] = {}
        calls, downloads = [], self._downloads()
        for client in clients:
            group = router.assign(routing, client) if model else "0"
            if group not in by_group:
                routed = router.extract(routing, group) if model else None
                by_group[group] = common if routed is None else self.shared(routed) | common
            message = by_group[group]
            own = self._declared(payload(client)) if callable(payload) else {}
            if downloads is not None:
                message = {name: sent for name, sent in message.items() if name not in own}
                message = downloads.encoded(message, group, client)
                own = downloads.encoded(own, f"client {client}", client)
            message = message | own if own else message
            calls.append(Call(client, message, group, self.tally.visits[client]))
        return calls

    def exchange(
        self,
        task: str,
        clients: Sequence[int],
        payload: Payload = None,
        *,
        model: bool = False,
        wait: bool = True,
        reliable: bool = False,
    ) -> Replies:
        """Carry out one exchange, and charge its bytes and its time to the round."""
        calls = self.calls(clients, payload, model=model)
        ids = np.array(clients, int)
        self.tally.exchanges += 1
        lost = np.zeros(len(ids), bool)
        if not (reliable or self.observing):
            lost = self.devices.drop_out(ids, self.round, self.tally.exchanges)
        request = Request(
            task=task,
            round=self.round,
            calls=[call for call, gone in zip(calls, lost.tolist(), strict=True) if not gone],
            with_model=model,
            observing=self.observing,
            models=list(self.models),
        )
        replies = self.backend.exchange(request)
        gone = ids[lost].tolist()
        replies.failed += [Reply(client=c, version=self.round, failure=DROPPED_OUT) for c in gone]
        if task == TRAIN:
            self.tally.visits.update(clients)
        elif not self.observing:
            for reply in replies:
                coding.decode_upload(reply.message, self.assembly)
        if (downloads := self._downloads()) is not None:
            downloads.note(calls, [*replies, *replies.failed])
        if calls:
            self._charge(calls, [*replies, *replies.failed], wait=wait)
        return replies

    def _charge(self, calls: Sequence[Call], replies: Sequence[Reply], *, wait: bool) -> None:
        messages = {id(call.message): call.message for call in calls}
        sizes = {key: size(message) for key, message in messages.items()}
        sent = {call.client: sizes[id(call.message)] for call in calls}
        ids, flops, down, up = np.array(
            [(r.client, r.flops, sent[r.client], r.bytes_up) for r in replies]
        ).T
        seconds = self.devices.seconds(ids.astype(int), flops, down, up).tolist()
        for reply, taken in zip(replies, seconds, strict=True):
            reply.bytes_down, reply.seconds = sent[reply.client], taken
        self.tally.bytes_down += int(down.sum())
        self.tally.bytes_up += int(up.sum())
        if wait:
            self.wait_until(self.now + max(seconds))

    def _downloads(self) -> Downloads | None:
        if self.observing or not self.assembly.codecs["down"]:
            return None
        return Downloads(self.assembly, self.view, self.kept.parts, self.tally.memories)

    def _declared(self, message: Message) -> Message:
        wire.check_declared(message, self.assembly, up=False)
        return message
