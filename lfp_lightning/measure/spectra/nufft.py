"""Fourier series at scattered points: by finufft's non-uniform FFT, or on macOS by the sums themselves."""

import math
import sys

import torch
from torch import Tensor

_TOLERANCE = 1e-9
_MOST_VALUES = 1 << 22  # held at once by the sums: 64 MB


def has_finufft() -> bool:
    """Whether finufft may be used. On macOS it brings an OpenMP that can abort a process that has torch's."""
    return sys.platform != "darwin"


def points_to_modes(angles: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Σⱼ vⱼ exp(−i k·xⱼ) for each whole vector k, in the order of an FFT.

    Args:
        angles: The points x, (d, P), in float64 on the CPU, with d at most 3.
        values: (B, P).
        shape: The number of modes along each dimension.

    Returns:
        (B, *shape), in complex128.
    """
    values = values.to(torch.complex128)
    if has_finufft():
        return _finufft(1, angles, values, n_modes=shape, isign=-1).reshape(len(values), *shape)
    total = values.new_zeros(len(values), math.prod(shape[:-1]), shape[-1])
    for block in _blocks(angles, shape, len(values)):
        leading, last = _waves(-angles[:, block], shape)
        total += (values[:, None, block] * leading) @ last.T
    return total.view(len(values), *shape)


def modes_to_points(angles: Tensor, modes: Tensor) -> Tensor:
    """Σₖ cₖ exp(i k·x) at each point: the adjoint of :func:`points_to_modes`, from (B, *shape) to (B, P)."""
    modes, shape = modes.to(torch.complex128), tuple(modes.shape[1:])
    if has_finufft():
        return _finufft(2, angles, modes, isign=1).reshape(len(modes), -1)
    parts = []
    for block in _blocks(angles, shape, len(modes)):
        leading, last = _waves(angles[:, block], shape)
        parts.append((modes.reshape(len(modes), -1, shape[-1]) @ last * leading).sum(1))
    return torch.cat(parts, 1)


def _finufft(kind: int, angles: Tensor, data: Tensor, **options: object) -> Tensor:
    import finufft

    transform = getattr(finufft, f"nufft{len(angles)}d{kind}")
    # One thread adds the points in a fixed order, so that a reading repeats to the last bit.
    options |= {"eps": _TOLERANCE, "modeord": 1, "nthreads": 1}
    return torch.from_numpy(transform(*angles.contiguous().numpy(), data.contiguous().numpy(), **options))


def _blocks(angles: Tensor, shape: tuple[int, ...], batch: int) -> list[slice]:
    size = max(1, _MOST_VALUES // max(batch * math.prod(shape[:-1]), shape[-1]))
    return [slice(start, start + size) for start in range(0, angles.shape[1], size)]


def _waves(angles: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """exp(i k·x) as two factors, for the leading dimensions and the last, so that the sums are matrix products."""
    factors = []
    for side, count in zip(angles, shape, strict=True):
        phase = torch.fft.fftfreq(count, 1 / count, dtype=torch.float64).round()[:, None] * side
        factors.append(torch.complex(phase.cos(), phase.sin()))
    leading = torch.ones_like(factors[0][:1])
    for factor in factors[:-1]:
        leading = (leading[:, None] * factor).flatten(0, 1)
    return leading, factors[-1]
