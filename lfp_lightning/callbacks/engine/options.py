"""The arguments that every diagnostic shares."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

from lfp_lightning.callbacks.engine.budget import Budget
from lfp_lightning.callbacks.engine.schedule import Schedule, require_count
from lfp_lightning.callbacks.probe import Target
from lfp_lightning.core.calling import Forward
from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.unpacking import Unpack


class SharedOptions(TypedDict, total=False):
    """The keyword arguments of ``Diagnostic``, for a subclass's ``**options: Unpack[SharedOptions]``."""

    probe: Any
    probe_size: int | None
    split: Literal["train", "val"] | None
    every_n_epochs: int | None
    every_n_steps: int | None
    schedule: Literal["log"] | Sequence[int] | None
    budget: float | None
    unpack: Unpack | None
    forward: Forward | None
    target: Target | None
    name: str | None
    strict: bool


def spell_out_options(cls: Any, base: Any) -> None:
    """Put the base class's arguments in place of ``**options`` in the signature and the docstring, for ``help``."""
    *own, last = inspect.signature(cls.__init__).parameters.values()
    if SharedOptions in get_args(last.annotation):
        names = {parameter.name for parameter in own}
        shared = [one for one in inspect.signature(base.__init__).parameters.values() if one.name not in names]
        cls.__init__.__signature__ = inspect.Signature([*own, *shared], return_annotation=None)
        if described := re.search(r"Args:\n(.*?)\n\n", base.__doc__ or "", re.DOTALL):
            cls.__doc__ = re.sub(r" *\*\*options:.*", lambda _: described[1], cls.__doc__ or "")


@dataclass(frozen=True)
class Options:
    """As the user gave them; see :class:`~lfp_lightning.callbacks.Diagnostic`."""

    probe: Any
    probe_size: int | None
    split: str | None
    schedule: Schedule
    unpack: Unpack | None
    forward: Forward | None
    target: Target | None
    name: str | None
    strict: bool
    budget: Budget

    def __post_init__(self) -> None:
        if self.probe_size is not None:
            require_count("probe_size", self.probe_size)
        if self.split not in (None, "train", "val"):
            raise UsageError(f"split must be 'train' or 'val', not {self.split!r}.")
        if self.split is not None and self.probe is not None:
            raise UsageError("probe and split both say where the points come from. Pass only one of them.")
        for name, signature in (("unpack", "batch"), ("forward", "model, x"), ("target", "x")):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise UsageError(f"{name} must be a function, such as lambda {signature}: ...")
        if self.name is not None and not (isinstance(self.name, str) and self.name.strip()):
            raise UsageError(f"name prefixes the logged keys, so it must be some text, not {self.name!r}.")


def default_name_of(cls: type) -> str:
    """The class's name in snake case.

    >>> default_name_of(type("FPEnergy", (), {}))
    'fp_energy'
    """
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()
