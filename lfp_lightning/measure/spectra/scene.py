"""The thing itself, small enough to keep at many steps: one image, field or series of a target."""

import math

import torch
from torch import Tensor

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.measure.spectra.bands import Bands
from lfp_lightning.measure.spectra.bands.boxes import GridBox

_LONGEST_SIDE = 128
_MOST_POINTS = 1024
_COLOURS = 3


class Scene:
    """A fixed choice of a target's elements: the first sample, the middle slice of a volume, at most 128 a side.

    Attributes:
        context: ``kind`` (``"image"``, ``"field"``, ``"series"``, ``"curve"`` or ``"points"``), the ``target`` as
            (H, W), (H, W, 3) or (n,) with NaN where there is no point, and ``x``, ``extent``, ``axes`` and ``inputs``.
    """

    def __init__(self, elements: Tensor, target: Tensor, kind: str, **context: object) -> None:
        self._elements = elements
        self.context = {"kind": kind, "x": None, "extent": None, "inputs": None, "held_out": None} | context
        # Half precision is enough for a picture's colours, but not for a field on a large mean.
        self._dtype = torch.float16 if kind == "image" else torch.float32
        self.context["target"] = self(target)

    def __call__(self, values: Tensor) -> Tensor:
        """The chosen elements of ``values``, which are shaped like the target."""
        chosen = values.detach().flatten()[self._elements.to(values.device)].cpu().to(self._dtype)
        return chosen.where(self._elements >= 0, torch.nan)


def find_scene(bands: Bands, inputs: Tensor | None, target: Tensor, mask: Tensor | None, image: bool) -> Scene | None:
    """The scene of a target with these ``bands``, or None where its points cannot be drawn."""
    index = torch.arange(target.numel()).view(target.shape)
    elements = bands.layout((index if mask is None else index.where(mask.cpu(), -1))[None])[0, 0]
    elements = elements[: _COLOURS if image and len(elements) >= _COLOURS else 1]
    kind = "image" if image else "field"
    if len(bands.axes) == 1:
        steps = torch.arange(0, elements.shape[1], math.ceil(elements.shape[1] / _MOST_POINTS))
        past = _past(inputs, target, bands.axes[0])
        return Scene(elements[0, steps], target, "series", x=steps.float(), axes=("step",), inputs=past)
    if bands.axes:
        picture = _picture(elements.view(-1, *(target.shape[axis] for axis in bands.axes)))
        return Scene(picture, target, kind, axes=("row", "column"))
    if inputs is None or bands.method == "walsh":
        return None
    points = bands.layout.points(inputs)
    varying = (points != points[0]).any(0).nonzero()[:, 0]
    points, names = points[:, varying], tuple(f"input {column + 1}" for column in varying.tolist())
    if isinstance(bands.box, GridBox) and len(names) > 1:
        grid = bands.box.lattice
        filled = elements.new_full((len(elements), grid.size), -1)
        filled[:, grid.nodes] = elements
        ends = [(a, a + h * (n - 1)) for a, h, n in zip(grid.origin, grid.spacings, grid.shape, strict=True)]
        picture = _picture(filled.view(-1, *grid.shape))
        return Scene(picture, target, kind, axes=names[:2], extent=tuple(ends[:2]))
    rows = seeded_rows(len(points), _MOST_POINTS)
    if len(names) == 1:
        rows = rows[points[rows, 0].argsort(stable=True)]
        return Scene(elements[0, rows], target, "curve", x=points[rows, 0].float(), axes=names)
    return Scene(elements[0, rows], target, "points", x=points[rows].float(), axes=names) if len(names) == 2 else None


def _picture(elements: Tensor) -> Tensor:
    """(channels, H, W, ...) as (H, W) or (H, W, 3)."""
    while elements.ndim > 3:
        elements = elements[..., elements.shape[-1] // 2]
    stride = math.ceil(max(elements.shape[1:]) / _LONGEST_SIDE)
    return elements[:, ::stride, ::stride].permute(1, 2, 0).squeeze(2).clone()


def _past(inputs: Tensor | None, target: Tensor, axis: int) -> Tensor | None:
    """The first sample's input, where it is laid out like the target and so may be the series' past."""
    if inputs is None or inputs.ndim != target.ndim or not inputs.is_floating_point():
        return None
    if any(inputs.shape[other] != target.shape[other] for other in range(target.ndim) if other != axis):
        return None
    return inputs[0].movedim(axis - 1, -1).reshape(-1, inputs.shape[axis])[0, -_MOST_POINTS:].detach().cpu().float()
