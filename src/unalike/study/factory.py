"""A run's models, and workers like its own for other processes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from unalike.core.assembly import Assembly
from unalike.core.errors import InputError
from unalike.core.method import Method
from unalike.core.model import Model
from unalike.core.rows import Schema
from unalike.core.seeds import derive, seeded
from unalike.core.setup import Setup
from unalike.data.federation import Federation
from unalike.engine.worker import Worker
from unalike.models.zoo import Blueprint


@dataclass(frozen=True)
class Factory:
    """Builds the run's models under its seed."""

    blueprints: Sequence[Blueprint]
    schema: Schema
    sample: Tensor
    method: Method
    seed: int

    def initial(self) -> dict[str, Model]:
        seeds = [
            self.seed,
            *(derive(self.seed, "model", k) for k in range(1, len(self.blueprints))),
        ]
        return {str(k): self._model(self.blueprints[k], seed) for k, seed in enumerate(seeds)}

    def fresh(self, number: int) -> Model:
        return self._model(self.blueprints[0], derive(self.seed, "fresh", number), redraw=True)

    def _model(self, blueprint: Blueprint, seed: int, *, redraw: bool = False) -> Model:
        with seeded(seed):
            module = blueprint.build(self.schema)
            if not isinstance(module, nn.Module):
                raise InputError(f"The model must be an nn.Module, not a {type(module).__name__}.")
            model = Model.of(module, self.sample)
            for part in self.method.parts:
                if (rewritten := part.rewrite(model.architecture)) is not None:
                    model = Model.of(rewritten, self.sample)
            if redraw:  # the function may return the same weights whatever the seed
                model = model.redrawn()
        if not model.architecture.parameters:
            raise InputError("The model has no parameter to train.")
        return model


def worker_on(
    federation: Federation, setup: Setup, factory: Factory, device: torch.device
) -> Worker:
    """A worker that shares no model with the one that `setup` belongs to."""
    there = federation if device == federation.device else federation.on(device)
    factory = replace(factory, sample=factory.sample.to(device))
    own = replace(
        setup, models=factory.initial(), fresh=factory.fresh, public=there.public, device=device
    )
    return Worker(there, Assembly(factory.method), own)
