"""Tables, as people save them."""

import gzip
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from commands import unalike
from hypothesis import given
from hypothesis import strategies as st

import unalike as ua
from unalike.core.message import pack, unpack

pytestmark = pytest.mark.usefixtures("here")

CLEAN = """age,cost,ward,seen,smoker,outcome
31,1200.5,lung,2024-01-15,true,sick
45,-3.25,heart,2024-02-03,false,well
,18000.75,lung,2023-12-31,true,well
62,0.5,heart,2024-03-01,false,sick
"""
COLUMNS = {
    "age": [31, 45, math.nan, 62],
    "cost": [1200.5, -3.25, 18000.75, 0.5],
    "seen": [day * 86_400 for day in (19737, 19756, 19722, 19783)],
    "smoker": [1, 0, 1, 0],
}


def dated(*dates):
    text = CLEAN
    for old, new in zip(
        ("2024-01-15", "2024-02-03", "2023-12-31", "2024-03-01"), dates, strict=True
    ):
        text = text.replace(old, new)
    return text


EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "grouped with points": EUROPEAN.replace("18000", "18.000").replace("1200", "1.200"),
    "grouped with commas": CLEAN.replace("18000.75", '"$18,000.75"').replace("-3.25", "(3.25)"),
    "minus behind": CLEAN.replace("-3.25", "3.25-"),
    "padding": CLEAN.replace(",", " ,  "),
    "capitals": CLEAN.upper(),
    "mixed case and full stops": CLEAN.replace("lung,2023", "Lung,2023").replace(
        "e,sick", "e,Sick.", 1
    ),
    "yes and no": CLEAN.replace("true", "Yes").replace("false", "no"),
    "question mark": CLEAN.replace("\n,", "\n?,"),
    "NA": CLEAN.replace("\n,", "\nNA,"),
    "empty rows": CLEAN.replace("well\n", "well\n\n,,,,,\n  \n"),
    "title": "Ward report, March\n\n" + CLEAN,
    "padded title": "Ward report;;;;;\n;;;;;\n" + EUROPEAN,
    "footer": CLEAN + "\nPrinted on Monday\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("well\n", "well\n" + CLEAN.splitlines()[0] + "\n", 1),
    "day first": dated("15/01/2024", "03/02/2024", "31/12/2023", "01/03/2024"),
    "month first": dated("1/15/2024", "2/3/2024", "12/31/2023", "3/1/2024"),
    "dots": dated("15.01.24", "03.02.24", "31.12.23", "01.03.24"),
    "month names": dated("15 Jan 2024", "3-Feb-2024", '"Dec 31, 2023"', "1 March 2024"),
    "time zones": dated("2024-01-15T01:00+01:00", "2024-02-03T00:00Z", "2023/12/31", "2024-03-01"),
}


def read(text, **settings):
    Path("a.csv").write_bytes(text.encode())
    return ua.load("a.csv", **{"target": "outcome"} | settings)


def inputs(data, rows=None):
    rows = range(len(data)) if rows is None else rows
    fed = ua.Federation.from_indices(data, [list(rows)])
    return fed.sources[0].take(torch.arange(len(data)))[0]


def assert_is_the_clean_table(data):
    for name, values in COLUMNS.items():
        np.testing.assert_array_equal(data.column(name)[0], values)
    assert data.column("ward")[0].tolist() == [1, 0, 1, 0]
    assert data.train.y.tolist() == [0, 1, 1, 0]
    assert torch.equal(inputs(data), inputs(read(CLEAN)))


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved(name):
    assert_is_the_clean_table(read(SAVED[name]))


@pytest.mark.parametrize(
    "name", ["a.parquet", "a.xlsx", "a.jsonl", "a.json", "a.tsv.gz", "a.jsonl.gz", "frame"]
)
def test_in_any_format(name):
    Path("clean.csv").write_text(CLEAN)
    frame = pd.read_csv("clean.csv", parse_dates=["seen"])
    frame.to_parquet("a.parquet")
    frame.to_excel("a.xlsx", index=False, startrow=2)
    frame.to_csv("a.tsv.gz", sep="\t", index=False)
    for file in ("a.jsonl", "a.jsonl.gz", "a.json"):
        frame.to_json(file, orient="records", lines="jsonl" in file, date_format="iso")
    assert_is_the_clean_table(ua.load(frame if name == "frame" else name, target="Outcome"))


def test_without_a_header():
    header, body = CLEAN.split("\n", 1)
    assert_is_the_clean_table(read(body, columns=header))
    with pytest.raises(ua.InputError, match="--columns"):
        read(body)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(encoding):
    Path("b.csv").write_bytes(CLEAN.replace("lung", "lüng").encode(encoding))
    with pytest.raises(ua.InputError, match="--encoding"):
        ua.load("b.csv", target="outcome")
    assert ua.load("b.csv", target="outcome", encoding=encoding).column("ward")[1] == [
        "heart",
        "lüng",
    ]


