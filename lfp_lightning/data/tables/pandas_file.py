"""Reading the other formats that pandas reads: spreadsheets, Parquet, Feather, Stata and JSON."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.tables.columns import Sheet
from lfp_lightning.data.tables.csv_file import read_csv
from lfp_lightning.data.tables.source import Spelling, require_fits

_EXCEL = ("read_excel", {"header": None, "dtype": object, "keep_default_na": False})
_READERS: dict[str, tuple[str, Mapping[str, object]]] = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), _EXCEL),
    ".parquet": ("read_parquet", {}),
    ".feather": ("read_feather", {}),
    ".dta": ("read_stata", {}),
    ".json": ("read_json", {}),
    ".jsonl": ("read_json", {"lines": True}),
}
_UNREAD = {
    ".npy": "one NumPy array. Save the inputs and targets with numpy.savez(path, x=x, y=y)",
    **dict.fromkeys(
        (".pkl", ".pickle", ".pt", ".pth"), "a pickle, which can run code when read. Save it as CSV or NPZ"
    ),
    **dict.fromkeys((".h5", ".hdf5", ".nc", ".mat"), "an HDF5, NetCDF or MATLAB file. Save its arrays as CSV or NPZ"),
}


def read_sheet(path: Path, spelling: Spelling, max_gb: float) -> Sheet:
    """The table in a file, whose format is given by the ending of its name. Any unknown ending means text."""
    suffix = path.suffix.lower()
    if suffix in _UNREAD:
        raise UsageError(f"{path} is {_UNREAD[suffix]}.")
    if suffix not in _READERS:
        return read_csv(path, spelling, max_gb)
    frame = _read_frame(path, *_READERS[suffix])
    require_fits(path, frame.size, max_gb)
    if _READERS[suffix] is _EXCEL:  # A sheet has titles and empty rows, as a CSV file has.
        text = frame.to_csv(header=False, index=False)
        return read_csv(path, spelling._replace(delimiter=",", encoding="utf-8"), max_gb, text)
    if frame.empty:
        raise UsageError(f"{path} holds no rows. It needs one row per point, with its inputs and its target.")
    if any(frame.index.names) or frame.index.dtype.kind == "M":
        frame = frame.reset_index()
    frame = frame.set_axis(list(map(str, frame.columns)), axis=1).set_axis(range(1, len(frame) + 1))
    return Sheet(path, frame, decimal=spelling.decimal, place="row")


def _read_frame(path: Path, reader: str, options: Mapping[str, object]) -> pd.DataFrame:
    try:
        return getattr(pd, reader)(path, **options)
    except ImportError as error:
        raise UsageError(f"{path} needs a package that is not installed. {' '.join(str(error).split())}") from error
    except Exception as error:  # Each format's library has errors of its own.
        raise UsageError(f"{path} is damaged, or is no {path.suffix} table ({error}). Save it as CSV UTF-8.") from error
