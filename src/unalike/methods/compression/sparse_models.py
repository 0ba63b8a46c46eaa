"""Send sparse models, in place of sparse updates."""

import functools
from dataclasses import dataclass
from typing import Any

import scipy.linalg
import torch
from torch import Tensor

from unalike.core import needs
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.options import NonNegative, PositiveShare
from unalike.core.params import Layout, Params
from unalike.core.part import Part, Reducer, Sender
from unalike.core.replies import Replies
from unalike.core.seeds import generator
from unalike.core.server import Server
from unalike.core.training import Step
from unalike.methods.blocks.bits import packed_positions, unpacked_positions
from unalike.methods.blocks.quantisers import Lossy, as_vector, largest, share_of

_SIDE = 32
BLOCK, MEASUREMENTS = _SIDE**2, _SIDE**2 // 2
_ITERATIONS = 200


@dataclass(frozen=True, kw_only=True)
class SoftThreshold(Part):
    """After a plain step, moves each entry of a matrix lr · l1 toward zero, but not past it."""

    l1: float

    def transform(self, grads: Params, step: Step) -> Params:
        matrices = Params({n: v for n, v in step.params.items() if v.ndim > 1})
        return grads + (matrices / step.lr - grads).map(lambda v: v.clamp(-self.l1, self.l1))


@dataclass(frozen=True, kw_only=True)
class Pruned(Lossy):
    """The largest `ratio` of each matrix, and vectors whole."""

    ratio: float

    def encode(self, values: Params, sender: Sender) -> tuple[Params, Any]:
        kept, places = Params(values), {}
        for name, value in values.items():
            if value.ndim > 1 and value.numel():
                chosen = largest(value.flatten(), share_of(value.numel(), self.ratio))
                kept[name], places[name] = value.flatten()[chosen], packed_positions(chosen)
        return kept, places

    def decode(self, values: Params, note: Any, layout: Layout) -> Params:
        whole = Params(values)
        for name, shape, _ in layout.entries:
            if name in note:
                places = unpacked_positions(note[name], len(values[name]))
                whole[name] = values[name].new_zeros(shape).put_(places, values[name])
        return whole


@dataclass(frozen=True, kw_only=True)
class PrunedModel(Pruned, Reducer):
    """A client sends its weights, not their change, so the server subtracts its own."""

    requires = (needs.ROUNDS,)
    denies = (needs.ENCODING, needs.TRUE_UPDATES)

    def encode(self, values: Params, sender: Sender) -> tuple[Params, Any]:
        assert isinstance(sender, Client)
        return super().encode(values + sender.received, sender)

    def reduce(self, channel: str, replies: Replies, server: Server) -> Params:
        return replies.sum(channel).mean - server.model.weights


@dataclass(frozen=True, kw_only=True)
class Sensed(Lossy):
    """Random measurements of each matrix's blocks. What fills no block travels as it is."""

    ratio: float
    packs = True

    def encode(self, values: Params, sender: Sender) -> tuple[Params, Any]:
        vector, filled = as_vector(values), _in_blocks(values.layout)
        return Params(), [measured(vector[filled].view(-1, BLOCK)), vector[~filled]]

    def decode(self, values: Params, note: Any, layout: Layout) -> Params:
        measurements, rest = note
        vector, filled = rest.new_zeros(layout.size), _in_blocks(layout)
        vector[filled] = recovered(measurements, share_of(BLOCK, self.ratio)).flatten()
        vector[~filled] = rest
        return layout.unflatten(vector)


def measured(blocks: Tensor) -> Tensor:
    """A · w for each row w, where A is half the rows of a Hadamard matrix with random signs."""
    hadamard, signs, rows = _sensing(blocks.dtype, blocks.device)
    return _mixed(blocks * signs, hadamard)[:, rows]


def recovered(measurements: Tensor, count: int) -> Tensor:
    """Rows of `count` entries that explain the measurements, by iterative hard thresholding."""
    hadamard, signs, rows = _sensing(measurements.dtype, measurements.device)
    found = blank = measurements.new_zeros(len(measurements), BLOCK)
    for _ in range(_ITERATIONS if len(found) else 0):
        unexplained = blank.index_copy(1, rows, measurements - measured(found))
        guess = found + _mixed(unexplained, hadamard) * signs
        places = guess.abs().topk(count, sorted=False).indices
        found = blank.scatter(1, places, guess.gather(1, places))
    return found


def _mixed(blocks: Tensor, hadamard: Tensor) -> Tensor:
    """The Hadamard matrix of a block is the Kronecker square of a small one."""
    return (hadamard @ blocks.view(-1, _SIDE, _SIDE) @ hadamard).flatten(1)


@functools.cache
def _sensing(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    draw = generator("sensing")
    hadamard, signs = scipy.linalg.hadamard(_SIDE) / _SIDE**0.5, draw.choice([-1, 1], BLOCK)
    rows = torch.tensor(draw.permutation(BLOCK)[:MEASUREMENTS], device=device)
    return torch.tensor(hadamard).to(device, dtype), torch.tensor(signs).to(device, dtype), rows


def _in_blocks(layout: Layout) -> Tensor:
    sizes = [(torch.Size(shape).numel(), len(shape) > 1) for _, shape, _ in layout.entries]
    return torch.cat([torch.arange(n) < (n - n % BLOCK) * matrix for n, matrix in sizes])


@method(
    family="compression",
    paper="inspired by Shah and Lau, 2021",
    basis="outline",
    tuned=("l1",),
)
def sparse_recon(
    ratio: PositiveShare = 0.1, l1: NonNegative = 1e-4, reconstruct: bool = False
) -> Method:
    """Clients train toward a sparse model, and only the largest `ratio` of each matrix travels.

    Each step ends with a soft threshold for the penalty l1 · ‖w‖₁, which is exact for plain SGD.
    The mean of the clients' sparse models is denser, so the server prunes what it sends, and it is
    that mean which is scored. With `reconstruct` it instead sends 512 random measurements of each
    1,024 weights, from which clients recover a sparse model in 200 steps of hard thresholding.
    That costs half a dense download, whatever the ratio.
    """
    down = (Sensed if reconstruct else Pruned)(ratio=ratio, direction="down")
    return Method(SoftThreshold(l1=l1), PrunedModel(ratio=ratio), down)
