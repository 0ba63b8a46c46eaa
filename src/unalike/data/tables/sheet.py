"""A file's cells by column, before anything is known of what they mean."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unalike.core.errors import InputError, unknown

MAX_COLUMNS = 50_000
# A header is looked for among so many rows.
HEAD_ROWS = 100
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?")
_PADDING = " \t\r\n\0\u00a0\u200b\u202f\u3000\ufeff"


def fold(text: str) -> str:
    """The form under which categories are compared: case, spacing and a full stop do not matter."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return plain.removesuffix(".") or plain


def key(name: str) -> str:
    """The form under which columns are matched; `_` and `-` count as spaces."""
    return fold(name.replace("_", " ").replace("-", " ")) or name


def keys_of(*lists: Iterable[str | None] | None) -> set[str]:
    """The keys of all columns that these names could mean, singly or with commas between."""
    given = [name for names in lists for name in names or () if name]
    return {key(name) for each in given for name in (each, *each.split(","))}


def find(names: Iterable[str], among: Sequence[str], *, where: str) -> list[str]:
    """The keys of the columns that the user named, singly or with commas between."""
    keys, found = {key(name) for name in among}, []
    for given in names:
        for name in [given] if key(given) in keys else given.split(","):
            if key(name) not in keys:
                raise InputError(f"{where}: {unknown('column', name.strip(), among)}")
            found.append(key(name))
    return list(dict.fromkeys(found))


@dataclass(frozen=True, kw_only=True, eq=False)
class Sheet:
    """Columns by their key, each as text or in the type that the file gave it.

    Attributes:
        name: What to call the file in a message.
        titles: Each column's name as the file spells it.
        rows: Each row's number, as a spreadsheet would show it.
        separator: What parts the cells, in a text file.
    """

    name: str
    columns: dict[str, pa.ChunkedArray]
    titles: dict[str, str]
    rows: np.ndarray
    separator: str | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        name: str,
        header: Sequence[str],
        columns: Sequence[pa.ChunkedArray],
        rows: np.ndarray,
        *,
        separator: str | None = None,
        notes: Sequence[str] = (),
    ) -> "Sheet":
        """Trimmed, and without empty rows, repeats of the header or empty nameless columns."""
        check_width(name, len(columns))
        titles: dict[str, str] = {}
        kept, filled = {}, np.zeros(len(rows), bool)
        repeats = np.ones(len(rows), bool)
        for place, (title, cells) in enumerate(zip(header, columns, strict=True), 1):
            if is_text(cells):
                cells = _trimmed(cells)
                blank = pc.fill_null(pc.equal(cells, ""), True).to_numpy()
            else:
                blank = pc.is_null(cells, nan_is_null=True).to_numpy()
            if repeats.any():
                same = (
                    is_text(cells)
                    and pc.fill_null(pc.equal(cells, title.strip()), False).to_numpy()
                )
                repeats &= same
            filled |= ~blank
            if title.strip() or not blank.all():
                title = title.strip() or f"unnamed {place}"
                if key(title) in kept:
                    raise InputError(
                        f"{name} has two columns named {title!r}. Rename one. If its first row is "
                        "not a header, name the columns with --columns."
                    )
                kept[key(title)], titles[key(title)] = cells, title
        if repeats.any() and len(kept) > 1:
            notes = [
                *notes,
                f"{name}: rows that repeat the header are left out, as {rows[repeats][0]}.",
            ]
            filled &= ~repeats
        if not filled.any():
            raise InputError(f"{name} has no rows.")
        made = cls(name=name, columns=kept, titles=titles, rows=rows, separator=separator)
        return replace(made.where(filled), notes=tuple(notes))

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, keep: np.ndarray) -> "Sheet":
        if keep.all():
            return self
        columns = {name: cells.filter(keep) for name, cells in self.columns.items()}
        return replace(self, columns=columns, rows=self.rows[keep])

    def without_footer(self) -> "Sheet":
        """Less the last rows that are a remark in the first column alone, or a total."""
        first, *others = self.columns.values()
        end = len(self)
        while others and end > 1:
            text = first[end - 1].as_py()
            remark = len(others) > 1 and " " in text and not any(c[end - 1].as_py() for c in others)
            total = _TOTAL.fullmatch(fold(text)) and pc.index(first, text).as_py() == end - 1
            if not (remark or total):
                break
            end -= 1
        if end == len(self):
            return self
        shown = first[end].as_py()[:40]
        note = (
            f"{self.name}: from row {self.rows[end]} on is a footer, and is left out ({shown!r})."
        )
        return replace(self.where(np.arange(len(self)) < end), notes=(*self.notes, note))

    def fault(self, column: str, position: int, cause: str) -> InputError:
        """The error for one cell."""
        cell = self.columns[column][int(position)].as_py()
        shown = "the cell" if cell in (None, "") else repr(str(cell)[:60])
        place = f"{self.name}, row {self.rows[position]}, column {self.titles[column]}"
        return InputError(f"{place}: {shown} {cause}")


def locate(sheets: Sequence[Sheet], row: int) -> tuple[Sheet, int]:
    """The sheet and the position there of a row of all the sheets, end to end."""
    starts = np.cumsum([0, *map(len, sheets)])
    site = int(np.searchsorted(starts, row, "right")) - 1
    return sheets[site], int(row - starts[site])


def is_text(cells: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def check_width(name: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{name} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")


def header_row(
    head: Sequence[Sequence[str]], wanted: Sequence[str], *, optional: bool = False
) -> int:
    """Which of the first rows is the header, below any title.

    It is among the fuller rows: the fullest that names a `wanted` column, or else the first.
    Where a header is `optional`, the table may start with a row of data that has many blanks.
    """
    filled = [sum(bool(cell.strip()) for cell in row) for row in head]
    full = [k for k, count in enumerate(filled) if count > max(filled) / 2]
    keys = keys_of(wanted)
    naming = [k for k in full if keys & {key(cell) for cell in head[k]}]
    widest = max((filled[k] for k in naming), default=0)
    first = full[0] if full else 0
    while optional and first and len(head[first - 1]) == len(head[first]) and filled[first - 1] > 1:
        first -= 1
    return next((k for k in naming if filled[k] == widest), first)


def left_out_above(name: str, head: Sequence[Sequence[str]]) -> list[str]:
    """The note on these rows above the header, if they hold anything."""
    text = [cell.strip() for row in head for cell in row if cell.strip()]
    return [f"{name}: what stands above the table is left out ({text[0][:40]!r})."] if text else []


def _trimmed(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    trimmed = pc.utf8_trim(cells, _PADDING)
    # Quotes are left on by a space before them, and in a file that was read without quoting.
    if pc.any(pc.starts_with(trimmed, '"')).as_py():
        whole = r'^"((?:[^"]|"")*)"$'
        inner = pc.replace_substring(pc.replace_substring_regex(trimmed, whole, r"\1"), '""', '"')
        quoted = pc.match_substring_regex(trimmed, whole)
        trimmed = pc.if_else(quoted, pc.utf8_trim_whitespace(inner), trimmed)
    return cells if trimmed.equals(cells) else trimmed
