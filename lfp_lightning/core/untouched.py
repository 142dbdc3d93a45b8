"""Using a model, and leaving it exactly as it was."""

import io
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from torch import nn

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.internals import BACKWARD_HOOKS, BUFFERS, FORWARD_HOOKS, unrecorded
from lfp_lightning.core.sharding import reshard
from lfp_lightning.core.snapshot import Snapshot
from lfp_lightning.core.write_guard import WriteGuard

# Hooks from these send what they see elsewhere, which cannot be undone. They never change a value.
_TRACKERS = ("wandb", "comet_ml", "mlflow", "neptune", "clearml", "aim")
_LARGEST_STATISTICS = 1 << 16


class Silence:
    """Stands in for a logger or a file: every attribute and every call is itself."""

    def __call__(self, *args: object, **kwargs: object) -> "Silence":
        return self

    def __getattr__(self, name: str) -> "Silence":
        if name.startswith("__"):
            raise AttributeError(name)
        return self


class _Withheld:
    """Stands in for an iterator or a queue, whose items belong to the run."""

    def _refuse(self, *_: object) -> NoReturn:
        raise NotApplicableError(
            "The model takes items from an iterator or a queue of its own, which a reading must not use up. "
            "Serve them through the Trainer's data loader"
        )

    __next__ = __iter__ = _refuse

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._refuse


def _stand_in(stream: object) -> Silence | _Withheld:
    return Silence() if isinstance(stream, io.IOBase) and (stream.closed or stream.writable()) else _Withheld()


def _is_tracker(hook: Callable) -> bool:
    return str(getattr(hook, "__module__", "")).partition(".")[0] in _TRACKERS


@contextmanager
def preserved(*roots: object, guard: WriteGuard | None = None, hooks: bool = True) -> Iterator[Snapshot]:
    """Undo afterwards whatever was done to ``roots``: to attributes, containers, tensors, gradients and generators.

    Inside, no parameter has a gradient, hooks on gradients are off, and so are those of experiment trackers.

    Args:
        roots: A model, and any other objects that using it may change.
        guard: The mode that guards their tensors, if it has more to do than that.
        hooks: False leaves what forward hooks remember to an enclosing call, so that a caller's own hooks can report.
    """
    with unrecorded():  # an enclosing guard has no need to see this one's bookkeeping
        reshard(*roots)
        snapshot, guard = Snapshot(*roots, hooks=hooks), guard or WriteGuard()
        guard.tensors = [*guard.tensors, *snapshot.tensors]
        weights = [tensor for tensor in snapshot.tensors if tensor.requires_grad and tensor.is_leaf]
        gradients = [weight.grad for weight in weights]
        gradient_hooks = [(found, dict(found)) for found in map(BACKWARD_HOOKS[0].of, weights) if found]
    try:
        with unrecorded():
            for weight in weights:
                weight.grad = None
            for registered, _ in gradient_hooks:
                registered.clear()
            for module in snapshot.modules:
                _quieten(module, guard)
            snapshot.substitute({id(stream): _stand_in(stream) for stream in snapshot.streams})
        with guard:
            yield snapshot
    finally:
        with unrecorded():
            reshard(*roots)
            snapshot.restore()
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
            for registered, saved in gradient_hooks:
                registered.update(saved)


def _quieten(module: nn.Module, guard: WriteGuard) -> None:
    state = vars(module)
    state.update({kind.name: OrderedDict() for kind in BACKWARD_HOOKS if kind.of(module)})
    for kind in FORWARD_HOOKS:
        if (hooks := kind.of(module)) and any(map(_is_tracker, hooks.values())):
            state[kind.name] = OrderedDict((key, hook) for key, hook in hooks.items() if not _is_tracker(hook))
    for buffer in BUFFERS.of(module).values():
        # The kernels of BatchNorm and its like update their statistics unannounced.
        if buffer is not None and not nn.parameter.is_lazy(buffer) and buffer.numel() <= _LARGEST_STATISTICS:
            guard.save(buffer)


@contextmanager
def untouched(model: nn.Module) -> Iterator[Snapshot]:
    """:func:`preserved`, in eval mode.

    The flags are set directly, because an overridden ``train()`` may do more, such as merging adapters into weights.
    """
    flags = [(module, module.training) for module in model.modules()]
    try:
        with preserved(model) as snapshot:
            for module, _ in flags:
                _set_training(module, False)
            yield snapshot
    finally:
        for module, training in flags:
            _set_training(module, training)


def _set_training(module: nn.Module, training: bool) -> None:
    if "training" in vars(module):
        vars(module)["training"] = training
    else:  # a scripted module keeps the flag in its compiled object
        module.training = training
