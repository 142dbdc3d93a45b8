"""Eq. 7 as a module: f(x; θ₀) + J(x)(θ − θ₀), with θ the module's own parameters.

The output is differentiable in θ, so any loss and any optimizer can train it, weight decay and penalties included.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.autograd.forward_ad as forward_ad
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lfp_lightning.core.kernels import differentiable
from lfp_lightning.measure.tangent.rules import TangentRules


class Linearisation:
    """Rewrites ``root``, which should be a copy, so that the named submodules act as one linearised network.

    Tangents are carried from each of ``networks`` to the next, and joined to the value when the last one returns.
    Whatever the caller does after that is part of its loss. The empty name is the root itself.

    Jᵀ can be had from the value's graph, which is the network's own fast backward pass, or from the tangent's. Only the
    second gives the derivative by the input, as a PINN needs, so it is used for inputs that require gradients. With
    ``through_tangent`` it is always used, and then a tangent that gets lost shows as a wrong gradient.
    """

    def __init__(self, root: nn.Module, networks: Sequence[str], *, through_tangent: bool = False) -> None:
        self.root, self.networks = root, list(networks)
        self.origin: dict[str, Tensor] = {}
        self.calls = 0
        self._names = {id(parameter): name for name, parameter in root.named_parameters()}
        self._level: ExitStack | None = None
        self._inside = False
        self._always_through_tangent = self._through_tangent = through_tangent
        with warnings.catch_warnings(action="ignore"), forward_ad.dual_level():
            # torch loads its forward-mode rules on first use, with a deprecation warning about its own code.
            forward_ad.make_dual(torch.zeros(1), torch.zeros(1))
        modules = [root.get_submodule(name) for name in networks]
        for module in modules:
            slots = [
                (owner, key) for owner in module.modules() for key, p in owner._parameters.items() if p is not None
            ]
            vars(module)["forward"] = partial(self._forward, module.forward, slots, module is modules[-1])
        for norm in {owner for module in modules for owner in module.modules()}:
            if isinstance(norm, _BatchNorm) and type(norm).forward is _BatchNorm.forward and norm.track_running_stats:
                _LinearisedStatistics(norm)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Call the root, or its training step, inside this."""
        try:
            with differentiable(self.root):
                yield
        finally:
            self._leave_level()

    def _leave_level(self) -> None:
        if self._level is not None:
            self._level.close()
            self._level = None

    def _forward(
        self, original: Callable, slots: list[tuple[nn.Module, str]], last: bool, *args: Any, **kw: Any
    ) -> Any:
        if self._inside:
            return original(*args, **kw)
        if self._level is None:
            self._level = ExitStack()
            self._level.enter_context(forward_ad.dual_level())
            by_input = any(tensor.requires_grad for tensor in _tensors_in((args, kw)))
            self._through_tangent = by_input or self._always_through_tangent
        parameters: list[Any] = [owner._parameters[key] for owner, key in slots]
        self._inside = True
        try:
            for (owner, key), parameter in zip(slots, parameters, strict=True):
                owner._parameters[key] = self._dual(parameter)
            with TangentRules(differentiable=self._through_tangent):
                output = original(*args, **kw)
        finally:
            self._inside = False
            for (owner, key), parameter in zip(slots, parameters, strict=True):
                owner._parameters[key] = parameter
        if last:
            output = apply_to_collection(output, Tensor, self._value_plus_tangent, allow_frozen=True)
            # A loss that differentiates the output, as a PINN's does, must not meet tangents in the saved graph.
            self._leave_level()
            self.calls += 1
        return output

    def _dual(self, parameter: nn.Parameter) -> Any:
        name = self._names[id(parameter)]
        if name not in self.origin:
            if not parameter.requires_grad:
                return parameter  # frozen so far, and so still at θ₀
            self.origin[name] = parameter.detach().clone()
        origin = self.origin[name].detach()
        if self._through_tangent:
            return forward_ad.make_dual(origin, parameter - origin)
        return forward_ad.make_dual(origin + (parameter - parameter.detach()), parameter.detach() - origin)

    def _value_plus_tangent(self, dual: Tensor) -> Tensor:
        value, tangent = forward_ad.unpack_dual(dual)
        if tangent is None:
            return dual
        return value + (tangent if self._through_tangent else tangent.detach())


def _tensors_in(structure: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    apply_to_collection(structure, Tensor, tensors.append, allow_frozen=True)
    return tensors


class _LinearisedStatistics:
    """Gives a BatchNorm's running statistics their tangents.

    They are averages of activations, so they move with the weights to first order. Left at θ₀, they would open a gap
    in eval mode that the theory does not predict.
    """

    def __init__(self, norm: Any) -> None:
        self._norm, self._original = norm, norm.forward
        norm.register_buffer("running_mean_tangent", torch.zeros_like(norm.running_mean))
        norm.register_buffer("running_var_tangent", torch.zeros_like(norm.running_var))
        vars(norm)["forward"] = self

    def __call__(self, x: Tensor) -> Tensor:
        norm = self._norm
        if norm.training:
            output = self._original(x)
            self._track(*forward_ad.unpack_dual(x))
            return output
        shape = (-1, *[1] * (x.ndim - 2))
        mean = forward_ad.make_dual(norm.running_mean.detach(), norm.running_mean_tangent).view(shape)
        variance = forward_ad.make_dual(norm.running_var.detach(), norm.running_var_tangent).view(shape)
        output = (x - mean) * (variance + norm.eps).rsqrt()
        output = output if norm.weight is None else output * norm.weight.view(shape)
        return (output if norm.bias is None else output + norm.bias.view(shape)).to(x.dtype)

    @torch.no_grad()
    def _track(self, value: Tensor, tangent: Tensor | None) -> None:
        if tangent is None:
            return
        norm, axes = self._norm, [0, *range(2, value.ndim)]
        count = value.numel() // value.shape[1]
        variance = 2 * ((value - value.mean(axes, keepdim=True)) * tangent).sum(axes) / (count - 1)
        share = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
        for running, current in ((norm.running_mean_tangent, tangent.mean(axes)), (norm.running_var_tangent, variance)):
            running += share * (current - running)


@contextmanager
def outermost_calls(root: nn.Module) -> Iterator[list[tuple[str, list[Tensor]]]]:
    """Record, in order, the outermost modules with parameters that are really called, and their tensor arguments."""
    calls: list[tuple[str, list[Tensor]]] = []
    depth = 0

    def recorded(name: str, original: Callable, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if not depth:
            calls.append((name, _tensors_in((args, kwargs))))
        depth += 1
        try:
            return original(*args, **kwargs)
        finally:
            depth -= 1

    holders = [(name, module) for name, module in root.named_modules() if any(True for _ in module.parameters())]
    own = [vars(module).get("forward") for _, module in holders]
    try:
        for name, module in holders:
            vars(module)["forward"] = partial(recorded, name, module.forward)
        yield calls
    finally:
        for (_, module), forward in zip(holders, own, strict=True):
            del vars(module)["forward"]
            vars(module).update({} if forward is None else {"forward": forward})
