"""One picture of an image or a field, as the page and matplotlib both show it."""

import base64
import io
import math
from dataclasses import dataclass

import numpy as np

from lfp_lightning.history import Column


@dataclass(frozen=True)
class Panel:
    """One of a chart's pictures.

    Attributes:
        values: (H, W) or (H, W, 3), with NaN where there is no point. A :class:`Column` follows the slider.
        limits: The values at the two ends of the colours, or a column of such pairs.
        colormap: The name of one of matplotlib's, or None for a photograph.
    """

    title: str
    values: np.ndarray | Column
    limits: np.ndarray | Column
    colormap: str | None = None

    def at(self, step: float = math.inf) -> tuple[np.ndarray, float, float]:
        """The values and the two limits at one reading."""
        values, limits = (part.at(step) if isinstance(part, Column) else part for part in (self.values, self.limits))
        return values, float(limits[0]), float(limits[1])

    def pixels(self, step: float = math.inf) -> np.ndarray:
        """(H, W, 4) bytes, transparent where there is no value."""
        from matplotlib import colormaps

        values, low, high = self.at(step)
        scaled = np.clip((values - low) / (high - low or 1), 0, 1)
        if scaled.ndim == 2:
            return colormaps[self.colormap or "gray"](scaled, bytes=True)
        shown = ~np.isnan(scaled).any(axis=2, keepdims=True)
        return np.round(255 * np.concatenate([np.nan_to_num(scaled), shown], axis=2)).astype(np.uint8)


def data_url(pixels: np.ndarray) -> str:
    """The pixels as a lossless picture that needs no file."""
    from PIL import Image

    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "png")
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"
