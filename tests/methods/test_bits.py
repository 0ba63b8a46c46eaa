"""Whole numbers in few bits."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unalike.methods.blocks.bits import packed, packed_positions, unpacked, unpacked_positions


@given(st.lists(st.integers(0, 3) | st.integers(0, 2**40), max_size=40))
def test_numbers_come_back_and_take_no_more_than_their_width(numbers):
    data = packed(torch.tensor(numbers, dtype=torch.int64))
    assert data.dtype == torch.uint8 and unpacked(data, len(numbers)).tolist() == numbers
    assert len(data) <= 1 + math.ceil(len(numbers) * max(numbers, default=0).bit_length() / 8)


def test_a_flag_takes_a_bit():
    flags = torch.arange(800) % 3 == 0
    assert len(packed(flags)) == 1 + 100 and torch.equal(unpacked(packed(flags), 800), flags.long())


@pytest.mark.parametrize("p", [0.001, 0.01, 0.1])
def test_random_positions_cost_little_more_than_their_entropy(p):
    size = round(3000 / p)
    positions = (torch.rand(size, generator=torch.Generator().manual_seed(0)) < p).nonzero()[:, 0]
    data = packed_positions(positions)
    assert torch.equal(unpacked_positions(data, len(positions)), positions)
    entropy = -(p * math.log2(p) + (1 - p) * math.log2(1 - p)) / p
    assert entropy - 0.1 < 8 * len(data) / len(positions) < entropy + 0.2