NUMBERS = "x,outcome\n" + "".join(f"{k}.25,{k % 2}\n" for k in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("false,well", "false,"), "a.csv, row 3, column outcome: .* no target"),
        (NUMBERS.replace("12.25", '"12,5"'), "a.csv, row 14, column x: '12,5' .* decimal point"),
        ("Title\n\n" + NUMBERS.replace("12.25", "<5"), "row 16, column x: '<5' is not a number"),
        (NUMBERS.replace("12.25", "inf"), "row 14, column x: 'inf' is not finite"),
        (NUMBERS.replace("12.25", "12,5"), "row 14: it has 3 cells"),
        ("x;outcome\n1.234;a\n2.500;b\n", "row 2, column x: .*--decimal"),
        (
            dated("01/02/2024", "03/02/2024", "1/1/2023", "01/03/2024"),
            "row 2, column seen: .*--date-order",
        ),
        (dated("15/01/2024", "16/01/2024", "12/31/2023", "01/03/2024"), "row 4, column seen"),
        (CLEAN.replace("02-03", "02-30"), "row 3, column seen: '2024-02-30' is not a date"),
        (CLEAN.replace("false,well", 'false,"well'), "row 3, column outcome: .*quote"),
        (CLEAN.replace("cost", "Age"), "two columns named 'Age'"),
        (CLEAN.replace("outcome", "outcomes"), "Did you mean outcomes"),
        (CLEAN.replace("well", "sick"), "nothing to learn"),
        (CLEAN.splitlines()[0], "no rows"),
        ("\n", "empty"),
    ],
)
def test_what_is_unclear_is_named(text, message):
    with pytest.raises(ua.InputError, match=message):
        read(text)


def test_the_remedies_work():
    for mark, value in (("point", 1.234), ("comma", 1234)):
        assert read("x;outcome\n1.234;a\n2.500;b\n", decimal=mark).column("x")[0][0] == value
    unsure = dated("01/02/1970", "03/02/2024", "1/1/2023", "01/03/2024")
    for order, days in (("dmy", 31), ("mdy", 1)):
        assert read(unsure, date_order=order).column("seen")[0][0] == days * 86_400
    skipped = read(CLEAN.replace("false,well", "false,"), skip_unlabelled=True)
    assert len(skipped) == 3
    assert "no target, and are left out" in skipped.notes[0]
    assert "<5" in read(NUMBERS.replace("12.25", "<5"), categorical="x").column("x")[1]


@given(
    st.lists(st.decimals(-(10**7), 10**7, places=2), min_size=2, max_size=6),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_any_amount_under_any_marks(values, marks):
    cells = [f"{value:,}".translate(str.maketrans(",.", marks)) for value in values]
    frame = pd.DataFrame({"x": cells, "y": np.arange(len(cells)) % 2})
    assert ua.load(frame, target="y").column("x")[0].tolist() == list(map(float, values))


def sites(*texts, **settings):
    for name, text in zip("abc", texts, strict=False):
        Path(f"{name}.csv").write_text(text)
    return ua.load([f"{name}.csv" for name in "abc"[: len(texts)]], **{"target": "y"} | settings)


def test_sites_are_matched_by_name_and_share_one_encoding():
    data = sites("age,sex,y\n0,a,0\n2,b,1\n", "Sex,Y,AGE\nB,2,10\nc,2,12\n")
    fed = ua.split(data, test_fraction=0)
    assert (fed.ids, fed.encoded.schema.outputs) == (["a", "b"], 3)
    ages = (np.array([0, 2, 10, 12]) - 6) / math.sqrt(26)
    expected = np.c_[ages, np.eye(4)[[1, 2, 2, 3]]]
    np.testing.assert_allclose(fed.sources[0].take(torch.arange(4))[0], expected, rtol=1e-6)


def test_a_missing_column_names_its_site():
    with pytest.raises(ua.InputError, match=r"b\.csv has no column sex"):
        sites("age,sex,y\n0,a,0\n", "age,y\n3,1\n")
    assert len(sites("age,sex,y\n0,a,0\n", "age,y\n3,1\n", drop="sex")) == 2


def test_words_at_one_site_where_another_has_quantities():
    with pytest.raises(ua.InputError, match=r"b\.csv, row 2, column x: 'high' is not a number"):
        sites(NUMBERS, "x,outcome\nhigh,1\n", target="outcome")


def test_only_training_rows_shape_the_encoding():
    data = sites("x,same,kind,y\n0,7,a,0\n2,7,a,1\n10,7,a,0\n12,7,a,1\n32,9,new,0\n")
    x = inputs(data, [0, 1, 2, 3])
    assert x[4].tolist() == pytest.approx([1, 0, 2, math.sqrt(26)])
    assert x[0].tolist() == pytest.approx([0, 1, 0, -6 / math.sqrt(26)])


def test_sites_that_never_meet_reach_the_same_encoding():
    texts = "x,kind,y\n0,a,0\n2,b,1\n,b,1\n", "x,kind,y\n10,c,0\n12,b,1\n"
    pooled = ua.split(sites(*texts), test_fraction=0).encoded.recipe["inputs"]
    apart = [ua.load(f"{name}.csv", target="y") for name in "ab"]
    summaries = [unpack(pack(site.summarise(np.arange(len(site))))) for site in apart]
    assert apart[0].recipe(summaries)["inputs"] == pooled
    assert (pooled["x"]["mean"], pooled["x"]["gaps"]) == ([6], True)


def test_nothing_is_left_out_or_kept_in_silence():
    rows = [f"P{k},{k + 1},{k * 7 % 11},,{k % 3},u{k * k},{k % 2}" for k in range(40)]
    rows[5] = "P5,6,9000,,2,u25,1"
    Path("a.csv").write_text("\n".join(["Export", "PatientID,n,x,blank,doctor_id,code,y", *rows]))
    said = unalike("measure a.csv --target y --clients 2").out
    for name in ("PatientID", "n", "code", "doctor_id"):
        assert f"{name} is left out: it looks like an identifier" in said
    assert "blank is left out: it is empty" in said
    assert "left out ('Export')" in said
    assert "x (1, as 9000 in a.csv, row 8)" in said
    assert "Duplicate rows, which are kept: 17" in said
    assert "Numbers: n, x." in unalike("measure a.csv --target y --clients 2 --keep n").out


def test_a_group_never_straddles_training_and_test():
    draw = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "x": draw.random(600),
            "who": draw.integers(100, size=600),
            "y": draw.integers(2, size=600),
        }
    )
    fed = ua.split(frame, target="y", group_column="who", clients=5)
    trained, tested = (set(frame.who[rows.rows]) for rows in (fed.train, fed.test))
    assert not trained & tested
    assert len(fed.test.rows) == pytest.approx(120, abs=20)


