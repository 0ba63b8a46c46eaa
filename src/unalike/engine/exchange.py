"""An exchange: ask some clients to do a named task, and take their replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from unalike.core.message import Message
from unalike.core.model import Model
from unalike.core.replies import Replies

# The engine's own tasks. A part's is named "its scope.its method".
TRAIN, SCORE, COUNT = "train", "score", "count"
SHARED, PERSONAL = "global", "personal"


class Call(NamedTuple):
    """What one client is sent."""

    client: int
    message: Message
    group: str = "0"
    visit: int = 0


@dataclass(frozen=True, kw_only=True)
class Request:
    """One exchange.

    Attributes:
        with_model: Whether each call carries the model that the router chose.
        observing: Whether it is part of an evaluation, which changes no client's state.
        validating: Whether scores are of the validation rows, in place of the test rows.
    """

    task: str
    round: int
    calls: Sequence[Call]
    with_model: bool = False
    observing: bool = False
    validating: bool = False


class Backend(Protocol):
    """Where the clients run."""

    def exchange(self, request: Request) -> Replies:
        """The replies, in the order of the calls. State from training is held until `settle`."""

    def settle(self, accepted: Sequence[int], rejected: Sequence[int]) -> None:
        """Keep the held state of some clients, and drop that of others."""

    def end_round(self) -> None:
        """Let clients forget what they held for the round only."""

    def client_model(self, request: Request) -> Model:
        """The model that the one client of a scoring request predicts with."""

    def snapshot(self) -> Any:
        """All clients' state, as a tree."""

    def restore(self, snapshot: Any) -> None: ...
