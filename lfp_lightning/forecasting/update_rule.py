"""What an optimizer does to a gradient at present, read from its state without changing it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError


@dataclass(frozen=True)
class Momentum:
    """The settings of ``torch.optim.SGD`` that shape a step."""

    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    @property
    def gain(self) -> float:
        """How many times longer than a plain step the steps become, under a steady gradient."""
        return (1 - self.dampening) / (1 - self.momentum) if self.momentum else 1.0


@dataclass(frozen=True)
class ParameterRule:
    """A steady gradient g moves ``parameter`` by −rate · (``scale`` · g + ``decay`` · parameter) a step.

    Attributes:
        velocity: SGD's momentum buffer, in the same units; None if there is none.
    """

    parameter: Tensor
    scale: Tensor | float
    decay: Tensor | float
    velocity: Tensor | None = None


@dataclass(frozen=True)
class UpdateRule:
    """An optimizer, to first order.

    Attributes:
        momentum: Where every step is linear in the gradients, as under SGD, how; otherwise None.
    """

    parameters: list[ParameterRule]
    momentum: Momentum | None


def update_rule(optimizer: torch.optim.Optimizer, group_scales: list[float]) -> UpdateRule:
    """Read SGD, Adam or AdamW.

    Args:
        optimizer: Its state is not changed.
        group_scales: Each parameter group's learning rate, in units of the rate that will be passed with this rule.

    Returns:
        The rule for every parameter that is being trained.

    Raises:
        NotApplicableError: For any other optimizer, since its preconditioner is not known.
    """
    # A subclass that brings its own step is another optimizer.
    owner = next(cls for cls in type(optimizer).__mro__ if "step" in vars(cls))
    if owner not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        raise NotApplicableError(f"the kernel follows SGD, Adam and AdamW, and this is {type(optimizer).__name__}")
    rules, momenta = [], set()
    for group, scale in zip(optimizer.param_groups, group_scales, strict=True):
        if group.get("maximize"):
            raise NotApplicableError("the optimizer maximises its objective")
        for parameter in group["params"] if scale else ():
            if not parameter.requires_grad:
                continue
            # `optimizer.state` is a defaultdict, in which a lookup would leave an entry.
            state = optimizer.state.get(parameter, {})
            if owner is torch.optim.SGD:
                momentum = Momentum(group["momentum"], group["dampening"], group["nesterov"])
                momenta.add(momentum)
                rules.append(_sgd(parameter, state, group, scale * momentum.gain))
            elif state:
                decoupled = group.get("decoupled_weight_decay", owner is torch.optim.AdamW)  # torch 2.6 has no such key
                rules.append(_adam(parameter, state, group, scale, decoupled))
    if not rules:
        raise NotApplicableError("the optimizer is moving no weights")
    return UpdateRule(rules, momenta.pop() if len(momenta) == 1 else None)


def _sgd(parameter: Tensor, state: dict[str, Any], group: dict[str, Any], scale: float) -> ParameterRule:
    buffer = state.get("momentum_buffer")
    velocity = None if buffer is None else scale * buffer.to_dense()
    return ParameterRule(parameter, scale, scale * group["weight_decay"], velocity)


def _adam(
    parameter: Tensor, state: dict[str, Any], group: dict[str, Any], scale: float, decoupled: bool
) -> ParameterRule:
    squares = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
    if squares.is_complex():  # Adam keeps the two parts apart; one scale for both is near enough.
        squares = (squares.real + squares.imag) / 2
    squares = squares.to(torch.promote_types(squares.dtype, torch.float32))
    root = (squares / (1 - float(group["betas"][1]) ** float(state["step"]))).sqrt()
    # A weight that has never had a gradient, such as a dead unit's, would otherwise get the scale 1 / ε.
    diagonal = (scale / (root + group["eps"])).where(root > 0, 0.0)
    decay = group["weight_decay"]
    if not decay:
        return ParameterRule(parameter, diagonal, 0.0)
    return ParameterRule(parameter, diagonal, decay * (scale if decoupled else diagonal))
