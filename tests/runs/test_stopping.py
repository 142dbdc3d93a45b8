"""Real signals, sent only to this test's own processes."""

import math
import multiprocessing
import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback

from lfp_lightning.cli import main
from lfp_lightning.data import SupervisedData, SyntheticData
from lfp_lightning.models import MLP
from lfp_lightning.runs import DivergedError
from tests.runs.helpers import FILES, AtStep, files, run, summary

ERRORS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SystemExit}
pytestmark = pytest.mark.filterwarnings("ignore:.*Training has diverged")


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """A shell ignores SIGINT in the jobs that it starts in the background."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def checkpoint(directory="out/run"):
    return torch.load(Path(directory, "checkpoints/last.ckpt"), weights_only=True)


def assert_resumes_to_the_uninterrupted_run(**options):
    whole, resumed = run(run_dir="whole", **options), run(ckpt_path="out/run", **options)
    torch.testing.assert_close(
        checkpoint(resumed.directory)["state_dict"], checkpoint("whole")["state_dict"], rtol=0, atol=0
    )
    assert resumed.records["size"].history == whole.records["size"].history


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 5), (signal.SIGTERM, 5), (signal.SIGTERM, 7)])
def test_a_signal_saves_the_step_that_it_falls_in(number, step):
    with pytest.raises(ERRORS[number]) as stopped:
        run(AtStep(step, partial(signal.raise_signal, number)))
    assert getattr(stopped.value, "code", 130) == 128 + number
    assert files("out/run") == FILES
    assert (summary()["status"], summary()["steps"], checkpoint()["global_step"]) == ("interrupted", step + 1, step + 1)
    assert_resumes_to_the_uninterrupted_run()


def test_a_signal_waits_for_accumulated_gradients_to_be_applied():
    with pytest.raises(SystemExit):
        run(AtStep(2, partial(signal.raise_signal, signal.SIGTERM)), accumulate_grad_batches=2)
    assert checkpoint()["global_step"] == 3
    assert_resumes_to_the_uninterrupted_run(accumulate_grad_batches=2)


def test_a_second_ctrl_c_does_not_wait():
    with pytest.raises(KeyboardInterrupt):
        run(AtStep(5, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]))
    assert (summary()["status"], summary()["steps"], checkpoint()["global_step"]) == ("interrupted", 5, 4)


def test_the_users_own_handler_is_still_called():
    seen = []
    earlier = signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    try:
        with pytest.raises(SystemExit):
            run(AtStep(5, partial(signal.raise_signal, signal.SIGTERM)))
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert seen == [signal.SIGTERM]


def test_an_error_that_the_signal_caused_does_not_lose_the_checkpoint():
    def lose_a_loaders_worker():
        signal.raise_signal(signal.SIGTERM)
        raise RuntimeError("DataLoader worker is killed by signal: Terminated")

    with pytest.raises(SystemExit, match="143"):
        run(AtStep(6, lose_a_loaders_worker))
    assert checkpoint()["global_step"] == 6


@pytest.mark.parametrize("receiver", ["rank 1", "the parent"])
def test_a_signal_to_one_process_stops_all_ranks_at_one_step(receiver):
    def send():
        os.kill(os.getpid() if receiver == "rank 1" else multiprocessing.parent_process().pid, signal.SIGTERM)

    two = {"devices": 2, "strategy": "ddp_fork"}
    with pytest.raises(SystemExit, match="143"):
        run(AtStep(5, send, rank=1), max_epochs=1000, **two)
    assert summary()["status"] == "interrupted"
    assert 6 <= summary()["steps"] == checkpoint()["global_step"] < 4000


class Poison(Callback):
    def on_train_batch_start(self, trainer, model, *_):
        if trainer.global_step == 6:
            next(model.parameters()).data.fill_(math.nan)


@pytest.mark.parametrize("options", [{}, {"devices": 2, "strategy": "ddp_fork"}], ids=["one", "two"])
def test_a_run_that_reaches_nan_stops_and_keeps_its_last_good_checkpoint(options):
    with pytest.raises(DivergedError, match=r"last good checkpoint, of step 4, is out/run/checkpoints/last\.ckpt"):
        run(Poison(), max_epochs=1000, **options)
    assert (files("out/run"), summary()["status"]) == (FILES, "failed")
    assert summary()["steps"] <= 8
    assert all(weight.isfinite().all() for weight in checkpoint()["state_dict"].values())


def test_the_command_exits_with_an_error_when_the_loss_overflows(capsys):
    command = "fit --model MLP --model.hidden [4] --model.optimizer sgd --model.lr 1e6 --data SyntheticData"
    assert main([*command.split(), "--wandb=disabled", "--run_dir=out/run", "--trainer.accelerator=cpu"]) == 1
    assert "error: Training reached NaN or infinity" in capsys.readouterr().err
    assert (summary()["status"], "checkpoints" in files("out/run")) == ("failed", False)
    assert summary()["steps"] < 10


def test_weights_that_blow_up_behind_a_finite_training_loss_are_a_divergence():
    class DeadWhereItTrains(SupervisedData):
        input_shape = (1,)

        def load(self):
            return {"train": (-torch.ones(4, 1), torch.ones(4, 1)), "test": (torch.ones(4, 1), torch.ones(4, 1))}

    model = MLP(1, hidden=[4])
    with torch.no_grad():
        for layer in model.layers[1::2]:
            layer.weight.fill_(1e15)
    with pytest.raises(DivergedError):
        run(model=model, data=DeadWhereItTrains(repeats=2))
    assert math.isfinite(summary()["metrics"]["train/loss"]) and "checkpoints" not in files("out/run")


def test_a_nan_loss_that_the_module_skips_is_no_divergence():
    class Skips(MLP):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + (math.nan if batch_idx == 3 else 0.0)

    assert run(model=Skips(1, hidden=[4]), data=SyntheticData(batch_size=12)).steps == checkpoint()["global_step"] == 12
