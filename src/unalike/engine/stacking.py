"""How wide stacks are, and who shares one. Both follow from the set-up, never from a timing."""

import math
from collections.abc import Hashable, Sequence

from unalike.core.setup import Setup

# The bytes that a stack's weights and activations may take: about a core's share of the cache, and
# a part of a GPU's memory.
_BUDGET = {"cpu": 12 * 2**20, "cuda": 4 * 2**30}
_WIDEST = {"cpu": 64, "cuda": 1024}
# Past this many bytes for one client, its own matrix products already keep a core busy.
_LARGE = 128 * 2**20


def default_width(setup: Setup, largest_client: int, cores: int) -> int:
    """The most clients in one stack: what fits the budget and leaves every core some work."""
    batch = min(setup.batch_size, largest_client)
    shapes = [model.architecture for model in setup.models.values()]
    each = max(4 * (a.initial.layout.size + 3 * batch * a.width) for a in shapes)
    device = setup.device.type
    fits = max(_BUDGET[device] // each, 1 if each > _LARGE else 4)
    return min(fits, _WIDEST[device], math.ceil(setup.cohort / (cores if device == "cpu" else 1)))


def stacks(kinds: Sequence[Hashable], sizes: Sequence[int], width: int) -> list[list[int]]:
    """Positions in stacks of one kind each and of like size, the one with most work first."""
    groups: dict[Hashable, list[int]] = {}
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        groups.setdefault(kinds[position], []).append(position)
    made = []
    for members in groups.values():
        count = math.ceil(len(members) / width)
        cuts = [len(members) * k // count for k in range(count + 1)]
        made += [members[cuts[k] : cuts[k + 1]] for k in range(count)]
    return sorted(made, key=lambda stack: -sum(sizes[position] for position in stack))
