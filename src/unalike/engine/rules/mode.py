"""The mode that sends a model's calls to the engine's rules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from unalike.engine.axis import Axis
from unalike.engine.factored import Factored

F = TypeVar("F", bound=Callable[..., Any])
_RULES: dict[Any, Callable[..., Any]] = {}


def rule(*functions: Any) -> Callable[[F], F]:
    """Decorate a rule for `functions`. It is given the mode, the function and its arguments, and
    returns None to leave the call to torch."""

    def decorate(handler: F) -> F:
        _RULES.update(dict.fromkeys(functions, handler))
        return handler

    return decorate


class Use(NamedTuple):
    """One use of a linear layer's weight, whose gradient is (gradient of `output`)ᵀ · `input`."""

    name: str
    input: Tensor
    output: GradientEdge


class Masks:
    """Each client's own generator of dropout masks; with no seeds, dropout is switched off.

    Attributes:
        wanted: Whether any mask was asked for.
    """

    def __init__(self, seeds: Callable[[], Sequence[int]] | None, device: torch.device) -> None:
        self.wanted = False
        self._seeds = seeds
        self._device = device
        self._generators: list[torch.Generator] = []

    def draw(self, live: slice, shape: Sequence[int]) -> Tensor | None:
        """Uniform numbers of this shape for each live client."""
        self.wanted = True
        if self._seeds is None:
            return None
        if not self._generators:
            self._generators = [torch.Generator(self._device).manual_seed(s) for s in self._seeds()]
        draws = [torch.rand(shape, generator=g, device=g.device) for g in self._generators[live]]
        return torch.stack(draws)


class Rules(TorchFunctionMode):
    """While active, calls that have a rule go to it.

    Attributes:
        recorded: The names, by `id`, of weights whose linear uses go to `uses` and not to autograd.
        factored: Those of them that are held as factors.
        twice: Whether a gradient of what runs will be differentiated again.
    """

    def __init__(self, axis: Axis, masks: Masks, live: slice) -> None:
        super().__init__()
        self.axis = axis
        self.masks = masks
        self.live = live
        self.recorded: dict[int, str] = {}
        self.factored: Mapping[str, Factored] = {}
        self.uses: list[Use] = []
        self.twice = False

    @contextmanager
    def differentiating_twice(self) -> Iterator[None]:
        """Leave every weight's gradient to autograd, and use no fused kernel."""
        before, self.recorded, self.twice = (self.recorded, self.twice), {}, True
        try:
            yield
        finally:
            self.recorded, self.twice = before

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        handler = _RULES.get(func)
        if handler is not None and (result := handler(self, func, *args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)
