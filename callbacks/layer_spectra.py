"""A plugin with set-up, an array in each reading, and a figure of its own."""

from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from lfp_lightning.callbacks import Diagnostic, Probe
from lfp_lightning.measure import GaussianFilter

MOST_UNITS = 512


class LayerSpectra(Diagnostic):
    """For each linear or convolutional layer, how much of its output varies quickly from one input to the next."""

    def prepare(self, model: nn.Module, probe: Probe) -> None:
        self.filter = GaussianFilter(probe.x)

    def measure(self, model: nn.Module, probe: Probe) -> dict[str, Any]:
        names = {layer: name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
        shares: dict[str, float] = {}

        def record(name: str, output: Tensor) -> None:
            units = output.reshape(len(probe.x), -1)
            units = units[:, :: 1 + units.shape[1] // MOST_UNITS].double()
            units = units - units.mean(0)
            shares[name] = float(self.filter.norms(units)[1] / units.norm().cpu())

        hooks = [layer.register_forward_hook(lambda layer, _, output: record(names[layer], output)) for layer in names]
        try:
            record("output", self.call(model, probe.x))
        finally:
            for hook in hooks:
                hook.remove()
        self.context["layers"] = list(shares)
        return {"high_share": torch.tensor(list(shares.values())), "output_high_share": shares["output"]}

    def figure(self) -> Figure:
        figure = Figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.subplots()
        for reading, colour in ((self.history[0], "#999999"), (self.history[-1], "#D55E00")):
            axes.plot(self.context["layers"], reading["high_share"], "o-", c=colour, label=f"step {reading['step']}")
        axes.set(title="High frequencies, layer by layer", xlabel="layer", ylabel="‖high part‖ / ‖centred output‖")
        axes.tick_params("x", rotation=60)
        axes.legend()
        return figure
