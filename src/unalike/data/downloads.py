"""Find a named set's files, or fetch them."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from unalike.core.errors import InputError


class Remote(NamedTuple):
    """A file's address, its checksum, and the name to keep it under if not its own.

    A checksum is SHA-256 or `algorithm:hex`. With none, the reader checks the content.
    """

    url: str
    checksum: str | None
    saved_as: str = ""

    @property
    def name(self) -> str:
        return self.saved_as or self.url.rsplit("/", 1)[1]


def cache() -> Path:
    import pooch

    return Path(pooch.os_cache("unalike"))


def locate(dataset: str, remote: Remote, *, also: Path | None = None) -> Path:
    """The file under `$UNALIKE_DATA`, in the cache or in `also`; else downloaded to the cache."""
    root = os.environ.get("UNALIKE_DATA")
    folders = [Path(root) / dataset if root else None, cache() / dataset, also]
    for folder in folders:
        for name in (remote.name, f"{remote.name}.gz"):
            if folder is not None and (folder / name).is_file():
                return folder / name
    return _download(dataset, remote)


def _download(dataset: str, remote: Remote) -> Path:
    import pooch

    folder = cache() / dataset
    print(f"Downloading {remote.url}", file=sys.stderr)
    pooch.get_logger().setLevel("ERROR")
    downloader = pooch.HTTPDownloader(progressbar=_Progress(remote.name), timeout=30)
    try:
        return Path(
            pooch.retrieve(remote.url, remote.checksum, remote.name, folder, None, downloader)
        )
    except ValueError as error:
        raise InputError(
            f"{remote.url} did not have the expected checksum, so it was not kept."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot download {remote.url} ({type(error).__name__}). "
            f"Put that file in {folder} or in $UNALIKE_DATA/{dataset}, as {remote.name}."
        ) from error


class _Progress:
    """A Rich bar, behind the four members that pooch expects."""

    def __init__(self, name: str) -> None:
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        self.total = 0
        self._bar = Progress(console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task(name)

    def update(self, count: int) -> None:
        self._bar.start()
        self._bar.update(self._task, advance=count, total=self.total or None)

    def reset(self) -> None:
        self._bar.reset(self._task)

    def close(self) -> None:
        self._bar.stop()
