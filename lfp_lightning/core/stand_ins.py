"""What a reading is given in the place of things whose use cannot be undone."""

import copy
import csv
import io
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from traceback import walk_stack
from types import FunctionType
from typing import NoReturn

from lfp_lightning.core.effects import is_the_models
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.patching import is_users

TRACKERS = ("wandb", "comet_ml", "mlflow", "neptune", "clearml", "aim", "tensorboardX", "tensorboard", "tqdm", "rich")
_LOGGERS = {"Logger", "Run", "BaseExperiment", "CometExperiment", "MlflowClient", "tqdm", "Progress", "Console"}
_QUEUES = {"queue.Queue", "_queue.SimpleQueue", "multiprocessing.queues.Queue", "multiprocessing.queues.SimpleQueue"}
_CHANNELS = {"_socket.socket", "sqlite3.Connection", "sqlite3.Cursor", "multiprocessing.connection.Connection"}
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event)


class WithheldError(NotApplicableError):
    """Raised when the model or the data uses something that belongs to the run alone."""


class Silence:
    """Stands in for a file or an experiment: every attribute, item and call is itself."""

    def __call__(self, *args: object, **kwargs: object) -> "Silence":
        return self

    __getitem__ = __setitem__ = __enter__ = __call__
    __iter__ = None

    def __exit__(self, *error: object) -> None:
        pass

    def __fspath__(self) -> str:
        return "silence"

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return self


class _Muted(Silence):
    """Stands in for a logger, whose class, name and folders are the real ones."""

    def __init__(self, real: object) -> None:
        self.__real = real

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self.__real)

    def __getattr__(self, name: str) -> object:
        if not is_the_models():
            return getattr(self.__real, name)
        value = Silence() if name == "experiment" else getattr(self.__real, name)  # asking for one would start it
        return Silence() if callable(value) else value


class Withheld:
    """Stands in for something whose items or messages belong to the run. Any use of it is refused."""

    def __init__(self, real: object, why: str) -> None:
        self.__real, self.__why = real, why

    def __refuse(self, *_: object, **__: object) -> NoReturn:
        raise WithheldError(f"The model {self.__why.format(type(self.__real).__name__)}")

    __next__ = __iter__ = __call__ = __len__ = __getitem__ = __setitem__ = __enter__ = __exit__ = __refuse

    def __bool__(self) -> bool:
        return True

    def __deepcopy__(self, memo: dict) -> object:
        return copy.deepcopy(self.__real, memo)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        self.__refuse()


def withheld_stream(stream: object) -> Withheld:
    return Withheld(
        stream,
        "takes items from an iterator or a queue of its own (a {}), which a reading must not use up. "
        "Serve them through the data loader",
    )


def _withheld_channel(channel: object) -> Withheld:
    return Withheld(channel, "uses a {} in its step, which a reading cannot undo. Do that in a callback")


def _unless_read_only(file: io.IOBase) -> object:
    if not file.closed and type(file) in (io.BytesIO, io.StringIO):
        return copy.copy(file)
    return Silence() if file.closed or file.writable() else None


def if_shared(item: object, attributes: Iterable[object]) -> Withheld | None:
    """A stand-in if another thread may be at work in ``item``: putting it back would undo that work."""
    for value in attributes:
        is_running = issubclass(type(value), threading.Thread) and value.is_alive()  # type: ignore[attr-defined]
        if is_running or (issubclass(type(value), _LOCKS) and _has_other_threads()):
            return Withheld(item, "shares a {} with another thread, so a reading cannot put it back. Use it in a hook")
    return None


def _has_other_threads() -> bool:
    """Whether another thread is in the user's code."""
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    return any(is_users(str(frame.f_globals.get("__name__"))) for top in others for frame, _ in walk_stack(top))


@cache
def stand_in_for(kind: type, *, outputs: bool) -> Callable[..., object] | None:
    """What makes the stand-in for an object of that class, if it needs one. ``outputs`` are files, logs and sockets."""
    paths = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
    if issubclass(kind, io.IOBase):
        return _unless_read_only if outputs else None
    if paths & _CHANNELS:
        return _withheld_channel if outputs else None
    # An iterator written in Python keeps its place in attributes, which can be put back.
    if paths & _QUEUES or (issubclass(kind, Iterator) and not isinstance(kind.__next__, FunctionType)):
        return withheld_stream
    sources = (*TRACKERS, "lightning", "lightning_fabric")
    is_logger = any(path.partition(".")[0] in sources and path.rpartition(".")[2] in _LOGGERS for path in paths)
    return _Muted if outputs and (is_logger or kind is type(csv.writer(io.StringIO()))) else None
