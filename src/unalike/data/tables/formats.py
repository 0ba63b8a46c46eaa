"""A sheet from a file of any tabular format, or from a DataFrame."""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from python_calamine import CalamineError

from unalike.core.errors import InputError, unknown
from unalike.core.settings import Loading
from unalike.data import opening
from unalike.data.tables import sheet as sheets
from unalike.data.tables.delimited import given_header, read_delimited
from unalike.data.tables.sheet import Sheet

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
RECORDS = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq", *WORKBOOKS, *RECORDS)
MAX_WORKBOOK_BYTES = 2**30
MAX_CELLS = 10**9


def read_sheet(path: Path, settings: Loading) -> Sheet:
    suffix = opening.suffix_of(path)
    if suffix in (".parquet", ".pq"):
        return _parquet(path)
    if suffix in WORKBOOKS:
        return _workbook(path, settings)
    if suffix in RECORDS:
        return _records(path, settings)
    return read_delimited(path, settings)


def sheet_of(frame: pd.DataFrame, name: str, rows: Sequence[int] | None = None) -> Sheet:
    """A named index counts as columns, and so do the places of lists of numbers."""
    sheets.check_width(name, frame.shape[1])
    if named := [level for level in frame.index.names if level is not None and level not in frame]:
        frame = frame.reset_index(named)
    pairs = [pair for title, values in frame.items() for pair in _columns(str(title), values, 0)]
    numbers = np.arange(1, len(frame) + 1) if rows is None else np.asarray(rows)
    return Sheet.of(name, [t for t, _ in pairs], [pa.chunked_array(c) for _, c in pairs], numbers)


def _columns(title: str, values: pd.Series, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > opening.MAX_NESTING:
        raise opening.too_deep(f"The column {title[:40]}")
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    elif isinstance(values.dtype, pd.SparseDtype):
        values = values.sparse.to_dense()
    elif values.dtype.kind == "m":
        values = values / pd.Timedelta(days=1)
    present = values.dropna()
    first = present.iloc[0] if len(present) else None
    if isinstance(first, Mapping | list | np.ndarray):
        if not isinstance(first, Mapping) and all(
            isinstance(item, str) for cell in present for item in np.ravel(np.array(cell, object))
        ):
            yield title, _as_text([v if np.ndim(v) == 0 else "|".join(v) for v in values])
            return
        nested = Mapping if isinstance(first, Mapping) else list | np.ndarray
        for cell in present:
            if not isinstance(cell, nested) and (not isinstance(cell, str) or cell):
                raise InputError(f"The column {title} has {str(cell)[:40]!r} among nested values.")
        if isinstance(first, Mapping):
            inner = pd.DataFrame([v if isinstance(v, Mapping) else {} for v in values])
        else:
            inner = pd.DataFrame([list(v) if isinstance(v, nested) else [] for v in values])
        sheets.check_width(f"The column {title[:40]}", inner.shape[1])
        for name, each in inner.items():
            yield from _columns(f"{title}.{name}", each, depth + 1)
    elif values.dtype.kind in "biufM" or isinstance(values.dtype, pd.StringDtype):
        cells = pa.array(values, from_pandas=True)
        yield title, cells if isinstance(cells, pa.ChunkedArray) else [cells]
    else:
        yield title, _as_text(values.tolist())


def _as_text(cells: Sequence[Any]) -> list[pa.Array]:
    return [pa.array([_text(cell) for cell in cells], pa.string())]


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if np.ndim(cell) == 0 and pd.isna(cell):
        return ""
    if isinstance(cell, float) and not cell.is_integer():
        # With an exponent, a point cannot be taken for a mark of thousands.
        return f"{cell!r}e0" if f"{cell!r}"[-4:-3] == "." else repr(cell)
    if isinstance(cell, datetime.date):
        return cell.isoformat()
    return str(int(cell) if isinstance(cell, float) else cell)


def _parquet(path: Path) -> Sheet:
    try:
        with pa.input_stream(path) as stream:
            source = (
                pa.BufferReader(stream.read(opening.MAX_TEXT_BYTES))
                if path.suffix == ".gz"
                else path
            )
        about = pyarrow.parquet.read_metadata(source)
        sheets.check_width(str(path), about.num_columns)
        if about.num_rows * about.num_columns > MAX_CELLS:
            raise InputError(f"{path} has more than {MAX_CELLS:,} cells, the limit.")
        return sheet_of(pd.read_parquet(source), str(path))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error


def _workbook(path: Path, settings: Loading) -> Sheet:
    if path.suffix.lower() != ".xls":
        with opening.open_archive(path, MAX_WORKBOOK_BYTES):
            pass
    try:
        grids = pd.read_excel(
            path, None, header=None, dtype=object, engine="calamine", na_filter=False
        )
    except (CalamineError, ValueError) as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}") from error
    heads = {
        n: g[: sheets.HEAD_ROWS].map(_text).to_numpy().tolist() for n, g in grids.items() if g.size
    }
    chosen = _choose(path, heads, settings)
    grid, head, given = grids[chosen], heads[chosen], given_header(settings)
    at = sheets.header_row(head, given or settings.target or [], optional=bool(given))
    notes = sheets.left_out_above(str(path), head[:at])
    if len(heads) > 1 and settings.sheet is None:
        notes.append(f"{path}: only the sheet {chosen!r} is read.")
    if given is not None and len(given) != grid.shape[1]:
        raise InputError(f"--columns names {len(given)}, but {path} has {grid.shape[1]} columns.")
    header = given or head[at]
    first = at + (list(map(sheets.key, header)) == list(map(sheets.key, head[at])))
    columns = [pa.chunked_array(_as_text(cells.tolist()[first:])) for _, cells in grid.items()]
    rows = np.arange(first, len(grid)) + 1
    return Sheet.of(str(path), header, columns, rows, notes=notes).without_footer()


