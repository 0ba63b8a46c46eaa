"""The first exchange: each site describes its columns, and all agree on what each column is."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unalike.core.errors import InputError
from unalike.core.message import Message
from unalike.core.settings import Loading
from unalike.data.tables.columns import FEW, Column, Kind, Reader
from unalike.data.tables.sheet import find, fold, key, keys_of

MAX_CATEGORIES = 20_000
_IDENTIFIER = re.compile(r"(^|.* )(id|uuid|guid|key|mrn)|id .*|index|no|nr|#|row|unnamed:? \d+")
# Under such a name, whole numbers that never repeat are identifiers too.
_NUMBERED = re.compile(r"(.* )?(number|no|nr|code)|.*#|patient|subject|record|case|sample")


@dataclass(kw_only=True)
class Plan:
    """What each column is, by its key.

    Attributes:
        kinds: How to read each column that is used.
        inputs: Each input's role: number, boolean, date, category or text.
        views: The modality of each input that has one.
        marks: The column for each of client, group and time that has one.
    """

    titles: dict[str, str]
    targets: list[str]
    marks: dict[str, str]
    kinds: dict[str, Kind] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    views: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def describe(reader: Reader, settings: Loading) -> Message:
    """What a site says of its columns. It holds counts, and no cell."""
    sheet = reader.sheet
    unread = keys_of(settings.drop) - keys_of([settings.time_column], settings.target)
    words = keys_of(settings.categorical, [settings.client_column, settings.group_column])
    words |= {
        name for name, title in sheet.titles.items() if _named_as_identifier(title)
    } - keys_of(settings.keep, settings.target, [settings.time_column])
    columns = {
        name: {"title": title}
        | (
            {}
            if name in unread - words
            else _facts(reader.column(name, "words" if name in words else None))
        )
        for name, title in sheet.titles.items()
    }
    return {"site": sheet.name, "columns": columns}


def agree(descriptions: Sequence[Message], settings: Loading, *, windows: bool) -> Plan:
    """The plan for all sites. With `windows`, the targets' past values are inputs too."""
    titles: dict[str, str] = {}
    for description in descriptions:
        titles = {name: facts["title"] for name, facts in description["columns"].items()} | titles
    where, among = descriptions[0]["site"], list(titles.values())

    def columns(names: Sequence[str | None] | None) -> list[str]:
        return find([name for name in names or () if name], among, where=where)

    if settings.target is None:
        listed = ", ".join(among[:30]) + (", …" if len(among) > 30 else "")
        raise InputError(f"Name the column to predict with --target. {where} has: {listed}.")
    try:
        targets = columns(settings.target)
    except InputError as error:
        raise InputError(f"{error} If the file has no header, add --columns.") from None
    stated = {role: getattr(settings, f"{role}_column") for role in ("client", "group", "time")}
    marks = {role: columns([name])[0] for role, name in stated.items() if name}
    plan = Plan(titles=titles, targets=targets, marks=marks)
    dropped, categorical = columns(settings.drop), columns(settings.categorical)
    kept = [*columns(settings.keep), *categorical]
    for name in sorted(titles):
        if name in dropped and name not in (*targets, *marks.values()):
            continue
        facts = [d["columns"][name] for d in descriptions if name in d["columns"]]
        lacking = [d["site"] for d in descriptions if name not in d["columns"]]
        if lacking and (name not in targets or len(targets) == 1):
            raise InputError(
                f"{lacking[0]} has no column {titles[name]}, which other files have. "
                f"Add it, even if empty, or leave it out with --drop {titles[name]!r}."
            )
        plan.kinds[name] = kind = _common_kind(facts)
        if name in marks.values() or (name in targets and not windows):
            continue
        role = _role(
            titles[name],
            kind,
            facts,
            categorical=name in categorical,
            kept=name in (*kept, *targets),
        )
        if role in _LEFT_OUT:
            plan.notes.append(f"{titles[name]} is left out: {_LEFT_OUT[role]}")
        else:
            plan.inputs[name] = role
    if windows and plan.kinds.get(marks.get("time", "")) == "date":
        plan.inputs[marks["time"]] = "season"
    if not plan.inputs and settings.task != "next-token":
        raise InputError(" ".join([f"{where} has no column to predict from.", *plan.notes]))
    for pattern in settings.modality or ():
        if not (matched := fnmatch.filter(plan.inputs, key(pattern))):
            raise InputError(f"The modality {pattern!r} matches no input column of {where}.")
        plan.views |= dict.fromkeys(matched, pattern.strip("*?_-. ") or pattern)
    return plan


