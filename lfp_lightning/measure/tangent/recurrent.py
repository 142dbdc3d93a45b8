"""LSTM and GRU in plain operations. Off the CPU, torch's fused cells have no forward-mode rule, even without cuDNN."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lfp_lightning.core.internals import DECOMPOSITIONS


def _stacked(fused: Callable, operation: Any, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """``torch.lstm`` or ``torch.gru``, a layer at a time: torch's own decomposition leaves out the dropout between."""
    if input.is_cpu:
        return fused(input, *args)
    packed = isinstance(args[2], list | tuple)  # the weights, which batch sizes and a state then precede
    before, (state, weights, has_biases, depth, dropout, training, bidirectional) = args[:packed], args[packed:][:7]
    batch_first, ways, per_layer = not packed and args[7], 1 + bidirectional, len(weights) // depth
    plain = DECOMPOSITIONS.of()[operation.data if packed else operation.input]
    input, ends = input.transpose(0, 1) if batch_first else input, []
    for layer in range(depth):
        rows = slice(layer * ways, (layer + 1) * ways)
        start = state[rows] if isinstance(state, Tensor) else [part[rows] for part in state]
        own = weights[layer * per_layer : (layer + 1) * per_layer]
        input = F.dropout(input, dropout, training) if layer and dropout else input
        input, *end = plain(input, *before, start, own, has_biases, 1, 0.0, training, bidirectional, *[False][packed:])
        ends.append(end)
    return input.transpose(0, 1) if batch_first else input, *map(torch.cat, zip(*ends, strict=True))


def _lstm_cell(
    input: Tensor,
    state: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    write, forget, candidate, read = (F.linear(input, w_ih, b_ih) + F.linear(state[0], w_hh, b_hh)).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell


def _gru_cell(
    input: Tensor, state: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Tensor:
    new, old = F.linear(input, w_ih, b_ih).chunk(3, -1), F.linear(state, w_hh, b_hh).chunk(3, -1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + keep * (state - candidate)


RECURRENT_RULES: dict[Callable, Callable] = {
    torch.lstm: partial(_stacked, torch.lstm, torch.ops.aten.lstm),
    torch.gru: partial(_stacked, torch.gru, torch.ops.aten.gru),
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
}
