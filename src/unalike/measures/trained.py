"""Measures of what a model makes of the clients."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from unalike.core.rows import Rows
from unalike.core.seeds import generator
from unalike.measures.evidence import (
    MEASURES,
    MODEL,
    Evidence,
    Measure,
    Result,
    Unavailable,
    result,
)

MOST_TRAVELLERS = 200
_ROWS_AT_ONCE = 256


def _inputs(module: nn.Module, rows: Rows) -> tuple[Tensor, Tensor]:
    x, y = rows.take()
    embeds = any(isinstance(layer, nn.Embedding) for layer in module.modules())
    return x.long() if embeds and not x.is_floating_point() else x.to(
        next(module.parameters()).dtype
    ), y


def _batches(rows: Rows, size: int) -> Iterator[Rows]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


@torch.no_grad()
def _scores(evidence: Evidence, module: nn.Module) -> np.ndarray:
    """The model's main score on each client's test rows; NaN where it has none."""
    task, found = evidence.models.task, []
    for client in range(evidence.clients):
        batches = (
            _inputs(module, b)
            for b in _batches(evidence.federation.test_rows(client), _ROWS_AT_ONCE)
        )
        pieces = [task.evidence(module(x), y) for x, y in batches]
        joined = {
            name: torch.cat([piece[name] for piece in pieces]) for name in (pieces or [{}])[0]
        }
        found.append(task.main(joined) if pieces else np.nan)
    if np.isfinite(found).sum() < 2:
        raise Unavailable("This measure needs test rows at two clients or more.")
    return np.array(found)


@torch.enable_grad()
def _gradient(evidence: Evidence, module: nn.Module, rows: Rows) -> Tensor:
    """Of the mean loss, in evaluation mode."""
    params, total = [p for p in module.parameters() if p.requires_grad], torch.zeros(())
    for x, y in (_inputs(module, batch) for batch in _batches(rows, _ROWS_AT_ONCE)):
        grads = torch.autograd.grad(
            evidence.models.task.loss(module(x), y).sum(), params, materialize_grads=True
        )
        total = total + torch.cat([grad.flatten() for grad in grads]).double()
    return total / len(rows)


def _outer(evidence: Evidence, module: nn.Module) -> np.ndarray:
    """‖g_k − g‖² for each client. It takes two passes, and so holds one gradient at a time."""
    federation = evidence.federation
    overall = _gradient(evidence, module, federation.pooled)
    own = (
        _gradient(evidence, module, federation.training_rows(k)) for k in range(evidence.clients)
    )
    return np.array([float((grad - overall).square().sum()) for grad in own])


@MEASURES.register(family="by a model", basis=MODEL)
def model_travelling() -> Measure:
    """Train on one client and score on the others: the matrix, and the mean loss away from home."""

    def take(evidence: Evidence) -> Result:
        if evidence.clients > MOST_TRAVELLERS:
            raise Unavailable(f"model-travelling takes up to {MOST_TRAVELLERS} clients.")
        models = evidence.models
        matrix = np.array([_scores(evidence, models.alone(k)) for k in range(evidence.clients)])
        away = np.nanmean(np.where(np.eye(len(matrix)), np.nan, matrix), axis=1)
        lost = (matrix.diagonal() - away) * (1 if models.task.higher_is_better else -1)
        return result(np.nanmean(lost), lost, matrix=matrix)

    return Measure(take=take)


@MEASURES.register(family="by a model", basis=MODEL)
def dataskew() -> Measure:
    """The largest gap between two clients in the shared model's score, over its mean score."""

    def take(evidence: Evidence) -> Result:
        each = _scores(evidence, evidence.models.stages[-1])
        return result((np.nanmax(each) - np.nanmin(each)) / (np.nanmean(each) or np.nan), each)

    return Measure(take=take)


@MEASURES.register(family="by a model", basis=MODEL)
def inner_variation() -> Measure:
    """E‖g_batch − g_k‖²: how far the gradient of a batch strays from its client's."""

    def take(evidence: Evidence) -> Result:
        module, each = evidence.models.stages[-1], []
        for client in range(evidence.clients):
            rows = evidence.federation.training_rows(client)
            own, size = (
                _gradient(evidence, module, rows),
                min(evidence.models.batch_size, len(rows)),
            )
            rows = rows[
                generator("batches", client).permutation(len(rows))[: len(rows) // size * size]
            ]
            strays = [
                (_gradient(evidence, module, b) - own).square().sum() for b in _batches(rows, size)
            ]
            each.append(float(torch.stack(strays).mean()))
        return result(np.mean(each), each)

    return Measure(take=take)


@MEASURES.register(family="by a model", basis=MODEL)
def outer_variation() -> Measure:
    """‖g_k − g‖²: how far each client's gradient lies from that of all rows, and the mean."""

    def take(evidence: Evidence) -> Result:
        each = _outer(evidence, evidence.models.stages[-1])
        return result(each.mean(), each)

    return Measure(take=take)


@MEASURES.register(family="by a model", basis=MODEL)
def gradient_bound() -> Measure:
    """The root of the mean outer variation, at its largest over the stages of training."""

    def take(evidence: Evidence) -> Result:
        each = max((_outer(evidence, module) for module in evidence.models.stages), key=np.mean)
        return result(np.sqrt(each.mean()), np.sqrt(each))

    return Measure(take=take)
