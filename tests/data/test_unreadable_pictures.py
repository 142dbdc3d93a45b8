"""A picture that cannot be read gets a message with the cause."""

import io

import numpy as np
import pytest
from PIL import Image

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data import ImageData

Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8)).save(PNG := io.BytesIO(), "png")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (PNG.getvalue()[:200], "damaged or cut short"),
        (PNG.getvalue()[:12], "damaged or cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>404</title>", "a web page"),
        (b'<?xml version="1.0"?><svg/>', "SVG"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b"x,y\n1,2\n", "no format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_picture(content, cause, tmp_path):
    (path := tmp_path / "a.png").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        ImageData(str(path))


def test_a_missing_file_a_folder_and_too_many_pixels(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(PNG.getvalue())
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 99)
    for name, cause in {"b.png": "no such file", "": "is a directory", "a.png": "too many pixels"}.items():
        with pytest.raises(UsageError, match=cause):
            ImageData(str(tmp_path / name))
