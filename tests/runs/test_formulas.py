"""Text that a spreadsheet would evaluate stays text in the tables that we write, and reads back as it was."""

import csv

from lfp_lightning.core.files import write_csv
from lfp_lightning.report import load_run
from lfp_lightning.runs.metrics_file import MetricsFile

NAMES = ["=loss", "+loss", "-loss", "@loss", "'=loss", "'loss", "loss"]


def rows_of(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_text_is_marked_and_negative_numbers_are_not(tmp_path):
    write_csv(path := tmp_path / "a.csv", ["-1", "\t=a", "b"], [[-1.5, "-2e-05", "-1+A1"], ["-inf", None, "@a"]])
    assert rows_of(path) == [["'-1", "'\t=a", "b"], ["-1.5", "-2e-05", "'-1+A1"], ["-inf", "", "'@a"]]


def test_names_come_back_after_more_rows_a_new_column_and_a_resume(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir(), second.mkdir()
    logger = MetricsFile(first)
    for step, names in enumerate([NAMES[:3], NAMES[:3], NAMES]):
        logger.log_metrics(dict.fromkeys(names, -0.5), step)
        logger.save()
    MetricsFile(second).continue_from(first, 9)
    assert not [name for name in rows_of(second / "metrics.csv")[0] if name[0] in "=+-@"]
    curves = load_run(second).curves
    assert sorted(curves) == sorted(NAMES) and curves["=loss"][1].tolist() == [-0.5] * 3


def test_an_earlier_releases_names_are_kept(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,-loss,'loss\n0,-1.0,2.0\n")
    assert sorted(load_run(tmp_path).curves) == ["'loss", "-loss"]
    (resumed := tmp_path / "resumed").mkdir()
    MetricsFile(resumed).continue_from(tmp_path, 9)
    assert rows_of(resumed / "metrics.csv") == [["step", "'loss", "'-loss"], ["0", "2.0", "-1.0"]]
