"""Where a run's files go."""

import itertools
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.torch_files import main_file

CONFIG = "config.yaml"
METRICS = "metrics.csv"
READINGS = "readings.pt"
SUMMARY = "summary.json"
REPORT = "report.html"
LAST_CHECKPOINT = Path("checkpoints", "last.ckpt")


def new_run_dir(run_dir: str | Path | None, name: str) -> Path:
    """Make an empty directory for a run, and never take one that holds anything.

    Args:
        run_dir: The directory asked for; by default ``runs/NAME-DATE-TIME``. If it is in use, ``-2``, ``-3`` and so on
            is appended.
        name: What is run.

    Returns:
        The directory that was made.
    """
    wanted = _wanted(run_dir, name)
    if run_dir is not None and wanted.is_dir() and not any(wanted.iterdir()):
        return wanted
    if wanted.is_file():
        raise UsageError(f"The run directory {wanted} is a file. Choose another run_dir.")
    wanted.parent.mkdir(parents=True, exist_ok=True)
    candidate, numbers = wanted, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            candidate.mkdir()  # Atomic, so runs that start together each get their own.
            return candidate
        candidate = wanted.with_name(f"{wanted.name}-{next(numbers)}")


def _wanted(run_dir: str | Path | None, name: str) -> Path:
    if run_dir is None:
        return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    path = Path(run_dir).expanduser()
    # "." and ".." have no name to number, and a numbered sibling of the working directory would be hard to find.
    return _wanted(path / _wanted(None, name).name, name) if path.name in ("", "..") else path


@contextmanager
def tentative_run_dir(run_dir: str | Path | None, name: str) -> Iterator[Path]:
    """:func:`new_run_dir`, removed again with the parents made for it if the run fails before its first update."""
    wanted = _wanted(run_dir, name)
    existing = {path for path in (wanted, *wanted.parents) if path.exists()}
    directory = new_run_dir(run_dir, name)
    try:
        yield directory
    except BaseException:
        if not (directory / READINGS).exists():
            for entry in directory.iterdir():
                shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink()
            for path in itertools.takewhile(lambda path: path not in existing, (directory, *directory.parents)):
                with suppress(OSError):  # Another run may have moved into a parent.
                    path.rmdir()
        raise


def find_checkpoint(path: str | Path) -> Path:
    """The checkpoint itself, or the last one of a run directory."""
    path = Path(path).expanduser()
    checkpoint = path / LAST_CHECKPOINT if main_file(path).is_dir() else path
    if not main_file(checkpoint).is_file():
        raise FileNotFoundError(f"There is no checkpoint at {checkpoint}. Give a .ckpt file, or a run directory.")
    return checkpoint


def run_dir_of(checkpoint: Path) -> Path | None:
    """The run directory that a checkpoint lies in, if it lies in one."""
    directory = checkpoint.absolute().parent.parent
    return directory if checkpoint.absolute().parent.name == LAST_CHECKPOINT.parent.name else None
