import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from lfp_lightning.data import TableData

CLEAN = "t,u,y\n0.5,-1,2.25\n1.5,4,-3.5\n2.5,0,1e-2\n"
VALUES = [[0.5, -1, 2.25], [1.5, 4, -3.5], [2.5, 0, 0.01]]


def table(text, *, saved_as="utf-8", **options):
    Path("data.csv").write_bytes(text.encode(saved_as))
    return TableData("data.csv", **{"test_fraction": 0, **options})


def arrays(options=None, **contents):
    np.savez("data.npz", **contents)
    return TableData("data.npz", **{"test_fraction": 0, **(options or {})})


SAME_TABLE = {
    "clean": CLEAN,
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": " " + CLEAN.replace(",", "   "),
    "padded cells": CLEAN.replace(",", " , "),
    "quoted cells": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.split()),
    "titles": "Wave tank,,\nRun,7,\n\n" + CLEAN,
    "separator hint": "sep=,\n" + CLEAN,
    "comments": "# Wave tank, second run\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "index column of pandas": ",t,u,y\n0,0.5,-1,2.25\n1,1.5,4,-3.5\n2,2.5,0,1e-2\n",
    "header of numpy.savetxt": "# " + CLEAN,
    "header of numpy.savetxt, with spaces": "# " + CLEAN.replace(",", " "),
    "a title with a comma": "Wave tank, second run\n" + CLEAN,
    "a title with as many commas as the table": "Wave tank, second run, 2024\nSmith, Jones, Wu\n" + CLEAN,
    "a title with a quotation mark": 'The 12" tank\n' + CLEAN,
    "a title with a date": "Exported,2024-01-05\n" + CLEAN,
    "units in brackets": CLEAN.replace("y\n", "y\n[s],(m/s),-\n"),
    "units as a comment": CLEAN.replace("y\n", "y\n# s,m/s,m\n"),
    "index column that pandas saved twice": ",Unnamed: 0,t,u,y\n0,7,0.5,-1,2.25\n1,3,1.5,4,-3.5\n2,5,2.5,0,1e-2\n",
    "empty column that pandas named": CLEAN.replace("\n", ",\n").replace("y,", "y,Unnamed: 3"),
    "typographic minus": CLEAN.replace(",-", ",−"),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_table_reads_the_same_however_it_was_saved(form):
    data = table(SAME_TABLE[form])
    torch.testing.assert_close(torch.cat(data.points(), 1), torch.tensor(VALUES))
    assert (data.feature_names, data.target_names) == (["t", "u"], ["y"])


def test_a_file_without_a_header_keeps_its_first_row():
    torch.testing.assert_close(torch.cat(table(CLEAN.partition("\n")[2]).points(), 1), torch.tensor(VALUES))


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("0,1,2,label\n" + "0.5,1,2,cat\n0.7,3,4,dog\n" * 2, ["0", "1", "2"], 4),
        ("0,1,2,label\n" + "0.5,1,2,0\n0.7,3,4,1\n" * 2, ["0", "1", "2"], 4),
        (",0,1\n0,0.5,1\n1,0.7,0\n", ["0"], 2),
        ("t,2020,label\n0.5,1,cat\n0.7,3,dog\n", ["t", "2020"], 2),
        ("Tank, second run\nt,label\n0.5,cat\n0.7,dog\n", ["t"], 2),
        ("Tank,2\nt,label\n0.5,0\n0.7,1\n", ["t"], 2),
        ("0,1,cat\n1,0,dog\n1,1,cat\n0,0,dog\n", ["0", "1"], 4),
    ],
)
def test_a_header_is_told_from_a_title_and_from_the_first_row(text, names, rows):
    data = table(text, task="classification")
    assert (data.feature_names, len(data.points()[0]), len(data.classes)) == (names, rows, 2)


@pytest.mark.parametrize(
    ("text", "options", "values"),
    [
        ("x;y\n750;0,5\n1.000;1\n", {}, [750, 1000]),
        ("x;y\n750;1\n1.000;2\n", {"decimal": ","}, [750, 1000]),
        ("x;y\n750;1\n1.000;2\n", {"decimal": "."}, [750, 1]),
        ("x;y\n1.000;1\n1.250,5;2\n", {}, [1000, 1250.5]),
        ("x;y\n1.000;1\n2.000.000;2\n", {}, [1000, 2e6]),
        ("x;y\n1\u202f000;1\n2'500;2\n", {}, [1000, 2500]),
        ('x,y\n750,0.5\n"1,000",1\n', {}, [750, 1000]),
        ("x,y\n1.000,1\n1.250,2\n", {}, [1, 1.25]),
        ("x,y\n2,0.5\n1.125,2\n", {}, [2, 1.125]),
    ],
)
def test_thousands_separators_are_read_where_the_file_shows_its_decimal_mark(text, options, values):
    assert table(text, **options).points()[0].flatten().tolist() == values


