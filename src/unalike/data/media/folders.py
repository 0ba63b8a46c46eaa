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
from unalike.data.media import audio, images
from unalike.data.tables.labels import naturally
from unalike.data.tables.sheet import fold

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
    """Whether most of the files are "images" or "audio"."""
    for kind, suffixes in (("images", images.SUFFIXES), ("audio", audio.SUFFIXES)):
        if 2 * sum(path.suffix.lower() in suffixes for path in files) > len(files):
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
    form, notes = _form(kind, [file for split in files for file in split], settings)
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
    masks = {}
    if {fold(parts[-1]) for parts in places.values()} == {"images", "masks"}:
        masks = _masks(places)
    used = list(masks or places)
    held = next((name for name in ("test", "val") if name in splits.values()), None)
    held = held if any(splits[path] != held for path in used) else None
    files = [[p for p in used if not held or splits[p] != held]]
    files += [[p for p in used if splits[p] == held]] if held else []
    if masks:
        form, _ = _form(kind, used, settings)
        y, classes = images.read_masks([masks[path] for split in files for path in split], form)
        targets = [y[: len(files[0])], y[len(files[0]) :]][: len(files)]
    else:
        spelt = {fold(parts[-1]): parts[-1] for parts in reversed(places.values())}
        order = {name: k for k, name in enumerate(sorted(spelt, key=naturally))}
        classes = [spelt[name] for name in order]
        if len(classes) < 2:
            raise InputError(f"{folders[0]} has only the class {classes[0]}. {_LAYOUT}")
        targets = [np.array([order[fold(places[p][-1])] for p in split]) for split in files]
    data = media_set(kind, files, targets, settings)
    data.classes = classes + data.classes[len(classes) :]
    if depth == 2:
        data.natural = Natural.of(*([places[path][0] for path in split] for split in files))
    if held == "test" and "val" in splits.values():
        data.notes += ("The validation folder's files count as training rows.",)
    if others:
        data.notes += (
            f"{len(others):,} files are not {kind} and are left out, such as {others[0]}.",
        )
    return data


def _form(kind: str, files: Sequence[Any], settings: Loading) -> tuple[dict[str, Any], list[str]]:
    return (
        images.image_form(files, settings.image_size)
        if kind == "images"
        else audio.audio_form(files)
    )


def _take_split(parts: list[str]) -> str | None:
    """Remove the folder that names a split, if there is one above the class, and return it."""
    names = {"train": "train", "training": "train", "test": "test", "testing": "test"}
    names |= dict.fromkeys(("val", "valid", "validation"), "val")
    for place, part in enumerate(parts[:-1]):
        if fold(part) in names:
            return names[fold(parts.pop(place))]
    return None


def _masks(places: Mapping[Path, list[str]]) -> dict[Path, Path]:
    """The mask of each picture: the file of its name in the folder beside it."""
    masks = {
        (p.parent.parent, p.stem): p for p, parts in places.items() if fold(parts[-1]) == "masks"
    }
    pictures = [path for path, parts in places.items() if fold(parts[-1]) == "images"]
    for path in pictures:
        if (path.parent.parent, path.stem) not in masks:
            raise InputError(f"{path} has no mask of the same name in the folder masks.")
    return {path: masks[path.parent.parent, path.stem] for path in pictures}
