"""Dates as people write them, as seconds since 1970 in UTC."""

import warnings
from typing import Literal

import numpy as np
import pandas as pd

Order = Literal["dmy", "mdy"]

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = r"\d{4}(?:[-/.]\d\d?[-/.]\d\d?|-\d\d$)"
_YEAR_LAST = r"\d\d?(?:[-/]\d\d?[-/](?:\d\d|\d{4})|\.\d\d?\.(?:\d\d|\d{4}))(?:$|[ ,T])"
_NAMED = rf"(?:[a-z]+,? )?(?:\d\d?\S{{0,2}}[ -]{_MONTH},?[ -]|{_MONTH} \d\d?\S{{0,3}} )\d\d"
CLOCK = r"\d\d?:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"


def look_like_dates(cells: pd.Series) -> np.ndarray:
    pattern = f"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED})"
    return (cells.str.match(pattern, case=False) & (cells.str.len() < 45)).to_numpy()


def orders_shown(cells: pd.Series) -> dict[Order | None, np.ndarray]:
    """The cells that put the day first, those that put it second, and (None) the unsure ones."""
    numeric = cells.str.match(_YEAR_LAST)
    ahead = cells.where(numeric).str.extract(r"^(\d+)(.)(\d+)")
    first, second = ahead[0].astype(float).to_numpy(), ahead[2].astype(float).to_numpy()
    day_first = (first > 12) | ((ahead[1] == ".").to_numpy(bool) & (second <= 12))
    unsure = numeric.to_numpy() & ~day_first & (second <= 12) & (first != second)
    return {"dmy": day_first, "mdy": second > 12, None: unsure}


def seconds(cells: pd.Series, order: Order) -> np.ndarray:
    """NaN where a cell is no date."""
    found = np.full(len(cells), np.nan)
    year_first = cells.str.match(_YEAR_FIRST).to_numpy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas remarks on each spelling that it has to infer
        for which in (year_first, look_like_dates(cells) & ~year_first):
            day_first = order == "dmy" and which is not year_first
            # One inferred spelling is fast, and serves most files. The rest is read cell by cell.
            for spelling in (None, "mixed"):
                if (left := which & np.isnan(found)).any():
                    times = pd.to_datetime(
                        cells[left], "coerce", day_first, utc=True, format=spelling
                    )
                    found[left] = since_1970(times)
    return found


def since_1970(times: pd.Series) -> np.ndarray:
    moments = pd.to_datetime(times, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    return moments.dt.total_seconds().to_numpy(float)


def hours(cells: pd.Series) -> np.ndarray:
    """Times of day."""
    parts = cells.str.split(":", expand=True).astype(float).fillna(0).to_numpy()
    return np.asarray(parts @ 60.0 ** -np.arange(parts.shape[1]))