def test_a_thousands_separator_is_found_far_below_the_first_lines():
    text = "x;y\n" + "".join(f"{i % 900};{i % 7}\n" for i in range(1500)) + "1.000;3\n"
    with pytest.raises(ValueError, match=r"line 1502: the column 'x' holds '1.000', which is 1000 if"):
        table(text)
    assert table(text + "5;0,5\n").points()[0].max() == 1000


def test_columns_are_chosen_by_name_or_position_and_the_others_are_not_checked():
    data = table("a,note,b,c\n1,x,2,3\n4,,5,6\n", features="c", target=["a", 2])
    assert [part.tolist() for part in data.points()] == [[[3], [6]], [[1, 2], [4, 5]]]
    assert (data.in_features, data.out_features) == (1, 2)
    assert str(data) == "data.csv: a, b from c; 2 rows to train on and 0 held out"


def test_ambiguous_files_read_once_an_option_settles_them():
    assert table("x;y\n1,500;1\n2,250;2\n", decimal=",").points()[0].tolist() == [[1.5], [2.25]]
    assert len(table("0,1\n2,3\n4,5\n", header=False).points()[0]) == 3
    assert len(table("0,1\n2,3\n4,5\n", header=True).points()[0]) == 2
    assert table("höhe,y\n1,2\n3,4\n", saved_as="cp1252", encoding="cp1252").feature_names == ["höhe"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n1,2\n\n3,\n4,NA\n", {}, r"line 4: the column 'y' has no value \(2 of its 3"),
        ("x,y\n,2\n3,4\n5,6\n", {}, "line 2: the column 'x' has no value"),
        ("x,y\n1,2\n3,inf\n", {}, "line 3: the column 'y' holds 'inf'"),
        ("x,y\n1,2\n3,4\nTotal,6\n", {}, "line 4: the column 'x' holds 'Total'"),
        ("id,x,y\na,1,2\nb,3,4\n", {}, "column 'id' holds 'a'.*features"),
        ("x,y\n1,cat\n2,dog\n", {}, "column 'y' holds 'cat'.*task='classification'"),
        ("x,y\n1,7\n2,7\n", {}, "the target 'y' is 7.0 in every"),
        ("x,y\n1,7\n1,8\n", {}, "same inputs"),
        ("x;y\n1,500;1\n2,250;2\n", {}, "line 2: the column 'x' holds '1,500'.*decimal=','"),
        ("0,1\n2,3\n4,5\n", {}, "line 1 could be column names or data"),
        ("x;y\n750;1\n1.000;2\n", {}, "line 3: the column 'x' holds '1.000', which is 1000 if.*decimal=','"),
        ("x\ty\n750\t0.5\n1.000\t2\n", {}, "line 3: the column 'x' holds '1.000', which is 1000 if"),
        ("400,500,label\n" + "0.5,1,cat\n0.7,3,dog\n" * 2, {}, "line 1 could be column names or data"),
        ("400,500,600\n0.5,0.1,0.2\n0.7,0.3,0.4\n", {}, "line 1 could be column names or data"),
        ("1.5,abc,3\n2.5,1,4\n3.5,2,5\n", {}, "line 1 could be column names or data"),
        ("NA,1\n2.5,4\n3.5,5\n4.5,6\n", {}, "line 1: the column '0' has no value"),
        ("t,y\ns,m\n1,2\n3,4\n", {}, "lines 1 and 2 could both be the column names"),
        ("Unnamed: 0,y\n0,2\n1,4\n", {}, "no column left for the inputs.*row index in features"),
        ("name,y\na,2\nb,4\n", {}, "It is the only input. If it holds dates"),
        ("Tank\nx,y\n1,2\n3,4,5,6\n6,7\n", {}, "line 4"),
        ("x,y\n1,2\n3,4,5\n6,7\n", {}, "line 3, has more than 2 cells"),
        ("x,y\n1,2\n3,4,5,6\n6,7\n", {}, "line 3"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", {}, "no name for its column 3"),
        ("x,x,y\n1,2,3\n4,5,6\n", {}, "two columns named 'x'"),
        ("x\n1\n2\n", {}, "no column left for the inputs"),
        ("x,y\n", {}, "no rows of numbers"),
        ("x,y\n1,2\n", {}, "leaves 1 of its 1 rows"),
        (CLEAN, {"target": "z"}, "no column 'z'. Its columns are 't', 'u', 'y'"),
        (CLEAN, {"features": ["t", "y"]}, "both an input and the target"),
        (CLEAN, {"task": "classification"}, "holds -3.5, which is no class label"),
        (CLEAN, {"max_gb": 1e-7}, r"need [\d.e-]+ GB of memory"),
        (CLEAN, {"saved_as": "utf-16"}, "pass its encoding"),
        ("x,y\n1,cat\n2,Cat\n3,dog\n", {"task": "classification"}, "both 'Cat' and 'cat'"),
        ("t,y\n1700000000,1\n1700000001,2\n", {}, "'t' spans 1 at a size of 1.7e\\+09.*standardize=True"),
    ],
)
def test_bad_tables_get_a_message_that_names_the_cause(text, options, message):
    with pytest.raises(ValueError, match=message):
        table(text, **options)


@pytest.mark.parametrize(("labels", "classes"), [("dog cat dog", ["cat", "dog"]), ("10 -1 10", ["-1", "10"])])
def test_labels_become_class_numbers(labels, classes):
    data = table("x,y\n" + "".join(f"{i},{y}\n" for i, y in enumerate(labels.split())), task="classification")
    assert (data.classes, data.out_features, data.points()[1].tolist()) == (classes, 2, [1, 0, 1])


def test_standardizing_uses_the_training_rows_and_full_precision():
    data = arrays({"standardize": True, "test_fraction": 0.25}, x=1.7e9 + np.arange(20.0), y=np.arange(20.0))
    (x, y), (x_test, _) = data.points(), data.points("test")
    assert (x.mean().item(), x.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-6)
    torch.testing.assert_close(x, y)
    mean, deviation = data.scaling["x"]
    seconds = torch.cat([x, x_test]).double().flatten() * deviation + (mean - 1.7e9)
    assert (len(x_test), seconds.round().sort().values.tolist()) == (5, list(range(20)))


def test_a_copy_in_a_spawned_worker_reads_the_same_split():
    data = arrays({"test_fraction": 0.5, "seed": 3}, x=np.arange(20), y=np.arange(20))
    assert torch.equal(pickle.loads(pickle.dumps(data)).points()[0], data.points()[0])


def test_large_tables_train_in_mini_batches():
    assert len(arrays(x=np.arange(5120), y=np.arange(5120)).train_dataloader()) == 20


def test_an_npz_file_keeps_its_images_and_its_own_test_set():
    images = np.random.default_rng(0).random((7, 1, 4, 4))
    data = arrays(X_train=images[:5], y_train=np.arange(5), X_test=images[5:], y_test=np.arange(2))
    assert data.input_shape == (1, 4, 4)
    torch.testing.assert_close(data.points("test")[0], torch.tensor(images[5:], dtype=torch.float32))


def test_named_arrays_are_put_side_by_side():
    data = arrays({"features": ["t", "r"], "target": "u"}, t=[1, 2], r=[[3, 4], [5, 6]], u=[7, 8])
    assert data.points()[0].tolist() == [[1, 3, 4], [2, 5, 6]]


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ({"a": [1, 2], "b": [3, 4]}, {}, "no array 'x'. It holds 'a', 'b'"),
        ({"x": [1, 2, 3], "y": [3, 4]}, {}, "one row per point"),
        ({"x": [[1, 2], [3, np.nan]], "y": [3, 4]}, {}, "'x' has a missing or infinite value at row 1"),
        ({"x": [1, 2], "y": [1j, 2]}, {}, "'y' holds complex128"),
        ({"x": [1, None], "y": [3, 4]}, {}, "'x' has shape .2,. and type object"),
        ({"x": [1, 2], "y": [3, 4], "x_test": [5]}, {}, "x_test without its partner"),
        ({"x": np.zeros((1000, 99)), "y": np.zeros(1000)}, {"max_gb": 0.001}, "100,000 values, which need 0.0024 GB"),
    ],
)
def test_bad_arrays_get_a_message_that_names_the_cause(contents, options, message):
    with pytest.raises(ValueError, match=message):
        arrays(options, **contents)
