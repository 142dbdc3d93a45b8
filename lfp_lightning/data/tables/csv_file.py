"""Reading a CSV file, compressed or not, into named columns."""

import codecs
import csv
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import IO

import pandas as pd
from pandas.io.common import get_handle

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.tables.columns import Sheet
from lfp_lightning.data.tables.csv_layout import Layout, find_layout
from lfp_lightning.data.tables.source import Spelling, require_fits

_SAMPLED_LINES = 1000
_CHUNK = 2**24
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip", ".zst", ".tar")
_MEND_ROW = "Mend the row; a comma inside a cell needs quotes around the cell."
# Given to pandas where the mark is not known yet, it leaves every column with a point or a comma as text.
_NO_MARK = "\x01"


def read_csv(path: Path, spelling: Spelling, max_gb: float, text: str | None = None) -> Sheet:
    """The table in the file, or in ``text`` if that was taken from it."""
    delimiter, decimal, header, encoding = spelling
    with _opened(path, encoding, text) as file:
        lines = list(islice(file, _SAMPLED_LINES))
        if any("\0" in line for line in lines):
            raise UnicodeError("it holds zero bytes")
        try:
            layout = find_layout(lines, delimiter=delimiter, decimal=decimal, header=header)
        except (UsageError, csv.Error) as error:
            raise UsageError(f"{path} cannot be read: {error}.") from error
        count = len(lines)
        require_fits(path, layout.width * count, max_gb)
        while chunk := file.read(_CHUNK):  # The size on disk says little about a compressed file.
            count += max(chunk.count("\n"), chunk.count("\r"))
            require_fits(path, layout.width * count, max_gb)
    with _opened(path, encoding, text) as file:
        frame = _named(path, _read_frame(path, file, layout), layout.names)
    return Sheet(path, frame, decimal=decimal, usual_decimal=layout.decimal, point_is_usual=layout.delimiter != ";")


@contextmanager
def _opened(path: Path, encoding: str, text: str | None) -> Iterator[IO[str]]:
    source = path if text is None else StringIO(text)
    try:
        with get_handle(source, "r", encoding=encoding, compression="infer") as opened:
            yield opened.handle
    except UsageError:
        raise
    except (UnicodeError, LookupError) as error:
        raise _not_text(path, encoding, error) from error
    except ImportError as error:
        raise UsageError(f"{path} needs a package that is not installed. {error}") from error
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError) as error:
        if path.suffix.lower() not in _COMPRESSED:
            raise
        raise UsageError(
            f"{path} is damaged, or is no {path.suffix} archive of one table ({error}). Give the CSV file itself."
        ) from error


def _not_text(path: Path, encoding: str, error: Exception) -> UsageError:
    with path.open("rb") as file:
        head = file.read(4096)
    wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if b"\0" in head and not wide and path.suffix.lower() not in _COMPRESSED and isinstance(error, UnicodeError):
        return UsageError(
            f"{path} is a compressed or binary file, not text. The ending of its name must give its format: "
            f"{', '.join(_COMPRESSED)}, .npz, .xlsx, .parquet or .feather. Save any other format as CSV UTF-8."
        )
    return UsageError(
        f"{path} is not {encoding} text ({error}). Save it as CSV UTF-8, or pass its encoding, such as "
        f"encoding={'utf-16' if wide else 'cp1252'!r}."
    )


def _read_frame(path: Path, file: IO[str], layout: Layout) -> pd.DataFrame:
    """The rows that hold anything, indexed by line number."""
    for _ in range(layout.skipped_lines):  # pandas would take a title's quotation mark for the start of a cell
        file.readline()
    try:
        frame = pd.read_csv(
            file,
            sep=r"\s+" if layout.delimiter == " " else layout.delimiter,
            decimal=layout.decimal or _NO_MARK,
            header=None,
            # One spare column shows a row with too many cells, which pandas would turn into an index or cut short.
            names=range(layout.width + 1),
            dtype=dict.fromkeys(layout.unsure, str),
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        cause = re.sub(r"(?<=line )\d+", lambda n: str(int(n[0]) + layout.skipped_lines), str(error).strip())
        raise UsageError(f"{path} has rows of different lengths ({cause}). {_MEND_ROW}") from error
    if len(frame) and not isinstance(frame.index, pd.RangeIndex):
        raise UsageError(f"{path}, line {layout.skipped_lines + 1}, has too many cells. {_MEND_ROW}")
    frame.index = pd.RangeIndex(len(frame)) + layout.skipped_lines + 1
    frame = frame.dropna(how="all")
    if frame.empty:
        raise UsageError(f"{path} has a header and no data.")
    if (line := frame.pop(layout.width).first_valid_index()) is not None:
        raise UsageError(f"{path}, line {line}, has more than {layout.width} cells. {_MEND_ROW}")
    return frame


def _named(path: Path, frame: pd.DataFrame, header: list[str] | None) -> pd.DataFrame:
    names: dict[int, str] = {}
    for index, column in frame.items():
        name = header[index] if header and index < len(header) else ""
        if not name and column.isna().all():
            continue
        if header and not name and index:
            raise UsageError(
                f"{path} has no name for its column {index + 1}, counting from 1: its header has "
                f"{sum(map(bool, header))} names, and its rows have {frame.shape[1]} cells. Add the missing names, or "
                "pass header=False and choose columns by position. A comma inside a cell needs quotes around the cell."
            )
        names[index] = name if header else str(len(names))
    return frame[list(names)].set_axis(list(names.values()), axis=1)
