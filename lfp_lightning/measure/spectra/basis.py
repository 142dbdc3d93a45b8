"""What the projection, FFT and Walsh spectra have in common."""

from abc import ABC, abstractmethod

from torch import Tensor


class Basis(ABC):
    """A linear transform of values on fixed points, whose coefficients are gathered into G bands.

    Attributes:
        name: ``"projection"``, ``"fft"`` or ``"walsh"``.
        axis_label: What ``grid`` measures, with its unit.
        grid: The frequency of each band, (G,).
        noise_variance: Each band's mean squared amplitude for random values of unit variance, (G,). None where the
            points are a whole grid or cube, so that the transform is exact.
        noise_terms: How many independent real terms make up each band's noise, (G,).
        resolved: Whether neighbouring bands are independent, rather than samples of one broad peak.
    """

    name: str
    axis_label: str
    grid: Tensor
    noise_variance: Tensor | None = None
    noise_terms: Tensor | None = None
    resolved: bool = True

    @abstractmethod
    def bands(self, values: Tensor) -> Tensor:
        """The complex coefficient of real ``values`` (n, outputs) in each band, (G, outputs).

        A band of one coefficient gives that coefficient. A band of many has no phase, and gives their amplitude.
        """

    def leaking(self, values: Tensor) -> Tensor:
        """``values`` (n, outputs), scaled down to the part of them that sampling turns into noise."""
        return values

    def label(self, frequency: float) -> str:
        """A band's name in legends and logged keys."""
        return f"{frequency:.3g}"
