"""A federation folder: the recipe, each client's row numbers and the profile, but not the data."""

from collections.abc import Callable
from pathlib import Path

import safetensors.numpy
from safetensors import SafetensorError

from unalike.core.errors import InputError
from unalike.core.settings import Loading
from unalike.data.dataset import Dataset
from unalike.data.federation import Federation
from unalike.data.groups import Groups
from unalike.study import files
from unalike.study.settings import RECORD, Splitting, read_toml

RECIPE, INDICES = "federation.toml", "indices.safetensors"
_ROLES = ("members", "train", "test")


def is_one(folder: Path) -> bool:
    return (folder / RECIPE).is_file()


def write(
    federation: Federation, folder: Path, describe: Callable[[Path], None], *, export: bool
) -> None:
    """Write a new folder, in which `describe` puts the profile; with `export`, also CSV files."""
    groups: dict[str, Groups] = {role: getattr(federation, role) for role in _ROLES}
    arrays = {
        f"{role}.{k}": getattr(g, k) for role, g in groups.items() for k in ("rows", "starts")
    }
    record = {
        "data_checksum": federation.dataset.checksum,
        "checksum": federation.checksum,
        "names": list(federation.names),
        "notes": list(federation.notes),
    }
    with files.new_folder(folder) as draft:
        files.write(draft / INDICES, safetensors.numpy.save(arrays))
        describe(draft)
        if export:
            from unalike.study.export import export_csv

            export_csv(federation, draft / "clients")
        files.write(draft / RECIPE, files.as_toml(federation.recipe, record))


def read(folder: Path, load: Callable[[Loading], Dataset]) -> Federation:
    """The federation, if the data is still what it was made from."""
    recipe = read_toml(folder / RECIPE)
    record = recipe.pop(RECORD, {})
    data = load(Loading.of({k: v for k, v in recipe.items() if k in Loading.model_fields}))
    if data.checksum != record.get("data_checksum"):
        raise InputError(f"The data has changed since {folder} was made. Split it again.")
    try:
        arrays = safetensors.numpy.load((folder / INDICES).read_bytes())
        groups = {role: Groups(arrays[f"{role}.rows"], arrays[f"{role}.starts"]) for role in _ROLES}
    except (OSError, SafetensorError, KeyError) as error:
        raise InputError(f"Cannot read {folder / INDICES}: {error}") from error
    made = Federation(
        dataset=data,
        recipe=Splitting.of(recipe).given,
        names=tuple(record.get("names", ())),
        folder=folder.resolve(),
        notes=tuple(record.get("notes", ())),
        **groups,  # type: ignore[arg-type]
    )
    if made.checksum != record.get("checksum"):
        raise InputError(f"{folder / INDICES} has changed since it was written. Split again.")
    return made
