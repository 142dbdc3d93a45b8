"""Bringing a diagnostic's state back from the processes of ``ddp_spawn`` and ``ddp_fork``.

Lightning returns only weights and metrics from them, so the callback object that the user holds would stay empty.
"""

import multiprocessing
import os
import tempfile
import uuid
import weakref
from pathlib import Path

import torch

from lfp_lightning.record import State


class Handoff:
    """A file name that is fixed before the workers start, and so is known on both sides."""

    def __init__(self, address: tuple[int, str] | None = None) -> None:
        """``address`` is that of the object which this was pickled from, and is kept in another process."""
        if address is not None and address[0] != os.getpid():
            self._owner, self._path = address[0], Path(address[1])
        else:
            self._own()

    def _own(self) -> None:
        self._owner, self._path = os.getpid(), Path(tempfile.gettempdir(), f"lfp-lightning-{uuid.uuid4().hex}.pt")
        weakref.finalize(self, _remove, self._path, self._owner)

    @property
    def address(self) -> tuple[int, str]:
        return self._owner, str(self._path)

    @property
    def in_worker(self) -> bool:
        parent = multiprocessing.parent_process()
        return parent is not None and parent.pid == self._owner

    def send(self, state: State) -> None:
        torch.save(state, self._path)

    def receive(self) -> State | None:
        if os.getpid() != self._owner and not self.in_worker:  # It was loaded from a file, and may get workers itself.
            self._own()
        if self.in_worker or not self._path.exists():
            return None
        state = torch.load(self._path, weights_only=True)
        self._path.unlink()
        return state


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
