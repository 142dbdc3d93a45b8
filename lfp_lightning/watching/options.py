"""The arguments that every diagnostic shares."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

from lfp_lightning.core.calling import Forward
from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.unpacking import Unpack
from lfp_lightning.watching.probe import Target
from lfp_lightning.watching.schedule import Schedule, require_count


class SharedOptions(TypedDict, total=False):
    """The keyword arguments of ``Diagnostic``, for a subclass's ``**options: Unpack[SharedOptions]``."""

    probe: object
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


def spell_out_options(cls: type, base: type) -> None:
    """Put the base class's arguments in place of ``**options`` in the signature and the docstring, for ``help``."""
    initialise = vars(cls)["__init__"]
    *own, last = inspect.signature(initialise).parameters.values()
    if SharedOptions in get_args(last.annotation):
        names = {parameter.name for parameter in own}
        shared = [one for one in inspect.signature(base).parameters.values() if one.name not in names]
        initialise.__signature__ = inspect.Signature([*own, *shared], return_annotation=None)
        if described := re.search(r"Args:\n(.*?)\n\n", base.__doc__ or "", re.DOTALL):
            cls.__doc__ = re.sub(r" *\*\*options:.*", lambda _: described[1], cls.__doc__ or "")


@dataclass(frozen=True)
class Options:
    """As the user gave them; see :class:`~lfp_lightning.callbacks.Diagnostic`."""

    probe: object
    probe_size: int | None
    split: str | None
    every_n_epochs: int | None
    every_n_steps: int | None
    schedule: Literal["log"] | Sequence[int] | None
    unpack: Unpack | None
    forward: Forward | None
    target: Target | None
    name: str | None
    strict: bool
    budget: float | None

    def when(self, also: Sequence[int] = ()) -> Schedule:
        """The schedule that the arguments describe, with any further steps."""
        return Schedule(self.every_n_epochs, self.every_n_steps, self.schedule, also)

    def __post_init__(self) -> None:
        self.when()
        if self.budget is not None and not (isinstance(self.budget, int | float) and 0 < self.budget <= 1):
            raise UsageError(
                f"budget is a share of the training time, above 0 and at most 1, such as 0.05, not {self.budget!r}."
            )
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
