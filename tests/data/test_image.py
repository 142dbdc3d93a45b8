import numpy as np
import pytest
import torch
from PIL import Image

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data import ImageData

PIXELS = np.random.default_rng(0).integers(256, size=(10, 20, 3), dtype=np.uint8)


def saved(tmp_path, pixels, name="a picture.png", **options):
    Image.fromarray(pixels).save(tmp_path / name, **options)
    return str(tmp_path / name)


def test_every_pixel_is_in_one_split_at_its_own_position(tmp_path):
    data = ImageData(saved(tmp_path, PIXELS), test_fraction=0.25)
    assert [len(data.points(split)[0]) for split in ("train", "val")] == [150, 50]
    x, y = (torch.cat(parts) for parts in zip(data.points(), data.points("test"), strict=True))
    rows, columns = (10 * x + torch.tensor([4.5, 9.5])).round().long().T
    assert len((20 * rows + columns).unique()) == 200
    np.testing.assert_allclose(y, PIXELS[rows, columns] / 255, atol=1e-6)


def test_a_large_picture_is_shrunk_and_a_small_one_is_not_enlarged(tmp_path):
    path = saved(tmp_path, PIXELS)
    assert [tuple(ImageData(path, size=size).image.shape) for size in (10, 500)] == [(5, 10, 3), (10, 20, 3)]


def test_a_phones_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_allclose(
        ImageData(saved(tmp_path, PIXELS, exif=exif)).image * 255, np.rot90(PIXELS, -1), atol=1e-3
    )


def test_gray_sixteen_bit_and_transparent_pictures(tmp_path):
    ramp = np.arange(200).reshape(10, 20)
    for pixels, expected in ((ramp.astype(np.uint8), ramp / 255), (300 * ramp.astype(np.uint16), ramp / 199)):
        np.testing.assert_allclose(ImageData(saved(tmp_path, pixels)).image, expected[..., None], atol=1e-6)
    ink = np.dstack([np.zeros_like(PIXELS), ramp.astype(np.uint8)])
    np.testing.assert_allclose(ImageData(saved(tmp_path, ink)).image[..., 0], 1 - ramp / 255, atol=1e-6)
    assert ImageData(saved(tmp_path, PIXELS), gray=True).out_features == 1


def test_bad_files_are_named(tmp_path):
    (tmp_path / "text.png").write_text("x,y\n1,2\n")
    saved(tmp_path, PIXELS, "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:200])
    for name in ("missing.png", "text.png", "cut.png", "."):
        with pytest.raises(UsageError, match="cannot be read as an image"):
            ImageData(str(tmp_path / name))
    with pytest.raises(UsageError, match="one colour"):
        ImageData(saved(tmp_path, 0 * PIXELS))
    with pytest.raises(UsageError, match="20 × 2 pixels"):
        ImageData(saved(tmp_path, PIXELS[:2]))
