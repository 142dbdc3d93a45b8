"""One picture as a function from a pixel's position to its colour."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.base import SupervisedData
from lfp_lightning.data.loader import Batch
from lfp_lightning.data.pictures import decode_picture

_SHORTEST_SIDE = 4


class ImageData(SupervisedData):
    """Pixels of an image file: x is (row, column), with the longer side spanning [−1, 1], and y is in [0, 1].

    Args:
        path: Any image that Pillow reads. By default the portrait of Grace Hopper that comes with matplotlib.
        size: A picture with a longer side is shrunk to this many pixels. None keeps every pixel.
        test_fraction: The share of pixels, chosen at random, that is held out.
        gray: Fit the brightness alone. A picture without colour has one output anyway.
        **kwargs: ``batch_size``, ``repeats`` and ``seed``, as in :class:`SupervisedData`.

    Attributes:
        image: The picture as it is fitted, (height, width, out_features).

    Example:
        >>> data = ImageData(size=32)
        >>> tuple(data.image.shape), len(data.points("test")[0])
        ((32, 27, 3), 86)
    """

    input_shape = (2,)

    def __init__(
        self,
        path: str | None = None,
        *,
        size: int | None = 128,
        test_fraction: float = 0.1,
        gray: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if size is not None and size < _SHORTEST_SIDE:
            raise UsageError(f"size must be at least {_SHORTEST_SIDE} pixels, not {size}.")
        if not 0 <= test_fraction <= 0.9:
            raise UsageError(f"test_fraction must be between 0 and 0.9, not {test_fraction}.")
        self.test_fraction = test_fraction
        self.image = read_image(_sample_picture() if path is None else Path(path).expanduser(), size, gray)
        self.out_features = self.image.shape[2]

    def load(self) -> dict[str, Batch]:
        sides = self.image.shape[:2]
        x = torch.cartesian_prod(*((2 * torch.arange(side) + 1 - side) / max(sides) for side in sides))
        y = self.image.flatten(0, 1)
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(self.seed))
        count = round(self.test_fraction * len(x))
        test, train = order[:count].sort().values, order[count:].sort().values
        return {"train": (x[train], y[train]), "test": (x[test], y[test])}


def _sample_picture() -> Path:
    import matplotlib

    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def read_image(path: Path, size: int | None, gray: bool) -> Tensor:
    """The upright picture in ``path`` as (height, width, 1 or 3) in [0, 1], with white behind what is transparent."""
    picture = decode_picture(path)
    deep = picture.mode.startswith(("I", "F"))
    if deep:  # Converting 16-bit or float pixels to RGB would clip them at 255.
        picture = Image.fromarray(np.asarray(picture, dtype=np.float32))
    else:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture = picture.convert("L" if gray else "RGB")
    if size is not None:
        picture.thumbnail((size, size), Image.Resampling.LANCZOS)
    pixels = torch.from_numpy(np.atleast_3d(np.array(picture, dtype=np.float32)))
    if min(pixels.shape[:2]) < _SHORTEST_SIDE:
        raise UsageError(
            f"{path} would be {picture.width} × {picture.height} pixels, and each side needs {_SHORTEST_SIDE}. "
            "Raise size, or use a larger picture."
        )
    if not pixels.isfinite().all() or (pixels == pixels[0, 0]).all():
        raise UsageError(f"{path} is of one colour or holds NaN, so there is nothing to fit. Use another picture.")
    pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()) if deep else pixels / 255
    return pixels[..., :1].clone() if (pixels == pixels[..., :1]).all() else pixels
