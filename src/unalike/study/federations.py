"""From what a user names to a `Federation`."""

import functools
import operator
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from unalike import skews  # noqa: F401 (registers them)
from unalike.core import spec
from unalike.core.errors import InputError, unknown
from unalike.core.options import BelowOne, validate
from unalike.data.dataset import Dataset
from unalike.data.federation import Federation
from unalike.data.named import DATASETS, standardised
from unalike.skews.skew import SKEWS, Skew
from unalike.study import federation_folder
from unalike.study.settings import Loading, Splitting

DEFAULT_CLIENTS = 10
_DECIDED_BY_A_SPLIT = ("clients", "skew", "test_fraction", "split_seed", "standardise")


def load(data: Any, **settings: Any) -> Dataset | Federation:
    """A named set as a `Dataset`, or a federation folder as a `Federation`."""
    return _load(Loading.of({"data": names_of(data), **settings}))


def split(data: Dataset | str, skew: Skew | str | None = None, **settings: Any) -> Federation:
    """Deal the rows to clients. The keywords are `clients`, `seed` and `test_fraction`."""
    given = data if isinstance(data, Dataset | Federation) else None
    named = {"data": None if given is not None else names_of(data), "skew": spec_of(skew)}
    return federation_for(Splitting.of(named | settings), given)


def federation_for(settings: Splitting, given: Dataset | Federation | None = None) -> Federation:
    """The federation that the settings describe, of the `given` data if there is any."""
    skew = _skew(settings.skew or "iid")
    data = _load(settings) if given is None else given
    if isinstance(data, Federation):
        for key in _DECIDED_BY_A_SPLIT:
            if key in settings.given and settings.given[key] != data.recipe.get(key):
                if key == "clients" and settings.clients == len(data):
                    continue
                raise InputError(f"The data is already split into clients, so {key} cannot be set.")
        return data
    if given is not None and settings.standardise and not data.origin.get("standardise"):
        raise InputError("standardise is a keyword of load, where the data is read.")
    seed = settings.seed if settings.split_seed is None else settings.split_seed
    clients = settings.clients or DEFAULT_CLIENTS
    members, notes = skew.deal(data, clients, seed)
    made = Federation.of(data, members, test_fraction=settings.test_fraction, seed=seed)
    recipe = {
        **data.origin,
        "clients": clients,
        "skew": skew.spec,
        "test_fraction": settings.test_fraction,
        "split_seed": seed,
    }
    return replace(made, recipe=recipe, notes=tuple(notes))


def public_data(text: str, settings: Loading) -> float | Dataset:
    """What `--public` names: a share of the rows, or other data, read as the clients' is."""
    try:
        share = float(text)
    except ValueError:
        return _load_dataset(settings.having(data=[text]))
    return float(validate(share, BelowOne, name="public"))


def names_of(data: Any) -> list[str]:
    """One name or path, or several, as a list of text."""
    items = list(data) if isinstance(data, list | tuple) else [data]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise InputError(f"Expected a name or a path, not a {type(items[0]).__name__}.")
    return [os.fspath(item) for item in items]


def spec_of(thing: Any) -> Any:
    """The spec of a typed object; anything else as it is."""
    return getattr(thing, "spec", thing)


def _skew(text: str) -> Skew:
    terms = (SKEWS[term.name](term.options) for term in spec.parse(text))
    return functools.reduce(operator.add, terms)


def _load(settings: Loading) -> Dataset | Federation:
    if not settings.data:
        raise InputError("Name the data: a named set such as digits, or a federation folder.")
    name, *others = settings.data
    if others:
        raise InputError(f"Name one data set or federation folder, not {len(settings.data)}.")
    if federation_folder.is_one(Path(name)):
        return federation_folder.read(Path(name), _load_dataset)
    return _load_dataset(settings)


def _load_dataset(settings: Loading) -> Dataset:
    name = (settings.data or [""])[0]
    if name not in DATASETS:
        if Path(name).exists():
            raise InputError(f"{name} is not a federation folder: it has no federation.toml.")
        raise unknown("data set or folder", name, (entry.name for entry in DATASETS))
    data = DATASETS[name]({})
    data = standardised(data) if settings.standardise else data
    data.origin = {"data": [DATASETS[name].name], "standardise": settings.standardise}
    return data
