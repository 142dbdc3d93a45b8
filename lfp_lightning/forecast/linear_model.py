"""A network as a linear model, ``h = f₀ + K(·, X) α``, with K in closed form or measured."""

import copy
from typing import Literal

import torch
from torch import Tensor, nn

from lfp_lightning.core.devices import in_float64
from lfp_lightning.core.unpacking import output_tensor
from lfp_lightning.core.untouched import untouched
from lfp_lightning.linear.choice import MIN_WIDTH as MIN_WIDTH_FOR_THEORY
from lfp_lightning.measure.tangent.kernel import Forward, tangent_kernel
from lfp_lightning.models.two_layer import TwoLayerNet
from lfp_lightning.theory.kernel import Kernel

Method = Literal["auto", "lfp", "empirical"]

_ROWS_PER_PASS = 512
_MAX_KERNEL_ENTRIES = 2**24


def closed_form_kernel(model: nn.Module, x: Tensor, method: Method) -> tuple[Kernel | None, str | None]:
    """The closed form where it applies, or else None, with the reason if the user might have expected it."""
    if method == "empirical" or (method == "auto" and not isinstance(model, TwoLayerNet)):
        return None, None
    if not isinstance(model, TwoLayerNet):
        raise ValueError(f"method='lfp' needs a TwoLayerNet, not a {type(model).__name__}. Use method='auto'.")
    if method == "auto" and model.width < MIN_WIDTH_FOR_THEORY:
        return None, f"The closed form is for infinite width, and {model.width} neurons are far from that."
    try:
        kernel = model.lfp_kernel()
        kernel.check_inputs(x)
        kernel.check_cost(x, x)
    except ValueError as error:
        if method == "lfp":
            raise
        return None, str(error)
    return kernel, None


class LinearModel:
    """Keeps a copy of the network, so that it goes on describing the start while the original trains.

    A closed-form kernel serves all outputs alike, so α is ``(n, outputs)``. A measured one couples them, so its rows
    are pairs of a point and an output, and α is ``(n · outputs, 1)``.
    """

    def __init__(self, model: nn.Module, forward: Forward | None, kernel: Kernel | None) -> None:
        self._model, self._forward, self._kernel = copy.deepcopy(model), forward, kernel
        trained = [parameter.detach() for parameter in self._model.parameters() if parameter.requires_grad]
        if not trained:
            raise ValueError("The model has no parameter that requires gradients, so there is nothing to forecast.")
        self._like = trained[0]
        self.weight_norm = float(torch.stack([in_float64(parameter).norm() for parameter in trained]).norm())

    def initial(self, x: Tensor) -> Tensor:
        """``f₀(x)``, of shape ``(n, outputs)``, in float64 on the CPU."""
        with torch.no_grad(), untouched(self._model):
            parts = [
                self._call(self._model, rows).reshape(len(rows), -1) for rows in self._cast(x).split(_ROWS_PER_PASS)
            ]
        return torch.cat(parts).cpu().double()

    def gram(self, x: Tensor, centres: Tensor | None = None) -> Tensor:
        if self._kernel is not None:
            return self._kernel(x.cpu(), None if centres is None else centres.cpu())
        others = None if centres is None else self._cast(centres)
        whole = tangent_kernel(
            self._model, self._cast(x), others, forward=self._call, per_output=True, dtype=torch.float64
        )
        return whole.flatten(2).flatten(0, 1).cpu()

    def output(self, x: Tensor, centres: Tensor, alpha: Tensor) -> Tensor:
        """``h(x)``, in bounded memory."""
        start = self.initial(x)
        rows = max(1, _MAX_KERNEL_ENTRIES // (len(alpha) * start.shape[1]))
        return start + torch.cat([self.gram(part, centres) @ alpha for part in x.split(rows)]).view_as(start)

    def _call(self, model: nn.Module, x: Tensor) -> Tensor:
        return output_tensor(model(x) if self._forward is None else self._forward(model, x))

    def _cast(self, x: Tensor) -> Tensor:
        return x.to(self._like) if x.is_floating_point() else x.to(self._like.device)
