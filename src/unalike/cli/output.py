"""What the commands print. Users' text is never read as markup."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from unalike.core.units import amount, duration, epsilon, score
from unalike.report import words
from unalike.study.files import as_json

# Where there is no terminal to draw a bar on, the seconds between two lines of progress.
_QUIET_SECONDS = 15


def say(text: str = "", *, error: bool = False) -> None:
    print(text, file=sys.stderr if error else sys.stdout, flush=True)


def document(content: Mapping[str, Any]) -> None:
    sys.stdout.write(as_json({"format": 1, **content}))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    made = Table(*header, box=None, pad_edge=False, header_style="bold")
    made.columns[0].no_wrap = True
    for row in rows:
        made.add_row(*row)
    Console(markup=False, highlight=False, emoji=False).print(made)


@contextmanager
def progress() -> Iterator[Callable[[dict[str, Any], int], None]]:
    """A callback for a run: a bar on a terminal, and elsewhere a line now and then."""
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    latest = TextColumn("{task.fields[latest]}", markup=False)
    bar = Progress("round", *columns, latest, console=console, transient=True, refresh_per_second=4)
    task = bar.add_task("", total=None, latest="")
    due = time.monotonic()

    def show(record: dict[str, Any], planned: int) -> None:
        nonlocal due
        if scores := record.get("global") or record.get("personal"):
            name, value = next(iter(scores.items()))
            bar.update(task, latest=f"{name} {score(value, name)}")
        bar.update(task, completed=record["round"], total=planned)
        if console.is_terminal:
            bar.start()
        elif time.monotonic() >= due:
            due = time.monotonic() + _QUIET_SECONDS
            say(f"round {record['round']}/{planned} {bar.tasks[0].fields['latest']}", error=True)

    try:
        yield show
    finally:
        if console.is_terminal:
            bar.stop()


def profile(profile: Mapping[str, Any]) -> None:
    for note in profile["notes"]:
        say(note)
    say(f"{profile['clients']:,} clients, {profile['rows']:,} rows, {profile['classes']} classes")
    table(("axis", "level", "p", ""), list(words.axis_rows(profile)))
    if rows := list(words.measure_rows(profile)):
        say()
        table(("measure", "value", "by chance", "p"), rows)


def summary(summary: Mapping[str, Any], folder: Path | None) -> None:
    name = summary["score"]
    ended = (
        f"{summary['status']} after {summary['rounds']} rounds in {duration(summary['seconds'])}"
    )
    say(f"{summary['method']} {ended}")
    if shared := summary["global"]:
        say(f"  shared model  {name} {score(shared[name], name)}")
    if own := summary["personal"]:
        mean, worst = (score(own[key], name) for key in ("mean", "worst"))
        say(f"  by client     {name} {score(own[name], name)}, mean {mean}, worst {worst}")
    if summary["bytes_up"] is not None:
        traffic = f"{amount(summary['bytes_up'])} up, {amount(summary['bytes_down'])} down"
        say(f"  traffic       {traffic}; simulated time {duration(summary['simulated_seconds'])}")
    for promise in summary["privacy"]:
        spent = f"ε = {epsilon(promise['epsilon'])} at δ = {promise['delta']}"
        say(f"  privacy       {spent}, for one {promise['unit']}")
    if folder is not None:
        say(f"  report        {folder / 'report.html'}")


def explanation(item: Mapping[str, Any]) -> None:
    say(f"{item['name']} ({', '.join(filter(None, (item['kind'], item['family'])))})\n")
    say(item["rule"] + "\n")
    if item["options"]:
        rows = [(key, _default(v), item["accepts"][key]) for key, v in item["options"].items()]
        table(("option", "default", "accepts"), rows)
        say()
    sends = [f"{sent['channel']} ({sent['about']})" for sent in item.get("sends", ())]
    facts = {
        "Paper": [item["paper"]],
        "Basis": [item["basis"]],
        "Needs": item.get("needs", ()),
        "Rules out": item.get("rules_out", ()),
        "Sends": sends,
        "Allows": ["different architectures"] if item.get("mixes_models") else [],
    }
    for title, values in facts.items():
        if any(values):
            say(f"{title}: {'; '.join(values)}")


def _default(value: Any) -> str:
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
