"""Writing files so that a full disk or a kill in mid-write leaves the previous version whole."""

import csv
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

# A spreadsheet evaluates such text. Apostrophes before it count, so that adding one more can be undone.
_FORMULA = re.compile(r"'*\s*[-=+@]")
_NEGATIVE = re.compile(r"-(inf|\d+\.?\d*(e[-+]?\d+)?)")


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


def write_csv(path: Path, names: Iterable[str] | None, rows: Iterable[Iterable[object]]) -> None:
    """Write a table in which no text is taken for a formula. With no ``names``, add the rows to the file's end."""
    header = [] if names is None else [[_as_text(name) for name in names]]
    cells = ([_as_text(c) if isinstance(c, str) and not _NEGATIVE.fullmatch(c) else c for c in row] for row in rows)
    with (
        replacing(path) if header else nullcontext(path) as target,
        target.open("a", newline="", encoding="utf-8") as file,
    ):
        csv.writer(file).writerows([*header, *cells])


def _as_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def original_text(cell: str) -> str:
    """The name or cell that :func:`write_csv` was given. Those that earlier releases wrote come back as they are."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
