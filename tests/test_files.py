"""A save that fails halfway leaves the previous file whole, and nothing beside it."""

import errno
import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from lfp_lightning.core.files import write_json
from lfp_lightning.record import Record, save_records
from lfp_lightning.report import Run, write_report
from lfp_lightning.runs.config_file import write_config
from lfp_lightning.runs.stopping import CheckpointingGuard
from tests.callbacks.harness import fit

RECORD = Record("mine", history=[{"step": 0, "epoch": 0, "norm": 1.0}, {"step": 9, "epoch": 1, "norm": 2.0}])
WRITERS = {
    "report.html": lambda path: write_report(Run("run", [RECORD]), path),
    "readings.pt": lambda path: save_records([RECORD], path),
    "summary.json": lambda path: write_json(path, {"text": "x" * 99}),
    "config.yaml": lambda path: write_config(path.parent, {"text": "x" * 99}),
}


@contextmanager
def full_disk():
    """The kernel refuses every byte of a file after its fiftieth."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_keeps_the_previous_file(name):
    (folder := Path("run")).mkdir()
    WRITERS[name](folder / name)
    before = (folder / name).read_bytes()
    with pytest.raises((OSError, RuntimeError)), full_disk():
        WRITERS[name](folder / name)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {name: before}


def test_ctrl_c_while_a_checkpoint_is_copied_between_file_systems_keeps_the_last_one(monkeypatch):
    saver = CheckpointingGuard(Path("checkpoints/last.ckpt"))
    model = fit([saver], enable_checkpointing=True)

    def other_file_system(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    def interrupted_copy(source, target, **_):
        Path(target).write_bytes(b"")
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "rename", other_file_system)
    monkeypatch.setattr("shutil.copyfile", interrupted_copy)
    with pytest.raises(KeyboardInterrupt):
        saver.on_train_end(model.trainer, model)
    assert [path.name for path in Path("checkpoints").iterdir()] == ["last.ckpt"]
    assert torch.load("checkpoints/last.ckpt")["global_step"] == 6
