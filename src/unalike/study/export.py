"""CSV files that a spreadsheet opens safely."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from unalike.core.errors import InputError
from unalike.core.rows import Rows
from unalike.data.altered import Altered
from unalike.data.dataset import Dataset, Encoded
from unalike.data.federation import Federation
from unalike.data.tables.table import Table
from unalike.study import files

_FORMULA = r"\s*[=@+\-\t\r]"
_NUMBER = r"[+-]?[\d.,]*(?:[eE][+-]?\d+)?%?"


def as_csv(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def as_text(cells: pd.Series) -> pd.Series:
        if cells.dtype.kind in "biufM":
            return cells
        cells = cells.astype("str")
        risky = cells.str.match(_FORMULA, na=False) & ~cells.str.fullmatch(_NUMBER, na=False)
        return cells.mask(risky, "'" + cells)

    frame = frame.drop(columns=_masks(frame))
    safe = pd.concat([as_text(cells) for _, cells in frame.items()], axis=1)
    header = as_text(pd.Series(frame.columns, dtype="str")).tolist()
    return str(safe.to_csv(index=False, header=header, lineterminator="\n"))


def as_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    return list(json.loads(frame.to_json(orient="records", date_format="iso")))


def write_predictions(frame: pd.DataFrame, path: Path) -> None:
    """Masks, which no cell can hold, go beside the file as one array."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if masks := _masks(frame):
        np.save(path.with_suffix(".masks.npy"), np.stack(frame[masks[0]].tolist()))
    files.write(path, as_csv(frame))


def _masks(frame: pd.DataFrame) -> list[str]:
    return [
        name for name in frame if name == "mask" and isinstance(frame[name].iloc[0], np.ndarray)
    ]


def export_csv(federation: Federation, folder: Path) -> None:
    """A file with each client's rows."""
    data = federation.dataset
    if data.overlap or data.train.y.ndim > 2 or data.task == "next-token":
        raise InputError("Windows and masks cannot be exported as CSV. Leave out --export.")
    folder.mkdir()
    encoded, seen = (
        federation.described()
        if federation.alterations or not isinstance(data, Table)
        else (None, None)
    )
    starts = federation.members.starts
    for client in range(len(federation)):
        if encoded is not None and seen is not None:
            rows = seen[starts[client] : starts[client + 1]]
            inputs, targets = _flat(data, encoded, rows)
            if federation.vertical:
                numbers = pd.DataFrame({"row id": federation.members[client]})
                parts = [
                    numbers,
                    inputs.loc[:, _shown(rows, client)],
                    *([] if client else [targets]),
                ]
            else:
                parts = [inputs, targets]
            frame = pd.concat(parts, axis=1)
        else:
            assert isinstance(data, Table)
            frame = data.frame(federation.members[client])
        name = f"client-{client:0{len(str(len(federation) - 1))}}.csv"
        (folder / name).write_text(as_csv(frame), encoding="utf-8")


def _flat(data: Dataset, encoded: Encoded, rows: Rows) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Inputs and targets as a model takes them. A table's columns keep their names."""
    x, y = rows.take()
    inputs = pd.DataFrame(x.flatten(1).numpy()).add_prefix("x")
    names = [n if width == 1 else f"{n}[{k}]" for n, width in encoded.columns for k in range(width)]
    if len(names) == inputs.shape[1]:
        inputs = inputs.set_axis(names, axis=1)
    named = encoded.schema.task == "classification"
    targets = pd.DataFrame(np.array(data.classes)[y.numpy()] if named else y.numpy())
    single = targets.shape[1] == 1
    targets = targets.set_axis(["label"], axis=1) if single else targets.add_prefix("label")
    while targets.columns.isin(names).any():
        targets = targets.add_suffix("_")
    return inputs, targets


def _shown(rows: Rows, client: int) -> np.ndarray:
    """Which values of an input the alterations ever let through to the client."""
    assert isinstance(rows.source, Altered)
    x, numbers = torch.ones_like(rows.x), torch.arange(len(rows))
    for change in rows.source.changes:
        x = change.inputs(x, numbers, torch.full_like(numbers, client))
    return x.flatten(1).any(0).numpy()
