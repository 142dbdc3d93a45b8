"""Real DDP processes on the CPU."""

import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.multiprocessing import ProcessRaisedException
from torch.utils.data import DataLoader, SubsetRandomSampler

from lfp_lightning.callbacks import Diagnostic, FrequencySpectrum, LFPPrediction
from lfp_lightning.callbacks.lightning.compatibility import check_strategy
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.data import SyntheticData
from lfp_lightning.models import TwoLayerNet
from lfp_lightning.record import load_records
from lfp_lightning.testing.checks import first_difference
from lfp_lightning.testing.subject import SeedEachStep, Subject, subject_data
from tests.callbacks.harness import (
    assert_same_weights,
    assert_unnoticed,
    column,
    every_diagnostic,
    fit,
    loader,
    make_trainer,
    seed,
    steps_of,
)

ROOT = Path(__file__).parents[2]


def on(ranks):
    return {"devices": ranks, "strategy": "ddp_fork"} if ranks > 1 else {}


class Deterministic(Subject):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


def test_two_ranks_are_unnoticed_and_only_the_first_writes():
    def run(callbacks):
        return fit(callbacks, logger=CSVLogger(".", version=len(callbacks)), **on(2))

    diagnostics = every_diagnostic(strict=True)
    assert_unnoticed(run, diagnostics, [0, 2, 4])
    header, *rows = Path("lightning_logs/version_7/metrics.csv").read_text().splitlines()
    assert (len(rows), "lfp/gap" in header) == (7 * 3, True)


def test_one_two_and_three_ranks_agree_on_an_odd_probe():
    """Full batches give the same weights throughout, so this holds the twin's reduced gradients too."""
    histories = {}
    for ranks in (1, 2, 3):
        histories[ranks] = every_diagnostic(strict=True, probe_size=31)
        fit(histories[ranks], Deterministic, partial(loader, 48, 48), precision="64-true", max_epochs=4, **on(ranks))
    assert histories[1][1].history[-1]["gap"] > 1e-4
    for ranks in (2, 3):
        for shared, alone in zip(histories[ranks], histories[1], strict=True):
            assert first_difference(shared.history, alone.history, tolerance=1e-7) is None


def test_fewer_probe_points_than_ranks():
    diagnostics = every_diagnostic(strict=True, probe_size=2)[:3]
    fit(diagnostics, max_epochs=1, **on(3))
    assert [steps_of(diagnostic) for diagnostic in diagnostics] == [[0, 1]] * 3


def test_readings_use_the_first_ranks_buffers():
    spectrum, prediction = (make(strict=True, probe=subject_data()) for make in (FrequencySpectrum, LFPPrediction))
    model = fit([spectrum, prediction], **on(2))  # Lightning brings back rank 0's weights and buffers
    for diagnostic, key in ((spectrum, "low_error"), (prediction, "gap")):
        assert diagnostic.history[-1][key] == pytest.approx(diagnostic.read(model, subject_data())[key], rel=1e-5)


def test_closed_form_with_uneven_shards():
    gaps = []
    for ranks in (1, 2, 3):
        seed()
        prediction = LFPPrediction(method="lfp", strict=True)
        data = SyntheticData(n_train=25, repeats=5)
        make_trainer([prediction], precision="64-true", **on(ranks)).fit(TwoLayerNet(width=256, momentum=0.5), data)
        gaps.append(column(prediction, "gap"))
    assert gaps[0][-1] > 0
    assert gaps[1] == pytest.approx(gaps[0], rel=1e-8) == gaps[2]


def test_a_subset_sampler_is_seen_through_lightnings_wrapper():
    spectrum = FrequencySpectrum()
    fit([spectrum], train=lambda: DataLoader(subject_data(), 8, sampler=SubsetRandomSampler(range(20))), **on(2))
    assert spectrum.context["probe_size"] == 20


def test_resume_on_two_ranks():
    whole, resumed = every_diagnostic(strict=True), every_diagnostic(strict=True)
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    model = fit([SeedEachStep(), *whole, saver], enable_checkpointing=True, **on(2))
    assert_same_weights(fit([SeedEachStep(), *resumed], ckpt_path="epoch=0.ckpt", **on(2)), model)
    for one, other in zip(resumed, whole, strict=True):
        assert first_difference(one.history, other.history, tolerance=1e-6) is None


