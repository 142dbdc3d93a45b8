"""Keeping what a model does in a reading from the world outside: its logs, files, messages and processes."""

import os
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, TextIO

import torch

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.internals import FILE_WRITER
from lfp_lightning.core.patching import Patches

# What these do is no work of the model's: imports, compilers with their caches, warnings and the debugger.
_MACHINERY = ("importlib", "_frozen_importlib", "warnings", "_py_warnings", "pdb", "cmd", "torch.nn.parallel", "triton",
              "torch._inductor", "torch.utils.cpp_extension", "numba", "cupy", "pykeops", "matplotlib.font_manager",
              "tqdm._monitor")  # fmt: skip
_SHARDING = ("torch.distributed.fsdp", "torch.distributed.tensor")  # Every rank gathers a sharded weight alike.
_COLLECTIVES = """allreduce allreduce_coalesced allgather _allgather_base allgather_coalesced all_gather_single
    all_gather_single_coalesced broadcast barrier monitored_barrier reduce gather gather_single scatter reduce_scatter
    _reduce_scatter_base reduce_scatter_single reduce_scatter_single_coalesced alltoall alltoall_base all_to_all_single
    send recv recv_anysource"""
_WANDB = "log save alert log_artifact log_model"


class _Scratch:
    """A folder that takes the files which a replay writes, and from which it reads them back."""

    def __init__(self) -> None:
        self._removed: set[Path] = set()
        self.is_used = False

    @cached_property
    def root(self) -> Path:
        self.is_used = True
        return Path(tempfile.mkdtemp(prefix="lfp-replay-"))

    def _mirror(self, path: str) -> Path:
        return self.root.joinpath(*Path(os.fsdecode(path)).resolve().parts[1:])

    def to_read(self, path: str) -> str:
        is_here = self.is_used and not isinstance(path, int) and self._mirror(path).exists()
        return str(self._mirror(path)) if is_here else path

    def to_write(self, path: str, *, keep: bool = False) -> str:
        if not isinstance(path, str | bytes | os.PathLike):
            return path
        (mirror := self._mirror(path)).parent.mkdir(parents=True, exist_ok=True)
        if keep and not mirror.exists() and Path(os.fsdecode(path)).is_file():
            shutil.copyfile(path, mirror)
        return str(mirror)

    def open(self, real: Callable, file: str, mode: str | int = "r", *args: object, **kwargs: object) -> object:
        writes = mode & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) if isinstance(mode, int) else set(mode) & set("wax+")
        keep = not mode & os.O_TRUNC if isinstance(mode, int) else "+" in mode and "w" not in mode
        return real(self.to_write(file, keep=keep) if writes else self.to_read(file), mode, *args, **kwargs)

    def save(self, real: Callable, *args: str, **kwargs: str) -> object:
        paths = {name: self.to_write(kwargs[name]) for name in kwargs.keys() & {"fname", "filename"}}
        first = next((at for at, arg in enumerate(args[:2]) if isinstance(arg, str | os.PathLike)), None)
        return real(*(self.to_write(arg) if at == first else arg for at, arg in enumerate(args)), **kwargs | paths)

    def stat(self, real: Callable, path: str, **kwargs: object) -> object:
        return real(self.to_read(path), **kwargs)

    def mkdir(self, real: Callable, path: str, *args: object, **kwargs: object) -> None:
        real(path if Path(os.fsdecode(path)).exists() else self.to_write(path), *args, **kwargs)

    def rename(self, real: Callable, src: str, dst: str, **kwargs: object) -> None:
        if self.to_read(src) is not src:
            real(self.to_read(src), self.to_write(dst), **kwargs)

    def remove(self, real: Callable, path: str, **kwargs: object) -> None:
        if (mirror := self._mirror(path)).is_file():
            mirror.unlink()
        elif mirror in self._removed and not kwargs:  # or a loop that removes files until few are left would not end
            _refuse("removes files", real)
        self._removed.add(mirror)


class _Thread(threading.local):
    patches: Patches | None = None
    scratch: _Scratch | None = None
    is_replay = False


_here = _Thread()


def is_the_models() -> bool:
    """Whether the code that asks was called by a step or a module in a reading, and not by us or by a plugin."""
    frame: FrameType | None = sys._getframe(1)
    while _here.patches is not None and frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_MACHINERY):
            return False
        if module == "torch.nn.modules.module" or frame.f_code.co_name == "forward":
            return True
        if module.startswith("lfp_lightning.") and not module.startswith("lfp_lightning.core"):
            break
        frame = frame.f_back
    return _here.patches is not None and _here.is_replay


def _refuse(action: str, *_: object, **__: object) -> NoReturn:
    raise NotApplicableError(
        f"The model {action} in its step, which a reading can neither repeat nor undo. Do that in a hook such as "
        "on_train_batch_end, or pass probe=(x, y), on which the network is called alone"
    )