_LEFT_OUT = {
    "empty": "it is empty.",
    "identifier": "it looks like an identifier (--keep uses it all the same).",
    "repeated identifier": "it looks like an identifier, and may suit --group-column (or --keep).",
}


def _named_as_identifier(title: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(key(re.sub("(?<=[a-z])(?=I[Dd]$)", " ", title))))


def _facts(column: Column) -> dict[str, Any]:
    present = column.values[~column.missing]
    facts: dict[str, Any] = {"kind": column.kind, "rows": len(present)}
    if column.kind == "words":
        sample = [column.levels[k] for k in present[:: len(present) // 1000 + 1]]
        # Scripts that put no space between words have about two characters to one.
        words = sum(len(t.split()) + len(re.findall("[\u3040-\u9fff]", t)) / 2 for t in sample)
        distinct = len(column.levels)
        facts["distinct"] = (
            distinct if distinct > 2 * MAX_CATEGORIES else len(set(map(fold, column.levels)))
        )
        facts["words"] = words / max(len(sample), 1)
        facts["numerals"] = any(
            re.match(r"-?\d+([.,]\d+)?$", cell) for cell in column.levels[:1000]
        )
    elif len(present):
        facts["distinct"] = len(np.unique(some := present[:: len(present) // 10_000 + 1]))
        facts["unique"] = facts["distinct"] == len(some) and not (some % 1).any()
        # A running number: whole, one apart, and in order.
        facts["running"] = bool(
            present[0] % 1 == 0
            and (np.abs(np.diff(present)) == 1).all()
            and np.ptp(present) == len(present) - 1
        )
    return facts


def _common_kind(facts: Sequence[Mapping[str, Any]]) -> Kind:
    kinds = {each["kind"] for each in facts if each["rows"]}
    if len(kinds) < 2:
        return kinds.pop() if kinds else "empty"
    if "date" in kinds:
        return "date"
    if "words" not in kinds:
        return "boolean"
    # Codes at one site and names at another cannot be matched. Reading numbers will say where.
    quantities = any(each["kind"] == "number" and each["distinct"] > FEW for each in facts)
    unmatched = "number" in kinds and not any(each.get("numerals") for each in facts)
    return "number" if quantities or unmatched else "words"


def _role(
    title: str, kind: Kind, facts: Sequence[Mapping[str, Any]], *, categorical: bool, kept: bool
) -> str:
    facts = [each for each in facts if each["rows"]]
    rows, distinct = (sum(each[count] for each in facts) for count in ("rows", "distinct"))
    if kind != "words":
        sign = "unique" if _NUMBERED.fullmatch(key(title)) else "running"
        numbered = kind == "number" and distinct > FEW and all(f.get(sign) for f in facts)
        return "identifier" if numbered and not kept else kind
    words = sum(each.get("words", 1) * each["rows"] for each in facts) / rows
    if not categorical and words >= 3 and distinct > min(rows / 2, 1000):
        return "text"
    if not kept and (_named_as_identifier(title) or (rows >= FEW and distinct > 0.9 * rows)):
        return "identifier" if distinct > 0.9 * rows else "repeated identifier"
    if (most := max(each["distinct"] for each in facts)) > MAX_CATEGORIES:
        raise InputError(
            f"The column {title} has {most:,} categories; the limit is {MAX_CATEGORIES:,}. "
            "Leave it out with --drop."
        )
    return "category"
