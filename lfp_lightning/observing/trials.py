"""Asking a loss what it wants of a tensor, by running its last operations again on values of our own choice."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lfp_lightning.observing.tape import Tail, Value, on_host, rerun

# How a prediction stands for its target: as any number, as one in (0, 1), as a positive one, or through a function.
Scale = Literal["real", "probability", "positive", "sigmoid", "softmax", "exp", "direction"]

_DISAGREEMENT = 0.01  # the share of the gradient that may point away from the target
_NOTHING = 1e-3  # of the gradient's size
# These choose elements by their values, which is no mask: any element may be chosen in the next step.
_COMPARISONS = {"gt", "ge", "lt", "le", "greater", "less", "greater_equal", "less_equal"}
_EXTREMES = {"max", "min", "maximum", "minimum"}
_CLAMPS = {*_EXTREMES, "relu", "clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "threshold", "softshrink"}
_RANKINGS = {*_EXTREMES, "amax", "amin", "topk", "sort", "kthvalue", "median", "quantile"}
_LEAK = 0.318  # any number that no loss is likely to cancel


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def linked(prediction: Tensor, scale: Scale, axis: int) -> Tensor:
    """The prediction on its target's scale."""
    if scale == "softmax":
        return prediction.softmax(axis)
    if scale == "direction":
        return F.normalize(prediction, dim=axis)
    return prediction.sigmoid() if scale == "sigmoid" else prediction.exp() if scale == "exp" else prediction


