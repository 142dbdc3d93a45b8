"""Everything that the bands say about one term of a loss."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from lfp_lightning.measure.spectra.bands import Bands
from lfp_lightning.measure.spectra.neighbours import interpolate
from lfp_lightning.measure.spectra.scene import find_scene

_MOST_OUTPUTS_APART = 32
# The usual ranges of pixel values. A picture fills a fair part of its own.
_PIXEL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
_LEAST_RANGE_USED = 0.1


class TermErrors:
    """The errors of a prediction against one target, in total and by band, output and trend.

    Args:
        inputs: (n, ...), or None.
        target: (n, ...), one-hot for a classifier.
        start: The prediction at step 0. A constant target, such as the zero of a PINN's residual, has no spectrum of
            its own, so errors are then relative to the residual at the start.
        mask: Which elements count, broadcastable to the target.
        axes: As in :class:`Bands`.
        class_axis: For a classifier, the axis of its probabilities.
        like: The same term on other points of the domain.

    Attributes:
        bands: The bands of the target, or of the residual at the start.
        reference: That target or residual.
        scene: What to draw, if anything.
        context: What holds for the whole run, as plain data.
    """

    def __init__(
        self,
        inputs: Tensor | None,
        target: Tensor,
        start: Tensor,
        mask: Tensor | None = None,
        *,
        axes: int | Sequence[int] | None = None,
        class_axis: int | None = None,
        like: "TermErrors | None" = None,
    ) -> None:
        self.target, self.class_axis = target.detach().cpu().double(), class_axis
        self._mask = None if mask is None else mask.detach().cpu().bool().expand(target.shape)
        counted = self._counted(self.target)
        self.constant = class_axis is None and bool(counted.min() == counted.max())
        self.reference = self._residual(start) if self.constant else self.target
        if axes is None and class_axis is not None:
            # The classes have no order. What is left is a segmentation's image, or else the inputs.
            spatial = [axis for axis in range(1, target.ndim) if axis != class_axis % target.ndim]
            axes = spatial if len(spatial) > 1 and min(target.shape[axis] for axis in spatial) >= 4 else ()
        bands = Bands(inputs, self.reference, self._mask, axes, like=None if like is None else like.bands)
        self.bands: Bands = bands
        self._start_size = self.size(start)
        # Bands measure against the reference's spread about its mean, but a residual's mean must vanish too.
        self._rescale = float(bands.spread.square().mean().sqrt()) / (self._start_size or 1) if self.constant else 1.0
        self._peak: float | None = self._pixel_range(counted) if like is None else like._peak
        coordinates = inputs is not None and bands.box is not None and not bands.axes
        self._points: Tensor | None = bands.layout.points(inputs) if inputs is not None and coordinates else None
        self.scene = None
        if class_axis is None and len(bands.present):
            self.scene = find_scene(bands, inputs, self.target, self._mask, image=self._peak is not None)
        self.context: dict[str, Any] = {
            "points": len(counted) // (1 if class_axis is None else target.shape[class_axis]),
            "constant_target": self.constant,
            "spread": 0.0 if self.constant else float(bands.spread.square().mean().sqrt()),
            "axes": bands.axes,
            "method": bands.method,
            "unit": asdict(bands.unit),
            "band_edges": bands.edges,
            "band_shares": bands.shares * self._rescale**2,
            "peak": self._peak,
            "chance_error": None if class_axis is None else 1 - self._accuracy(self._prior(class_axis), class_axis),
            "coordinates": coordinates,
            "interpolation_error": None,
        }
        if (interpolated := self._interpolated(like)) is not None:
            self.context["interpolation_error"] = float(bands.total_error(self._residual(interpolated)))
            self.context |= {"interpolation_psnr": self._psnr(interpolated)} if self._peak else {}

    def size(self, prediction: Tensor) -> float:
        """The root mean square of ``prediction`` − target, in the target's own unit."""
        return float(self._counted(self._residual(prediction)).square().mean().sqrt())

    def split_errors(self, prediction: Tensor, count: int) -> Tensor:
        """The total error on the first ``count`` rows, and that on the others, both relative to the whole target."""
        residual = self._residual(prediction)
        parts = torch.stack([residual, residual])
        parts[0, count:], parts[1, :count] = 0, 0
        return self.bands.total_error(parts) * (len(residual) / torch.tensor([count, len(residual) - count])).sqrt()

    def __call__(self, prediction: Tensor, threshold: float = 0.1) -> dict[str, Any]:
        """The keys of :class:`~lfp_lightning.record.SpectrumReading` that come from the bands."""
        residual = self._residual(prediction)
        report = self.bands.report(residual)
        sizes = (report.sizes * self._rescale).nan_to_num(0.0)
        reading: dict[str, Any] = {
            "band_edges": self.bands.edges,
            "band_error": report.errors,
            "band_size": sizes,
            "trend_error": float(report.trend) * self._rescale,
            "variation": self._variation(residual + self.target),
            "resolved_frequency": resolved_frequency(self.bands.edges, report.errors, sizes, threshold),
        }
        reading |= self.scores(prediction)
        if self.class_axis is None and 1 < len(report.output_errors) <= _MOST_OUTPUTS_APART and not self.constant:
            reading["output_error"] = self.bands.total_error(residual, per_output=True)
            reading["output_band_error"] = report.output_errors
        return reading

    def scores(self, prediction: Tensor) -> dict[str, float]:
        """A prediction's ``total_error``, with ``rmse``, ``psnr``, ``accuracy`` and ``overlap`` where they apply."""
        size = self.size(prediction)
        if self.constant:
            return {"total_error": size / self._start_size if self._start_size else math.nan, "rmse": size}
        scores = {"total_error": float(self.bands.total_error(self._residual(prediction)))}
        if self.class_axis is None:
            return scores | {"rmse": size} | ({} if self._peak is None else {"psnr": self._psnr(prediction)})
        probabilities = prediction.detach().cpu().view(self.target.shape)
        scores["accuracy"] = self._accuracy(probabilities, self.class_axis)
        if len(self.bands.axes) > 1 and not math.isnan(overlap := self._overlap(probabilities, self.class_axis)):
            scores["overlap"] = overlap
        return scores

    def _residual(self, prediction: Tensor) -> Tensor:
        return prediction.detach().cpu().double().reshape(self.target.shape) - self.target

    def _counted(self, values: Tensor) -> Tensor:
        return values.flatten() if self._mask is None else values[self._mask]

    def _variation(self, prediction: Tensor) -> float:
        """How much the prediction varies from point to point, in the target's unit. A dead network's does not."""
        rows = prediction if self._mask is None else prediction.where(self._mask, torch.nan)
        rows = rows.flatten(0, -2) if len(rows) == 1 < rows.ndim else rows
        return float((rows - rows.nanmean(0)).square().nanmean().sqrt())

    def _prior(self, axis: int) -> Tensor:
        """The prediction that knows only how common each class is."""
        known = self.target if self._mask is None else self.target.where(self._mask, torch.nan)
        others = [other for other in range(known.ndim) if other != axis % known.ndim] or [0]
        return known.nanmean(others, keepdim=True).expand(known.shape)

    def _is_one_of_many(self, axis: int) -> bool:
        """Whether each point has one class, and not an answer of yes or no for each output."""
        totals = self._counted(self.target.sum(axis, keepdim=True).expand(self.target.shape))
        return self.target.shape[axis] > 1 and bool((totals - 1).abs().max() <= 1e-3)

    def _overlap(self, probabilities: Tensor, axis: int) -> float:
        """The mean Dice coefficient over the pictures and the classes that they hold. Class 0 of many is background."""
        made, wanted = probabilities > 0.5, self.target > 0.5
        if self._is_one_of_many(axis):
            made = torch.zeros_like(made).scatter_(axis, probabilities.argmax(axis, keepdim=True), True)
            wanted.select(axis, 0).fill_(False)
        made, wanted = (part if self._mask is None else part & self._mask for part in (made, wanted))
        both, one, other = (part.sum(self.bands.axes) for part in (made & wanted, made, wanted))
        return float((2 * both / (one + other))[other > 0].mean())

    def _accuracy(self, probabilities: Tensor, axis: int) -> float:
        if not self._is_one_of_many(axis):
            return float(self._counted((probabilities > 0.5) == (self.target > 0.5)).double().mean())
        right = probabilities.argmax(axis, keepdim=True) == self.target.argmax(axis, keepdim=True)
        return float(self._counted(right.expand(self.target.shape)).double().mean())

    def _pixel_range(self, values: Tensor) -> float | None:
        """The range against which PSNR is taken, if the target looks like a picture."""
        unit = self.bands.unit
        if self.constant or self.class_axis is not None or (unit.kind, unit.domain) != ("cycles", "image"):
            return None
        low, high = float(values.min()), float(values.max())
        for least, most in _PIXEL_RANGES if len(self.bands.spread) in (1, 3, 4) else ():
            if least - 1e-3 <= low and high <= most + 1e-3 and high - low >= _LEAST_RANGE_USED * (most - least):
                return most - least
        return None

    def _psnr(self, prediction: Tensor) -> float:
        return 20 * math.log10((self._peak or 1) / size) if (size := self.size(prediction)) else math.inf

    def _interpolated(self, like: "TermErrors | None") -> Tensor | None:
        """Each target as interpolation gives it from the other points, or from the points of ``like``."""
        source = self if like is None else like
        if self._points is None or source._points is None or self.constant:
            return None
        if self._mask is not None or source._mask is not None:
            return None
        values = source.bands.layout(source.target[None])[0, 0]
        return interpolate(source._points, values, None if like is None else self._points).T


def resolved_frequency(edges: Tensor, errors: Tensor, sizes: Tensor, threshold: float) -> float:
    """The upper edge of the highest learned band below which none is open; 0 if there is none.

    A band is learned when its error is at most ``threshold``. It is open when it is not, unless what is missing there
    is under a tenth of ``threshold`` of the whole target.

    >>> errors = torch.tensor([0.01, torch.nan, 0.05, 0.9, 0.02])
    >>> resolved_frequency(torch.tensor([1, 2, 4, 8, 16, 32]), errors, errors / 2, 0.1)
    8.0
    """
    resolved = 0.0
    for edge, error, size in zip(edges[1:].tolist(), errors.tolist(), sizes.tolist(), strict=True):
        if error <= threshold:
            resolved = float(edge)
        elif error > threshold and size > threshold / 10:
            break
    return resolved
