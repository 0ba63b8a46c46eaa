"""What a sheet's cells mean: numbers, yes and no, dates or words."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from unalike.core.settings import Loading
from unalike.data.tables import dates, numbers
from unalike.data.tables.sheet import Sheet, is_text

Kind = Literal["empty", "number", "boolean", "date", "words"]

MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat", "\\n")
# These are missing among numbers and dates, and elsewhere words like any other.
_NO_VALUE = ("none", "-", "--", "–", "—", ".", "n.a.", "missing")
_BOOLEANS = {"true": 1, "false": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "t": 1, "f": 0}
# A column of numbers with more distinct values than this holds quantities, and not codes.
FEW = 20
_SAMPLE = 2000
_REMEDY = "Correct it, or name the column in --categorical or --drop."


@dataclass(frozen=True, eq=False)
class Column:
    """Numbers with NaN where one is missing; or for words, places in `levels` with -1.

    Attributes:
        levels: The distinct words as they are spelt; for yes and no, how the two are.
    """

    kind: Kind
    values: np.ndarray
    levels: list[str] = field(default_factory=list)

    @property
    def missing(self) -> np.ndarray:
        return self.values < 0 if self.kind == "words" else np.isnan(self.values)

    def __getitem__(self, rows: np.ndarray | slice) -> "Column":
        return Column(self.kind, self.values[rows], self.levels)

    @classmethod
    def join(cls, pieces: Sequence["Column"]) -> "Column":
        """Several sites' columns of one kind, end to end."""
        if len(pieces) == 1:
            return pieces[0]
        if pieces[0].kind != "words":
            spelt = next((piece.levels for piece in pieces if piece.levels), [])
            return cls(pieces[0].kind, np.concatenate([piece.values for piece in pieces]), spelt)
        places: dict[str, int] = {}
        values = [
            np.array([*(places.setdefault(w, len(places)) for w in p.levels), -1])[p.values]
            for p in pieces
        ]
        return cls("words", np.concatenate(values), list(places))


@dataclass(frozen=True, eq=False)
class _Distinct:
    """A column's distinct cells, which of them hold a value, and each row's place among them."""

    text: pd.Series
    valued: np.ndarray
    codes: np.ndarray

    @functools.cached_property
    def counts(self) -> np.ndarray:
        found = np.bincount(self.codes[self.codes >= 0], minlength=len(self.text))
        return np.asarray(found * self.valued)

    def mostly(self, fitting: np.ndarray) -> bool:
        """Whether nearly all rows fit, or many values do and they are most rows or most values."""
        share = self.counts[fitting].sum() / self.counts.sum()
        many = fitting.sum() > FEW and (share >= 0.5 or fitting[self.valued].mean() >= 0.9)
        return bool(share >= 0.9 or many)


