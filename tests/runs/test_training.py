from pathlib import Path

import pandas as pd
import pytest
import yaml
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.multiprocessing import ProcessRaisedException

from lfp_lightning.data import ParityData, SyntheticData
from lfp_lightning.models import MLP
from lfp_lightning.record import load_records
from tests.runs.helpers import FILES, AtStep, files, run, summary


def fail():
    raise RuntimeError("out of memory")


def test_a_run_leaves_its_directory_and_says_how_to_sync(capsys):
    result = run(wandb="offline")
    assert files("out/run") == FILES | {"wandb"}
    assert [reading["step"] for reading in result.records["size"].history] == [0, 4, 8, 12]

    model = MLP.load_from_checkpoint("out/run/checkpoints/last.ckpt")
    x, y = SyntheticData().points("test")
    assert summary()["metrics"]["test/loss"] == pytest.approx((model(x) - y).square().mean().item() / 2)
    assert (summary()["format_version"], summary()["status"], summary()["steps"]) == (1, "finished", 12)
    assert pd.read_csv("out/run/metrics.csv").dropna(subset="test/loss")["step"].tolist() == [12]
    assert yaml.safe_load(Path("out/run/config.yaml").read_text())["model"]["init_args"]["hidden"] == [4]
    assert list(Path(capsys.readouterr().out.split("wandb sync ")[1].strip()).glob("run-*.wandb"))


def test_a_second_run_leaves_the_first_as_it_was():
    run(max_epochs=1)
    before = {path: path.read_bytes() for path in Path("out/run").rglob("*.*")}
    assert run(max_epochs=2).directory == Path("out/run-2")
    assert {path: path.read_bytes() for path in Path("out/run").rglob("*.*")} == before


@pytest.mark.parametrize("wandb", ["disabled", "offline"])
def test_a_run_that_fails_before_its_first_update_leaves_nothing(wandb):
    with pytest.raises(ValueError, match="out_features"):
        run(model=MLP(1, hidden=[4], out_features=2), wandb=wandb)
    assert not Path("out").exists()


def test_a_run_that_fails_leaves_its_readings_and_a_report():
    with pytest.raises(RuntimeError):
        run(AtStep(9, fail))
    assert files("out/run") == FILES
    assert (summary()["status"], summary()["steps"]) == ("failed", 9)
    assert [reading["step"] for reading in load_records("out/run/readings.pt")[0].history] == [0, 4, 8]


def test_readings_are_on_disk_while_the_run_goes_on():
    seen = []
    run(AtStep(1, lambda: seen.extend(load_records("out/run/readings.pt"))), max_epochs=1)
    assert [reading["step"] for reading in seen[0].history] == [0]


def test_a_resumed_run_holds_what_the_uninterrupted_one_does():
    whole = run(run_dir="whole")
    with pytest.raises(RuntimeError):
        run(AtStep(6, fail))
    resumed = run(ckpt_path="out/run")
    assert resumed.records["size"].history == whole.records["size"].history
    assert resumed.metrics == whole.metrics
    assert (resumed.directory / "metrics.csv").read_text() == Path("whole/metrics.csv").read_text()


@pytest.mark.parametrize(("path", "message"), [("missing", "no checkpoint at"), ("notes.ckpt", "is damaged")])
def test_a_bad_checkpoint_is_refused(path, message):
    Path("notes.ckpt").write_text("no checkpoint")
    with pytest.raises((ValueError, OSError), match=message):
        run(ckpt_path=path)
    assert not Path("out").exists()


def test_the_users_own_logger_and_checkpoints_are_kept():
    run(ModelCheckpoint(filename="best", monitor="val/loss"), logger=CSVLogger("mine"))
    assert files("out/run/checkpoints") == {"best.ckpt", "last.ckpt"}
    assert {"size/rms", "test/loss"} <= set(pd.read_csv("mine/lightning_logs/version_0/metrics.csv"))


def test_data_with_no_held_out_points_is_not_tested():
    metrics = run(model=MLP(3, hidden=[4]), data=ParityData(3, n_train=8, repeats=1)).metrics
    assert {key for key in metrics if key.endswith("/loss")} == {"train/loss"}


def test_forked_workers_leave_the_same_directory_as_one_process():
    single, forked = run(run_dir="single"), run(devices=2, strategy="ddp_fork")
    assert (files("out/run"), forked.steps) == (FILES, 12)
    assert forked.metrics == pytest.approx(single.metrics, rel=1e-5)
    pd.testing.assert_frame_equal(pd.read_csv("out/run/metrics.csv"), pd.read_csv("single/metrics.csv"), rtol=1e-5)


def test_forked_workers_that_fail_still_leave_their_latest_readings():
    with pytest.raises(ProcessRaisedException, match="out of memory"):
        run(AtStep(9, fail), devices=2, strategy="ddp_fork")
    assert (files("out/run"), summary()["status"]) == (FILES, "failed")
    assert [reading["step"] for reading in load_records("out/run/readings.pt")[0].history] == [0, 4, 8]
