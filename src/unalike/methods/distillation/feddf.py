"""FedDF."""

from dataclasses import dataclass

import torch

from unalike.core import needs
from unalike.core.method import Method, method
from unalike.core.optimizers import Adam
from unalike.core.options import Count, Positive, Whole
from unalike.core.part import Part, weights_in
from unalike.core.replies import Replies
from unalike.core.server import Server
from unalike.core.training import Phase
from unalike.methods.blocks.distillation import Imitate
from unalike.models.tasks import class_logits


@dataclass(frozen=True, kw_only=True)
class EnsembleDistillation(Part):
    steps: int
    lr: float
    batch_size: int
    mixes_models = True
    requires = (
        needs.PUBLIC_DATA,
        needs.CLASSES,
        needs.WHOLE_MODEL,
        needs.TRUE_UPDATES,
        needs.ROUTING,
        needs.ROUNDS,
    )

    def filter(self, replies: Replies, server: Server) -> Replies:
        """Note what each client's model says of the public rows, while the old model is at hand."""
        assert server.setup.public is not None
        for reply in replies:
            trained = server.model.having(server.model.weights + weights_in(reply.message))
            logits = class_logits(server.infer(trained, server.setup.public).logits)
            server.memory.setdefault("logits", []).append(logits)
        return replies

    def conclude(self, replies: Replies, server: Server) -> None:
        for model in server.models.values() if "logits" in server.memory else ():
            lesson = Phase(
                model=model,
                data=server.setup.public,
                columns={"teacher": torch.stack(server.memory["logits"]).mean(0)},
                parts=(Imitate(),),
                steps=self.steps,
                batch_size=self.batch_size,
                optimizer=Adam(lr=self.lr),
                anneal=True,
            )
            server.fit(lesson)


@method(
    family="distillation",
    paper="Lin et al., 2020",
    basis="recalled",
    scenario={"options": {"steps": 5}},
    suits=("label",),
    tuned=("lr",),
)
def feddf(steps: Whole = 100, lr: Positive = 1e-3, batch_size: Count = 128) -> Method:
    """After averaging, the server distils the clients' mean logits on public rows into its model.

    It uses Adam with cosine decay, and no public label. With several architectures, each is
    averaged on its own and learns from all. Unlike the paper's, it never stops early.
    """
    return Method(EnsembleDistillation(steps=steps, lr=lr, batch_size=batch_size))
