"""The one round loop."""

import math
import time
from typing import Any

import torch

from unalike.engine import evaluation
from unalike.engine.coordinator import Coordinator
from unalike.engine.state import Diverged, ServerState, Tally


class Rounds:
    """Plays a method's rounds one by one, and can stop and go on between any two.

    Attributes:
        evidence: What each client said of its test rows at the last evaluation.
    """

    def __init__(self, server: Coordinator, *, validates: bool) -> None:
        self.server, self._validates = server, validates
        self.evidence: list[evaluation.Evidence] = []

    @property
    def client_scores(self) -> list[float]:
        """Each client's main personal score at the last evaluation."""
        main = self.server.setup.task.main
        return [main(each) if evaluation.rows_in(each) else math.nan for each in self.evidence]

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
            for part in assembly.filling("prepare"):
                part.prepare(server.view(part))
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
        """The `global` and `personal` scores as things stand, and the same under `validation`."""
        scores, self.evidence = evaluation.evaluate(self.server)
        if self._validates:
            scores["validation"] = evaluation.evaluate(self.server, validating=True)[0]
        return scores

    def snapshot(self) -> dict[str, Any]:
        """Everything needed to go on, as a tree of tensors and plain values."""
        return {"server": self.server.kept.snapshot(), "clients": self.server.backend.snapshot()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.server.kept = ServerState.restored(snapshot["server"], self.server.setup)
        self.server.backend.restore(snapshot["clients"])
