"""Decoding a picture, with an error that says why one cannot be."""

from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from lfp_lightning.core.errors import UsageError

_CONVERT = "Save it as PNG or JPEG"
# What a file that Pillow does not know holds near its start, what it then is, and the remedy.
_OTHER_FILES = [
    ((b"git-lfs",), "a Git LFS pointer", "Run `git lfs pull`"),
    ((b"<html", b"<!doctype html"), "a web page", "Download the picture itself"),
    ((b"<svg", b"%pdf"), "a drawing in SVG or PDF", _CONVERT),
    ((b"ftyp",), "HEIC, AVIF or a video, which this Pillow does not read", _CONVERT),
    ((b"pk\x03\x04", b"\x1f\x8b\x08"), "an archive", "Unpack it"),
    ((b"\x89png", b"\xff\xd8\xff", b"gif8"), "a picture whose header is damaged or cut short", "Copy it again"),
]


def decode_picture(path: Path) -> Image.Image:
    """The upright picture in ``path``."""
    try:
        with Image.open(path) as opened:
            return ImageOps.exif_transpose(opened)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"{path} cannot be read as an image: {_cause(path, error)}.") from error


def _cause(path: Path, error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it has too many pixels ({error}). Shrink it first"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror.lower()}. Name a PNG or JPEG file that you may read"
    if not isinstance(error, UnidentifiedImageError):
        return f"it is damaged or cut short ({error}). Copy it again"
    with path.open("rb") as file:
        start = file.read(512).lower()
    known = (f"it is {kind}. {remedy}" for marks, kind, remedy in _OTHER_FILES if any(map(start.__contains__, marks)))
    return next(known, f"it is in no format that Pillow knows. {_CONVERT}") if start else "it is empty. Copy it again"
