"""A network as the linear model h = f₀ + K(·, X) α, with K in closed form or measured."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lfp_lightning.core.calling import ROWS_PER_CALL, Forward, call_model, like_model
from lfp_lightning.core.devices import in_float64
from lfp_lightning.core.untouched import untouched
from lfp_lightning.measure.tangent.kernel import tangent_kernel
from lfp_lightning.theory.kernel import Kernel

_MAX_KERNEL_ENTRIES = 2**24


@contextmanager
def with_tensors_of(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """The model in eval mode with these parameters and buffers, by name, and afterwards as it was."""
    with untouched(model) as snapshot:
        own = (*model.named_parameters(), *model.named_buffers())
        snapshot.substitute({id(old): _like(old, tensors[name]) for name, old in own if name in tensors})
        yield


def _like(old: Tensor, new: Tensor) -> Tensor:
    return nn.Parameter(new.detach().to(old), old.requires_grad) if isinstance(old, nn.Parameter) else new.to(old)


class LinearModel:
    """The linear model of a network at its initial weights, which it keeps while the network trains.

    A closed-form kernel serves all outputs alike, so α is (n, outputs). A measured one couples them, so its rows are
    pairs of a point and an output, and α is (n · outputs, 1).

    Attributes:
        kernel: The closed form, or None for the network's own empirical kernel.
        weights: The initial parameters and buffers, by name.
    """

    def __init__(self, model: nn.Module, forward: Forward | None, kernel: Kernel | None) -> None:
        self.model, self._forward, self.kernel = model, forward, kernel
        tensors = (*model.named_parameters(), *model.named_buffers())
        self.weights = {name: tensor.detach().clone() for name, tensor in tensors}

    def _call(self, model: nn.Module, x: Tensor) -> Tensor:
        return call_model(model, x, self._forward)

    def initial(self, x: Tensor) -> Tensor:
        """f₀(x), shaped like the network's output, in float64: on the CPU where the model's device has none."""
        with torch.no_grad(), with_tensors_of(self.model, self.weights):
            return in_float64(torch.cat([self._call(self.model, rows) for rows in x.split(4 * ROWS_PER_CALL)]))

    def gram(self, x: Tensor, centres: Tensor | None = None) -> Tensor:
        """K(x, centres), by default K(x, x), in float64 on the CPU."""
        if self.kernel is not None:
            return self.kernel(x.cpu(), None if centres is None else centres.cpu())
        with with_tensors_of(self.model, self.weights):
            x, others = like_model(x, self.model), None if centres is None else like_model(centres, self.model)
            whole = tangent_kernel(self.model, x, others, forward=self._call, per_output=True, dtype=torch.float64)
        return whole.flatten(2).flatten(0, 1).cpu()

    def output(self, x: Tensor, displacement: Callable[[Tensor], Tensor]) -> Tensor:
        """h(x), given the function K(·, X) α."""
        start = self.initial(x)
        return start + displacement(x).to(start).view_as(start)

    def displacement(self, centres: Tensor, alpha: Tensor, x: Tensor) -> Tensor:
        """K(x, centres) α, in bounded memory."""
        rows = max(1, _MAX_KERNEL_ENTRIES * len(centres) // len(alpha) ** 2)
        return torch.cat([self.gram(part, centres) @ alpha for part in x.split(rows)])
