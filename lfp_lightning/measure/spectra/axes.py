"""Which axes of a target are those of a series, an image or a volume, and which only list its channels."""

from collections.abc import Sequence

import torch
from scipy.special import fdtrc
from torch import Tensor

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.core.errors import UsageError

SHORTEST_AXIS = 4
_SHORTEST_TESTED_AXIS = 6
_SHORTEST_UNTESTED_SERIES = 16
_MOST_POSITIONS, _MOST_LINES, _FEWEST_LINES = 64, 4096, 4
_FALSE_ALARM_RATE = 1e-4
_LEAST_CONTRAST = 0.1


def _is_ordered(target: Tensor, axis: int) -> bool:
    """Whether the correlation of two positions along ``axis`` depends on their distance, by an F-test.

    Unrelated outputs may be correlated too, but their order is an accident, so distance explains nothing.
    """
    lines = target.movedim(axis, -1)[..., :_MOST_POSITIONS].flatten(0, -2)
    lines = lines[seeded_rows(len(lines), _MOST_LINES)].double()
    length = lines.shape[1]
    if length < _SHORTEST_TESTED_AXIS:
        return False
    if len(lines) < _FEWEST_LINES:
        centred = lines - lines.mean(1, keepdim=True)
        return length >= _SHORTEST_UNTESTED_SERIES and bool(centred.diff().square().mean() < centred.square().mean())
    first, second = torch.triu_indices(length, length, 1)
    correlation = torch.corrcoef(lines.T)[first, second]
    known = correlation.isfinite()
    correlation, lag = correlation[known], (second - first)[known].unique(return_inverse=True)[1]
    counts = lag.bincount()
    between, within = len(counts) - 1, len(lag) - len(counts)
    if between < 1 or within < 1:
        return False
    means = lag.bincount(correlation) / counts
    ratio = ((means[lag] - correlation.mean()).square().sum() / between) / (
        (correlation - means[lag]).square().sum() / within + 1e-12
    )
    return bool(
        means.max() - means.min() > _LEAST_CONTRAST and fdtrc(between, within, float(ratio)) < _FALSE_ALARM_RATE
    )


def find_axes(target: Tensor) -> tuple[int, ...]:
    """The axes of ``target`` (n, ...) along which it is a signal; none for a few unrelated outputs.

    The values decide. Where they show no order, as for white noise, the usual layouts do.

    >>> waves = torch.sin(0.5 * torch.arange(24) + torch.arange(40.0)[:, None])
    >>> find_axes(waves), find_axes(torch.stack([waves, 2 * waves], 1)), find_axes(waves[:, :3])
    ((1,), (2,), ())
    """
    sizes = {axis: size for axis, size in enumerate(target.shape) if axis and size >= SHORTEST_AXIS}
    ordered = {axis for axis in sizes if _is_ordered(target, axis)}
    last = target.ndim - 1
    if target.ndim >= 4:
        # Channels come first or last, so what lies between them is space or time.
        ordered |= sizes.keys() - {1, last}
        if not ordered & {1, last}:
            channels_last = target.shape[last] <= SHORTEST_AXIS and target.shape[last] < target.shape[1]
            ordered |= sizes.keys() & {1 if channels_last else last}
    elif target.ndim == 3 and not ordered:
        longest = max(target.shape[1:])
        ordered = {axis for axis in sizes if sizes[axis] == longest >= _SHORTEST_UNTESTED_SERIES}
    # A square field that varies along one side only shows no order along the other.
    sides = {sizes[axis] for axis in ordered if sizes[axis] >= 2 * SHORTEST_AXIS}
    return tuple(sorted(ordered | {axis for axis in sizes if sizes[axis] in sides and _is_flat(target, axis)}))


def _is_flat(target: Tensor, axis: int) -> bool:
    sample = target[:_MOST_POSITIONS].double()
    return bool(sample.var(axis).mean() <= 0.01 * sample.var())


def choose_axes(target: Tensor, axes: int | Sequence[int] | None) -> tuple[int, ...]:
    """The user's ``axes`` of ``target`` (n, ...), counted from the front and in order; by default those found."""
    if axes is None:
        return find_axes(target.detach().cpu())
    given, shape = [axes] if isinstance(axes, int) else list(axes), target.shape
    chosen = sorted({axis % len(shape) for axis in given if -len(shape) < axis < len(shape) and axis})
    if len(chosen) < len(given) or any(shape[axis] < SHORTEST_AXIS for axis in chosen):
        raise UsageError(
            f"axes={axes!r} does not fit a target of shape {tuple(shape)}. Name different axes of at least "
            f"{SHORTEST_AXIS} elements, other than axis 0, which counts the samples; or pass axes=() for frequencies "
            "along the inputs."
        )
    return tuple(chosen)
