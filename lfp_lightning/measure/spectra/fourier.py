"""Fourier sums over scattered points: F(ξ) = (1/n) Σⱼ vⱼ exp(−i ξ·xⱼ), with ξ in radians per input unit."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lfp_lightning.measure.spectra.nufft import has_finufft

# The most points × frequencies whose waves are held at once: 64 MB in complex128.
_DENSE_LIMIT = 1 << 22
_NUFFT_TOLERANCE = 1e-12


def _waves(x: Tensor, frequencies: Tensor) -> Tensor:
    """The real parts of exp(−i ξ·x) stacked on the imaginary parts, (2K, n): real products cost half as much."""
    phase = frequencies @ x.T
    return torch.cat([phase.cos(), -phase.sin()])


class FourierSum:
    """The sum at any ``frequencies`` (K, d) over the points ``x`` (n, d), in bounded memory."""

    def __init__(self, x: Tensor, frequencies: Tensor) -> None:
        self._x, self._frequencies = x, frequencies
        self._block = max(1, _DENSE_LIMIT // max(1, len(frequencies)))
        self._kept = _waves(x, frequencies) if len(x) <= self._block else None

    def __call__(self, values: Tensor) -> Tensor:
        """The complex coefficients (K, outputs) of real ``values`` (n, outputs)."""
        if self._kept is not None:
            total = self._kept @ values
        else:
            total = values.new_zeros(2 * len(self._frequencies), values.shape[1])
            for x, part in zip(self._x.split(self._block), values.split(self._block), strict=True):
                total += _waves(x, self._frequencies) @ part
        return torch.complex(*total.tensor_split(2)) / len(values)


class EvenFourierSum:
    """The sum at ξ = spacing, 2·spacing, …, count·spacing over scalar points ``t`` (n,).

    Large problems go through a non-uniform FFT, in O(n + count log count).
    """

    def __init__(self, t: Tensor, spacing: float, count: int) -> None:
        self.frequencies = spacing * torch.arange(1, count + 1, dtype=torch.float64)
        self._angles = t * spacing
        small = len(t) * count <= _DENSE_LIMIT or not has_finufft()
        self._dense = FourierSum(t[:, None], self.frequencies[:, None]) if small else None

    @cached_property
    def _transform(self) -> Callable[[np.ndarray], np.ndarray]:
        import finufft

        modes = (2 * len(self.frequencies) + 1,)
        plan = finufft.Plan(1, modes, eps=_NUFFT_TOLERANCE, isign=-1, nthreads=torch.get_num_threads())
        plan.setpts(self._angles.numpy())
        return plan.execute

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_transform"}

    def __call__(self, values: Tensor) -> Tensor:
        """The complex coefficients (count, outputs) of real ``values`` (n, outputs)."""
        if self._dense is not None:
            return self._dense(values)
        count, columns = len(self.frequencies), []
        # In numpy: torch's threads go on spinning after an operation, and would slow the transform's own.
        for first in range(0, values.shape[1], 2):
            pair = values.numpy()[:, first : first + 2]
            # Two real columns share one complex transform, and part again by conjugate symmetry.
            packed = pair.astype(complex) if pair.shape[1] == 1 else np.ascontiguousarray(pair).view(complex)
            modes = self._transform(packed[:, 0])
            positive, mirrored = modes[count + 1 :], modes[:count][::-1].conj()
            columns += [(positive + mirrored) / 2, (positive - mirrored) / 2j][: pair.shape[1]]
        return torch.from_numpy(np.stack(columns, axis=1) / len(values))
