"""Linear layers that clients train without a copy of their weight.

Under plain SGD a client's weight is W₀ + GᵀX, for its past inputs X and its past output gradients
G, times minus the rate. While it has seen few rows, X and G are smaller than the weight, and the
product with W₀ is one large one for the whole stack.
"""

import math

import torch
from torch import Tensor

_ONE_DNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


def pays(weight: Tensor, rows: float) -> bool:
    """Whether factors beat copies, for clients that put about `rows` rows through the layer."""
    outputs, inputs = weight.shape
    return rows * (inputs + outputs) <= 1.5 * inputs * outputs


class Factored:
    """One weight of a stack whose clients all began with `start`.

    Attributes:
        stand_in: What the model holds in its place. It is all NaN, so that any use other than as a
            linear layer's weight spoils the result, and the probe notices.
    """

    def __init__(self, start: Tensor, clients: int, room: int) -> None:
        self.stand_in = start.new_full((), math.nan).expand(clients, *start.shape)
        self._start = start
        self._inputs = start.new_empty(clients, room, start.shape[1])
        self._grads = start.new_empty(clients, room, start.shape[0])
        self._filled = [0] * clients
        self._steps: list[tuple[slice, Tensor, Tensor]] = []

    def linear(self, x: Tensor, bias: Tensor | None, live: slice) -> Tensor:
        """The layer's output for the live clients' inputs, of shape (clients, rows, inputs)."""
        y = self._through(x, self._start, self._inputs, self._grads, live)
        return y if bias is None else y + bias

    def backward(self, grad: Tensor, live: slice) -> Tensor:
        """The gradient of the layer's input, from that of its output."""
        return self._through(grad, self._start.T, self._grads, self._inputs, live)

    def descend(self, grad: Tensor, x: Tensor, lr: float, live: slice) -> None:
        """Take a step, given an input of the layer and the gradient of its output."""
        first = self._level(live)
        last = first + x.shape[1]
        if last > self._inputs.shape[1]:
            self._inputs, self._grads = (
                torch.cat([held, held.new_empty(len(held), last, held.shape[2])], 1)
                for held in (self._inputs, self._grads)
            )
        grad = grad * -lr
        self._inputs[live, first:last], self._grads[live, first:last] = x, grad
        self._filled[live] = [last] * len(x)
        self._steps.append((live, grad, x))

    def weights(self) -> Tensor:
        """Each client's weight."""
        filled = self._level(slice(None))
        return torch.baddbmm(self._start, self._grads[:, :filled].mT, self._inputs[:, :filled])

    def change(self, shares: Tensor) -> Tensor:
        """The clients' changes, added up with these weights."""
        total = torch.zeros_like(self._start)
        for live, grad, x in self._steps:
            total += _product((grad * shares[live, None, None]).flatten(0, 1).T, x.flatten(0, 1).T)
        return total

    def _through(self, x: Tensor, start: Tensor, near: Tensor, far: Tensor, live: slice) -> Tensor:
        # Autograd cannot follow oneDNN.
        y = x @ start.T if torch.is_grad_enabled() else _product(x, start)
        if filled := self._level(live):
            return torch.baddbmm(y, torch.bmm(x, near[live, :filled].mT), far[live, :filled])
        return y

    def _level(self, live: slice) -> int:
        """Pad the live clients' factors with zeros to one length, and return it."""
        filled = self._filled[live]
        longest = max(filled)
        for client, length in enumerate(filled, live.start or 0):
            if length < longest:
                self._inputs[client, length:longest] = self._grads[client, length:longest] = 0
                self._filled[client] = longest
        return longest


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """x · weightᵀ. Where it can, by oneDNN, which on AMD processors is twice as fast as MKL."""
    if _ONE_DNN and x.is_cpu and x.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T
