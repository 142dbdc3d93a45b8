"""A recurrent network unrolled over time, so that its time steps are the layers."""

from functools import partial

import torch
from torch import Tensor, nn

from lfp_lightning.core.errors import UsageError
from lfp_lightning.measure.jacobians.chain import LayerChain, weights_of


class Unrolled:
    """The chain hₜ = cell(xₜ, hₜ₋₁) from h₀ = 0, for inputs of shape ``(n, time, features)``.

    Pass it wherever layers are asked for. The exponents then measure growth of the hidden state per time step, with
    the inputs held fixed. An LSTM's state is its hidden and cell states together.

    Args:
        cell: An ``RNNCell``, ``GRUCell`` or ``LSTMCell``; a one-directional ``RNN``, ``GRU`` or ``LSTM``; or any module
            called as ``cell(x, h)`` that has a ``hidden_size``.

    Example:
        >>> chain = Unrolled(nn.LSTMCell(3, 8)).layer_chain(torch.zeros(5, 20, 3))
        >>> len(chain.layers), tuple(chain.start.shape)
        (20, (5, 16))
    """

    def __init__(self, cell: nn.Module) -> None:
        if not isinstance(getattr(cell, "hidden_size", None), int):
            raise UsageError(f"{type(cell).__name__} needs an integer attribute hidden_size to be unrolled.")
        if getattr(cell, "bidirectional", False) or getattr(cell, "proj_size", 0):
            raise UsageError("Only a recurrent network with one direction and no projection can be unrolled.")
        self.cell = cell
        self._paired = isinstance(cell, nn.LSTM | nn.LSTMCell)

    def layer_chain(self, x: Tensor) -> LayerChain:
        if x.ndim != 3 or not x.is_floating_point():
            raise UsageError(
                f"A recurrent cell is unrolled over floating-point inputs of shape (n, time, features), and these are "
                f"{x.dtype} of shape {tuple(x.shape)}. Pass the sequences as the cell receives them."
            )
        size = vars(self.cell)["hidden_size"] * getattr(self.cell, "num_layers", 1) * (2 if self._paired else 1)
        steps = [partial(self._step, inputs) for inputs in x.unbind(1)]
        names = [f"t={time}" for time in range(len(steps))]
        return LayerChain(x.new_zeros(len(x), size), steps, names, weights_of([self.cell]))

    def _step(self, inputs: Tensor, state: Tensor) -> Tensor:
        parts = state.chunk(2 if self._paired else 1, dim=1)
        if not isinstance(self.cell, nn.RNNBase):
            return torch.cat(self.cell(inputs, parts), dim=1) if self._paired else self.cell(inputs, state)
        stacked = tuple(part.unflatten(1, (self.cell.num_layers, -1)).transpose(0, 1).contiguous() for part in parts)
        _, after = self.cell(inputs.unsqueeze(int(self.cell.batch_first)), stacked if self._paired else stacked[0])
        return torch.cat([part.transpose(0, 1).flatten(1) for part in (after if self._paired else [after])], dim=1)
