"""Read a run folder, and fill the page."""

import json
import shlex
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from unalike.core.errors import InputError
from unalike.report import figures
from unalike.report.profile import section
from unalike.report.templating import fill


def render(folder: Path) -> str:
    """The report of a run, finished or not."""
    try:
        settings = tomllib.loads((folder / "experiment.toml").read_text(encoding="utf-8"))
        profile, summary, clients = (
            json.loads(path.read_bytes()) if path.exists() else None
            for path in (folder / f"{name}.json" for name in ("profile", "summary", "clients"))
        )
        log = folder / "rounds.jsonl"
        lines = log.read_bytes().splitlines(keepends=True) if log.exists() else []
        history = [json.loads(line) for line in lines if line.endswith(b"\n")]
    except ValueError as error:
        raise InputError(f"A file in {folder} is damaged: {error}") from error
    record = settings.pop("record", {})
    settings.pop("format", None)
    with figures.styled():
        learning = list(_learning(history, clients if summary else None))
        profile = section(profile) if profile else None
    return fill(
        "run.html",
        settings=settings,
        versions=record.get("versions", {}),
        summary=summary,
        rounds=len(history),
        dropped=sum(len(entry.get("dropped", ())) for entry in history),
        profile=profile,
        learning=learning,
        command=None if record.get("objects") else command(settings),
    )


def command(settings: Mapping[str, Any]) -> str:
    """The command line that has these settings."""
    words = ["unalike", "run"]
    for key, value in settings.items():
        flag = [] if key == "data" else [f"--{key.replace('_', '-')}"]
        for item in value if isinstance(value, list) else [value]:
            words += flag * item if isinstance(item, bool) else [*flag, str(item)]
    return shlex.join(words)


def _learning(history: list[dict[str, Any]], clients: Any) -> Iterator[tuple[str, str]]:
    def points(kind: str, key: str) -> list[tuple[float, float]]:
        values = ((entry["round"], (entry.get(kind) or {}).get(key)) for entry in history)
        return [(number, value) for number, value in values if value is not None]

    scored = next((entry["personal"] for entry in history if entry.get("personal")), None)
    if scored is not None:
        name = next(iter(scored))
        lines = {"shared model": points("global", name), "own models": points("personal", name)}
        if lines["own models"] == lines["shared model"]:
            del lines["own models"]
        lines["worst client"] = points("personal", "worst")
        yield "On test rows", figures.curves({k: v for k, v in lines.items() if v}, name)
    if losses := [(e["round"], e["train_loss"]) for e in history if e["train_loss"] is not None]:
        yield "While training", figures.curves({"loss": losses}, "training loss")
    each = [value for value in (clients or {}).get("scores", ()) if value is not None]
    if scored is not None and each:
        yield "Each client, on its own test rows", figures.ranked(each, next(iter(scored)))
