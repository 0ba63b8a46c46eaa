"""Dropout whose masks belong to the client, whatever its place in a stack."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from unalike.engine.rules.mode import Rules, rule

# For each kind that drops whole channels, the dimensions of one channel.
_CHANNEL_DIMS = {F.dropout1d: 1, F.dropout2d: 2, F.dropout3d: 3}


@rule(F.dropout, *_CHANNEL_DIMS)
def dropout(
    rules: Rules,
    kind: Any,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Tensor:
    if not training or p == 0:
        return input
    spread = min(_CHANNEL_DIMS.get(kind, 0), input.ndim - 1)
    if kind is F.dropout2d:  # torch takes even a 3-D input to open with batch and channel
        spread = max(input.ndim - 2, 0)
    with rules.axis.paused():
        draws = rules.masks.draw(rules.live, (*input.shape[: input.ndim - spread], *[1] * spread))
        if draws is None:
            return input
        mask = draws.ge_(p).to(input.dtype).mul_(1 / (1 - p) if p < 1 else 0)
    return input.mul_(rules.axis.hide(mask)) if inplace else input * rules.axis.hide(mask)
