"""Pictures, which stay bytes until they are batched."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from unalike.core.errors import InputError
from unalike.data.dataset import Dataset
from unalike.data.spool import allocate

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# Pictures of one size up to `LARGEST` a side keep it. Any others are resized to `USUAL`.
LARGEST, USUAL = 128, 64
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def image_form(
    files: Sequence[Any], training: int, size: int | None
) -> tuple[dict[str, Any], list[str]]:
    """How to read these pictures, as the first `training` of them decide, and what that changes."""
    sizes, ranges, grey, stacks = [], [], True, 0
    for place, file in enumerate(files):
        with _opened(file) as picture:
            sizes.append(picture.size)
            stacks += getattr(picture, "is_animated", False)
            if place < training:
                grey &= picture.mode in ("1", "L", "LA") or _is_deep(picture)
                if _is_deep(picture):
                    ranges.append((np.nanmin(values := np.asarray(picture)), np.nanmax(values)))
    kept = len(set(sizes[:training])) == 1 and max(sizes[0]) <= LARGEST
    width, height = sizes[0] if kept and size is None else (size or USUAL,) * 2
    form: dict[str, Any] = {"kind": "images", "size": [width, height], "grey": grey}
    notes = []
    if resized := len(files) - sizes.count((width, height)):
        notes.append(f"{resized:,} images are resized to {width} × {height}; see --image-size.")
    if ranges:
        low, high = form["range"] = [min(float(np.min(ranges)), 0), max(float(np.max(ranges)), 1)]
        notes.append(f"{len(ranges):,} images of over 8 bits are scaled from {low:g} to {high:g}.")
    if stacks:
        notes.append(f"{stacks:,} images have several frames, of which only the first is read.")
    return form, notes


def read_images(files: Sequence[Any], form: Mapping[str, Any]) -> np.ndarray:
    """Paths, open files or PIL images as (pictures, channels, height, width)."""
    width, height = form["size"]
    x = allocate((len(files), 1 if form["grey"] else 3, height, width), np.uint8)
    for row, file in zip(x, files, strict=True):
        with _opened(file) as stored:
            picture = ImageOps.exif_transpose(stored)
            if _is_deep(picture):  # Pillow would cut it off at 255
                usual = (0, 1 if picture.mode == "F" else 65535)
                levels = np.interp(np.asarray(picture), form.get("range", usual), (0, 255))
                picture = Image.fromarray(np.nan_to_num(levels).round().astype("u1"))
            elif picture.mode.endswith("A") or "transparency" in picture.info:
                # On grey, both black and white strokes show.
                ground = Image.new("RGBA", picture.size, "grey")
                picture = Image.alpha_composite(ground, picture.convert("RGBA"))
            picture = picture.convert("L" if form["grey"] else "RGB").resize((width, height))
            row[:] = np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)
    return x


def read_masks(files: Sequence[Any], form: Mapping[str, Any]) -> tuple[np.ndarray, list[str]]:
    """Label masks, with each grey value or colour as a class, in rising order."""
    width, height = form["size"]
    y = allocate((len(files), height, width), np.uint8)
    places: dict[int, int] = {}
    for row, file in zip(y, files, strict=True):
        with _opened(file) as stored:
            picture = ImageOps.exif_transpose(stored).resize(
                (width, height), Image.Resampling.NEAREST
            )
            values = np.atleast_3d(np.asarray(picture))[..., :3].astype(np.int64)
        grey = (values == values[..., :1]).all(-1)
        packed = np.where(grey, values[..., 0], values @ 256 ** np.arange(values.shape[-1]) + 2**24)
        found, inverse = np.unique(packed, return_inverse=True)
        codes = np.array([places.setdefault(value, len(places)) for value in found.tolist()])
        if len(places) > 256:
            raise InputError(f"{file}: the masks have more than 256 values. Save them as PNG.")
        row[:] = codes[inverse].reshape(row.shape)
    ranks = np.argsort(np.argsort(list(places))).astype(np.uint8)
    for row in y:
        row[:] = ranks[row]
    names = [
        str(v) if v < 2**24 else f"#{v.to_bytes(4, 'little')[:3].hex()}" for v in sorted(places)
    ]
    return y, names


def channels_first(x: np.ndarray) -> np.ndarray:
    """Pictures of bytes as (pictures, channels, height, width); anything else as it is."""
    if x.dtype != np.uint8 or x.ndim not in (3, 4):
        return x
    if x.ndim == 3:
        return x[:, None]
    return x.transpose(0, 3, 1, 2) if x.shape[3] in (1, 3, 4) and x.shape[1] > 4 else x


def as_images(data: Dataset, divisor: float = 255, shift: float = 0.0) -> Dataset:
    """Mark a data set as pictures, whose bytes are scaled when they are batched."""
    data.inputs = "image"
    data.train = replace(data.train, scale=1 / divisor, shift=shift)
    if data.test is not None:
        data.test = replace(data.test, scale=1 / divisor, shift=shift)
    return data


def standardised(data: Dataset) -> Dataset:
    """Shift and scale pictures to mean 0 and deviation 1 on the rows outside any test split."""
    if data.train.scale is None:
        raise InputError("standardise applies to images. Tables are always standardised.")
    counts = sum(
        rows.flatten().bincount(minlength=256).numpy() for rows in data.train.x.split(1024)
    )
    shares, values = counts / data.train.x.numel(), np.arange(256)
    mean = float(shares @ values)
    deviation = float(np.sqrt(shares @ (values - mean) ** 2)) or 1.0
    return as_images(data, deviation, -mean / deviation)


def _is_deep(picture: Image.Image) -> bool:
    """Whether it is grey, with more than 8 bits."""
    return picture.mode.startswith(("I", "F"))


@contextmanager
def _opened(file: Any) -> Iterator[Image.Image]:
    if isinstance(file, Image.Image):
        yield file
        return
    try:
        with Image.open(file, formats=_FORMATS) as picture:
            yield picture
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{file} cannot be read as an image ({error}). Replace or remove it."
        ) from error
