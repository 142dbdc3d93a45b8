"""What an optimizer does to a gradient at present, read from its state without changing it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.forecasting.jacobian import flat
from lfp_lightning.observing.trials import real

_KNOWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_SQUARES = ("max_exp_avg_sq", "exp_avg_sq", "square_avg", "sum")  # as Adam, RMSprop, Adagrad and their kin name them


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
    """The update of one parameter: a steady gradient g moves it by −rate · (``scale`` · g + ``decay`` · parameter).

    Attributes:
        coupled: The part of the decay that the optimizer adds to the gradient, as a multiple of the parameter.
        mean: The optimizer's running mean of that sum, if it keeps one.
        memory: The share of it that is kept in a step.
        boost: What it is multiplied by, to make up for its start at zero.
    """

    parameter: Tensor
    scale: Tensor | float
    decay: Tensor | float
    coupled: float = 0.0
    mean: Tensor | None = None
    memory: float = 0.0
    boost: float = 1.0


@dataclass(frozen=True)
class UpdateRule:
    """An optimizer, to first order.

    Attributes:
        momentum: Where every step is linear in the gradients, as under SGD, how; otherwise None.
        is_guess: Whether it rests only on the names in the optimizer's state, so that a real step must bear it out.
    """

    parameters: list[ParameterRule]
    momentum: Momentum | None
    is_guess: bool = False

    @property
    def weights(self) -> list[Tensor]:
        return [one.parameter for one in self.parameters]

    def each(self, value: Callable[[ParameterRule], Tensor | float | None]) -> Tensor:
        """A value for each weight, as a :func:`flat` vector on the CPU. None stands for zero."""
        return flat(_spread(value(one), one.parameter) for one in self.parameters).cpu()

    def scaled(self, gradient: float, step: float) -> "UpdateRule":
        """The rule of a loop that multiplies the gradient, and the optimizer's step, by these."""
        parameters = [
            replace(one, scale=gradient * step * one.scale, decay=step * one.decay) for one in self.parameters
        ]
        return replace(self, parameters=parameters)


def _spread(value: Tensor | float | None, like: Tensor) -> Tensor:
    if torch.is_tensor(value) and value.is_complex() == like.is_complex():
        return value.detach()
    parts = torch.ones_like(like.real) * (0.0 if value is None else value)
    return torch.stack([parts, parts], -1) if like.is_complex() else parts


def update_rule(optimizer: torch.optim.Optimizer, group_scales: Sequence[float]) -> UpdateRule:
    """Read SGD, Adam or AdamW, or guess at an optimizer whose state is like theirs.

    Args:
        optimizer: Its state is not changed.
        group_scales: Each parameter group's learning rate, in units of the rate that will be passed with this rule.

    Returns:
        The rule for every parameter that is being trained.

    Raises:
        NotApplicableError: If its preconditioner cannot be found.
    """
    rules, momenta, is_adamw = [], set(), any("AdamW" in cls.__name__ for cls in type(optimizer).__mro__)
    for group, scale in zip(optimizer.param_groups, group_scales, strict=True):
        if group.get("maximize"):
            raise NotApplicableError("the optimizer maximises its objective")
        for parameter in (one for one in group["params"] if scale and one.requires_grad):
            # `optimizer.state` is a defaultdict, in which a lookup would leave an entry.
            state = optimizer.state.get(parameter, {})
            if isinstance(optimizer, torch.optim.SGD):
                momenta.add(momentum := Momentum(group["momentum"], group["dampening"], group["nesterov"]))
                rules.append(_sgd(parameter, state, group, scale, momentum))
            elif state.keys() & _SQUARES and state.get("step", 1):  # A fused step that was skipped leaves a state.
                decoupled = group.get("decoupled_weight_decay", is_adamw)  # torch 2.6 has no such key
                rules.append(_adaptive(parameter, state, group, scale, decoupled))
    # A subclass that brings its own step is another optimizer.
    is_guess = next(cls for cls in type(optimizer).__mro__ if "step" in vars(cls)) not in _KNOWN
    if not rules:
        unknown = f"the kernel needs a step like that of SGD or Adam, and this is {type(optimizer).__name__}"
        raise NotApplicableError(unknown if is_guess else "the optimizer is moving no weights")
    return UpdateRule(rules, momenta.pop() if len(momenta) == 1 else None, is_guess)


def _sgd(
    parameter: Tensor, state: Mapping[str, Any], group: Mapping[str, Any], scale: float, momentum: Momentum
) -> ParameterRule:
    buffer, scale, decay = state.get("momentum_buffer"), scale * momentum.gain, group["weight_decay"]
    mean = None if buffer is None else buffer.to_dense() / momentum.gain
    return ParameterRule(parameter, scale, scale * decay, decay, mean, momentum.momentum)


def _adaptive(
    parameter: Tensor, state: Mapping[str, Any], group: Mapping[str, Any], scale: float, decoupled: bool
) -> ParameterRule:
    squares = next(state[key] for key in _SQUARES if key in state)
    if not torch.is_tensor(squares) or squares.shape != parameter.shape:
        raise NotApplicableError("the optimizer does not keep a scale for each weight")
    squares = real(squares)  # The two parts of a complex weight each have their own.
    memory, slow = (float(beta) for beta in group.get("betas", (0, 0))[:2])
    count = float(state.get("step", group.get("step", torch.inf)))
    root = (squares.to(torch.promote_types(squares.dtype, torch.float32)) / (1 - slow**count)).sqrt()
    # A weight that has never had a gradient, such as a dead unit's, would otherwise get the scale 1 / ε.
    diagonal, decay = (scale / (root + group.get("eps", 0.0))).where(root > 0, 0.0), group.get("weight_decay", 0.0)
    diagonal = torch.view_as_complex(diagonal) if parameter.is_complex() else diagonal
    pull, coupled = (decay * scale, 0.0) if decoupled or not decay else (decay * diagonal, decay)
    return ParameterRule(parameter, diagonal, pull, coupled, state.get("exp_avg"), memory, 1 / (1 - memory**count))
