"""The bands of one target, and the errors of any residual in them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lfp_lightning.core.errors import UsageError
from lfp_lightning.measure.spectra.axes import choose_axes
from lfp_lightning.measure.spectra.bands.layout import Layout, point_axes, splitter_for
from lfp_lightning.measure.spectra.bands.series import SeriesSplitter, splitter_of_shape
from lfp_lightning.measure.spectra.bands.splitter import Energies, NoBands, Splitter
from lfp_lightning.measure.spectra.scales import output_weights
from lfp_lightning.measure.spectra.units import Unit

# A band is empty below this share of all the bands' energy, or of the mean square, where float32 rounding lies.
_NEGLIGIBLE, _ROUNDING = 1e-5, 1e-12
# How many standard deviations of sampling noise a band of the target must clear.
_SIGNIFICANCE = 3.0
_NUMBERS_AT_ONCE = 1 << 20


class BandReport(NamedTuple):
    """The errors and sizes by band of residuals with leading axes (...), from one pass.

    Attributes:
        errors: ‖residual in the band‖ / ‖target in the band‖, (..., B). NaN where the target has nothing.
        output_errors: The same for each output, (..., C, B).
        sizes: ‖residual in the band‖ / ‖target − its mean‖, (..., B): also where the target has nothing.
        trend: ‖the residual's mean and tilt‖ / ‖target − its mean‖, (...).
    """

    errors: Tensor
    output_errors: Tensor
    sizes: Tensor
    trend: Tensor


class Bands:
    """Octaves of frequency, and error = ‖residual in the band‖ / ‖target in the band‖.

    Frequencies lie along the target's own axes if it is a series, an image or a volume, and along the inputs otherwise.
    The mean and the tilt belong to no band. Everything that depends on the points and the target is done once, here.

    Args:
        inputs: (n, ...), or None. Not used where the target has axes of its own.
        target: (n, ...), real. For a residual that should vanish, such as a PINN's, pass its value at step 0.
        mask: Which elements count, broadcastable to the target. The others may hold anything.
        axes: The target's axes along which frequencies lie, with 0 counting the samples; ``()`` for the inputs. By
            default they are found from its shape and values.
        like: The bands of other points of the same domain, whose edges, axes and output scales are taken over.

    Attributes:
        edges: (B + 1,), in radians per input unit or per element along ``axes``; Walsh degrees for Boolean inputs.
            B is 0 where there is no spectrum: fewer than eight points, or neither inputs nor axes.
        axes: The axes that were taken.
        method: ``"grid"``, ``"scattered"``, ``"walsh"``, ``"filter"`` or ``"none"``.
        box: The grid or box on which a Fourier series is taken, if one is.
        squared_distances: Between the points, where the method is ``"filter"``.
        layout: Arranges values as (samples, channels, points).
        unit: Names the bands in the user's terms: ``unit.labels(edges.tolist())``.
        present: Whether the target has something in each band that clears the sampling noise, (B,).
        shares: Each band's part of the target's variance, (B,).
        spread: The target's standard deviation in each of its C outputs or channels, (C,).
        weights: What each output's energy is multiplied by before they are pooled, (C,).

    >>> x = (torch.arange(32.0) + 0.5) * torch.pi / 16
    >>> bands = Bands(x, x.sin() + (5 * x).sin())
    >>> bands.edges.round(decimals=1).tolist()
    [0.5, 1.1, 2.2, 4.4, 8.8, 17.6]
    >>> bands.errors(0.5 * (5 * x).sin() + 3 * x).round(decimals=3).tolist()
    [0.0, nan, nan, 0.5, nan]
    """

    def __init__(
        self,
        inputs: Tensor | None,
        target: Tensor,
        mask: Tensor | None = None,
        axes: int | Sequence[int] | None = None,
        *,
        like: "Bands | None" = None,
    ) -> None:
        target, mask = _checked(inputs, target, mask)
        leading = point_axes(inputs, target.shape)
        if axes is None and (like is not None or leading > 1):
            self.axes: tuple[int, ...] = () if like is None else like.axes
        else:
            self.axes = choose_axes(target, axes)
        self.layout = Layout(target.shape, self.axes, leading, mask)
        self._splitter = self._choose_splitter(inputs, like)
        self.edges, self.method = self._splitter.edges, self._splitter.name
        self.squared_distances = self._splitter.squared_distances
        self.box = self._splitter.box if isinstance(self._splitter, SeriesSplitter) else None
        self.unit: Unit = self._choose_unit() if like is None else like.unit
        self._mask = None if mask is None else self.layout(mask[None])[0]
        if self._mask is not None and self._mask.all():
            self._mask = None

        signals = self._signals(target[None])
        share = signals.new_ones(1) if self._mask is None else self._mask.double().mean((0, 2)).clamp(min=1e-12)
        mean = signals.mean((0, 1, 3)) / share
        centred = self._masked(signals - mean[:, None])
        self._variance = centred.square().mean((0, 1, 3))
        self.spread = (self._variance / share).sqrt()
        rounding = _ROUNDING * signals.square().mean((0, 1, 3))
        self._variance = self._variance.where(self._variance > rounding, 0.0)
        if like is not None and len(like.weights) == len(mean):
            self.weights: Tensor = like.weights
        else:
            self.weights = output_weights((centred[0] + mean[:, None]).transpose(0, 1).flatten(1))
        energies = self._energies(centred)
        self._target = energies.bands[0]
        self._present_in = self._clears(self._target, energies.noise[0], rounding[:, None])
        # Outputs may be copies of each other, as colours nearly are, so their noise is not taken to average out.
        pooled = self.weights @ self._target
        self.present = self._clears(pooled, self.weights @ energies.noise[0], self.weights @ rounding)
        self.shares = (pooled / (self.weights @ self._variance)).where(self.present, 0.0)

    def errors(self, residual: Tensor, *, per_output: bool = False) -> Tensor:
        """The band errors of one residual or of many.

        Args:
            residual: Prediction − target, shaped like the target, after any number of leading axes.
            per_output: Keep the C outputs apart. Otherwise they are pooled, each on its own scale if those differ.

        Returns:
            (..., B), or (..., C, B), in float64 on the CPU. NaN where the target has nothing.
        """
        report = self.report(residual)
        return report.output_errors if per_output else report.errors

    def report(self, residual: Tensor) -> BandReport:
        """The band errors of ``residual``, as in :meth:`errors`, with its size in each band and in the trend."""
        leading, signals = self._split_leading(residual)
        energy, _, trend = self._energies(signals)
        pooled = (self.weights @ energy).clamp(min=0)
        parts = (
            (pooled / (self.weights @ self._target)).where(self.present, torch.nan),
            (energy.clamp(min=0) / self._target).where(self._present_in, torch.nan),
            _ratio(pooled, self.weights @ self._variance),
            _ratio(trend @ self.weights, self.weights @ self._variance),
        )
        return BandReport(*(part.sqrt().reshape(leading + part.shape[1:]) for part in parts))

    def total_error(self, residual: Tensor, *, per_output: bool = False) -> Tensor:
        """‖residual‖ / ‖target − its mean‖, as (...) or (..., C), for arguments as in :meth:`errors`."""
        leading, signals = self._split_leading(residual)
        energy, variance = signals.square().mean((1, 3)), self._variance
        if not per_output:
            energy, variance = energy @ self.weights, variance @ self.weights
        return _ratio(energy, variance).sqrt().reshape(leading + energy.shape[1:])

    def trend_error(self, residual: Tensor) -> Tensor:
        """‖the mean and tilt of ``residual``‖ / ‖target − its mean‖, (...)."""
        return self.report(residual).trend

    def sizes(self, residual: Tensor) -> Tensor:
        """‖``residual`` in each band‖ / ‖target − its mean‖, (..., B)."""
        return self.report(residual).sizes

    def _choose_splitter(self, inputs: Tensor | None, like: "Bands | None") -> Splitter:
        if self.axes:
            return splitter_of_shape(tuple(self.layout.shape[axis] for axis in self.axes))
        if inputs is None:
            return NoBands()
        points = self.layout.points(inputs)
        if not points.isfinite().all():
            raise UsageError("The inputs hold NaN or infinity. Remove or fill such rows.")
        return splitter_for(points, None if like is None else like._splitter)

    def _choose_unit(self) -> Unit:
        if self.box is None:
            return Unit("degree" if self.method == "walsh" else "radians")
        sides = self.box.lengths.tolist()
        if len(sides) > 1 and self.method == "grid":
            return Unit("cycles", max(sides), "image" if len(sides) == 2 else "volume")
        return Unit("period" if self.axes else "radians", max(sides))

    def _clears(self, energy: Tensor, noise: Tensor, rounding: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(energy, (1, 1))
        leaked = self._splitter.leakage * torch.maximum(padded[..., :-2], padded[..., 2:])
        floor = _NEGLIGIBLE * energy.clamp(min=0).sum(-1, keepdim=True) + rounding
        return energy > floor + leaked.clamp(min=0) + _SIGNIFICANCE * noise

    def _split_leading(self, residual: Tensor) -> tuple[torch.Size, Tensor]:
        shape = self.layout.shape
        leading = residual.shape[: max(residual.ndim - len(shape), 0)]
        if residual.shape[len(leading) :] != shape:
            raise UsageError(f"A residual must end in the target's shape {tuple(shape)}, not {tuple(residual.shape)}.")
        return leading, self._signals(residual.detach().cpu().reshape(-1, *shape))

    def _signals(self, values: Tensor) -> Tensor:
        return self._masked(self.layout(values).double())

    def _masked(self, signals: Tensor) -> Tensor:
        return signals if self._mask is None else signals.where(self._mask, 0.0)

    def _energies(self, signals: Tensor) -> Energies:
        """The energies of ``signals`` (R, samples, C, points), averaged over the samples: (R, C, B) and (R, C)."""
        flat = signals.flatten(0, 2)
        masks = None if self._mask is None else self._mask.flatten(0, 1)
        # A diverged residual has no spectrum, and must not spoil the others of its batch.
        finite = flat.sum(1).isfinite()
        flat = flat if finite.all() else flat.where(finite[:, None], 0.0)
        parts = [
            self._splitter(flat[rows], None if masks is None else masks[rows % len(masks)].double())
            for rows in torch.arange(len(flat)).split(max(1, _NUMBERS_AT_ONCE // self._splitter.work))
        ]
        bands, noise, trend = (torch.cat(part) for part in zip(*parts, strict=True))
        bands[~finite], trend[~finite] = torch.nan, torch.nan
        bands, noise, trend = (part.unflatten(0, signals.shape[:3]).mean(1) for part in (bands, noise, trend))
        return Energies(bands, noise / signals.shape[1] ** 0.5, trend)


def _ratio(energy: Tensor, variance: Tensor) -> Tensor:
    return (energy / variance).where(variance > 0, torch.nan)


def _checked(inputs: Tensor | None, target: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The target with zeros where it does not count, and the mask in its shape, both on the CPU."""
    target = target.detach().cpu()
    if not target.ndim or not target.numel() or target.is_complex():
        raise UsageError("The target must be real, shaped (n, ...) and not empty. Split complex values in two.")
    if inputs is not None and len(inputs) != len(target):
        raise UsageError(f"There are {len(inputs)} inputs and {len(target)} targets. Give one target for each input.")
    if mask is not None:
        try:
            mask = mask.detach().cpu().bool().expand(target.shape)
        except RuntimeError as error:
            raise UsageError(
                f"A mask of shape {tuple(mask.shape)} does not broadcast to the target's {tuple(target.shape)}."
            ) from error
        if not mask.any():
            raise UsageError("The mask keeps no element of the target. True marks those that count.")
        target = target.where(mask, 0)
    if not target.isfinite().all():
        raise UsageError("The target holds NaN or infinity. Remove such rows, or leave them out with mask=.")
    return target, mask
