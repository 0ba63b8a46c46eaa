"""Scores on the clients' test rows: of the shared model, and of the model that each ends with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from unalike.core.model import Model
from unalike.core.setup import Task
from unalike.engine.coordinator import Coordinator
from unalike.engine.exchange import PERSONAL, SCORE, SHARED, Request

Evidence = Mapping[str, Tensor]


def shared_model(server: Coordinator) -> Model | None:
    """The one whole model that all clients share, if there is one."""
    observer = server.observer()
    whole = len(server.models) == 1 and not server.assembly.private_names(server.model.architecture)
    model = server.model.having() if whole else None
    for part in server.assembly.filling("observe"):
        model = part.observe(model, observer.view(part))
    return model


def client_model(server: Coordinator, client: int) -> Model:
    """The model that a client predicts with."""
    if not server.assembly.personalises and (model := shared_model(server)) is not None:
        return model
    return server.backend.client_model(_request(server, [client], None, personal=True))


def evaluate(
    server: Coordinator, *, validating: bool = False
) -> tuple[dict[str, Any], list[Evidence]]:
    """The `global` and `personal` scores, and what each client said of its own model."""
    model = shared_model(server)
    personal = model is None or server.assembly.personalises
    request = _request(server, range(server.setup.clients), model, personal=personal)
    request = replace(request, validating=validating)
    messages = [reply.message for reply in server.backend.exchange(request)]
    task = server.setup.task
    shared = None if model is None else _pooled(task, [m[SHARED] for m in messages])
    own = [message[PERSONAL if personal else SHARED] for message in messages]
    pooled = _pooled(task, own) if personal else shared
    scored = [task.main(evidence) for evidence in own if rows_in(evidence)]
    if pooled is not None:
        worst = min if task.higher_is_better else max
        pooled = pooled | {"mean": math.fsum(scored) / len(scored), "worst": worst(scored)}
    return {"global": shared, "personal": pooled}, own


def _request(
    server: Coordinator, clients: Sequence[int], model: Model | None, *, personal: bool
) -> Request:
    calls = server.observer().calls(clients, None, model=personal)
    if model is not None:
        calls = [call._replace(message=call.message | {SHARED: model.weights}) for call in calls]
    return Request(task=SCORE, round=server.round, calls=calls, with_model=personal, observing=True)


def _pooled(task: Task, evidence: Sequence[Evidence]) -> dict[str, float] | None:
    joined = {name: torch.cat([each[name] for each in evidence]) for name in evidence[0]}
    return task.scores(joined) if rows_in(joined) else None


def rows_in(evidence: Evidence) -> int:
    return len(next(iter(evidence.values())))
