"""What FrequencySpectrum and LFPPrediction both need to set a network beside its target."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.history import peak_key
from lfp_lightning.measure.spectra.spectrum import TargetSpectrum, as_rows
from lfp_lightning.observing.term import Term

_DISPLAYED_POINTS = 256


def declared_frequencies(diagnostic: Diagnostic) -> Any:
    """Those that the run's data module declares, unless the user has replaced its points or its target."""
    options, data = diagnostic.options, diagnostic.run_data
    if data is None or options.target is not None or options.unpack is not None:
        return None
    return getattr(data.datamodule, "frequencies", None)


def spectrum_context(spectrum: TargetSpectrum) -> dict[str, Any]:
    names = ("basis", "axis_label", "grid", "grid_target", "noise_floor", "labels")
    return {name: getattr(spectrum, name) for name in names}


def by_frequency(quantity: str, labels: Sequence[str], values: Tensor) -> dict[str, float]:
    return {peak_key(quantity, label): value for label, value in zip(labels, values.tolist(), strict=True)}


class Display:
    """One value for each of a few probe points, in order along ``coordinate``: the fit, small enough to keep."""

    def __init__(self, coordinate: Tensor, term: Term, target: Tensor | None, *, on_a_line: bool) -> None:
        rows = seeded_rows(len(coordinate), _DISPLAYED_POINTS)
        self._rows = rows[coordinate[rows].argsort(stable=True)]
        target = None if target is None else as_rows(target)
        self._columns = torch.zeros_like(self._rows)
        label = "output" if target is None or target.shape[1] == 1 else f"output 1 of {target.shape[1]}"
        if target is not None and term.task == "classification":
            self._columns = target[self._rows].argmax(1)
            label = "probability of class 1" if target.shape[1] == 1 else "probability of the true class"
        self.context = {
            "task": term.task,
            "has_target": target is not None,
            "fit_is_curve": on_a_line,
            "fit_rows": self._rows,
            "fit_x": coordinate[self._rows].float(),
            "fit_x_label": "input x" if on_a_line else "position along the projection (input units)",
            "fit_y_label": label,
        } | ({} if target is None else {"fit_target": self(target)})

    def __call__(self, values: Tensor) -> Tensor:
        return as_rows(values)[self._rows, self._columns].float()
