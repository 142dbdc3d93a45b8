"""The mode in which a module computes the function that is being trained, but without training's noise."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.internals import BUFFERS
from lfp_lightning.core.structures import plain, tensors_in
from lfp_lightning.observing.recording import StepGuard
from lfp_lightning.observing.replaying import run_step, stepping
from lfp_lightning.observing.tape import Function, calling_module

_DRAWS = ("rand", "bernoulli", "normal_", "uniform", "multinomial", "rrelu", "gumbel")
_DROP_INSIDE = ("attention", "lstm", "gru", "rnn_")
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Mode:
    """How a module differs from eval mode, by its submodules' names.

    Attributes:
        training: Those whose ``training`` flag is on.
        normalising: The BatchNorm layers that use each batch's statistics, and not their running ones.
    """

    training: tuple[str, ...] = ()
    normalising: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: nn.Module) -> "Mode":
        """The mode that ``model`` is in."""
        on = [(name, _is_batch_norm(module)) for name, module in model.named_modules() if module.training]
        return cls(tuple(name for name, is_norm in on if not is_norm), tuple(name for name, is_norm in on if is_norm))

    def __bool__(self) -> bool:
        return bool(self.training or self.normalising)

    @contextmanager
    def applied(self, model: nn.Module, statistics: Sequence[tuple[Tensor, Tensor] | None] = ()) -> Iterator[None]:
        """Put a module that is in eval mode into this one, where given with fixed ``statistics`` for its BatchNorms."""
        modules = [model.get_submodule(name) for name in self.training]
        flags = [module.training for module in modules]
        # With no statistics such a layer takes the batch's. In training mode a SyncBatchNorm would call other ranks.
        buffers = [BUFFERS.of(model.get_submodule(name)) for name in self.normalising]
        before = [dict(one) for one in buffers]
        try:
            for module in modules:
                module.training = True
            for one, fixed in zip(buffers, statistics or [None] * len(buffers), strict=True):
                one["running_mean"], one["running_var"] = fixed or (None, None)
            yield
        finally:
            for module, flag in zip(modules, flags, strict=True):
                module.training = flag
            for one, saved in zip(buffers, before, strict=True):
                one.update(saved)

    @contextmanager
    def row_by_row(self, model: nn.Module, batch: object) -> Iterator[None]:
        """This mode with the statistics of ``batch`` held fixed, so that each input can be called alone."""
        layers = [model.get_submodule(name) for name in self.normalising]
        seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            x, axes = inputs[0].detach(), [0, *range(2, inputs[0].ndim)]
            seen.setdefault(layer, (x.mean(axes), x.var(axes, correction=0)))

        if layers:
            hooks = [layer.register_forward_pre_hook(note) for layer in layers]
            try:
                with stepping(model, None, 0), self.applied(model):
                    run_step(model, batch)
            finally:
                for hook in hooks:
                    hook.remove()
        with self.applied(model, [seen.get(layer) for layer in layers]):
            yield


class _Steadied(StepGuard):
    """A guard under which dropout drops nothing. It notes the modules that drop or that draw random numbers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.dropping: set[nn.Module | None] = set()
        self.drawing: set[nn.Module | None] = set()
        self.attending: set[nn.Module | None] = set()

    def run(self, func: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
        name = getattr(func, "__name__", "")
        if "dropout" in name and args:
            self.dropping.add(calling_module())
            return args[0]
        if any(word in name for word in _DRAWS) or name == "normal":
            self.drawing.add(calling_module())
        elif any(word in name for word in _DROP_INSIDE):
            self.attending.add(calling_module())
        return super().run(func, args, kwargs)


def _steadied(model: nn.Module, batch: object, mode: Mode) -> tuple[list[float], _Steadied]:
    """The loss, and the sizes of what the outer modules return, since a loss may be flat or an output still zero."""
    guard, outputs = _Steadied(model), []
    outer = [module for module in (model, *model.children()) if not isinstance(module, torch.jit.ScriptModule)]
    hooks = [module.register_forward_hook(lambda _, __, output: outputs.append(output)) for module in outer]
    try:
        with stepping(model, guard, 0), mode.applied(model):
            loss = run_step(model, batch)
    except NotApplicableError:  # In eval mode a module may return something that its step cannot use.
        loss = None
    finally:
        for hook in hooks:
            hook.remove()
    tensors = [] if loss is None else [one for one in tensors_in([loss, outputs]) if one.requires_grad]
    return [float(plain(tensor).detach().abs().nansum()) for tensor in tensors], guard


def _same(one: Sequence[float], other: Sequence[float]) -> bool:
    return len(one) == len(other) and all(map(partial(math.isclose, rel_tol=_ROUNDING), one, other))


def trained_mode(model: nn.Module, batch: object, running: Mode) -> Mode:
    """The mode to read ``model`` in, which is now in eval mode and trains in the mode ``running``.

    That is eval mode, with the batch's statistics in BatchNorm, if the step then computes what it does in training.
    Otherwise only the modules that add noise are left in eval mode.
    """
    evaluating = replace(running, training=())
    if not running.training:
        return evaluating
    (trained, noise), (evaluated, usual) = (_steadied(model, batch, mode) for mode in (running, evaluating))
    if _same(trained, evaluated) or not trained:
        return evaluating

    def without(modules: Collection[nn.Module | None]) -> Mode:
        return replace(running, training=tuple(n for n in running.training if model.get_submodule(n) not in modules))

    noisy = noise.attending | (noise.drawing - usual.drawing)
    quiet, calm = without(noisy | noise.dropping), without(noisy)
    steady = _steadied(model, batch, calm)[0] if noisy else trained
    if _same(steady, evaluated):
        return evaluating
    if _same(steady, _steadied(model, batch, quiet)[0]):
        return quiet
    # A module both drops and computes something else, so its dropout has to stay.
    return without(noisy | {one for one in noise.dropping if one and next(one.children(), None) is None})


def _is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm)
