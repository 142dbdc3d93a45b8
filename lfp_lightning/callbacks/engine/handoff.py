"""Bringing a diagnostic's state back from the processes of ``ddp_spawn`` and ``ddp_fork``.

Lightning returns only weights and metrics from them, so the callback object that the user holds would stay empty.
"""

import multiprocessing
import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch


class Handoff:
    """A file name that is fixed before the workers start, and so is known on both sides."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"lfp-lightning-{uuid.uuid4().hex}.pt")
        weakref.finalize(self, _remove, self._path, self._owner)

    @property
    def in_worker(self) -> bool:
        parent = multiprocessing.parent_process()
        return parent is not None and parent.pid == self._owner

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handoff":
        return Handoff()

    def send(self, state: dict[str, Any]) -> None:
        torch.save(state, self._path)

    def receive(self) -> dict[str, Any] | None:
        if os.getpid() != self._owner or not self._path.exists():
            return None
        state = torch.load(self._path, weights_only=True)
        self._path.unlink()
        return state


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
