import argparse
import json
import math
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

from lfp_lightning.record import save_records
from lfp_lightning.report import load_run, summary
from tests.report.records import plugin_record, spectrum_record


def checkpoint(path, record, **more):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": {"w": torch.ones(2)}, "callbacks": {"key": record.to_state()}, **more}, path)


@pytest.fixture
def directory():
    Path("run").mkdir()
    save_records([spectrum_record()], "run/readings.pt")
    return Path("run")


def test_a_directory_and_its_readings_file_give_the_same_findings(directory):
    expected = summary([spectrum_record()])
    assert summary(load_run(directory).records) == summary(load_run(directory / "readings.pt").records) == expected


@pytest.mark.parametrize(("status", "word"), [("interrupted", "interrupted"), ("failed", "error"), (None, "killed")])
def test_an_unfinished_run_says_so(directory, status, word):
    if status:
        (directory / "summary.json").write_text(json.dumps({"format_version": 1, "status": status}))
    assert word in load_run(directory).unfinished


def test_curves_keep_a_diverged_loss_and_survive_a_line_cut_short(directory):
    rows = "step,train/loss,val_acc,spectrum/loss\n0,2.0,,1\n9,1.0,0.5,1\n9,1.5,,1\n19,nan,,1\n29"
    (directory / "metrics.csv").write_text(rows)
    run = load_run(directory)
    assert list(run.curves) == ["train/loss", "val_acc"]
    assert run.curves["train/loss"][0].tolist() == [0, 9, 19]
    assert run.curves["train/loss"][1][1] == 1.5
    assert math.isnan(run.metrics["train/loss"])


def test_a_lightning_log_folder_is_read_through_its_newest_checkpoint():
    for age, name in enumerate(("new", "old")):
        checkpoint(path := f"version_0/checkpoints/{name}.ckpt", plugin_record(name=name))
        os.utime(path, (1000 - age, 1000 - age))
    run = load_run("version_0")
    assert ([record.name for record in run.records], run.unfinished) == (["new"], None)


class Settings:
    """A user's own object, which leaves a trace when it is really unpickled."""

    def __init__(self):
        self.rate = 0.1

    def __setstate__(self, state):
        Path("unpickled").touch()


def test_a_checkpoint_with_the_users_objects_is_read_without_running_them():
    objects = {"settings": Settings(), "arguments": argparse.Namespace(a=1), "folder": Path("data")}
    objects |= {"counts": defaultdict(int, a=1), "rate": np.float64(0.1), "activation": torch.nn.ReLU()}
    checkpoint("own.ckpt", plugin_record(), hyper_parameters=objects)
    assert summary(load_run("own.ckpt").records) == summary([plugin_record()])
    assert not Path("unpickled").exists()


def test_bad_paths_name_their_cause(directory):
    with pytest.raises(ValueError, match="holds runs: give one of them, such as run"):
        load_run(".")
    Path("notes.txt").write_text("hello")
    Path("cut.ckpt").write_bytes((directory / "readings.pt").read_bytes()[:500])
    torch.save({"state_dict": {}}, "plain.ckpt")
    causes = {"notes.txt": "not a checkpoint", "cut.ckpt": "cut short", "plain.ckpt": "no readings"}
    for path, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            load_run(path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_run("missing")


@pytest.mark.parametrize(("text", "cause"), [("{", "damaged"), ('{"format_version": 99}', "Upgrade")])
def test_a_summary_that_cannot_be_read_is_named(directory, text, cause):
    (directory / "summary.json").write_text(text)
    with pytest.raises(ValueError, match=f"summary.json.*{cause}"):
        load_run(directory)
