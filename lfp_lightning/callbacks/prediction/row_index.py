"""Finding a batch's rows in the training set by their values, without waiting for the device."""

import torch
from torch import Tensor

from lfp_lightning.core.devices import in_float64

_ODD_MULTIPLIER = -0x61C8864680B583EB  # 2⁶⁴ divided by the golden ratio, as a signed integer


def _hash(x: Tensor, y: Tensor) -> Tensor:
    """64 bits for each row, in integer arithmetic, so that a row's hash does not depend on its batch."""
    bits = torch.cat([in_float64(part.reshape(len(x), -1)) for part in (x, y)], dim=1).view(torch.int64)
    bits = bits + torch.arange(bits.shape[1], device=bits.device) * _ODD_MULTIPLIER
    for _ in range(2):
        bits = (bits ^ (bits >> 31)) * _ODD_MULTIPLIER
    return (bits ^ (bits >> 29)).sum(1)


class RowIndex:
    """The label is part of the key, so that one input with two labels is two rows."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self._keys, self._rows = _hash(x, y).sort(stable=True)

    @property
    def fingerprint(self) -> int:
        return int((self._keys * (2 * self._rows + 1)).sum())

    def find(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Each point's row, and whether any point is not in the set."""
        keys = _hash(x, y)
        places = torch.searchsorted(self._keys, keys).clamp_(max=len(self._keys) - 1)
        return self._rows[places], (self._keys[places] != keys).any()
