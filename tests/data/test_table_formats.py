import gzip
import sys
from pathlib import Path

import pandas as pd
import pytest

from lfp_lightning.data import TableData

FRAME = pd.DataFrame({"day": pd.to_datetime(["2024-01-30", "2024-01-31", "2024-02-03"]), "y": [0.125, 750.0, 1.25]})
WRITERS = {
    **{f"data.csv.{ending}": FRAME.to_csv for ending in ("gz", "bz2", "xz", "zip", "tar.gz")},
    "data.xlsx": lambda path: FRAME.to_excel(path, startrow=2),
    "data.parquet": FRAME.set_index("day").to_parquet,
    "data.feather": FRAME.to_feather,
    "data.dta": lambda path: FRAME.to_stata(path, write_index=False),
    "data.json": lambda path: FRAME.to_json(path, orient="records", date_format="iso"),
    "data.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True, date_format="iso"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_what_pandas_writes_is_read(name):
    WRITERS[name](name)
    data = TableData(name, test_fraction=0)
    assert [part.flatten().tolist() for part in data.points()] == [[0, 1, 4], [0.125, 750, 1.25]]
    assert (data.feature_names, data.target_names) == (["day"], ["y"])


TEXT = b"x,y\n" + b"1,2\n3,4\n" * 1000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.csv", gzip.compress(TEXT, mtime=0), "compressed or binary file, not text"),
        ("data.csv", bytes(range(128)) * 4, "compressed or binary file, not text"),
        ("data.csv.gz", gzip.compress(TEXT, mtime=0)[:-12], "damaged, or is no .gz archive"),
        ("data.zip", TEXT, "damaged, or is no .zip archive"),
        ("data.xlsx", TEXT, "damaged, or is no .xlsx table"),
        ("data.parquet", TEXT, "damaged, or is no .parquet table"),
        ("data.npz", TEXT, "damaged or no NPZ"),
        ("data.pkl", TEXT, "a pickle"),
        ("data.npy", TEXT, "numpy.savez"),
        ("data.h5", TEXT, "HDF5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_file_is_refused_for_what_it_is(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        TableData(name)


def test_a_missing_package_is_named(monkeypatch):
    FRAME.to_excel("data.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ValueError, match=r"needs a package that is not installed.*openpyxl"):
        TableData("data.xlsx")


def test_the_memory_limit_counts_a_compressed_file_unpacked():
    Path("data.csv.gz").write_bytes(gzip.compress(TEXT + TEXT[4:] * 49))
    with pytest.raises(ValueError, match="200,002 values"):
        TableData("data.csv.gz", max_gb=0.001)
