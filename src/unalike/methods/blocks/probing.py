"""Fit a head to features that were learned without labels."""

from collections.abc import Iterator

from unalike.core.client import Client
from unalike.core.model import Model
from unalike.core.optimizers import Adam
from unalike.core.params import Params
from unalike.core.rows import Rows
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.core.training import Phase, Phases
from unalike.methods.blocks.self_supervised import perceptron

_BATCH = 512


def probe_obstacles(setup: Setup) -> Iterator[str]:
    """Reasons why `probing` cannot serve this run's model."""
    shape = setup.model.architecture
    if len(shape.head) != 2 or shape.output.features.ndim != 2 or shape.output.logits.ndim > 2:
        yield "the head must map one vector to the outputs, with a bias. Add one."


def probing(party: Client | Server, model: Model, rows: Rows, steps: int) -> Phases:
    """Once its phases are trained, `model` has a head that was fitted afresh to the rows."""
    features = party.infer(model, rows).features
    # Centred and about one long, so that one rate serves features of any size.
    centre = features.mean(0)
    length = (features - centre).norm(dim=1).mean().clamp(min=1e-6)
    names = model.architecture.head
    probe = perceptron(party.setup, len(model.weights[names[1]]))
    probe.weights = probe.weights.zeros()
    lesson = Phase(
        model=probe,
        data=Rows.of((features - centre) / length, rows.y),
        columns={"y": rows.y},  # a phase with columns is never augmented
        steps=steps,
        batch_size=_BATCH,
        optimizer=Adam(lr=4 / features.shape[1] ** 0.5),
        anneal=True,
        parts=(),
    )
    yield lesson
    weight, bias = probe.weights.values()
    head = weight / length, bias - weight @ centre / length
    model.weights |= Params(zip(names, head, strict=True))