def test_the_latest_rows_are_held_out():
    days = pd.Timestamp("2024") + pd.to_timedelta(np.random.default_rng(0).permutation(40), "D")
    frame = pd.DataFrame({"x": 1.5, "day": days, "site": list("ab") * 20, "y": [0, 0, 1, 1] * 10})
    fed = ua.split(frame, target="y", client_column="site", time_column="day")
    for client in (0, 1):
        assert len(fed.test[client]) == 4
        assert days[fed.indices(client)].max() < days[fed.test[client]].min()


def test_windows_follow_time_and_share_no_row_between_training_and_test():
    hours = np.random.default_rng(0).permutation(np.r_[0:50, 70:120])
    frame = pd.concat(
        pd.DataFrame({"t": hours, "v": hours + base, "site": base}) for base in (0.5, 1000.5)
    )
    fed = ua.split(frame, target="v", client_column="site", time_column="t", window=4, horizon=2)
    assert len(fed.dataset) == 4 * (50 - 5)
    scaling = fed.encoded.recipe["inputs"]["v"]
    seen = []
    for rows in (fed.training_rows(1), fed.test_rows(1)):
        x, y = rows.take()
        values = (x[..., 0] * scaling["scale"][0] + scaling["mean"][0]).double()
        np.testing.assert_allclose(values, y + torch.arange(-5, -1), atol=1e-3)
        seen.append(torch.cat([values, y], 1))
    assert seen[0].max() < seen[1].min()


def test_one_changed_byte_is_noticed():
    Path("a.csv").write_text(NUMBERS)
    assert unalike("split a.csv --target outcome --clients 3 --out fed").status == 0
    assert unalike("run fed --rounds 1 --out run").status == 0
    Path("a.csv").write_text(NUMBERS + "\n")
    assert "has changed" in unalike("measure fed").err
    assert "has changed" in unalike("resume run --rounds 2").err


def test_exported_clients_read_back_as_the_same_clients():
    Path("a.csv").write_text(CLEAN.replace("heart", "=1+1"))
    unalike("split a.csv --target outcome --clients 2 --out fed --export csv")
    again = ua.load("fed/clients", target="outcome")
    assert sorted(again.column("cost")[0]) == sorted(COLUMNS["cost"])
    assert (again.natural.ids, again.column("ward")[1]) == (
        ["client-0", "client-1"],
        ["'=1+1", "lung"],
    )


def test_limits_are_stated():
    wide = ",".join(f"c{k}" for k in range(50_001))
    Path("deep.jsonl").write_text('{"a":' * 40 + "1" + "}" * 40)
    Path("deeper.json").write_text("[" * 10**6)
    Path("long.csv.gz").write_bytes(gzip.compress(b"x" * 2**23))
    Path("many.jsonl").write_text(
        "\n".join(json.dumps({"k": f"k{n % 20_001}", "y": n % 2}) for n in range(40_002))
    )
    Path("wide.csv").write_text(f"{wide}\n{wide}")
    limits = {
        "wide.csv": "limit is 50,000",
        "deep.jsonl": "32 deep",
        "deeper.json": "32 deep",
        "long.csv.gz": "4,194,304 bytes",
        "many.jsonl": "20,001 categories",
    }
    for name, message in limits.items():
        with pytest.raises(ua.InputError, match=message):
            ua.load(name, target="y")
