"""What a site keeps on disk for a run, under tokens that say nothing of it."""

import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from unalike.backends.sites.checks import TOKEN
from unalike.core.errors import InputError
from unalike.core.message import pack, unpack
from unalike.study import files


def checked(token: str) -> str:
    """A token from the coordinator, which can then name no other file."""
    if not TOKEN.fullmatch(token):
        raise InputError("The coordinator sent a malformed token.")
    return token


class Vault:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, tree: Any) -> str:
        self._folder.mkdir(parents=True, exist_ok=True)
        files.write(self._folder / (token := secrets.token_hex(16)), pack(tree))
        return token

    def get(self, token: str, device: torch.device | str = "cpu") -> Any:
        if not (path := self._folder / checked(token)).exists():
            raise InputError(
                f"This site's state is not in {self._folder}. Join from the same folder as before, "
                "or with the same --out."
            )
        return unpack(path.read_bytes(), device)

    def keep_only(self, tokens: Collection[str]) -> None:
        for path in self._folder.glob("*"):
            if path.name not in tokens:
                path.unlink()
