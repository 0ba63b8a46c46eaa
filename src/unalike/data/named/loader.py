"""What a named set is, and how its files are checked."""

import gzip
import hashlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from unalike.core.errors import InputError
from unalike.core.registry import Named, Registry
from unalike.core.settings import Loading
from unalike.data.dataset import Dataset
from unalike.data.downloads import Remote, locate

GITHUB = "https://raw.githubusercontent.com"


@dataclass(frozen=True, kw_only=True)
class Loader(Named):
    load: Callable[[Loading], Dataset]


DATASETS: Registry[Loader] = Registry("data set")


def checked(dataset: str, remote: Remote) -> Path:
    """The file, which may be kept gzipped, once its content is known to be what was published."""
    path = locate(dataset, remote)
    if path.name == remote.name:
        with path.open("rb") as file:
            verify(path, hashlib.file_digest(file, "sha256").hexdigest(), remote.checksum)
    else:
        unzipped(path, remote.checksum)
    return path


def unzipped(path: Path, checksum: str | None) -> bytes:
    """Copies are often compressed anew, so it is the content that is checked."""
    try:
        raw = gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Replace or remove it.") from error
    verify(path, hashlib.sha256(raw).hexdigest(), checksum)
    return raw


def verify(path: Path, found: str, published: str | None) -> None:
    if found != (published or "").removeprefix("sha256:"):
        raise InputError(f"{path} does not have the published checksum. Replace or remove it.")


def only(settings: Loading, name: str, *allowed: str) -> None:
    """Refuse settings that a set which is not a table would have to ignore."""
    for key, value in settings.given.items():
        if value and key in Loading.model_fields and key not in ("data", "standardise", *allowed):
            raise InputError(f"{key} does not apply to {name}.")


def check_client_column(settings: Loading, name: str, known: str) -> None:
    if (settings.client_column or known).lower() != known:
        raise InputError(f"The only client column of {name} is {known}.")
