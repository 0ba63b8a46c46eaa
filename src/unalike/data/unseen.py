"""New data, read as a run's training data was."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from unalike.core.errors import InputError
from unalike.core.rows import Schema, Source
from unalike.core.settings import Loading
from unalike.data import arrays, opening
from unalike.data.dataset import Dataset, Encoded
from unalike.data.media import folders
from unalike.data.tables import encoding
from unalike.data.tables.columns import Column, Kind, Reader
from unalike.data.tables.formats import read_sheet, sheet_of
from unalike.data.tables.labels import categories
from unalike.data.tables.sheet import Sheet, fold, key
from unalike.data.tables.table import source_of
from unalike.data.tables.windows import Series
from unalike.data.targets import IGNORED
from unalike.data.text import tokens_of

log = logging.getLogger("unalike")

_KINDS: dict[str, Kind] = {
    "number": "number",
    "boolean": "boolean",
    "date": "date",
    "season": "date",
}


def read_unseen(
    settings: Loading, thing: Any, recipe: Mapping[str, Any], schema: Schema
) -> tuple[pd.DataFrame, Source]:
    """What to show of each new row, and the rows as inputs."""
    path = Path(settings.data[0]).expanduser() if settings.data else None
    if path is not None and not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if recipe["kind"] == "table":
        return _table(path, thing, settings, recipe)
    shown: dict[str, Any] = {}
    if path is None:
        x = thing
    elif recipe["kind"] == "characters":
        lines = [line for line in opening.read_text(path, settings.encoding).splitlines() if line]
        ends = [tokens_of(line[-schema.shape[0] :], recipe["alphabet"]) for line in lines]
        x, shown = [np.pad(end, (schema.shape[0] - len(end), 0)) for end in ends], {"text": lines}
    elif path.suffix.lower() == ".npz":
        x = arrays.inputs_in(arrays.read_npz(path))
    elif recipe["kind"] in ("images", "audio") or schema.inputs == "image":
        form = recipe if "size" in recipe or "rate" in recipe else _picture_form(schema)
        files = (
            folders.of_kind(folders.files_under(path), form["kind"]) if path.is_dir() else [path]
        )
        x, shown = folders.read_media(files, form), {"file": list(map(str, files))}
    else:
        raise InputError(f"The run trained on arrays, so {path} must be an .npz file with x.")
    if x is None or not len(x):
        raise InputError(f"{path or 'The data'} holds no inputs.")
    if isinstance(x, Mapping):
        x = {name: x[name] for name, _ in schema.views if name in x}
    count = len(next(iter(x.values()), ())) if isinstance(x, Mapping) else len(x)
    given = Dataset(x, np.zeros(count, int)).train
    if given.x.shape[1:] != schema.shape:
        raise InputError(
            f"The rows have shape {tuple(given.x.shape[1:])}, but the run's {schema.shape}."
        )
    arrays.check_finite(given, str(path or "The data"))
    scale = recipe["scale"] if given.x.dtype == torch.uint8 else None
    frame = pd.DataFrame(shown or {"row": np.arange(count)})
    return frame, Source(given.x, given.y, scale, recipe["shift"])


def read_public(settings: Loading, encoded: Encoded) -> Source:
    """A table under the clients' encoding. It needs no target, and a row with none is `IGNORED`."""
    shown, source = read_unseen(settings, None, encoded.recipe, encoded.schema)
    like = encoded.train.y
    y = like.new_full(
        (len(source), *like.shape[1:]), math.nan if like.is_floating_point() else IGNORED
    )
    titles = {key(title): title for title in shown}
    for place, (name, target) in enumerate(encoded.recipe["targets"].items()):
        if key(name) in titles and not encoded.recipe["window"]:
            cells = shown[titles[key(name)]].astype("str").fillna("")
            known = {fold(label): code for code, label in enumerate(target.get("classes", ()))}
            values = cells.map(fold).map(known) if known else pd.to_numeric(cells, "coerce")
            found = torch.tensor(values.to_numpy(float))
            y.view(len(y), -1)[:, place] = (
                found if y.is_floating_point() else found.nan_to_num(IGNORED)
            )
    return replace(source, y=y)


def _picture_form(schema: Schema) -> dict[str, Any]:
    return {"kind": "images", "size": schema.shape[:0:-1], "grey": schema.shape[0] == 1}


def _table(
    path: Path | None, thing: Any, settings: Loading, recipe: Mapping[str, Any]
) -> tuple[pd.DataFrame, Source]:
    inputs, window = recipe["inputs"], recipe["window"]
    if path is not None:
        sheet = read_sheet(
            path, settings.having(target=[entry["title"] for entry in inputs.values()])
        )
    elif isinstance(thing, pd.DataFrame):
        sheet = sheet_of(thing, "The DataFrame")
    else:
        raise InputError("The run trained on a table, so give a file or a DataFrame.")
    if lacking := [entry["title"] for name, entry in inputs.items() if name not in sheet.columns]:
        raise InputError(
            f"{sheet.name} lacks columns that the model needs: {', '.join(lacking[:20])}."
        )
    reader = Reader(sheet, settings)
    columns = {
        n: reader.column(n, _KINDS.get(entry["role"], "words")) for n, entry in inputs.items()
    }
    for note in (*sheet.notes, *_new_categories(sheet, columns, inputs)):
        log.warning(note)
    shown = pd.DataFrame({sheet.titles[n]: cells.to_pandas() for n, cells in sheet.columns.items()})
    rows = np.arange(len(sheet))
    if window:
        marks = {role: name for role, name in recipe["marks"].items() if name in sheet.columns}
        keys = [categories(reader.column(n, "words"))[1] for r, n in marks.items() if r != "time"]
        times = reader.column(marks["time"]).values if "time" in marks else rows
        if (blank := np.isnan(times)).any():
            raise sheet.fault(marks["time"], int(blank.argmax()), "gives no time. Fill it in.")
        series = Series.of(keys or [0 * rows], times)
        if not len(rows := series.starts(window - 1)):
            raise InputError(f"{sheet.name} needs {window} rows in a run, to forecast from.")
        columns = {name: column[series.order] for name, column in columns.items()}
        shown = shown.iloc[series.order[rows + window - 1]]
    encoded = encoding.encode(columns, inputs)
    return shown, source_of(encoded, torch.from_numpy(rows), torch.zeros(len(rows)), window)


def _new_categories(
    sheet: Sheet, columns: Mapping[str, Column], inputs: encoding.Encoding
) -> Iterator[str]:
    for name, entry in inputs.items():
        if entry["role"] == "category":
            known, column = set(entry["levels"]), columns[name]
            new = np.array([*(fold(level) not in known for level in column.levels), False])
            if (rows := new[column.values]).any():
                cause = f"was not in training, and counts as missing (such rows: {rows.sum():,})."
                yield str(sheet.fault(name, rows.argmax(), cause))
