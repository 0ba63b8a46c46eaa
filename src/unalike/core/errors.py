"""The one exception that users are meant to see, and helpers that word it."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """A mistake in what the user gave. The message names the cause and, if any, a remedy."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, suggesting the nearest."""
    names = sorted(known)
    if near := difflib.get_close_matches(name.lower(), names, n=3, cutoff=0.6):
        hint = f"Did you mean {' or '.join(near)}?"
    elif names:
        hint = f"Choose from: {', '.join(names[:30])}{', …' if len(names) > 30 else '.'}"
    else:
        hint = "There is none to choose from."
    return InputError(f"Unknown {what} {name!r}. {hint}")


def require(module: str, *, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}, which comes with the {extra!r} extra: "
            f"install unalike again as unalike[{extra}]."
        ) from error
