"""Data that stays at its sites: what each says of it, and how all come to read it alike.

The first question is what the data is; the second, which classes it has.
"""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unalike.core.errors import InputError
from unalike.core.message import Message
from unalike.core.rows import Source
from unalike.core.settings import Loading
from unalike.data import opening, sources
from unalike.data.dataset import Dataset
from unalike.data.holdout import Sites
from unalike.data.tables import findings, reading
from unalike.data.tables.columns import FEW, Column
from unalike.data.tables.formats import read_sheet
from unalike.data.tables.labels import Labels, categories, listed, naturally, read_labels
from unalike.data.tables.plan import Plan
from unalike.data.tables.sheet import fold, keys_of
from unalike.data.tables.table import Table
from unalike.data.targets import MAX_CLASSES

_TASKS = ("classification", "regression", "multi-label")
_MADE_UP_ROWS = 100_000


class Holding:
    """A site's side. It names no class that fewer than `fewest` of its rows have."""

    def __init__(self, settings: Loading, fewest: int) -> None:
        self._settings, self._fewest = settings, fewest
        paths = [Path(name).expanduser() for name in settings.data or ()]
        self._read: reading.Draft | Dataset
        if settings.task in ("next-token", "segmentation") or settings.standardise:
            raise InputError("next-token, segmentation and standardise are simulation only.")
        if sources.are_tables(paths, settings):
            parted = Sites.of(sources.inner_names(paths), sources.site_names(paths))
            one = parted._replace(ids=["site"] * len(paths))
            self._read = reading.Draft([read_sheet(p, settings) for p in paths], one, settings)
            self.checksum = "".join(map(opening.checksum_of, paths))
            return
        self._read = data = sources.read(settings)
        self.checksum = data.checksum
        if data.reader["kind"] not in ("arrays", "images") or data.task not in _TASKS:
            raise InputError("A site holds table files, an .npz file or a folder of images.")

    def describe(self) -> Message:
        if isinstance(self._read, reading.Draft):
            sheets = [each["columns"] for each in self._read.descriptions()]
            # Without a target among them, the columns' names may be the first row's cells.
            headed = all(keys_of(self._settings.target) & sheet.keys() for sheet in sheets)
            return {"sheets": sheets if headed else None}
        data = self._read
        x, y, scale, shift = data.train.x, data.train.y, data.train.scale, data.train.shift
        form: Message = {"x": x.new_zeros(2, *x.shape[1:]), "y": y.new_zeros(2, *y.shape[1:])}
        form |= {"scale": scale, "shift": shift, "inputs": data.inputs, "task": data.task}
        return {"form": form | {"reader": dict(data.reader), "views": data.views}}

    def classes(self, plan: Message) -> Message:
        if isinstance(data := self._read, reading.Draft):
            typed, task = Plan(**plan), reading.task_of(self._settings)
            return {name: self._sketch(data.column(name, typed), task) for name in typed.targets}
        names, top = data.classes, data.schema.vocabulary
        if data.task == "classification":
            counts = np.bincount(data.train.y.numpy(), minlength=len(names))
            names = [name for name, n in zip(names, counts, strict=True) if n >= self._fewest]
        return {"names": names, "vocabulary": top}

    def dataset(self, agreement: Message) -> Dataset:
        if isinstance(data := self._read, reading.Draft):
            return data.table(Plan(**agreement["plan"]), Labels(*agreement["labels"]))
        train, test = (self._relabelled(s, agreement["classes"]) for s in (data.train, data.test))
        assert train is not None
        return _arrays(train, test, agreement, data.notes)

    def _sketch(self, column: Column, task: str | None) -> Message:
        """Enough of a target to tell its task: its classes, or that it is a quantity."""
        present = column.values[~column.missing]
        told = {"rows": len(column.values), "gaps": bool(column.missing.any())}
        if column.kind == "boolean":
            return told | {"names": column.levels}
        if column.kind != "words" and task != "classification":
            distinct = np.unique(present)
            many = len(distinct) > (2 if (distinct % 1).any() else FEW)
            if many or task in ("regression", "forecasting"):
                return told | {"names": None}
        if column.kind == "words" and task == "multi-label":
            names, counts = (own := listed(column)).classes, own.y.sum(0).numpy()
        else:
            names, codes = categories(column)
            counts = np.bincount(codes[codes >= 0], minlength=len(names))
        common = [name for name, n in zip(names, counts, strict=True) if n >= self._fewest]
        return told | {"names": common[: MAX_CLASSES + 1]}

    def _relabelled(self, source: Source | None, classes: Sequence[str]) -> Source | None:
        assert isinstance(self._read, Dataset)
        if source is None or self._read.task != "classification":
            return source
        known = {name.casefold(): place for place, name in enumerate(classes)}
        y = torch.tensor([known.get(name.casefold(), -1) for name in self._read.classes])[source.y]
        if (y < 0).any():
            raise InputError(
                f"The class {self._read.classes[int(source.y[y.argmin()])]!r} has so few rows that "
                "no site has named it. Remove those rows, or let it be named with --allow rare."
            )
        return dataclasses.replace(source, y=y)


