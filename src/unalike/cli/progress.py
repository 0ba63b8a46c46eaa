"""A bar with the time left and the latest score, on a terminal; elsewhere nothing."""

from collections.abc import Mapping
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from unalike.core.units import score


class Bar:
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        latest = TextColumn("{task.description}", markup=False)
        columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), latest)
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
        self._task, self._score = self._bar.add_task("", total=None), ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def work(self, done: int, planned: int, latest: str) -> None:
        self._bar.update(self._task, completed=done, total=planned, description=latest or None)
        if self._console.is_terminal:
            self._bar.start()

    def rounds(self, record: Mapping[str, Any], planned: int) -> None:
        if scores := record.get("global") or record.get("personal"):
            name, value = next(iter(scores.items()))
            self._score = f", {name} {score(value, name)}"
        self.work(record["round"], planned, f"round {record['round']}/{planned}{self._score}")
