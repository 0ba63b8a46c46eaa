"""CSV and its kin, whatever their separator and whatever stands above the header."""

import codecs
import csv
import io
import itertools
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from unalike.core.errors import InputError
from unalike.core.settings import Loading
from unalike.data.opening import MAX_TEXT_BYTES, open_text, too_large
from unalike.data.tables.sheet import HEAD_ROWS, Sheet, check_width, header_row, key, left_out_above

_SEPARATORS = ("\t", ";", "|", ",")
MAX_ROW_BYTES = 2**22


class _Layout(NamedTuple):
    """`lines` and `rows` are how many of each come before the data."""

    separator: str
    header: list[str]
    lines: int
    rows: int
    notes: list[str]


def read_delimited(path: Path, settings: Loading) -> Sheet:
    with open_text(path, settings.encoding) as file:
        text = file.read(MAX_ROW_BYTES)
        lines = list(itertools.islice(io.StringIO(text, newline=""), 3 * HEAD_ROWS))
        if len(lines) < 3 * HEAD_ROWS and file.read(1) and not (lines := lines[:-1]):
            raise InputError(f"{path} has a row of more than {MAX_ROW_BYTES:,} bytes, the limit.")
    if 4 * text[:1000].count("\0") > len(text[:1000]):
        raise InputError(f"{path} is not a text table. If it is UTF-16, add --encoding utf-16.")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    layout = _layout(str(path), lines, settings)
    # Files with tabs seldom quote, and then a quote at the start of a cell is just text.
    table, odd = _body(path, layout, settings, quoted=layout.separator != "\t")
    if layout.separator == "\t" and any(row.text.strip() for row in odd):
        table, odd = _body(path, layout, settings, quoted=True)
    numbers = np.arange(len(table) + len(odd)) + layout.rows + 1
    skipped = [row.number - layout.lines - 1 for row in odd]
    rows, notes = np.delete(numbers, skipped), list(layout.notes)
    for row, number in zip(odd, numbers[skipped], strict=True):
        if text := row.text.strip(f' \t"\x1a{layout.separator}'):
            below = not len(rows) or not _filled(table, rows > number)
            if not (text.startswith("#") or (below and row.actual_columns == 1)):
                raise InputError(
                    f"{path}, row {number}: it has {row.actual_columns} cells, but the table has "
                    f"{row.expected_columns} columns. Is a separator or a quote astray?"
                )
            notes.append(f"{path}: row {number} is not data, and is left out ({text[:40]!r}).")
    if len(notes) > 10:
        notes[10:] = [f"{path}: {len(notes) - 10:,} more such rows are left out."]
    sheet = Sheet.of(
        str(path), layout.header, table.columns, rows, separator=layout.separator, notes=notes
    )
    _check_quotes(sheet, layout)
    return sheet.without_footer()


def given_header(settings: Loading) -> list[str] | None:
    names = settings.columns
    return names[0].split(",") if names and len(names) == 1 else names


def _layout(name: str, lines: list[str], settings: Loading) -> _Layout:
    parsed = {separator: _parse(lines, separator) for separator in _SEPARATORS}

    def regularity(separator: str) -> tuple[int, int]:
        """How many rows have the commonest width above one, and whether quotes end cells."""
        rows = [row for row, _ in parsed[separator]]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        stray = sum(cell.count('"') % 2 for row in rows for cell in row)
        return max(widths.values(), default=0) * len(lines) // max(len(rows), 1), -stray

    # Text and numbers hold commas too, so in a tie any other separator wins.
    separator = max(_SEPARATORS, key=regularity)
    if not regularity(separator)[0]:
        separator = ","
    head, ends = zip(*parsed[separator][:HEAD_ROWS], strict=True)
    given = given_header(settings)
    at = header_row(head, given or settings.target or [], optional=bool(given))
    header = list(head[at])
    below = Counter(len(row) for row in head[at + 1 :] if len(row) > 1).most_common(1)
    width = below[0][0] if below else len(header)
    check_width(name, max(width, len(header)))
    notes = left_out_above(name, head[:at])
    if given is not None:
        if list(map(key, given)) != list(map(key, header[: len(given)])):
            at -= 1
        if len(given) > width or any(cell.strip() for cell in header[len(given) :]):
            raise InputError(f"--columns names {len(given)}, but {name} has {width} columns.")
        header = given
    # Separators at the end of only the header, or of only the data, make no column.
    while len(header) > width and not header[-1].strip():
        header.pop()
    if not any(cell.strip() for row in head[at + 1 :] for cell in row[len(header) :]):
        header += [""] * (width - len(header))
    return _Layout(separator, header, ends[at] if at >= 0 else 0, at + 1, notes)


def _parse(lines: list[str], separator: str) -> list[tuple[list[str], int]]:
    """Each row's cells, with the number of lines up to its end."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            rows.append((row, reader.line_num))
    except csv.Error:  # a cell longer than the module takes; the rows before it tell enough
        pass
    return rows or [([], 1)]


def _body(
    path: Path, layout: _Layout, settings: Loading, *, quoted: bool
) -> tuple[pa.Table, list[Any]]:
    """The rows of the right width, as text, and the others."""
    names = [str(place) for place in range(len(layout.header))]
    odd: list[Any] = []

    def note(row: Any) -> str:
        odd.append(row)
        return "skip" if len(odd) < 10**6 else "error"

    encoding = codecs.lookup(settings.encoding or "utf-8").name.removesuffix("-sig")
    reading = pyarrow.csv.ReadOptions(
        column_names=names,
        skip_rows=layout.lines,
        use_threads=False,
        block_size=2 * MAX_ROW_BYTES,
        encoding=encoding,
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=layout.separator,
        quote_char='"' if quoted else False,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=note,
    )
    as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    batches, size = [], 0
    try:
        source = pa.input_stream(path, "gzip" if path.suffix.lower() == ".gz" else None)
        for batch in (stream := pyarrow.csv.open_csv(source, reading, parsing, as_text)):
            batches.append(batch)
            if (size := size + batch.nbytes) > MAX_TEXT_BYTES:
                raise too_large(path)
    except (pa.ArrowInvalid, OSError, UnicodeError) as error:
        with open_text(path, settings.encoding) as file:  # names a wrong encoding, if that is it
            while file.read(2**24):
                pass
        if "Empty CSV" in str(error) or "Could not skip" in str(error):
            raise InputError(f"{path} has no rows.") from error
        raise InputError(f"{path} cannot be read; is a quote left open? ({error})") from error
    return pa.Table.from_batches(batches, stream.schema), odd


def _filled(table: pa.Table, which: np.ndarray) -> bool:
    return any(pc.any(pc.not_equal(c.filter(which), "")).as_py() for c in table.columns)


def _check_quotes(sheet: Sheet, layout: _Layout) -> None:
    """A quote that is left open swallows whole rows into one cell."""
    gap, width = "\\" + layout.separator.replace("\t", "t"), len(layout.header)
    swallowed = rf"^[^\n]*(\n([^{gap}\n]*{gap}){{{min(width - 1, 500)}}}[^\n]*)+$"
    for name, cells in sheet.columns.items() if width > 2 else ():
        if pc.any(pc.match_substring(cells, "\n")).as_py():
            hits = pc.match_substring_regex(cells, swallowed).to_numpy()
            if hits.any():
                raise sheet.fault(
                    name, int(hits.argmax()), "runs on into the next rows: a quote is open."
                )