class Reader:
    """Types a sheet's columns. What one column leaves open, such as 1,234, others may settle."""

    def __init__(self, sheet: Sheet, settings: Loading) -> None:
        self.sheet, self._settings = sheet, settings
        self._found: dict[str, Column] = {}

    def column(self, name: str, kind: Kind | None = None) -> Column:
        """The column as what it seems to be, or as `kind`, which it then must be."""
        if name not in self.sheet.columns:
            blank = np.full(len(self.sheet), -1 if kind == "words" else np.nan)
            return Column(kind or "empty", blank)
        if name not in self._found or kind not in (None, self._found[name].kind):
            self._found[name] = self._read(name, kind)
        return self._found[name]

    def _read(self, name: str, kind: Kind | None) -> Column:
        cells = self.sheet.columns[name]
        native = None if kind == "words" else self._native(name, cells)
        if native and _serves_as(native, kind):
            return Column(kind or native.kind, native.values, native.levels)
        encoded = pc.cast(cells, pa.large_string()).combine_chunks().dictionary_encode()
        distinct = pd.Series(encoded.dictionary, dtype="str")
        codes = encoded.indices.fill_null(-1).to_numpy()
        lower = distinct.str.lower()
        absent = lower.isin(MISSING).to_numpy()
        if kind != "words":
            valued = ~absent & ~lower.isin(_NO_VALUE).to_numpy()
            if (typed := self._typed(name, _Distinct(distinct, valued, codes), kind)) is not None:
                return Column(typed.kind, np.append(typed.values, np.nan)[codes], typed.levels)
            if absent.all():
                return Column("empty", np.full(len(codes), np.nan))
        # A spreadsheet may write the code 7 as 7.0.
        words = distinct.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)[~absent]
        places = np.append(np.where(absent, -1, np.cumsum(~absent) - 1), -1)
        return Column("words", places[codes], words.tolist())

    def _native(self, name: str, cells: pa.ChunkedArray) -> Column | None:
        """The column, if the file typed it or it holds nothing but plainly written numbers."""
        if pa.types.is_boolean(cells.type):
            return Column("boolean", pc.cast(cells, pa.float64()).to_numpy(), ["false", "true"])
        if pa.types.is_timestamp(cells.type):
            return Column("date", dates.since_1970(cells.to_pandas()))
        if is_text(cells):
            doubtful = self.sheet.separator not in (",", None) or self._settings.decimal == "comma"
            if doubtful and (mark := self._mark_of(cells)) != "point":
                if pc.any(pc.match_substring(cells, ".")).as_py():
                    return None
                cells = pc.replace_substring(cells, ",", ".") if mark == "comma" else cells
            cells = pc.if_else(pc.is_in(cells, pa.array(["", "?", "NA"])), None, cells)
        try:
            values = pc.cast(cells, pa.float64(), safe=False).to_numpy()
        except pa.ArrowInvalid:
            return None
        if (endless := np.isinf(values)).any():
            raise self.sheet.fault(name, int(endless.argmax()), f"is not finite. {_REMEDY}")
        return None if np.isnan(values).all() else Column("number", values)

    def _typed(self, name: str, cells: _Distinct, kind: Kind | None) -> Column | None:
        """The values of the distinct cells, or None if they are words."""
        text, valued = cells.text, cells.valued
        if not valued.any():
            return None if kind is None else Column(kind, np.full(len(text), np.nan))
        truth = text.str.lower().map(_BOOLEANS | {"1": 1, "0": 0}).to_numpy(float)
        # A lone f or n may as well be female or north.
        letters = set(text[valued].str.lower()) if valued.sum() < FEW else set()
        spoken = letters - {"0", "1"} and (len(letters) > 1 or len(min(letters)) > 1 or kind)
        if kind != "date" and spoken and np.isfinite(truth[valued]).all():
            spelt = [next(iter(text[truth == v]), d) for v, d in ((0, "no"), (1, "yes"))]
            return Column(kind or "boolean", truth, spelt)
        if kind == "boolean":
            truth = np.where(np.isnan(truth), numbers.readings(text)["comma"], truth)
            cause = f"is not yes or no, as the column is elsewhere. {_REMEDY}"
            self._refuse(name, cells, ~np.isin(truth, (0, 1)), cause)
            return Column(kind, truth)
        if kind != "date" and text[valued].str.fullmatch(dates.CLOCK).all():
            return Column("number", np.where(valued, dates.hours(text.where(valued, "0")), np.nan))
        if kind == "date" or (kind is None and cells.mostly(dates.look_like_dates(text))):
            return self._dates(name, cells)
        found = numbers.readings(text)
        either = np.isfinite(found["point"]) | np.isfinite(found["comma"])
        if kind is None and not cells.mostly(either):
            return None
        cause = f"is not a number, as the column is elsewhere. {_REMEDY}"
        self._refuse(name, cells, ~either, cause)
        return self._numbers(name, cells, found)

    def _dates(self, name: str, cells: _Distinct) -> Column:
        refuse = functools.partial(self._refuse, name, cells)
        shown = dates.orders_shown(cells.text)
        order = self._settings.date_order or _commoner(shown, cells.counts) or self._file_order
        if order is None:
            refuse(shown[None], "can be read two ways. Add --date-order dmy or --date-order mdy.")
        else:
            other = shown["mdy" if order == "dmy" else "dmy"]
            refuse(other, f"is not in the order {order}, as the other dates are. Correct it.")
        values = dates.seconds(cells.text, order or "dmy")
        refuse(np.isnan(values), f"is not a date. {_REMEDY}")
        cause = "may be in this century or the last. Write the years in full, or use --drop."
        refuse(dates.century_unsure(cells.text, values), cause)
        return Column("date", values)

    def _numbers(
        self, name: str, cells: _Distinct, found: dict[numbers.Mark, np.ndarray]
    ) -> Column:
        refuse = functools.partial(self._refuse, name, cells)
        mark = self._settings.decimal or _commoner(numbers.marks_shown(found), cells.counts)
        mark = mark or self._file_mark
        if mark is None:
            cause = "can be read two ways. Add --decimal point or --decimal comma."
            refuse(found["point"] != found["comma"], cause)
        values = found[mark or "point"]
        refuse(np.isnan(values), f"does not fit the column's decimal {mark}. Correct it.")
        cause = "is not in the same unit as the cells above it. Correct it."
        refuse(numbers.stray_units(cells.text, values), cause)
        return Column("number", values)

    def _refuse(self, name: str, cells: _Distinct, which: np.ndarray, cause: str) -> None:
        if (which := which & cells.valued).any():
            raise self.sheet.fault(name, int(np.append(which, False)[cells.codes].argmax()), cause)

    def _mark_of(self, cells: pa.ChunkedArray) -> numbers.Mark | None:
        sample = pd.Series(cells[:_SAMPLE].unique().drop_null(), dtype="str")
        found = numbers.readings(sample)
        if (
            not len(sample)
            or np.mean(np.isfinite(found["point"]) | np.isfinite(found["comma"])) < 0.5
        ):
            return None
        return self._settings.decimal or _commoner(numbers.marks_shown(found), np.ones(len(sample)))

    @functools.cached_property
    def _file_mark(self) -> numbers.Mark | None:
        """The decimal mark that the sheet's columns agree on; else that of a file with commas."""
        shown = {self._mark_of(cells) for cells in self.sheet.columns.values() if is_text(cells)}
        if len(shown := shown - {None}) == 1:
            return shown.pop()
        return "point" if self.sheet.separator == "," and not shown else None

    @functools.cached_property
    def _file_order(self) -> dates.Order | None:
        texts = (
            cells[:_SAMPLE].unique().drop_null()
            for cells in self.sheet.columns.values()
            if is_text(cells)
        )
        samples = [pd.Series(text, dtype="str") for text in texts if len(text)]
        shown = {_commoner(dates.orders_shown(sample), np.ones(len(sample))) for sample in samples}
        shown.discard(None)
        return shown.pop() if len(shown) == 1 else None


def _serves_as(column: Column, kind: Kind | None) -> bool:
    if {kind, column.kind} == {"number", "boolean"}:
        return bool(np.isin(column.values[~column.missing], (0, 1)).all())
    return kind in (None, column.kind)


def _commoner(shown: dict[Any, np.ndarray], counts: np.ndarray) -> Any:
    """The spelling for which the most cells speak, if any do."""
    votes = {name: counts[cells].sum() for name, cells in shown.items() if name is not None}
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None
