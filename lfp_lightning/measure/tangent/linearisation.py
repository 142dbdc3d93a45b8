"""The linearised network of Eq. 7, f(x; θ₀) + J(x)(θ − θ₀), computed by forward-mode derivatives (JVPs).

The model itself is run, with other tensors in the place of its weights for as long as that takes. A copy would not do:
its closures and hooks would still refer to the original.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import Tensor, nn

from lfp_lightning.core.internals import BUFFERS, unrecorded
from lfp_lightning.core.kernels import differentiable
from lfp_lightning.core.snapshot import Snapshot
from lfp_lightning.core.structures import map_tensors, tensors_in
from lfp_lightning.core.write_guard import WriteGuard
from lfp_lightning.measure.tangent.attention import with_the_runs_masks
from lfp_lightning.measure.tangent.rules import EXACT_RULES, FAST_RULES, batch_norm

T = TypeVar("T")
_STATISTICS = ("running_mean", "running_var")


class Linearisation:
    """The weights θ and θ₀ of a linearised ``model``. Its output is differentiable in θ, so anything can train it.

    Args:
        model: The network at θ₀.
        networks: The submodules that make it up, in order of use; the empty name is the model itself. Tangents are
            carried from each to the next, and join the value when the last one returns. What follows is the loss.
            With none, all weights are linearised from the start of a :class:`Pass` until it is told to join.
        buffers: The names of those that a step changes, of which it keeps its own.
        differentiates: Whether the networks take derivatives themselves.

    Attributes:
        weights: θ by name. A parameter that has been frozen all along has an empty one, and the model's own serves.
        origin: θ₀, for the others.
        buffers: Its own, with the tangents of BatchNorm's statistics.
    """

    def __init__(
        self, model: nn.Module, networks: Sequence[str], buffers: Sequence[str] = (), *, differentiates: bool = False
    ) -> None:
        self.networks, self.differentiates = list(networks), differentiates
        self.weights = {name: nn.Parameter(p.new_empty(0), requires_grad=False) for name, p in model.named_parameters()}
        self.origin: dict[str, nn.Parameter] = {}
        self.buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if name in buffers}
        for name, buffer in model.named_buffers():
            if name.rpartition(".")[2] in _STATISTICS:
                self.buffers |= {name: buffer.clone(), f"{name}_tangent": torch.zeros_like(buffer)}
        self.follow_freezing(model)
        with warnings.catch_warnings(action="ignore"), forward_ad.dual_level():
            # torch loads its forward-mode rules on first use, with a deprecation warning about its own code.
            forward_ad.make_dual(torch.zeros(1), torch.zeros(1))

    def follow_freezing(self, model: nn.Module) -> None:
        """Train what the model trains. A parameter that has just been thawed is still at θ₀."""
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and name not in self.origin:
                self._start(name, parameter)
            if name in self.origin and self.weights[name].requires_grad != parameter.requires_grad:
                self.weights[name].requires_grad = self.origin[name].requires_grad = parameter.requires_grad

    def _start(self, name: str, parameter: Tensor) -> None:
        self.origin[name] = nn.Parameter(parameter.detach().clone(), self.weights[name].requires_grad)
        self.weights[name].data = parameter.detach().clone()

    def backward(self, loss: Tensor) -> None:
        """Add the loss's gradient to θ's. That through the network arrives at θ₀, whose graph the value has."""
        trained = [(self.weights[name], origin) for name, origin in self.origin.items() if origin.requires_grad]
        loss.backward(inputs=[tensor for pair in trained for tensor in pair])
        for weight, origin in trained:
            if origin.grad is not None:
                weight.grad, origin.grad = origin.grad if weight.grad is None else weight.grad + origin.grad, None

    def state(self) -> dict[str, object]:
        tensors = {name: self.weights[name] for name in self.origin} | self.buffers
        return {
            "networks": self.networks,
            "differentiates": self.differentiates,
            "origin": self.origin,
            "tensors": tensors,
        }

    def load(self, state: dict[str, Any], model: nn.Module) -> None:
        own = dict(model.named_parameters()) | dict(model.named_buffers())
        for name, origin in state["origin"].items():
            self._start(name, origin.to(own[name]))
        for name, stored in state["tensors"].items():
            if name in self.origin:
                self.weights[name].data = stored.to(own[name], copy=True)
            # A state of the first release holds every buffer, and has no "differentiates".
            elif name in self.buffers or (name in own and "differentiates" in state):
                self.buffers[name] = stored.to(own[name.removesuffix("_tangent")], copy=True)
        self.follow_freezing(model)


class Pass(WriteGuard):
    """One use of a linearisation. Give it to ``preserved`` as the guard, and then enter :meth:`installed`.

    Jᵀ can be had from the value's graph, which is the network's own fast backward pass, or from the tangent's. Only the
    second gives the derivative by the input, as a PINN needs, so it is used for inputs that require gradients.

    Args:
        through_tangent: Always use the second. A tangent that gets lost then shows as a wrong gradient.
        joins_at: Says of an operation whether its arguments are the prediction, where there are no ``networks``.

    Attributes:
        joins: How often tangents have joined values.
    """

    def __init__(
        self,
        linearisation: Linearisation,
        *,
        through_tangent: bool = False,
        joins_at: Callable[[Callable], bool] | None = None,
    ) -> None:
        super().__init__(list(linearisation.origin.values()))
        self._linearisation, self._joins_at = linearisation, joins_at
        self._always_through_tangent = self._through_tangent = through_tangent
        self._level: ExitStack | None = None
        self._rules: dict[Callable, Callable] = {}
        self._inside = False
        self.joins = 0

    @contextmanager
    def installed(self, model: nn.Module, snapshot: Snapshot, *, linear: bool = True) -> Iterator[None]:
        """A context in which ``model`` is its linearisation, or without ``linear`` has only the weights θ."""
        own = self._linearisation
        with unrecorded():
            self._snapshot = snapshot
            self._names = {id(parameter): name for name, parameter in model.named_parameters() if name in own.origin}
            self._plain: dict[int, Tensor] = {key: own.weights[name] for key, name in self._names.items()}
            self._tangents = {
                id(buffer): tuple(own.buffers[name.replace("running_mean", f"{s}_tangent")] for s in _STATISTICS)
                for name, buffer in own.buffers.items()
                if name.endswith("running_mean")
            }
            owners = {name: BUFFERS.of(model.get_submodule(name.rpartition(".")[0])) for name in own.buffers}
            snapshot.substitute(self._plain)
            for name, buffer in own.buffers.items():
                owners[name][name.rpartition(".")[2]] = buffer
            for name in own.networks if linear else ():
                module = model.get_submodule(name)
                vars(module)["forward"] = partial(self._forward, module.forward, name == own.networks[-1])
        try:
            with with_the_runs_masks(), differentiable(model):
                yield
        finally:
            self._leave_level()
        for name in own.buffers:  # a step may have assigned a new tensor
            own.buffers[name] = owners[name][name.rpartition(".")[2]].detach()

    def call(self, function: Callable[..., T], *args: object) -> T:
        """The linearised result of ``function(*args)``, which runs the model: its step, or its call on some inputs."""
        if self._linearisation.networks:
            return function(*args)
        self._enter_level(by_input=False)
        self._snapshot.substitute(self._duals)
        output = function(*args)
        return self._join(output) if self._level is not None and self._joins_at is None else output

    def run(self, func: Callable, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if self._level is None:
            return func(*args, **kwargs)
        if self._joins_at is not None and self._joins_at(func):
            args, kwargs = self._join((args, kwargs))
            return func(*args, **kwargs)
        return self._rules.get(func, func)(*args, **kwargs)

    def _batch_norm(self, fast: bool, input: Tensor, running_mean: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return batch_norm(self._tangents.get(id(running_mean)), fast, input, running_mean, *args, **kwargs)

    def _forward(self, forward: Callable[..., T], last: bool, /, *args: object, **kwargs: object) -> T:
        if self._inside:
            return forward(*args, **kwargs)
        if self._level is None:
            self._enter_level(by_input=any(tensor.requires_grad for tensor in tensors_in((args, kwargs))))
        self._inside = True
        self._snapshot.substitute(self._duals)
        try:
            output = forward(*args, **kwargs)
        finally:
            self._inside = False
            self._snapshot.substitute(self._plain)
        return self._join(output) if last else output

    def _enter_level(self, *, by_input: bool) -> None:
        own = self._linearisation
        self._through_tangent = by_input or self._always_through_tangent
        fast = not (self._through_tangent or own.differentiates)
        self._rules = (FAST_RULES if fast else EXACT_RULES) | {F.batch_norm: partial(self._batch_norm, fast)}
        self._level = ExitStack()
        self._level.enter_context(forward_ad.dual_level())
        with unrecorded(), torch.enable_grad():
            self._duals = {key: self._dual(own.weights[name], own.origin[name]) for key, name in self._names.items()}

    def _dual(self, weight: Tensor, origin: Tensor) -> Tensor:
        if self._through_tangent:
            return forward_ad.make_dual(origin.detach(), weight - origin.detach())
        return forward_ad.make_dual(origin, weight.detach() - origin.detach())

    def _join(self, output: T) -> T:
        output = map_tensors(self._value_plus_tangent, output)
        # A loss that differentiates the output, as a PINN's does, must not meet tangents in the saved graph.
        self._leave_level()
        self._snapshot.substitute(self._plain)
        self.joins += 1
        return output

    def _value_plus_tangent(self, dual: Tensor) -> Tensor:
        value, tangent = forward_ad.unpack_dual(dual)
        if tangent is None:
            return dual
        joined = value + (tangent if self._through_tangent else tangent.detach())
        vars(joined).update(vars(dual))  # a subclass's attributes, such as a LabelTensor's labels
        return joined

    def _leave_level(self) -> None:
        if self._level is not None:
            self._level.close()
            self._level, self._duals = None, {}
