"""The one client loop. It trains a stack of jobs as one tensor program, or a single job plainly."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unalike.core.params import Params
from unalike.core.setup import Setup
from unalike.engine.axis import Axis, StackedAxis
from unalike.engine.batches import Batches, Padding
from unalike.engine.job import Job
from unalike.engine.replica import Replicas
from unalike.engine.rules import Masks
from unalike.engine.step import Frame, Gradient, Shaping


class Execution(NamedTuple):
    """How a stack is run. With no `masks`, the model's calls are left entirely to torch."""

    stacked: bool
    padding: Padding
    masks: Masks | None


@torch.no_grad()
def fit(jobs: Sequence[Job], setup: Setup, replicas: Replicas, how: Execution) -> None:
    """Train `jobs`, which have one signature, and leave the results on each."""
    lead = jobs[0]
    stack = _Stack(jobs)
    shaping = Shaping(jobs, setup, replicas, how.masks)
    batches = Batches(jobs, how.padding)
    direct = lead.optimizer.is_plain and not (shaping.estimator or shaping.transforms)
    rows, flops = np.zeros(len(jobs), int), np.zeros(len(jobs))
    losses: list[tuple[slice, Tensor, np.ndarray]] = []
    for done, batch in enumerate(batches):
        live = batch.live
        lr = lead.lr
        if lead.phase.anneal:
            lr *= (1 + math.cos(math.pi * done / batches.steps[0])) / 2
        params = {name: value[live] for name, value in stack.params.items()}
        buffers = {name: value[live] for name, value in stack.buffers.items()}
        with StackedAxis(len(batch.sizes)) if how.stacked else Axis() as axis:
            frame = Frame(shaping, axis, batch, buffers, lr)
            found = frame.gradient(params) if direct else frame.direction(params)
        if isinstance(found, Gradient):
            _descend(params, found, lr)
        else:
            stack.optimise(params, found, live, lr)
        rows[live] += batch.sizes
        flops[live] += frame.flops * batch.sizes
        if frame.loss is not None:
            losses.append((live, frame.loss, batch.sizes))
    stack.hand_back()
    totals = zip(batches.steps.tolist(), rows.tolist(), flops.tolist(), strict=True)
    for job, total, loss_sum in zip(jobs, totals, _loss_sums(losses, len(jobs)), strict=True):
        job.steps, job.rows, job.flops = total
        job.loss_sum = loss_sum


def _descend(params: dict[str, Tensor], gradient: Gradient, lr: float) -> None:
    """Plain SGD, in which a linear layer's gradient is never formed."""
    for name, left, right in gradient.factors:
        params[name].baddbmm_(left, right, alpha=-lr)
    for name, grad in gradient.dense.items():
        params[name].add_(grad, alpha=-lr)


def _loss_sums(losses: list[tuple[slice, Tensor, np.ndarray]], clients: int) -> list[float]:
    """Each client's loss over all its rows, read from the device in one go."""
    if not losses:
        return [0.0] * clients
    means = torch.cat([loss for _, loss, _ in losses]).double().cpu().numpy()
    owners = np.concatenate([np.arange(live.start, live.stop) for live, _, _ in losses])
    sizes = np.concatenate([sizes for _, _, sizes in losses])
    return np.bincount(owners, means * sizes, clients).tolist()  # type: ignore[no-any-return, unused-ignore]


class _Stack:
    """The weights and the optimiser's moments of some jobs, each with a leading client axis."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs, self._optimizer = jobs, jobs[0].optimizer
        self.params: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self._names: dict[str, tuple[str, ...]] = {}
        for prefix, model in jobs[0].models.items():
            shape = model.architecture
            trained = shape.parameters if prefix else jobs[0].trainable
            self._names[prefix] = (*trained, *shape.buffers, *shape.counters)
            weights = [job.models[prefix].weights for job in jobs]
            for name in self._names[prefix]:
                kind = self.params if name in trained else self.buffers
                kind[prefix + name] = _stacked([each[name] for each in weights])
        kept = [job.phase.memory or {} for job in jobs]
        self._moments = {
            name: {
                moment: _stacked([memory.get(f"{name}:{moment}", blank) for memory in kept])
                for moment in self._optimizer.moments
                for blank in [torch.zeros_like(value[0])]
            }
            for name, value in self.params.items()
        }
        device = jobs[0].data.source.x.device
        self._counts = torch.tensor([float(m.get("steps", 0)) for m in kept], dtype=torch.float64)
        self._counts = self._counts.to(device)

    def optimise(
        self, params: dict[str, Tensor], grads: dict[str, Tensor], live: slice, lr: float
    ) -> None:
        """One step of the optimiser. As in torch, a parameter with no gradient is left alone."""
        if self._optimizer.clip is not None:
            grads = self._clipped(grads, self._optimizer.clip)
        count = self._counts[live].add_(1)
        for name, grad in grads.items():
            moments = {moment: value[live] for moment, value in self._moments[name].items()}
            self._optimizer.step(params[name], grad, moments, lr, count)

    def hand_back(self) -> None:
        """Give each job's models their rows of the stack."""
        stored = self.params | self.buffers
        for prefix, names in self._names.items():
            columns = [stored[prefix + name].unbind() for name in names]
            for job, *values in zip(self._jobs, *columns, strict=True):
                model = job.models[prefix]
                model.weights = Params(model.weights)
                model.weights.update(zip(names, values, strict=True))
        for k, job in enumerate(self._jobs):
            if (memory := job.phase.memory) is not None:
                memory["steps"] = int(self._counts[k])
                for name, moments in self._moments.items():
                    memory.update({f"{name}:{m}": value[k] for m, value in moments.items()})

    def _clipped(self, grads: dict[str, Tensor], bound: float) -> dict[str, Tensor]:
        """Each client's gradient of each model, scaled to a norm of at most `bound`."""
        clipped = {}
        for prefix, names in self._names.items():
            own = {prefix + n: grads[prefix + n] for n in names if prefix + n in grads}
            if own:
                norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in own.values()])
                scale = (bound / (norms.norm(dim=0) + 1e-6)).clamp(max=1)
                clipped |= {n: g * scale.view(-1, *[1] * (g.ndim - 1)) for n, g in own.items()}
        return clipped


def _stacked(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    if all(tensor is first for tensor in tensors):
        return first.expand(len(tensors), *first.shape).clone(memory_format=torch.contiguous_format)
    return torch.stack(tensors).contiguous()
