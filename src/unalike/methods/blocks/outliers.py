"""What rules that withstand `f` bad updates have in common."""

from collections.abc import Iterable
from dataclasses import dataclass

from unalike.core import needs
from unalike.core.part import Part
from unalike.core.setup import Setup


@dataclass(frozen=True, kw_only=True)
class Tolerant(Part):
    """Needs fewer than half of the updates to be bad; `f` is a fifth of them unless given."""

    f: int | None = None
    requires = (needs.SINGLE_UPDATES,)

    def check(self, setup: Setup) -> Iterable[str]:
        if self.f is not None and 2 * self.f >= setup.cohort:
            yield f"f must be under half the cohort of {setup.cohort}, not {self.f}. Lower it."

    def bad(self, updates: int) -> int:
        """How many of this many updates may be bad. Fewer may come than a cohort."""
        return min(updates // 5 if self.f is None else self.f, (updates - 1) // 2)
