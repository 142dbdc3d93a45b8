"""Writing files so that a full disk or a kill in mid-write leaves the previous version whole."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a path to write a file or a folder to, which then takes the place of ``path``.

    It lies beside its target, because a rename is atomic only within one file system.
    """
    target = Path(path)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    earlier = partial.with_suffix(".earlier")
    try:
        yield partial
        if partial.is_dir() and target.is_dir():  # A rename cannot replace a folder that holds anything.
            target.replace(earlier)
        partial.replace(target)
        shutil.rmtree(earlier, ignore_errors=True)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace ``path`` by ``text`` in UTF-8."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    """Write JSON that any parser reads: arrays become lists, and a number that is not finite becomes null."""
    write_text(path, json.dumps(_plain(content), indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
