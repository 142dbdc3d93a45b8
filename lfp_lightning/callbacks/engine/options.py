"""The arguments that every diagnostic shares."""

import re
from dataclasses import dataclass
from typing import Any

from lfp_lightning.callbacks.engine.schedule import Schedule, require_count
from lfp_lightning.callbacks.probe import Target
from lfp_lightning.core.calling import Forward
from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.unpacking import Unpack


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
