"""How much each parameter matters to some rows: the diagonal of the empirical Fisher matrix."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from unalike.core.model import Model
from unalike.core.params import Params, weighted_sum
from unalike.core.rows import Rows
from unalike.core.seeds import seeded
from unalike.core.setup import Setup

_VALUES_AT_ONCE = 2**22

Losses = Callable[[dict[str, Tensor], Tensor, Tensor], Tensor]
"""The summed loss of some inputs and targets, with the given parameters changed."""


def fisher(model: Model, rows: Rows, setup: Setup) -> Params:
    """The mean over `rows` of each row's own gradient squared, in evaluation mode.

    It is the work of about three forward passes, which a client adds to its `flops`.
    """
    shape = model.architecture
    module, size = shape.replica().eval(), max(1, _VALUES_AT_ONCE // shape.width)

    def losses(changed: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        weights = dict(model.weights | changed)
        logits = functional_call(module, weights, x.to(shape.input_dtype, copy=True))
        return setup.task.loss(logits, y).sum()

    total = model.params.zeros()
    draws = seeded(setup.seed, "fisher") if shape.draws_when_scoring else nullcontext()
    # cuDNN has no gradient for a recurrent layer in evaluation mode.
    kernels = torch.backends.cudnn.flags(False) if shape.sample.is_cuda else nullcontext()
    with torch.enable_grad(), draws, kernels:
        for start in range(0, len(rows), size):
            x, y = rows[start : start + size].take()
            squares = _of_linear_layers(module, losses, model.params, x, y)
            total += squares | _of_any(losses, model.params.without(squares), x, y)
    return total / max(len(rows), 1)


def _of_linear_layers(
    module: nn.Module, losses: Losses, params: Params, x: Tensor, y: Tensor
) -> Params:
    """A row's gradient there is an outer product g·xᵀ, so the squares sum to one matrix product."""
    leaves = params.map(lambda value: value.detach().requires_grad_())
    names = {id(leaf): name for name, leaf in leaves.items()}
    uses: list[tuple[str, Tensor, Tensor]] = []

    def note(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if output.shape[:-1] == (len(x),):
            pairs = (layer.weight, given[0].detach()), (layer.bias, output.new_ones(len(x)))
            uses.extend((names[id(w)], inputs, output) for w, inputs in pairs if id(w) in names)
        return output.clone()  # the next layer may work in place

    hooks = [m.register_forward_hook(note) for m in module.modules() if type(m) is nn.Linear]
    total = losses(leaves, x, y)
    for hook in hooks:
        hook.remove()
    wanted = [value for name, _, output in uses for value in (leaves[name], output)]
    found = torch.autograd.grad(total, wanted, materialize_grads=True) if uses else ()
    squares = Params()
    for (name, inputs, _), whole, slopes in zip(uses, found[::2], found[1::2], strict=True):
        # A weight that is also used elsewhere has more to its gradient than this product.
        if (slopes.T @ inputs - whole).norm() <= 1e-4 * whole.norm():
            squares[name] = slopes.square().T @ inputs.square()
    return squares


def _of_any(losses: Losses, params: Params, x: Tensor, y: Tensor) -> Params:
    """The summed squares, from each row's own gradient."""
    if not params:
        return params

    def together(x: Tensor, y: Tensor) -> Params:
        each = vmap(grad(losses), (None, 0, 0))(dict(params), x[:, None], y[:, None])
        return Params(each).map(lambda value: value.square().sum(0))

    def alone(x: Tensor, y: Tensor) -> Params:
        leaves = params.map(lambda value: value.detach().requires_grad_())
        found = torch.autograd.grad(losses(leaves, x, y), [*leaves.values()], allow_unused=True)
        pairs = zip(leaves, found, strict=True)
        return Params({name: g.to_dense().square() for name, g in pairs if g is not None})

    def summed(squares: Callable[[Tensor, Tensor], Params], size: int) -> Params:
        pieces = zip(x.split(size), y.split(size), strict=True)
        return weighted_sum((squares(*piece), 1.0) for piece in pieces)

    try:
        return summed(together, max(1, _VALUES_AT_ONCE // params.layout.size))
    except RuntimeError:  # not every layer can be vectorised
        return summed(alone, 1)
