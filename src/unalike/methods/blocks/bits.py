"""Whole numbers in few bits. What comes out is a tensor of bytes, so its size is the real one."""

import numpy as np
import torch
from torch import Tensor

_UNARY = 0x80


def packed(numbers: Tensor) -> Tensor:
    """A vector of flags, or of numbers from 0 up, in the shortest of a family of codes.

    The first byte gives a width, and each number's lowest bits follow in that width. If any number
    has higher bits, all numbers' follow in unary: this is Rice's form of the Golomb code.
    """
    values = numbers.cpu().numpy()
    values = values.view(np.uint8) if values.dtype == bool else values
    widest = int(values.max(initial=0)).bit_length()
    costs = [len(values) * (k + 1) + int((values >> k).sum()) for k in range(widest - 1)]
    fixed = len(values) * widest <= min(costs, default=np.inf)
    width = widest if fixed else costs.index(min(costs))
    planes = [(values >> k & 1).astype(np.uint8) for k in range(width)]
    if not fixed:
        ends = np.cumsum((values >> width).astype(np.int64) + 1)
        planes.append(np.zeros(ends[-1], np.uint8))
        planes[-1][ends - 1] = 1
    head = np.unpackbits(np.array([width if fixed else width | _UNARY], np.uint8))
    return torch.from_numpy(np.packbits(np.concatenate([head, *planes]))).to(numbers.device)


def unpacked(data: Tensor, count: int) -> Tensor:
    """The `count` numbers that `packed` was given."""
    octets = data.cpu().numpy()
    width, bits = int(octets[0]) & ~_UNARY, np.unpackbits(octets[1:])
    values = np.zeros(count, np.int64)
    if octets[0] & _UNARY:
        values += np.diff(np.flatnonzero(bits[width * count :].view(bool)), prepend=-1) - 1
    for plane in bits[: width * count].reshape(width, count)[::-1]:
        values = values << 1 | plane
    return torch.from_numpy(values).to(data.device)


def packed_signs(values: Tensor) -> Tensor:
    """A bit for each value. Zero counts as negative."""
    return packed(values > 0)


def unpacked_signs(data: Tensor, count: int) -> Tensor:
    """1 or −1 for each value."""
    return 2 * unpacked(data, count) - 1


def packed_positions(positions: Tensor) -> Tensor:
    """Rising positions, as the gaps between them."""
    return packed(positions.diff(prepend=positions.new_full((1,), -1)) - 1)


def unpacked_positions(data: Tensor, count: int) -> Tensor:
    return (unpacked(data, count) + 1).cumsum(0) - 1