def plan_for(described: Mapping[str, Message], settings: Loading) -> Message:
    """From each site's description, by its name: how all are to read their data."""
    (first, model), *others = described.items()
    for name, other in others:
        if other.keys() != model.keys() or repr(other.get("form")) != repr(model.get("form")):
            raise InputError(
                f"{first} and {name} hold data of unlike forms. For images, set image_size."
            )
        if "form" in model and other["form"]["x"].shape != model["form"]["x"].shape:
            raise InputError(f"{first} and {name} hold rows of unlike shapes.")
    for name in (name for name, site in described.items() if site.get("sheets", ()) is None):
        if settings.target is None:
            raise InputError("Name the column to predict with --target.")
        raise InputError(
            f"{name} has no column {' or '.join(settings.target)}. If its file has no header, "
            "it must join with --columns."
        )
    if "form" in model:
        return dict(model["form"])
    sheets = [{"site": n, "columns": s} for n, site in described.items() for s in site["sheets"]]
    return dataclasses.asdict(reading.planned(sheets, settings))


def agreement_on(plan: Message, sketches: Sequence[Message], settings: Loading) -> Message:
    """The plan, with the task and the classes that the sites' sketches add up to."""
    if "titles" not in plan:
        spelt = {n.casefold(): n for sketch in reversed(sketches) for n in sketch["names"]}
        classes = sorted(spelt.values(), key=naturally)
        if classes and all(map(str.isdecimal, classes)) and int(classes[-1]) < MAX_CLASSES:
            classes = [str(number) for number in range(max(int(classes[-1]) + 1, 2))]
        vocabulary = max(sketch["vocabulary"] for sketch in sketches)
        return {"plan": plan, "classes": classes, "vocabulary": vocabulary}
    made_up = {
        plan["titles"][name]: _made_up(plan["kinds"][name], [each[name] for each in sketches])
        for name in plan["targets"]
    }
    try:
        labels = read_labels(made_up, reading.task_of(settings))
    except InputError as error:
        raise InputError(f"{error} Sites name rare classes only with --allow rare.") from None
    return {"plan": plan, "labels": [labels.task, labels.targets, labels.y[:0]]}


def stand_in(agreement: Message, settings: Loading) -> Dataset:
    """A data set of the agreed form with blank rows, from which a coordinator builds models."""
    plan = agreement["plan"]
    if "titles" not in plan:
        return _arrays(Source(plan["x"], plan["y"], plan["scale"], plan["shift"]), None, agreement)
    (window, ahead), labels = reading.window_of(settings), Labels(*agreement["labels"])
    columns = {
        name: Column(kind, np.full(ahead + 2, -1 if kind == "words" else np.nan))
        for name, kind in plan["kinds"].items()
    }
    labels = labels._replace(y=labels.y.new_zeros(ahead + 2, *labels.y.shape[1:]))
    return Table(columns, Plan(**plan), labels, (np.arange(2), None), window, ahead)


def notes_on_targets(data: Dataset, sketches: Mapping[str, Message]) -> Iterator[str]:
    """What the target was taken to be, and which site may spell its classes otherwise."""
    if isinstance(data, Table):
        yield from findings.targets(data.labels)
        for name in (name for name in data.plan.targets if data.plan.kinds[name] == "words"):
            used = {site: set(map(fold, own[name]["names"])) for site, own in sketches.items()}
            yield from findings.unlike_spellings(data.plan.titles[name], used)


def notes_on(data: Dataset, summaries: Mapping[str, Message]) -> Iterator[str]:
    """Which site may spell a category otherwise, or use another unit."""
    if not isinstance(data, Table):
        return
    for name, role in data.plan.inputs.items():
        title, own = data.plan.titles[name], {k: s["inputs"][name] for k, s in summaries.items()}
        if role == "category":
            yield from findings.unlike_spellings(
                title, {k: set(s["levels"]) for k, s in own.items()}
            )
        elif role == "number":
            # A mean is of the unit only where it stands well clear of zero, as a rate's need not.
            clear = {
                k: s for k, s in own.items() if s["mean"][0] ** 2 * s["count"][0] > s["squares"][0]
            }
            yield from findings.unlike_scales(title, {k: s["mean"][0] for k, s in clear.items()})


def encoded_by(data: Dataset, recipe: Mapping[str, Any] | None) -> Dataset:
    """The data under an encoding that was fitted on all sites' rows."""
    if isinstance(data, Table):
        data = copy.copy(data)
        data.agreed = recipe
    return data


def _made_up(kind: Any, sketches: Sequence[Message]) -> Column:
    """A column that has the same task and classes as all sites' rows together."""
    named = [sketch["names"] for sketch in sketches]
    names = list(dict.fromkeys(name for own in named for name in own or ()))
    if kind == "boolean":
        values, names = np.array([0.0, 1.0]), next(filter(None, named), [])
    elif kind == "words":
        values = np.arange(len(names)) if names else np.array([-1])
    else:
        quantity = None in named or not names
        values, names = np.arange(3) + 0.5 if quantity else np.array(names, float), []
    if any(sketch["gaps"] for sketch in sketches):
        values = np.append(values, -1 if kind == "words" else np.nan)
    rows = min(sum(sketch["rows"] for sketch in sketches), _MADE_UP_ROWS)
    return Column(kind, np.resize(values, rows), names)


def _arrays(
    train: Source, test: Source | None, agreement: Message, notes: tuple[str, ...] = ()
) -> Dataset:
    plan, data = agreement["plan"], Dataset.__new__(Dataset)
    data.train, data.test, data.notes = train, test, notes
    data.task, data.classes = plan["task"], agreement["classes"]
    data.inputs, data.reader = plan["inputs"], plan["reader"]
    data.views = tuple((name, tuple(shape)) for name, shape in plan["views"])
    data.schema = dataclasses.replace(data.schema, vocabulary=agreement["vocabulary"])
    return data
