"""What FrequencySpectrum and LFPPrediction both need to set a network beside its target."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.probe import Probe
from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.measure.spectra.readout import Link, Readout, infer_readout
from lfp_lightning.measure.spectra.spectrum import TargetSpectrum, as_rows
from lfp_lightning.report.readings import peak_key

_DISPLAYED_POINTS = 256
_TOKEN_COLUMNS = 4096
_LINKS: dict[Callable, Link] = {
    F.binary_cross_entropy_with_logits: "sigmoid",
    F.cross_entropy: "softmax",
    F.nll_loss: "softmax",
}


class _LossSpy(TorchFunctionMode):
    """Notes which of torch's classification losses a training step applies to the model's output."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self._bounded = bool(output.min() >= 0 and output.max() <= 1)
        self.link: Link = "identity"

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.binary_cross_entropy and not self._bounded:
            self.link = "sigmoid"
        self.link = _LINKS.get(func, self.link)
        return func(*args, **(kwargs or {}))


def readout_for(diagnostic: Diagnostic, model: nn.Module, probe: Probe) -> Readout:
    output = diagnostic.outputs(model, probe.x, flatten=False)

    def link_of_loss() -> Link | None:
        try:
            with _LossSpy(output) as spy:
                diagnostic.loss(model, probe)
        except Exception:  # There is no loss to ask, or it takes no such batch; the targets' dtype decides.
            return None
        return spy.link

    return infer_readout(output, probe.y, link_of_loss)


def holds_tokens(x: Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64) and len(x.unique()) > 2


def coordinates(x: Tensor) -> Tensor:
    """``x`` as points in space. Token ids have no order, so each (position, token) gets an axis of its own."""
    if not holds_tokens(x):
        return x
    tokens = x.cpu().reshape(len(x), -1).unique(return_inverse=True)[1]
    columns = (tokens * tokens.shape[1] + torch.arange(tokens.shape[1])).unique(return_inverse=True)[1]
    width = min(int(columns.max()) + 1, _TOKEN_COLUMNS)
    return torch.zeros(len(x), width).scatter_add_(1, columns % width, torch.ones(columns.shape))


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

    def __init__(self, coordinate: Tensor, readout: Readout, *, on_a_line: bool) -> None:
        rows = seeded_rows(len(coordinate), _DISPLAYED_POINTS)
        self._rows = rows[coordinate[rows].argsort(stable=True)]
        target = None if readout.target is None else as_rows(readout.target)
        self._columns = torch.zeros_like(self._rows)
        label = "output" if target is None or target.shape[1] == 1 else f"output 1 of {target.shape[1]}"
        if target is not None and readout.task == "classification":
            self._columns = target[self._rows].argmax(1)
            label = "probability of class 1" if target.shape[1] == 1 else "probability of the true class"
        self.context = {
            "task": readout.task,
            "has_target": target is not None,
            "fit_is_curve": on_a_line,
            "fit_x": coordinate[self._rows].float(),
            "fit_x_label": "input x" if on_a_line else "position along the projection (input units)",
            "fit_y_label": label,
        } | ({} if target is None else {"fit_target": self(target)})

    def __call__(self, values: Tensor) -> Tensor:
        return values[self._rows, self._columns].float()
