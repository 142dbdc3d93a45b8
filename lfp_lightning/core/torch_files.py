"""Reading what ``torch.save`` wrote, with an error that names a damaged file."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from lfp_lightning.core.errors import UsageError

_CHUNK = 2**24


class DamagedFileError(UsageError):
    """A stored file was cut short or altered, or was never what its name says."""


def main_file(path: Path) -> Path:
    """The file itself or, for a sharded checkpoint, which is a folder, the one that holds all but the shards."""
    return path / "meta.pt" if (path / "meta.pt").is_file() else path


def require_intact(path: Path) -> None:
    """Check the archive and its checksums. ``torch.load`` ignores those, and would return altered numbers."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                for entry in archive.infolist():
                    with archive.open(entry) as member:
                        while entry.CRC and member.read(_CHUNK):  # torch can be told to write no checksums
                            pass
        except Exception as error:  # A damaged index can fail in any way.
            raise DamagedFileError(
                f"{path} is damaged: it was cut short or altered, or is not a checkpoint or a readings file ({error}). "
                "Copy it again, or give another one."
            ) from error


def load_plain(path: Path) -> Any:
    """The tensors and primitives in a :func:`main_file`, on the CPU. No code stored in it is run."""
    path = main_file(path)
    require_intact(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise DamagedFileError(
            f"{path} is damaged, or holds objects that cannot be read without running code stored in it. Give another "
            "file, such as a run's checkpoints/last.ckpt."
        ) from error