class Trial:
    """The loss as a function of one of its values.

    Args:
        tail: The loss's operations.
        varied: That value.
        held: Those that keep their recorded values: the target, and the loss's other parts.
        objective: What stands for the loss, if not the loss itself.
    """

    def __init__(self, tail: Tail, varied: Value, held: Collection[Value], objective: Value | None = None) -> None:
        self._varied, self._objective = varied, objective or tail.loss
        needed = {self._objective}
        for value in reversed(tail.values):
            needed.update(value.operands if value in needed and value not in held else ())
        self.path = [value for value in tail.above([varied], held) if value in needed]
        self._pulls: dict[tuple[Scale, int], tuple[Tensor, Tensor]] = {}

    def gradient(self, at: Tensor, *, choosing: bool | None = None) -> Tensor:
        """The loss's gradient at another value; NaN if it refuses that.

        With ``choosing``, no element is clamped, and each comparison of values comes out so.
        """
        with torch.enable_grad():
            at = at.to(self._varied.tensor.dtype).reshape(self._varied.tensor.shape).detach().requires_grad_()
            try:
                loss = rerun(self.path, {self._varied: at}, partial(_without_choice, choosing)).get(self._objective)
                if loss is None or not loss.requires_grad:
                    return torch.zeros_like(at)
                return torch.autograd.grad(loss.real.sum(), at, materialize_grads=True)[0]
            except (RuntimeError, ValueError, IndexError, TypeError):
                return torch.full_like(at, torch.nan)

    def counted(self, at: Tensor) -> Tensor:
        """The elements on which the loss can depend, whatever their present values."""
        compares = any(value.name in _COMPARISONS for value in self.path)
        gradients = [self.gradient(at, choosing=outcome) for outcome in (True, False)[: 1 + compares]]
        return torch.stack([real(gradient).nan_to_num(0.0) != 0 for gradient in gradients]).any(0)

    def point(self, target: Tensor, scale: Scale, side: int = 1) -> Tensor:
        """A prediction that misses each element of the target by a little or a lot, for ``side=-1`` the other way."""
        generator = torch.Generator().manual_seed(0)
        target = target.nan_to_num(0.0, 0.0, 0.0)
        draw = 2 * torch.rand(target.shape, generator=generator, dtype=torch.float32, device="cpu") - 1
        miss = side * draw.sign() * (0.03 + 1.5 * draw.square())
        if scale == "softmax":
            return (target + 0.1).log() + 2 * miss
        if scale in ("probability", "sigmoid"):
            logits = target.clamp(0.1, 0.9).logit() + 2 * miss
            return logits if scale == "sigmoid" else logits.sigmoid()
        size = _size(target) or _size(on_host(self._varied)) or 1.0
        if scale in ("positive", "exp"):
            logarithm = target.clamp(min=0.1 * size).log() + miss
            return logarithm if scale == "exp" else logarithm.exp()
        return target + size * miss * (1 + 1j if target.is_complex() else 1)

    def _pull(self, target: Tensor, scale: Scale, side: int) -> tuple[Tensor, Tensor]:
        """A trial point and the gradient there, which is zero where the target is missing."""
        if (scale, side) not in self._pulls:
            at = self.point(target, scale, side)
            gradient = self.gradient(at).reshape(target.shape).where(target.isfinite(), 0.0)
            self._pulls[scale, side] = real(at), real(gradient).to(real(at).dtype)
        return self._pulls[scale, side]

    def pulls_towards(self, target: Tensor, scale: Scale, axis: int, *, from_both_sides: bool) -> bool:
        """Whether the loss is least where the value, on this scale, is ``target``."""
        goal, works, misses = real(target).nan_to_num(0.0, 0.0, 0.0), [], []
        goal = linked(goal, scale, axis) if scale == "direction" else goal
        for side in (1, -1):
            at, gradient = self._pull(target, "real" if scale == "direction" else scale, side)
            if not gradient.isfinite().all():
                return False
            miss = linked(at, scale, axis) - goal
            if scale in ("softmax", "direction"):
                # The one ignores a shift of its logits, and the other a vector's length but not its shift.
                shifts, stretches = (_cancels(gradient * factor, axis) for factor in (1, at))
                if shifts != (scale == "softmax") or (scale == "direction" and not stretches):
                    return False
            works.append((gradient * miss).sum(axis) if scale in ("softmax", "direction") else gradient * miss.sign())
            misses.append(miss)
            if not works[-1].any() and not self._pull(target, scale, -1)[1].any():
                return False
            if scale != "real" and _disagrees(works[-1]):
                return False
        work = torch.stack(works)
        if scale == "real":
            if _disagrees(work):  # A loss that mixes the elements is judged by its rest at the target.
                at_target = real(self.gradient(target.nan_to_num(0.0))).norm()
                rises = all((one * miss.abs()).sum() > 0 for one, miss in zip(works, misses, strict=True))
                return rises and bool(at_target <= _NOTHING * works[0].norm())
            return bool(2 * (work > 0).all(0).sum() >= (work > 0).any(0).sum())  # A hinge pulls from one side only.
        if from_both_sides and work.shape[1:] == goal.shape:
            return len(torch.stack(misses).sign()[work > 0].unique()) > 1
        return True

    def levels(self, target: Tensor) -> Tensor:
        """For each element, the quantile that the loss asks for: a half if it treats both sides alike."""
        (at, one), (_, other) = (self._pull(target, "real", side) for side in (1, -1))
        return one.where(at < real(target), other).abs() / (one.abs() + other.abs())

    def is_linear(self, target: Tensor) -> bool:
        """Whether twice the miss is pulled back no harder, as under a pinball loss and not under an expectile's."""
        at, gradient = self._pull(target, "real", 1)
        further = self.gradient(2 * at - target.nan_to_num(0.0)).reshape(target.shape).nan_to_num(0.0)
        return bool((further - gradient).norm() <= _DISAGREEMENT * gradient.norm())

    def label_pull(self, labels: Tensor, axis: int, *, choosing: bool | None = None) -> Tensor:
        """The gradient at each label's logit. No one-hot target is built: a language model's would take gigabytes."""
        gradient = self.gradient(torch.zeros(self._varied.tensor.shape, device="cpu"), choosing=choosing)
        return gradient.gather(axis, labels.unsqueeze(axis)).squeeze(axis)


def _size(tensor: Tensor) -> float:
    return float(tensor.abs().double().nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt())


def _disagrees(work: Tensor) -> bool:
    return bool(-work.clamp(max=0).sum() > _DISAGREEMENT * work.abs().sum())


def _cancels(values: Tensor, axis: int) -> bool:
    return bool(values.sum(axis).abs().sum() <= 10 * _NOTHING * values.abs().sum() / values.shape[axis] ** 0.5)


def _without_choice(outcome: bool | None, value: Value, result: Tensor, known: Mapping[Value, Tensor]) -> Tensor:
    """``result``, with a gradient also for the elements that their values kept out of it."""
    if outcome is not None and value.name in _COMPARISONS:
        return torch.full_like(result, outcome)
    operands = [known[operand] for operand in value.operands if operand in known]
    indices = (torch.int64, torch.bool) if outcome is None and value.name != "where" else (torch.int64,)
    for operand in (operand for operand in operands if operand.requires_grad and result.requires_grad):
        if value.name in _CLAMPS and operand.shape == result.shape:
            result = result if outcome is None else result + _LEAK * (operand - operand.detach())
        elif value.name in _RANKINGS or (value.name != "mul" and any(one.dtype in indices for one in operands)):
            result = result + _LEAK * (operand - operand.detach()).nanmean()
    return result
