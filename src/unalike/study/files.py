"""Writing files so that a crash or a full disk leaves the old content or the new, never a mix."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from unalike.core.errors import InputError
from unalike.study.settings import FORMAT, RECORD


def write(path: Path, content: bytes | str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_free(folder: Path) -> None:
    """Refuse a place for results that already holds something."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        resumable = (folder / "experiment.toml").exists()
        hint = f", or go on with it: unalike resume {folder}" if resumable else "."
        raise InputError(f"{folder} already holds something. Choose another --out{hint}")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A place to write what a new folder must never lack. It appears when the block ends."""
    check_free(folder)
    if folder.exists():
        yield folder
        return
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        holder = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder.parent))
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}.") from error
    try:
        (draft := holder / "folder").mkdir()
        yield draft
        draft.rename(folder)
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def unused_folder(name: str) -> Path:
    """A new place under `runs/`."""
    taken = {path.name for path in Path("runs").glob("*")}
    names = (f"{name}-{number}" for number in range(1, len(taken) + 2))
    return Path("runs") / next(name for name in names if name not in taken)


def plain(tree: Any) -> Any:
    """`tree` with None for each number that is not finite, as JSON needs."""
    if isinstance(tree, dict):
        return {key: plain(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [plain(item) for item in tree]
    return None if isinstance(tree, float) and not math.isfinite(tree) else tree


def as_json(document: Any) -> str:
    return json.dumps(plain(document), allow_nan=False) + "\n"


def unlisted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as a user would write them, with a list of one as a single value."""
    return {k: v[0] if isinstance(v, list) and len(v) == 1 else v for k, v in settings.items()}


def as_toml(settings: Mapping[str, Any], record: Mapping[str, Any]) -> str:
    return tomli_w.dumps({"format": FORMAT, **unlisted(settings), RECORD: record})
