"""Open users' files, within stated limits."""

import gzip
import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from unalike.core.errors import InputError

MAX_TEXT_BYTES = 8 * 2**30
MAX_JSON_BYTES = 2 * 2**30
MAX_NESTING = 32


def suffix_of(path: Path) -> str:
    """The file's suffix in lower case, or the one before `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """A text file, gzipped or not. What goes wrong while it is read is named."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    utf8 = (encoding or "utf-8").lower().replace("-", "") == "utf8"
    try:
        with opener(path, "rt", encoding="utf-8-sig" if utf8 else encoding, newline="") as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Name its encoding, as in --encoding cp1252 "
            "or --encoding utf-16."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from error
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise InputError(f"Unknown encoding {encoding!r}. Try cp1252 or utf-16.") from error


def read_text(path: Path, encoding: str | None) -> str:
    """A whole file that is held in memory as text."""
    if path.is_file() and path.stat().st_size > MAX_JSON_BYTES:
        raise too_large(path, MAX_JSON_BYTES)
    with open_text(path, encoding) as file:
        text = file.read(MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:
        raise too_large(path, MAX_JSON_BYTES)
    return text


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError as error:
        raise too_deep(where) from error
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {error}.") from error


@contextmanager
def open_archive(path: Path, limit: int) -> Iterator[zipfile.ZipFile]:
    """A zip archive that unpacks to at most `limit` bytes."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limit:
                raise too_large(path, limit)
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is damaged, or not what its name says: {error}.") from error


def too_large(path: Path, limit: int = MAX_TEXT_BYTES) -> InputError:
    return InputError(f"{path} unpacks to more than {limit / 2**30:g} GiB, the limit for its kind.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested more than {MAX_NESTING} deep, the limit.")


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
