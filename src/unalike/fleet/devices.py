"""Each client's device and link, and the time that they take."""

from dataclasses import dataclass

import numpy as np

from unalike.core.seeds import generator


@dataclass(frozen=True, kw_only=True, eq=False)
class Devices:
    """One value for each client in every array.

    Attributes:
        speed: Sustained floating-point operations a second.
        down, up: Bytes a second that arrive, with packet loss counted.
        round_trip: Seconds of latency for each transfer.
        dropout: The chance that a client fails to answer any one exchange.
    """

    speed: np.ndarray
    down: np.ndarray
    up: np.ndarray
    round_trip: np.ndarray
    dropout: float
    seed: int

    def seconds(
        self,
        clients: np.ndarray,
        flops: np.ndarray | float,
        down: np.ndarray | float,
        up: np.ndarray | float,
    ) -> np.ndarray:
        """The time to download, compute and upload."""
        latency = self.round_trip[clients] * (np.sign(down) + np.sign(up))
        transfer = down / self.down[clients] + up / self.up[clients]
        return np.asarray(latency + transfer + flops / self.speed[clients])

    def drop_out(self, clients: np.ndarray, round: int, exchange: int) -> np.ndarray:
        """Which of the clients fail to answer this exchange of the round."""
        if not self.dropout:
            return np.zeros(len(clients), bool)
        draws = generator(self.seed, "dropout", round, exchange).random(len(self.speed))
        return draws[clients] < self.dropout
