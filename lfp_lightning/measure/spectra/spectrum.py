"""How well an output matches a target, frequency by frequency."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from lfp_lightning.core.errors import UsageError
from lfp_lightning.measure.spectra.axes import choose_axes
from lfp_lightning.measure.spectra.bands.boxes import find_box
from lfp_lightning.measure.spectra.bands.series import SeriesSplitter, splitter_of_shape
from lfp_lightning.measure.spectra.basis import Basis
from lfp_lightning.measure.spectra.detrending import Detrender
from lfp_lightning.measure.spectra.fourier import FourierSum
from lfp_lightning.measure.spectra.lattice import find_lattice
from lfp_lightning.measure.spectra.peaks import peak_bands, significant_bands
from lfp_lightning.measure.spectra.projection import ProjectionBasis, principal_direction
from lfp_lightning.measure.spectra.rings import AxesBasis, GridBasis
from lfp_lightning.measure.spectra.scales import output_weights
from lfp_lightning.measure.spectra.walsh import MOST_INPUTS, WalshBasis, cube_corners
from lfp_lightning.record import SpectrumReading

BasisName = Literal["auto", "projection", "fft", "walsh"]
Frequencies = Sequence[float] | Sequence[Sequence[float]] | Tensor

# A grid with fewer of its nodes filled is read as scattered points.
_LEAST_FILL = 1 / 16
# A target coefficient this far below the target's spread is rounding, and no relative error can be formed with it.
_ABSENT = 1e-6
_FEWEST_TO_DETREND = 8


def as_rows(values: Tensor) -> Tensor:
    """``values`` (n, ...) as (n, features) in float64 on the CPU, where every spectrum is computed."""
    return values.detach().cpu().double().reshape(len(values), -1)


def check_basis_name(basis: str) -> None:
    if basis not in get_args(BasisName):
        raise UsageError(f"basis must be one of {get_args(BasisName)}, not {basis!r}.")


class TargetSpectrum:
    """The spectrum of a target, and the relative error of any output at each frequency.

    error(ξ) = ‖F_output(ξ) − F_target(ξ)‖ / ‖F_target(ξ)‖, on complex values, with the norm over outputs. The target's
    mean is taken from both first. On a line, a grid or the target's own axes a dominant tilt goes too, since it would
    leak into every frequency. Outputs of different scales count alike. Everything that depends on the points and the
    target alone is done once, here.

    Args:
        x: Inputs, (n, ...).
        y: Targets, (n, ...). Series, images and volumes are transformed along their own axes.
        basis: ``"auto"`` takes ``"walsh"`` for Boolean inputs, ``"fft"`` for a grid or for such targets, and
            ``"projection"`` otherwise.
        frequencies: What to follow, in radians per input unit; by default the target's peaks. Vectors (K, d) are
            measured as they are. Scalars (K,) lie along ``direction``, or name rings or Walsh degrees in those bases.
        direction: The direction of the projection, (d,); by default the first principal direction.
        axes: The axes of ``y`` to transform along, as in :class:`Bands`.

    Attributes:
        basis: The basis in use.
        axes: The axes of ``y`` that were taken.
        frequencies: Those followed, (K,) or (K, d), named by ``labels``.
        target: The target's coefficients there, (K, outputs). A ring or a Walsh degree has an amplitude only.
        grid: All the frequencies of the basis, (G,), in the unit of ``axis_label``.
        grid_target: The target's amplitude on the grid, (G,).
        noise_floor: The root mean square amplitude of shuffled labels: a float, (G,) for a sample of the Boolean cube,
            or None where the transform is exact.
        coordinate: Each point's position along the direction, (n,).
        notes: The assumptions that failed.

    >>> x = (torch.arange(32) + 0.5) * torch.pi / 16
    >>> spectrum = TargetSpectrum(x, torch.sin(x) + torch.sin(5 * x))
    >>> spectrum.labels, spectrum.error(torch.sin(x)).round(decimals=4).tolist()
    (['1', '5'], [0.0, 1.0])
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        *,
        basis: BasisName = "auto",
        frequencies: Frequencies | None = None,
        direction: Sequence[float] | Tensor | None = None,
        axes: int | Sequence[int] | None = None,
    ) -> None:
        check_basis_name(basis)
        self._shape = y.shape
        along_inputs = basis in ("projection", "walsh") or (basis == "auto" and direction is not None)
        self.axes = () if along_inputs else choose_axes(y, axes)
        sides = tuple(y.shape[axis] for axis in self.axes)
        points, self._y = as_rows(x), self._channels_first(as_rows(y))
        _check_points(points, self._y, along_inputs=not sides)
        self.notes: list[str] = []
        wanted = None if frequencies is None else _as_frequencies(frequencies, points.shape[1])
        centred = points - points.mean(0)
        unit, remark = principal_direction(centred) if direction is None else (_as_unit(direction, centred), None)
        self.coordinate = points[:, 0] if points.shape[1] == 1 else centred @ unit
        exact: Basis | None = AxesBasis(sides) if sides else None
        if not sides and basis != "projection" and (basis != "auto" or direction is None):
            exact = _exact_basis(basis, points, radians_wanted=wanted is not None and wanted.ndim == 1)
        self._basis = exact or ProjectionBasis(centred @ unit, on_a_line=points.shape[1] == 1)
        self.notes += [remark] if remark and exact is None else []
        self.basis, self.axis_label, self.grid = self._basis.name, self._basis.axis_label, self._basis.grid

        # An image's mean is one number for each channel: what all the images share still has a spectrum.
        self._pixels = math.prod(sides)
        self._mean = self._mean_of(self._y)
        self._scales = output_weights(self._y.view(len(y), -1, self._pixels).transpose(0, 1).flatten(1)).sqrt()
        self._spread = self._size(self._y - self._mean)
        box = find_box(points) if not sides and _has_ends(self._basis, points) else None
        splitter = splitter_of_shape(sides) if sides else None if box is None else SeriesSplitter(box)
        self._detrend = None if splitter is None else Detrender(splitter, self._y, along_outputs=bool(sides))
        centred_y = self._level(self._y - self._mean)
        leaking = self._basis.leaking(centred_y)
        self._leaking = self._size(leaking)
        bands = self._basis.bands(centred_y)
        self.grid_target = self._norm(bands)
        self._significant = self.grid_target > _ABSENT * self._spread / self._pixels**0.5
        if self._significant.any():
            scaled = leaking * self._scales.repeat_interleave(self._pixels)
            self._significant &= significant_bands(self._basis, self.grid_target, scaled)
        self._direct: FourierSum | None = None
        if wanted is None:
            self._followed = peak_bands(self._basis, self.grid_target, self._significant)
        elif not sides and (wanted.ndim == 2 or exact is None or points.shape[1] == 1):
            along = (centred, wanted) if wanted.ndim == 2 else ((centred @ unit)[:, None], wanted[:, None])
            self._direct = FourierSum(*along)
        else:
            self._followed = _nearest_bands(self._basis, wanted)
        self.frequencies = wanted if wanted is not None and self._direct is not None else self.grid[self._followed]
        self.target = self._at_frequencies(centred_y, bands)
        self.labels = self._make_labels()
        self._remark_on_missing_signal()

    @property
    def noise_floor(self) -> float | Tensor | None:
        if self._basis.noise_variance is None:
            return None
        floor = self._leaking * self._basis.noise_variance.sqrt()
        return floor if self.basis == "walsh" else float(floor[0])

    def coefficients(self, values: Tensor) -> Tensor:
        """The coefficients of ``values`` (n, ...) at ``frequencies``, (K, outputs), with no mean removed."""
        return self._at_frequencies(self._level(self._rows(values)))

    def amplitudes(self, output: Tensor) -> Tensor:
        """The amplitude of ``output`` (n, ...) about its own mean, on the grid, (G,)."""
        rows = self._level(self._rows(output))
        return self._norm(self._basis.bands(rows - self._mean_of(rows)))

    def relative_size(self, difference: Tensor) -> Tensor:
        """‖F_difference(ξ)‖ / ‖F_target(ξ)‖ at ``frequencies``, (K,). NaN where the target has nothing."""
        return self._relative(self.coefficients(difference))

    def error(self, output: Tensor) -> Tensor:
        """The relative error of ``output`` (n, ...) at ``frequencies``, (K,)."""
        return self._relative(self._at_frequencies(self._level(self._rows(output) - self._y)))

    def compare(self, output: Tensor) -> SpectrumReading:
        """The spectrum of one output, and its errors against the target.

        Returns:
            ``output`` (K, outputs) and ``error`` (K,) at ``frequencies``; ``mean_error``, relative to the target's
            spread; ``grid_output`` and ``grid_error`` (G,), the latter NaN where the target does not clear the noise.
            On scattered points an error in the mean leaks into the lowest bands, enough to reverse their order on
            CIFAR-10. The two grid curves, which exist to show that order, are therefore taken with the mean put right.
        """
        rows = self._rows(output)
        offset = self._mean_of(rows - self._y)
        output, grid_output = self._coefficients_and_amplitudes(self._level(rows) - self._mean)
        missing, grid_missing = self._coefficients_and_amplitudes(self._level(rows - self._y))
        return {
            "output": output,
            "error": self._relative(missing),
            "mean_error": self._size(offset[None]) / self._spread,
            "grid_output": grid_output,
            "grid_error": (grid_missing / self.grid_target).where(self._significant, torch.nan),
        }

    def _coefficients_and_amplitudes(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        # An FFT keeps the mean in a bin of its own, so one transform serves both.
        bands = self._basis.bands(rows - self._mean_of(rows))
        return self._at_frequencies(rows, bands if self.basis == "fft" else None), self._norm(bands)

    def _norm(self, coefficients: Tensor) -> Tensor:
        return torch.linalg.vector_norm(coefficients * self._scales, dim=1)

    def _size(self, rows: Tensor) -> float:
        return float((rows * self._scales.repeat_interleave(self._pixels)).norm()) / len(rows) ** 0.5

    def _level(self, rows: Tensor) -> Tensor:
        return rows if self._detrend is None else self._detrend(rows)

    def _channels_first(self, rows: Tensor) -> Tensor:
        moved = rows.view(self._shape).movedim(self.axes, tuple(range(-len(self.axes), 0)))
        return moved.reshape(rows.shape)

    def _mean_of(self, rows: Tensor) -> Tensor:
        return rows.mean(0).view(-1, self._pixels).mean(1).repeat_interleave(self._pixels)

    def _rows(self, values: Tensor) -> Tensor:
        rows = as_rows(values)
        if rows.shape != self._y.shape:
            raise UsageError(
                f"Expected values shaped like the target, {tuple(self._y.shape)}, not {tuple(rows.shape)}."
            )
        return self._channels_first(rows)

    def _at_frequencies(self, rows: Tensor, bands: Tensor | None = None) -> Tensor:
        if self._direct is not None:
            return self._direct(rows)
        return (self._basis.bands(rows) if bands is None else bands)[self._followed]

    def _relative(self, coefficients: Tensor) -> Tensor:
        size = self._norm(self.target)
        return (self._norm(coefficients) / size).where(size > _ABSENT * self._spread, torch.nan)

    def _make_labels(self) -> list[str]:
        if self.frequencies.ndim == 2:
            return ["(" + ", ".join(f"{part:.3g}" for part in vector) + ")" for vector in self.frequencies.tolist()]
        labels = [self._basis.label(frequency) for frequency in self.frequencies.tolist()]
        return labels if len(set(labels)) == len(labels) else [f"{f:.8g}" for f in self.frequencies.tolist()]

    def _remark_on_missing_signal(self) -> None:
        if not self.labels:
            self.notes.append(
                "No peak of the target clears the noise floor, so no single frequency is followed. "
                "Use more points, or pass frequencies=."
            )
        floor = self.noise_floor if isinstance(self.noise_floor, float) else _ABSENT * self._spread
        sizes = self._norm(self.target)
        if faint := [label for label, size in zip(self.labels, sizes, strict=True) if size <= floor]:
            self.notes.append(
                f"The target has nothing above the noise at frequency {', '.join(faint)}, so the relative error there "
                "means little. Frequencies are in radians per input unit: sin 5x is at 5."
            )


def _has_ends(basis: Basis, points: Tensor) -> bool:
    """Whether the transform joins the domain's two ends, so that a tilt becomes a jump."""
    return isinstance(basis, GridBasis) or (points.shape[1] == 1 and len(points.unique()) >= _FEWEST_TO_DETREND)


def _check_points(points: Tensor, y: Tensor, *, along_inputs: bool) -> None:
    if len(points) != len(y):
        raise UsageError(f"There are {len(points)} inputs and {len(y)} targets. Give one target for each input.")
    for name, values in (("inputs", points), ("targets", y)):
        if not values.isfinite().all():
            row = int((~values.isfinite()).any(1).nonzero()[0])
            raise UsageError(f"The {name} hold NaN or infinity, first in row {row}. Remove or fill such rows.")
        if (values == values[0]).all() if along_inputs else values is y and y.min() == y.max():
            raise UsageError(
                f"The {name} are the same in all {len(y)} rows, so there is no spectrum. Use varied points."
            )


def _as_frequencies(frequencies: Frequencies, dimension: int) -> Tensor:
    wanted = torch.atleast_1d(torch.as_tensor(frequencies, dtype=torch.float64)).cpu()
    if (
        wanted.ndim > 2
        or not wanted.numel()
        or not wanted.isfinite().all()
        or wanted.shape[1:] not in ((), (dimension,))
    ):
        raise UsageError(
            f"frequencies must be finite scalars, or vectors with the inputs' {dimension} components; "
            f"got shape {tuple(wanted.shape)}."
        )
    return wanted.flatten() if dimension == 1 else wanted


def _as_unit(direction: Sequence[float] | Tensor, centred: Tensor) -> Tensor:
    vector = torch.as_tensor(direction, dtype=torch.float64).cpu().flatten()
    if len(vector) != centred.shape[1] or not (centred @ vector).std() > 0:
        raise UsageError(f"direction must have {centred.shape[1]} components, and the inputs must vary along it.")
    return vector / vector.norm()


def _nearest_bands(basis: Basis, wanted: Tensor) -> Tensor:
    wanted = wanted.norm(dim=1) if wanted.ndim == 2 else wanted
    distance, nearest = (wanted[:, None] - basis.grid).abs().min(1)
    if (distance > (0 if basis.name == "walsh" else basis.grid[0] / 2)).any():
        raise UsageError(
            f"frequencies {wanted.tolist()} are not all in the {basis.name} basis, whose {basis.axis_label} runs from "
            f"{basis.grid[0]:.3g} to {basis.grid[-1]:.3g}. Change them, or pass basis='projection'."
        )
    return nearest


def _exact_basis(name: str, points: Tensor, *, radians_wanted: bool) -> Basis | None:
    """The Walsh or FFT basis where it applies. One that was asked for by name and does not apply is an error."""
    if name == "walsh" or (name == "auto" and not radians_wanted):
        if (corners := cube_corners(points)) is not None:
            return WalshBasis(corners, points.shape[1])
        if name == "walsh":
            raise UsageError(
                f"basis='walsh' needs 2 to {MOST_INPUTS} inputs that each take exactly two values. Use basis='auto'."
            )
    lattice = find_lattice(points)
    if lattice is not None and len(points) >= _LEAST_FILL * lattice.size:
        return GridBasis(lattice)
    if name == "fft":
        raise UsageError(
            "basis='fft' needs inputs on an evenly spaced grid, or targets that are series or images. "
            "Pass the whole grid as the probe, or use basis='projection'."
        )
    return None
