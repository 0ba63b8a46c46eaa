"""A head for features that were learned without labels."""

from collections.abc import Iterable
from dataclasses import dataclass

from unalike.core import needs
from unalike.core.optimizers import Adam
from unalike.core.params import Params
from unalike.core.part import Part
from unalike.core.replies import Replies
from unalike.core.rows import Rows
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.core.training import Phase
from unalike.methods.blocks.self_supervised import perceptron

_BATCH = 512


@dataclass(frozen=True, kw_only=True)
class LinearProbe(Part):
    """After each round, the server fits the head afresh to the labelled public rows' features."""

    steps: int
    requires = (needs.PUBLIC_LABELS, needs.BODY, needs.WHOLE_MODEL)

    def check(self, setup: Setup) -> Iterable[str]:
        shape = setup.model.architecture
        if len(shape.head) != 2 or shape.output.features.ndim != 2 or shape.output.logits.ndim > 2:
            yield "the head must map one vector to the outputs, with a bias. Add one."

    def conclude(self, replies: Replies, server: Server) -> None:
        model, rows = server.model, server.setup.labelled_public
        features = server.infer(model, rows).features
        # Centred and about one long, so that one rate serves features of any size.
        centre = features.mean(0)
        length = (features - centre).norm(dim=1).mean().clamp(min=1e-6)
        names = model.architecture.head
        probe = perceptron(server.setup, len(model.weights[names[1]]))
        probe.weights = probe.weights.zeros()
        lesson = Phase(
            model=probe,
            data=Rows.of((features - centre) / length, rows.y),
            columns={"y": rows.y},  # a phase with columns is never augmented
            steps=self.steps,
            batch_size=_BATCH,
            optimizer=Adam(lr=4 / features.shape[1] ** 0.5),
            anneal=True,
        )
        server.fit(lesson)
        weight, bias = probe.weights.values()
        head = weight / length, bias - weight @ centre / length
        model.weights |= Params(zip(names, head, strict=True))
