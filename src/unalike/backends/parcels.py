"""Requests as trees of plain values, for clients that run in another process."""

from collections.abc import Mapping, Sequence
from typing import Any

from unalike.engine.exchange import Call, Request


def heading(request: Request) -> dict[str, Any]:
    """A request without its calls."""
    return {key: value for key, value in vars(request).items() if key != "calls"}


def request_of(heading: Mapping[str, Any], calls: Sequence[Call]) -> Request:
    return Request(**heading, calls=calls)
