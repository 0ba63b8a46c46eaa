"""A comparison's settings, as its folder records them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unalike.core.errors import InputError
from unalike.study import files, grid, simulation
from unalike.study.settings import RECORD, Comparing, read_toml

PLAN = "comparison.toml"
# A comparison may go on in its folder with other values of these, and of whatever it varies.
_MAY_CHANGE = {"method", "seeds", "goal", "no_references", "rounds", "workers", "device", "track"}


def write_plan(folder: Path, values: Mapping[str, Any], options: Comparing) -> None:
    """Record the settings, once it is known that they continue what the folder holds."""
    data, axes = values["data"], grid.axes_of(values)
    origin = (
        {"data": str(data.folder)} if getattr(data, "folder", None) else getattr(data, "origin", {})
    )
    stated, objects = dict(origin), [] if origin else ["data"]
    for key, value in values.items():
        if key != "data" and (text := _as_text(value)) is None:
            objects.append(key)
        elif key != "data":
            stated[key] = text
    plan = files.unlisted(stated | options.given)
    record = {"objects": objects, "data_checksum": getattr(data, "dataset", data).checksum}
    if (folder / PLAN).exists():
        before = read_toml(folder / PLAN)
        free = _MAY_CHANGE | axes.keys() | grid.axes_of(before).keys() | {"data"}
        if before.pop(RECORD, {}).get("data_checksum") != record["data_checksum"]:
            raise InputError(f"{folder} holds a comparison on other data. Choose another --out.")
        for key in sorted((before.keys() | plan.keys()) - free):
            if str(before.get(key)) != str(plan.get(key)):
                raise InputError(
                    f"{folder} holds a comparison with another {key}. Choose another --out."
                )
        files.write(folder / PLAN, files.as_toml(plan, record))
    else:
        with files.new_folder(folder) as draft:
            files.write(draft / PLAN, files.as_toml(plan, record))


def _as_text(value: Any) -> Any:
    """The value as TOML can hold it, or None if it is a Python object."""
    if isinstance(value, list | tuple):
        return None if None in (items := list(map(_as_text, value))) else items
    value = simulation.spec_of(value)
    return value if isinstance(value, str | int | float) else None