def _alone(real: Callable, group: Any, *args: object, **kwargs: object) -> object:
    """Run a collective operation on a lone rank or for a sharded weight, and refuse any other.

    All ranks replay the same batch, so a gather would not give what it gives in training, if they came at all.
    """
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    is_allowed = group.size() == 1 or any(module.startswith(_SHARDING) for module in callers)
    return real(group, *args, **kwargs) if is_allowed else _refuse("talks to the other ranks")


def _nothing(*_: object, **__: object) -> None:
    pass


# A module, a class in it or none, the names, and what is called in their place: with the real one, and its arguments.
_DIVERTED: list[tuple[str, str, str, Callable | str]] = [
    *((module, "", "open", "open") for module in ("builtins", "io", "os")),
    ("tarfile", "", "bltn_open", "open"),
    ("os", "", "stat", "stat"),
    ("os", "", "mkdir", "mkdir"),
    ("os", "", "rename replace", "rename"),
    ("os", "", "remove unlink rmdir", "remove"),
    ("os", "", "truncate link symlink chmod utime", _nothing),
    # These write without Python's `open`.
    ("torch", FILE_WRITER.name.partition(".")[0], FILE_WRITER.name.partition(".")[2], "save"),
    ("numpy", "", "savetxt", "save"),
    ("cv2", "", "imwrite", "save"),
    ("safetensors.torch", "", "serialize_file", "save"),
    ("logging", "Logger", "handle", _nothing),
    ("wandb", "", _WANDB, _nothing),
    ("wandb.sdk.wandb_run", "Run", _WANDB, _nothing),
    ("wandb.sdk.wandb_summary", "SummaryDict", "update __setitem__ __setattr__", _nothing),
    ("mlflow", "", "log_metric log_metrics log_param log_params log_artifact log_figure log_image", _nothing),
    *(
        (f"{module}.writer", "FileWriter", "add_event", _nothing)
        for module in ("torch.utils.tensorboard", "tensorboardX")
    ),
    ("socket", "socket", "connect sendall sendto", partial(_refuse, "uses the network")),
    ("torch.distributed", "ProcessGroup", _COLLECTIVES, _alone),
    ("sqlite3", "", "connect", partial(_refuse, "opens a database")),
    ("threading", "Thread", "start", partial(_refuse, "starts a thread")),
    ("subprocess", "Popen", "__init__", partial(_refuse, "starts a process")),
    ("multiprocessing.process", "BaseProcess", "start", partial(_refuse, "starts a process")),
    ("os", "", "system", partial(_refuse, "starts a process")),
]


def _undiverted(function: Callable, /, *args: object, **kwargs: object) -> object:
    """Call ``function`` with nothing diverted, since the scratch folder is itself made of real files."""
    patches, _here.patches = _here.patches, None
    try:
        return function(*args, **kwargs)
    finally:
        _here.patches = patches


@cache
def _diverting(instead: Callable | str) -> Callable[[Callable], Callable]:
    def wrapping(real: Callable) -> Callable:
        def diverted(*args: object, **kwargs: object) -> object:
            if not is_the_models():
                return real(*args, **kwargs)
            function = getattr(_here.scratch, instead) if isinstance(instead, str) else instead
            return _undiverted(function, real, *args, **kwargs)

        return diverted

    return wrapping


class _Console:
    """Standard output or error, less what the model prints."""

    def __init__(self, real: TextIO) -> None:
        self.real = real

    def write(self, text: str) -> int:
        return len(text) if is_the_models() else self.real.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self.real, name)


def diverted(function: object) -> Callable | None:
    """What stands in for a function such as ``os.remove``, which the user may have imported by name."""
    return None if _here.patches is None else _here.patches.wrappers.get(id(function))


@contextmanager
def contained(*, replay: bool) -> Iterator[None]:
    """A context in which a model logs and prints nothing, writes only scratch files, and starts and sends nothing.

    That holds for this thread's calls of modules, and with ``replay`` for whatever else it does.
    """
    was_replay, patches, out, error = _here.is_replay, Patches(), sys.stdout, sys.stderr
    outer_scratch, scratch = _here.scratch, _Scratch()
    _here.is_replay, _here.scratch = replay or was_replay, scratch
    try:
        if _here.patches is None:
            FILE_WRITER.of(torch)
            _here.patches = patches
            sys.stdout, sys.stderr = out and _Console(out), error and _Console(error)
            for module, kind, names, instead in _DIVERTED:
                if owner := getattr(sys.modules.get(module), kind, None) if kind else sys.modules.get(module):
                    for name in names.split():
                        if hasattr(owner, name):
                            patches.wrap(owner, name, _diverting(instead))
        yield
    finally:
        _here.is_replay, _here.scratch = was_replay, outer_scratch
        if _here.patches is patches:
            _here.patches, sys.stdout, sys.stderr = None, out, error
            patches.remove()
        if scratch.is_used:
            _undiverted(shutil.rmtree, scratch.root, ignore_errors=True)
