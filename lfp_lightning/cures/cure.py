"""A change to a run, as a callback that makes it in any module."""

from collections.abc import Callable, Iterator
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from lfp_lightning.callbacks.lightning.compatibility import PicklableCallback
from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.cures.plain import users_module


class Cure(PicklableCallback):
    """One thing to try, from the run's first step. Give ``edit`` or ``build``, or subclass it and use its hooks.

    Args:
        name: Its row in the table.
        edit: Changes a fresh module in place, before its optimizer is made.
        build: Makes another module, in the place of the run's own ``build``.
        change: What to do in your own code if it wins. By default the name.

    >>> Cure("less momentum", lambda module: module.hparams.update(momentum=0.5))
    less momentum
    """

    edit: Callable[[Any], object] | None = None
    build: Callable[[], nn.Module] | None = None
    passes = 1  # over a batch, in one of its steps

    def __init__(
        self,
        name: str,
        edit: Callable[[Any], object] | None = None,
        *,
        build: Callable[[], nn.Module] | None = None,
        change: str | None = None,
    ) -> None:
        if (
            not isinstance(name, str)
            or isinstance(build, nn.Module)
            or not all(map(callable, filter(None, (edit, build))))
        ):
            raise UsageError('A cure takes a name and a function, as in Cure("wider", build=lambda: Net(width=256)).')
        self.name, self.edit, self.build, self.change = name, edit, build, change or f"Use {name}."

    def __repr__(self) -> str:
        return self.name

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self.edit is not None and stage == "fit":
            with torch.no_grad(), borrowed_randomness():  # so that it gets the batches that the others get
                self.edit(users_module(pl_module))

    def to_users_units(self, module: nn.Module, state: dict[str, Tensor]) -> None:
        """Change a copy of the state into the module's own weights, where the cure trains others."""


def parameter_groups(trainer: pl.Trainer) -> Iterator[dict[str, Any]]:
    return (group for optimizer in trainer.optimizers for group in optimizer.param_groups)


def times(factor: float) -> str:
    """A factor as it stands in a cure's name.

    >>> times(10), times(1 / 30), times(2.449)
    ('× 10', '÷ 30', '× 2.45')
    """
    return f"{'×' if factor >= 1 else '÷'} {float(f'{max(factor, 1 / factor):.3g}'):g}"


def multiply(what: str, factor: float) -> str:
    """A factor as an instruction.

    >>> multiply("the rate", 0.1)
    'Divide the rate by 10'
    """
    return f"{'Multiply' if factor >= 1 else 'Divide'} {what} by {times(factor)[2:]}"
