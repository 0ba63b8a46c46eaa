"""The state of every client that has any. One that was never asked costs nothing."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from unalike.core.client import Scopes
from unalike.core.message import map_tensors


class Store:
    """Threads may use it at once, each for clients of its own."""

    def __init__(self) -> None:
        self._kept: dict[int, Scopes] = {}
        self._held: dict[int, Scopes] = {}
        self._memories: dict[int, Scopes] = {}

    def state(self, client: int) -> Scopes:
        return self._kept.get(client, {})

    def memories(self, client: int) -> Scopes:
        return self._memories.setdefault(client, {})

    def hold(self, client: int, changed: Scopes) -> None:
        """Set new state aside until `settle` decides on it."""
        self._held[client] = map_tensors(changed, _alone)

    def keep(self, client: int, changed: Scopes) -> None:
        self._kept[client] = self.state(client) | map_tensors(changed, _alone)

    def settle(self, accepted: Iterable[int], rejected: Iterable[int]) -> None:
        for client in accepted:
            if client in self._held:
                self._kept[client] = self.state(client) | self._held.pop(client)
        for client in rejected:
            self._held.pop(client, None)

    def forget_round(self) -> None:
        self._memories.clear()

    def snapshot(self) -> Any:
        return {"kept": dict(sorted(self._kept.items())), "held": dict(sorted(self._held.items()))}

    def restore(self, snapshot: Any) -> None:
        self._kept, self._held = dict(snapshot["kept"]), dict(snapshot["held"])


def _alone(tensor: Tensor) -> Tensor:
    """A copy of a row of a stack, which would otherwise keep the whole stack alive."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
