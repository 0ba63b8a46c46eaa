"""What could be misread in a table stops the reading, or gets a line."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import unalike as ua

pytestmark = pytest.mark.usefixtures("here")


def sites(*columns, name="x", **settings):
    """A file for each site, with these cells in one column."""
    for site, cells in zip("ab", columns, strict=False):
        rows = (f'"{cell}",{k % 3},{k % 2}\n' for k, cell in enumerate(cells))
        Path(f"{site}.csv").write_text(f"{name},z,y\n{''.join(rows)}")
    return ua.load([f"{site}.csv" for site in "ab"[: len(columns)]], **{"target": "y"} | settings)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([["yes", "no"], [1, 2]], "b.csv, row 3, column x: '2' is not yes or no"),
        ([[0, 1], "MF"], "b.csv, row 2, column x: 'M' is not a number"),
        ([["0", "12%", "15"]], "row 4, column x: '15' is not in the same unit"),
        ([["$12", "3 USD", "€15"]], "row 4, column x: '€15' is not in the same unit"),
        ([[*np.arange(25) / 4, *["<0.1"] * 30]], "row 27, column x: '<0.1' is not a number"),
        ([["21/02/99", "15/01/67"]], "row 3, column x: '15/01/67' may be in this century"),
    ],
)
def test_it_stops(columns, message):
    with pytest.raises(ua.InputError, match=message):
        sites(*columns)
    assert len(sites(*columns, categorical="x")) == sum(map(len, columns))


@pytest.mark.parametrize(
    ("columns", "line"),
    [
        (["MF", ["male", "female"]], "x has values in b.csv (female, male) and none that"),
        ([[170, 180], [1.7, 1.8]], "x is about 1.75 in b.csv, but 175 in a.csv"),
        ([[1.5, 2.5, "#DIV/0!"]], "x is taken as categories, since it has '#DIV/0!'"),
    ],
)
def test_it_gets_a_line(columns, line):
    assert any(line in note for note in sites(*columns).notes)


def test_sites_that_agree_get_no_line():
    for columns in (["MF", "fmx"], [[170, 180], [150, 160]]):
        assert not any("b.csv" in note and "x " in note for note in sites(*columns).notes)


def test_yes_and_no_match_one_and_zero():
    assert sites(["Yes", "no"], ["0.0", "1"]).column("x")[0].tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("cell", "day"),
    [
        ("20/02/70", "1970-02-20"),
        ("20-Feb-70 00:00", "1970-02-20"),
        ("Feb 20, 70", "1970-02-20"),
        ("20.02.05", "2005-02-20"),
        ("15JAN2024", "2024-01-15"),
        ("March 2024", "2024-03-01"),
    ],
)
def test_dates(cell, day):
    assert sites([cell] * 2).column("x")[0][0] == np.datetime64(day, "s").astype(int)


def test_a_word_that_starts_like_a_month_is_no_date():
    assert sites(["Marathon 2023", "Marathon 2024"]).plan.inputs["x"] == "category"


def test_numbered_patients_are_identifiers_but_counts_are_not():
    unique = np.random.default_rng(0).permutation(9000)[:40]
    assert list(sites(unique, name="Patient No.").plan.inputs) == ["z"]
    assert len(sites(unique, name="platelets").plan.inputs) == 2
    assert len(sites(unique % 30, name="visit number").plan.inputs) == 2


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_totals_and_remarks_below_the_table_are_left_out(name):
    rows = [["a", 1, 1.5], ["b", 2, 2.5], ["Total", 3, 4.0], ["Printed on Monday", None, None]]
    frame = pd.DataFrame(rows, columns=["ward", "x", "y"])
    (frame.to_csv if name == "a.csv" else frame.to_excel)(name, index=False)
    data = ua.load(name, target="y")
    assert data.column("y")[0].tolist() == [1.5, 2.5]
    assert "from row 4 on is a footer" in data.notes[0]
    assert len(sites(["total", "partial", "total"])) == 3


def test_a_first_row_with_many_blanks_is_no_title():
    Path("A.CSV.GZ").write_bytes(gzip.compress(b"Export\n7,,,,0\n2,3,4,5,1\n"))
    assert ua.load("A.CSV.GZ", columns="a,b,c,d,y", target="y").column("a")[0].tolist() == [7, 2]


def test_frames_with_durations_sparse_columns_and_a_partly_named_index():
    index = pd.MultiIndex.from_arrays([["a", "b"], [5, 9]], names=["site", None])
    columns = {"stay": pd.to_timedelta([36, 6], "h"), "dose": pd.arrays.SparseArray([0, 2.5])}
    data = ua.load(pd.DataFrame(columns | {"y": [0, 1]}, index), target="y")
    assert list(data.plan.inputs) == ["dose", "site", "stay"]
    assert [data.column(name)[0].tolist() for name in columns] == [[1.5, 0.25], [0, 2.5]]
    with pytest.raises(ua.InputError, match="'5' among nested values"):
        ua.load(pd.DataFrame({"x": [[1, 2], 5], "y": [0, 1]}), target="y")


def test_series_that_are_mixed_or_run_backwards():
    days = pd.date_range("2024", periods=10)
    frame = pd.DataFrame({"day": days.repeat(2), "shop": ["a", "b"] * 10, "y": np.arange(20) / 3})
    with pytest.raises(ua.InputError, match=r"row 2, column day: .*--group-column"):
        ua.load(frame, target="y", window=3, time_column="day")
    assert len(ua.load(frame, target="y", window=3, time_column="day", group_column="shop")) == 14
    with pytest.raises(ua.InputError, match=r"row 2, column day: .*--time-column"):
        ua.load(frame[::-2], target="y", window=3)
