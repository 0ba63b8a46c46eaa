"""What a table's owner should know before training on it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from unalike.data.tables.columns import Column
from unalike.data.tables.labels import Labels
from unalike.data.tables.plan import Plan
from unalike.data.tables.sheet import Sheet

# So many interquartile ranges from the median, a value is far.
_FAR = 20
_PLURALS = {
    "number": "Numbers",
    "boolean": "Yes or no",
    "date": "Dates",
    "category": "Categories",
    "text": "Text",
}


def findings(
    sheets: Sequence[Sheet], columns: Mapping[str, Column], plan: Plan, labels: Labels
) -> Iterator[str]:
    starts = np.cumsum([0, *map(len, sheets)])

    def place(row: int) -> str:
        site = int(np.searchsorted(starts, row, "right")) - 1
        return f"{sheets[site].name}, row {sheets[site].rows[row - starts[site]]}"

    for title, classes in labels.targets.items() if labels.task != "multi-label" else ():
        what = f"{len(classes)} classes ({_listed(classes)})" if classes else "a number"
        yield f"Target: {title}, {what}."
    if labels.task == "multi-label":
        yield f"Target: {len(labels.targets)} labels ({_listed(list(labels.targets))})."
    for role, heading in _PLURALS.items():
        if titles := [plan.titles[name] for name, r in plan.inputs.items() if r == role]:
            yield f"{heading}: {_listed(titles)}."
    gaps = {plan.titles[name]: int(columns[name].missing.sum()) for name in plan.inputs}
    if counted := [f"{t} ({n:,})" for t, n in sorted(gaps.items(), key=lambda g: -g[1]) if n]:
        yield f"Missing values: {_listed(counted)}."
    hashes = np.zeros(starts[-1], np.uint64)
    for name in (*plan.inputs, *plan.targets):
        hashes = hashes * 1_000_003 + pd.util.hash_array(columns[name].values)
    if len(repeats := np.flatnonzero(pd.Series(hashes).duplicated())):
        yield f"Duplicate rows, which are kept: {len(repeats):,}, as {place(repeats[0])}."
    far = []
    for name in dict.fromkeys((*plan.inputs, *plan.targets)):
        if (column := columns[name]).kind == "number":
            present = column.values[~column.missing]
            low, middle, high = np.quantile(
                present[:: len(present) // 10**5 + 1], [0.25, 0.5, 0.75]
            )
            away = np.nan_to_num(np.abs(column.values - middle))
            if high > low and (count := np.count_nonzero(away > _FAR * (high - low))):
                row = int(away.argmax())
                far.append(
                    f"{plan.titles[name]} ({count:,}, as {column.values[row]:g} in {place(row)})"
                )
    if far:
        yield f"Far outliers, which are kept: {_listed(far, 3)}."


def _listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:200] for name in names[:most]) + more
