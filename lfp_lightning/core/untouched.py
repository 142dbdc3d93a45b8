"""Using a model, and leaving it exactly as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from lfp_lightning.core.effects import contained
from lfp_lightning.core.internals import unrecorded
from lfp_lightning.core.sharding import reshard
from lfp_lightning.core.snapshot import Snapshot
from lfp_lightning.core.write_guard import WriteGuard


@contextmanager
def preserved(*roots: object, guard: WriteGuard | None = None, hooks: bool = True) -> Iterator[Snapshot]:
    """Undo afterwards whatever was done to ``roots``, and keep what their modules log or save from the outside.

    The arguments are those of :class:`Snapshot`.
    """
    with unrecorded():  # an enclosing guard has no need to see this
        reshard(*roots)
    with contained(replay=False), Snapshot(*roots, guard=guard, hooks=hooks) as snapshot:
        try:
            with snapshot.guard:
                yield snapshot
        finally:
            with unrecorded():
                reshard(*roots)


@contextmanager
def untouched(model: nn.Module) -> Iterator[Snapshot]:
    """:func:`preserved`, in eval mode.

    The flags are set directly, because an overridden ``train()`` may do more, such as merging adapters into weights.
    """
    flags = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in flags:
            _set_training(module, False)
        with preserved(model) as snapshot:
            yield snapshot
    finally:
        for module, training in flags:
            _set_training(module, training)


def _set_training(module: nn.Module, training: bool) -> None:
    if "training" in vars(module):
        vars(module)["training"] = training
    else:  # a scripted module keeps the flag in its compiled object
        module.training = training
