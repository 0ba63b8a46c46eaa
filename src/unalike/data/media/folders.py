"""Folders of pictures or recordings: [train or test/][client/]class/file."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unalike.core.errors import InputError
from unalike.core.settings import Loading
from unalike.data.dataset import Dataset, Natural
from unalike.data.holdout import SPLITS
from unalike.data.media import audio, images
from unalike.data.tables.labels import naturally
from unalike.data.tables.sheet import fold

_PAIRED = ("images", "masks")
_LAYOUT = "Lay files out as class/file or client/class/file, under train/ and test/ if you like."


def files_under(folder: Path) -> list[Path]:
    """All files but hidden ones and the system's own, in a fixed order."""

    def ordinary(path: Path) -> bool:
        parts = path.relative_to(folder).parts
        return not any(
            p.startswith((".", "__MACOSX", "~$")) or p in ("Thumbs.db", "desktop.ini")
            for p in parts
        )

    found = (
        Path(root, name) for root, _, names in os.walk(folder, followlinks=True) for name in names
    )
    return sorted(filter(ordinary, found), key=lambda path: naturally(path.as_posix()))


def kind_of(files: Sequence[Path]) -> str | None:
    """Whether most of the files are "images" or "audio". Those of one name count as one."""
    names = {path.with_suffix("") for path in files}
    for kind in ("images", "audio"):
        if 2 * len(of_kind(files, kind)) > len(names):
            return kind
    return None


def of_kind(files: Sequence[Path], kind: str) -> list[Path]:
    suffixes = images.SUFFIXES if kind == "images" else audio.SUFFIXES
    return [path for path in files if path.suffix.lower() in suffixes]


def read_media(files: Sequence[Any], form: Mapping[str, Any]) -> np.ndarray:
    return (images.read_images if form["kind"] == "images" else audio.read_audio)(files, form)


def media_set(
    kind: str, files: Sequence[Sequence[Any]], targets: Sequence[Any], settings: Loading
) -> Dataset:
    """From the files and the targets of the training split, and of a test split if there is one."""
    form, notes = _form(kind, files, settings)
    pairs = [(read_media(split, form), y) for split, y in zip(files, targets, strict=True)]
    data = Dataset(*pairs[0], test=pairs[1] if len(pairs) > 1 else None, task=settings.task)
    data.inputs, data.reader, data.notes = "audio", form, tuple(notes)
    return images.as_images(data) if kind == "images" else data


def read_folders(
    folders: Sequence[Path], ids: Sequence[str], kind: str, settings: Loading
) -> Dataset:
    """One folder, or one for each client."""
    places: dict[Path, list[str]] = {}
    others: list[Path] = []
    for folder, client in zip(folders, ids, strict=True):
        everything = files_under(folder)
        prefix = [client] if len(folders) > 1 else []
        places |= {
            p: [*prefix, *p.relative_to(folder).parts[:-1]] for p in of_kind(everything, kind)
        }
        others += [path for path in everything if path not in places]
    splits = {path: _take_split(parts) for path, parts in places.items()}
    depth = Counter(map(len, places.values())).most_common(1)[0][0]
    for path, parts in places.items():
        if len(parts) != depth or depth not in (1, 2):
            raise InputError(f"{path} lies {len(parts)} folders deep. {_LAYOUT}")
    masked = {fold(parts[-1]) for parts in places.values()} == set(_PAIRED)
    masks = _masks(places, splits) if masked else {}
    used = list(masks or places)
    held = next((name for name in ("test", "val") if name in splits.values()), None)
    held = held if any(splits[path] != held for path in used) else None
    files = [[p for p in used if not held or splits[p] != held]]
    files += [[p for p in used if splits[p] == held]] if held else []
    if masks:
        form, _ = _form(kind, files, settings)
        y, classes = images.read_masks([masks[path] for split in files for path in split], form)
    else:
        y, classes = _labels([places[path][-1] for split in files for path in split])
        if len(classes) < 2:
            raise InputError(f"{folders[0]} has only the class {classes[0]}. {_LAYOUT}")
    data = media_set(kind, files, np.split(y, [len(files[0])])[: len(files)], settings)
    data.classes = classes + data.classes[len(classes) :]
    if depth == 2:
        data.natural = Natural.of(*([places[path][0] for path in split] for split in files))
        holdings = {(parts[0], fold(parts[1])) for parts in places.values()}
        if not masks and len(holdings) == len(classes) > len(data.natural.ids) > 1:
            data.notes += (
                f"No two clients share a class. Are folders such as {data.natural.ids[0]} "
                f"clients, and such as {classes[0]} classes? {_LAYOUT}",
            )
    if held == "test" and "val" in splits.values():
        data.notes += ("The validation folder's files count as training rows.",)
    if others:
        data.notes += (
            f"{len(others):,} files are not {kind} and are left out, such as {others[0]}.",
        )
    if spare := sorted(places.keys() - {*used, *masks.values()}):
        data.notes += (f"{len(spare):,} masks have no image and are left out, such as {spare[0]}.",)
    return data


def _labels(names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each file's class, from its folder's name, and the classes."""
    spelt = {fold(name): name for name in reversed(names)}
    order = {name: k for k, name in enumerate(sorted(spelt, key=naturally))}
    return np.array([order[fold(name)] for name in names]), [spelt[name] for name in order]


def _form(
    kind: str, splits: Sequence[Sequence[Any]], settings: Loading
) -> tuple[dict[str, Any], list[str]]:
    files = [file for split in splits for file in split]
    if kind == "images":
        return images.image_form(files, len(splits[0]), settings.image_size)
    return audio.audio_form(files, len(splits[0]))


def _take_split(parts: list[str]) -> str | None:
    """Remove the folder that names a split, if there is one above the class, and return it."""
    paired = len(parts) > 1 and fold(parts[-2]) in _PAIRED
    for place, part in enumerate(parts if paired else parts[:-1]):
        if fold(part) in SPLITS:
            return SPLITS[fold(parts.pop(place))]
    return None


def _masks(places: Mapping[Path, list[str]], splits: Mapping[Path, str | None]) -> dict[Path, Path]:
    """The mask of each picture: the file of its name, client and split among the masks."""
    keys = {path: (*parts[:-1], splits[path], path.stem) for path, parts in places.items()}
    masks = {keys[path]: path for path, parts in places.items() if fold(parts[-1]) == "masks"}
    pictures = [path for path, parts in places.items() if fold(parts[-1]) == "images"]
    for path in pictures:
        if keys[path] not in masks:
            raise InputError(f"{path} has no mask of the same name in the folder masks.")
    return {path: masks[keys[path]] for path in pictures}