class FailsOnRankOne(Diagnostic):
    def __init__(self, where, **options):
        super().__init__(**options)
        self.where = where

    def fail(self, where, step):
        if (where, self.trainer.global_rank, self.trainer.global_step) == (self.where, 1, step):
            raise MemoryError("no room")

    def measure(self, model, probe):
        self.fail("before the gather", 2)
        size = self.outputs(model, probe.x).norm()
        self.fail("after the gather", 2)
        return {"size": size}

    def before_batch(self, model, batch, batch_idx):
        self.fail("in a step", 2)

    def step_tensors(self):
        return [torch.ones(3)]


def test_a_failure_on_one_rank_is_recorded_on_the_first_and_training_goes_on():
    diagnostics = [FailsOnRankOne(where) for where in ("before the gather", "after the gather", "in a step")]
    assert_same_weights(fit(diagnostics, max_epochs=3, **on(2)), fit(max_epochs=3, **on(2)))
    assert [steps_of(diagnostic) for diagnostic in diagnostics] == [[0, 4, 6], [0, 4, 6], [0, 2]]
    for diagnostic in diagnostics:
        assert [failure["error"] for failure in diagnostic.failures] == ["rank 1 failed with MemoryError: no room"]


class MarksItsException(FailsOnRankOne):
    def on_train_batch_end(self, trainer, *arguments):
        try:
            super().on_train_batch_end(trainer, *arguments)
        except Exception as error:
            Path(f"rank{trainer.global_rank}").write_text(str(error))
            torch.distributed.barrier()  # or the first rank to exit would have the other killed
            raise


@pytest.mark.parametrize("where", ["before the gather", "in a step"])
def test_strict_raises_on_every_rank(where):
    with pytest.raises(ProcessRaisedException):
        fit([MarksItsException(where, strict=True)], **on(2))
    assert all("no room" in Path(f"rank{rank}").read_text() for rank in (0, 1))


def test_monitors_on_two_ranks():
    spectrum, best = FrequencySpectrum(), ModelCheckpoint(".", monitor="spectrum/low_error")
    stopper = EarlyStopping("spectrum/low_error", min_delta=10, patience=2)
    fit([stopper, spectrum, best], enable_checkpointing=True, max_epochs=9, **on(2))
    assert steps_of(spectrum) == [0, 2, 4, 6]
    best_reading = min(spectrum.history[1:], key=lambda reading: reading["low_error"])
    assert torch.load(best.best_model_path)["global_step"] == best_reading["step"]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.mark.launcher
@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "torchrun"])
def test_other_launchers_give_the_history_of_ddp_fork(launcher):
    commands = [[sys.executable, "-m", "tests.callbacks.ddp_script", launcher]]
    if launcher == "torchrun":
        nodes = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        commands = [
            [sys.executable, "-m", "torch.distributed.run", *nodes, f"--node-rank={node}", *commands[0][1:]]
            for node in (0, 1)
        ]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    assert [process.wait() for process in processes] == [0] * len(processes)

    forked = every_diagnostic()
    model = fit([SeedEachStep(), *forked], **on(2))
    torch.testing.assert_close(torch.load("weights.pt"), model.state_dict(), rtol=0, atol=0)
    for record, expected in zip(load_records("readings.pt"), forked, strict=True):
        assert first_difference(record.history, expected.history, tolerance=1e-6) is None


def test_the_first_fsdp_does_not_apply():
    trainer = make_trainer()
    # Lightning itself builds it only on a GPU.
    trainer._accelerator_connector.strategy = pl.strategies.FSDPStrategy()
    with pytest.raises(NotApplicableError, match=r"whole model on each rank.*FSDPStrategy"):
        check_strategy(trainer, reads_sharded_models=True)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus():
    # A spawned process is seeded afresh, so the module has no dropout.
    run = partial(fit, module=Deterministic, accelerator="cuda", devices=2, strategy="ddp_spawn")
    diagnostics = every_diagnostic(strict=True)
    assert_unnoticed(run, diagnostics, [0, 2, 4])
