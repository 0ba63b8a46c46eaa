"""The one round loop."""

import time
from typing import Any

import torch

from unalike.engine import evaluation
from unalike.engine.coordinator import Coordinator
from unalike.engine.state import Diverged, ServerState, Tally


class Rounds:
    """Plays a method's rounds one by one, and can stop and go on between any two.

    Attributes:
        client_scores: Each client's main personal score at the last evaluation.
    """

    def __init__(self, server: Coordinator) -> None:
        self.server = server
        self.client_scores: list[float] = []

    @torch.no_grad()
    def play(self, *, evaluate: bool) -> dict[str, Any]:
        """Carry out the next round, and return its record.

        Raises:
            Diverged: The server's models are then those from before the round.
        """
        server, assembly = self.server, self.server.assembly
        began, clock = time.perf_counter(), server.now
        before = {name: model.having() for name, model in server.models.items()}
        server.kept.round += 1
        server.tally = tally = Tally()
        try:
            for part in assembly.filling("start") if server.round == 1 else ():
                part.start(server.view(part))
            assembly.driver.drive(server.view(assembly.driver))
        except Diverged:
            server.kept.models = before
            raise
        finally:
            server.backend.end_round()
        federated = not assembly.driver.pools_data
        record: dict[str, Any] = {
            "round": server.round,
            "seconds": time.perf_counter() - began,
            "simulated_seconds": server.now - clock if federated else None,
            "bytes_up": tally.bytes_up if federated else None,
            "bytes_down": tally.bytes_down if federated else None,
            "train_loss": tally.loss_sum / tally.loss_weight if tally.loss_weight else None,
        }
        if tally.dropped:
            record["dropped"] = tally.dropped
        return record | self.evaluate() if evaluate else record

    @torch.no_grad()
    def evaluate(self) -> dict[str, Any]:
        """The `global` and `personal` scores as things stand."""
        scores, self.client_scores = evaluation.evaluate(self.server)
        return scores

    def snapshot(self) -> dict[str, Any]:
        """Everything needed to go on, as a tree of tensors and plain values."""
        return {"server": self.server.kept.snapshot(), "clients": self.server.backend.snapshot()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.server.kept = ServerState.restored(snapshot["server"], self.server.setup)
        self.server.backend.restore(snapshot["clients"])
