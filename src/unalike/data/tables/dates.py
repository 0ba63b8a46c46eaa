"""Dates as people write them, as seconds since 1970 in UTC."""

import re
import time
import warnings
from typing import Literal

import numpy as np
import pandas as pd

Order = Literal["dmy", "mdy"]

_MONTH = (
    r"(?:(?:jan|febr?)(?:uary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|oct(?:ober)?"
    r"|(?:sept?|nov|dec)(?:ember)?)\.?"
)
_YEAR_FIRST = r"\d{4}(?:[-/.]\d\d?[-/.]\d\d?|-\d\d$)"
_YEAR_LAST = r"\d\d?(?:[-/]\d\d?[-/](?:\d\d|\d{4})|\.\d\d?\.(?:\d\d|\d{4}))(?:$|[ ,T])"
_NAMED = rf"(?:[a-z]+,? )?(?:\d\d?\S{{0,2}}[ -]{_MONTH},?[ -]|{_MONTH} \d\d?\S{{0,3}} )\d\d"
# Such as 15JAN2024, and Jan 2024.
_SHORT = rf"(?:\d\d{_MONTH}|{_MONTH}[ -])\d{{4}}$"
_FROM_69 = re.compile(r"(?<=[-/. ])(?=(?:69|[7-9]\d)(?:$|[ ,T]))")
_YEAR = 366 * 86_400
CLOCK = r"\d\d?:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"


def look_like_dates(cells: pd.Series) -> np.ndarray:
    pattern = f"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}|{_SHORT})"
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
    # From 69, a year of two digits is in the 1900s, as in C. Pandas' choice moves with the clock.
    short = _short_years(cells) & look_like_dates(cells)
    cells = cells.mask(short, cells[short].str.replace(_FROM_69, "19", n=1, regex=True))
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


def century_unsure(cells: pd.Series, found: np.ndarray) -> np.ndarray:
    """The dates that a year of two digits puts well in the future, as it does most births."""
    return np.asarray(_short_years(cells) & (found > time.time() + _YEAR))


def _short_years(cells: pd.Series) -> np.ndarray:
    return np.asarray(~cells.str.contains(r"\d{4}").to_numpy())


def since_1970(times: pd.Series) -> np.ndarray:
    moments = pd.to_datetime(times, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    return moments.dt.total_seconds().to_numpy(float)


def hours(cells: pd.Series) -> np.ndarray:
    """Times of day."""
    parts = cells.str.split(":", expand=True).astype(float).fillna(0).to_numpy()
    return np.asarray(parts @ 60.0 ** -np.arange(parts.shape[1]))
