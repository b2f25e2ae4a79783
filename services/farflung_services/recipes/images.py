"""Labelled images to train on, with a part held out."""

import gzip
import math
import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from farflung.schema.errors import UsageError

SIDE = 28
HELD_OUT_EVERY = 10
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
"""Where Debian's dataset-fashion-mnist puts it. The data is by Xiao, Rasul and Vollgraf, of Zalando Research."""

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_REMEDY = "pass --data a folder with one subfolder of images for each class, or one with Fashion-MNIST's four files"


@dataclass(frozen=True)
class Labelled:
    pixels: Tensor
    """Bytes, by image, channel, row and column."""
    labels: Tensor


@dataclass(frozen=True)
class Images:
    training: Labelled
    held_out: Labelled
    classes: tuple[str, ...]


def load_images(data: Path | None) -> Images:
    """A folder of classes, or of files in MNIST's format; by default Fashion-MNIST."""
    if data is None and not FASHION_MNIST.is_dir():
        raise UsageError(f"Fashion-MNIST is not installed; run `apt install dataset-fashion-mnist`, or {_REMEDY}")
    folder = (data or FASHION_MNIST).expanduser()
    if not os.path.isdir(folder):
        raise UsageError(f"{folder} is not a folder; {_REMEDY}")
    try:
        if not any(folder.glob("train-images-idx3-ubyte*")):
            return _from_classes(folder)
        training, held_out = _from_idx(folder, "train"), _from_idx(folder, "t10k")
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or folder}: {error.strerror or error}; {_REMEDY}") from None
    return Images(
        training, held_out, tuple(map(str, range(int(max(training.labels.max(), held_out.labels.max())) + 1)))
    )


def _from_idx(folder: Path, part: str) -> Labelled:
    pixels, labels = _idx(folder / f"{part}-images-idx3-ubyte", 3), _idx(folder / f"{part}-labels-idx1-ubyte", 1)
    if pixels.shape != (len(labels), SIDE, SIDE):
        raise UsageError(f"the {part} files in {folder} must hold one label for each image of {SIDE} by {SIDE} pixels")
    return Labelled(pixels.unsqueeze(1), labels.long())


def _idx(path: Path, dimensions: int) -> Tensor:
    path = path if path.is_file() else path.with_suffix(".gz")
    data, start = path.read_bytes(), 4 + 4 * dimensions
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = struct.unpack(f">{1 + dimensions}I", data[:start])
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error):
        magic, shape = 0, []
    if magic != 0x800 + dimensions or not 0 < math.prod(shape) == len(data) - start:
        raise UsageError(f"{path} is damaged, or not in MNIST's format; fetch it again")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=start).view(shape)


def _from_classes(folder: Path) -> Images:
    found = {child.name: _image_files(child) for child in sorted(folder.iterdir()) if not child.name.startswith(".")}
    classes = {name: files for name, files in found.items() if files}
    if len(classes) < 2:
        raise UsageError(f"{folder} holds {'one class' if classes else 'no classes'} of images; {_REMEDY}")
    parts: tuple[list[tuple[Tensor, int]], ...] = ([], [])
    for label, (name, files) in enumerate(classes.items()):
        if len(files) < 2:
            raise UsageError(f"{folder / name} holds one image; each class needs two, since one is held out")
        for number, path in enumerate(files):
            parts[number % HELD_OUT_EVERY == 0].append((_decode(path), label))
    training, held_out = (
        Labelled(torch.stack([pixels for pixels, _ in part]), torch.tensor([label for _, label in part]))
        for part in parts
    )
    return Images(training, held_out, tuple(classes))


def _image_files(folder: Path) -> list[Path]:
    visible = (path for path in folder.rglob("*") if not any(p[0] == "." for p in path.relative_to(folder).parts))
    return sorted(path for path in visible if path.suffix.lower() in _SUFFIXES and path.is_file())


def _decode(path: Path) -> Tensor:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise UsageError("reading a folder of images needs Pillow; run `pip install pillow`") from None
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # converting would clip it to white
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            square = ImageOps.fit(upright.convert("RGB"), (SIDE, SIDE))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise UsageError(f"{path} is not a readable image; remove or replace it") from None
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)
