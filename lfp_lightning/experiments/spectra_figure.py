"""The panel that Figs. 2a and 2b share."""

from matplotlib.axes import Axes
from torch import Tensor

from lfp_lightning.measure.spectra.spectrum import TargetSpectrum
from lfp_lightning.report import style


def draw_spectra(axes: Axes, spectrum: TargetSpectrum, output: Tensor, title: str) -> None:
    """The amplitudes of the target and of a trained network's output."""
    marker = "o" if spectrum.basis == "walsh" else None
    axes.plot(spectrum.grid, spectrum.grid_target, marker=marker, color=style.TARGET, label="target")
    axes.plot(spectrum.grid, spectrum.amplitudes(output), marker=marker, color=style.NETWORK, label="trained network")
    axes.set(title=title, xlabel=spectrum.axis_label, ylabel="amplitude")
    axes.legend()