def _choose(path: Path, heads: Mapping[str, list[list[str]]], settings: Loading) -> str:
    """The sheet that was named, or else the only one that has the target."""
    if not heads:
        raise InputError(f"{path} is empty.")
    if settings.sheet is not None:
        named = [name for name in heads if sheets.fold(name) == sheets.fold(settings.sheet)]
        if not named:
            raise unknown(f"sheet of {path}", settings.sheet, heads)
        return named[0]
    wanted = {sheets.key(name) for name in settings.target or ()}
    tables = {n: h[sheets.header_row(h, list(wanted))] for n, h in heads.items()}
    fitting = [n for n, header in tables.items() if wanted & set(map(sheets.key, header))]
    if len(fitting := fitting or list(heads)) > 1:
        raise InputError(f"{path} has the sheets {', '.join(fitting)}. Choose one with --sheet.")
    return fitting[0]


def _records(path: Path, settings: Loading) -> Sheet:
    """JSON Lines, or one list of objects."""
    text = opening.read_text(path, settings.encoding)
    if text.lstrip().startswith("["):
        numbered = list(enumerate(opening.parse_json(text, str(path)), 1))
    else:
        lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
        numbered = [
            (k, opening.parse_json(line, f"{path}, row {k}")) for k, line in lines if line.strip()
        ]
    for number, record in numbered:
        if not isinstance(record, dict):
            raise InputError(f"{path}, row {number}: a row must be a JSON object.")
    names = dict.fromkeys(name for _, record in numbered for name in record)
    sheets.check_width(str(path), len(names))
    first = {sheets.key(name): name for name in reversed(names)}
    titles = {name: first[sheets.key(name)] for name in names}
    frame = pd.DataFrame([{titles[n]: v for n, v in r.items()} for _, r in numbered], dtype=object)
    return sheet_of(frame, str(path), [number for number, _ in numbered])
