"""A reading leaves no trace of what a step keeps, logs, saves or starts, and pays nothing for what is only held."""

import functools
import io
import itertools
import logging
import os
import random
import socket
import subprocess
import sys
import threading
import tracemalloc
from os import remove
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset

from lfp_lightning.callbacks import FrequencySpectrum, LyapunovExponents
from lfp_lightning.core.batches import sample
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.internals import unrecorded
from lfp_lightning.core.untouched import untouched
from lfp_lightning.observing.rehearsal import rehearsal
from lfp_lightning.observing.replaying import replay
from lfp_lightning.testing.subject import subject_data
from scripts import kept_state
from tests.callbacks.harness import assert_same_weights, fit, seed

BATCH = subject_data(8).tensors


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [2, 7, 13, 15, 21], ids=lambda case: str(kept_state.draw(case)))
def test_generated_runs_are_read_and_end_with_their_unwatched_weights(case):
    assert kept_state.fault(case) is None


class Doing(pl.LightningModule):
    """`work(self)` is part of each step, and may give a factor for the loss."""

    def __init__(self, work=lambda self: None, **state):
        super().__init__()
        self.net, self.work = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), work
        vars(self).update(state)

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1]) * (self.work(self) or 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


@pytest.mark.parametrize("kind", kept_state.KINDS)
@pytest.mark.parametrize("size", [10, 70_000])
def test_each_kind_of_state_goes_on_as_if_there_had_been_no_replay(kind, size):
    store, unread = (kept_state.Store(size, *kept_state.KINDS[kind]) for _ in range(2))
    model = Doing(lambda self: self.store(), store=store)
    assert store() == unread()
    with untouched(model):
        assert replay(model, BATCH).loss == replay(model, BATCH).loss
    assert [store(), store()] == [unread(), unread()]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.total = 0, torch.zeros(())

    def forward(self):
        self.calls += 1
        return self.total.add_(1) + self.calls


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: torch.jit.script(Counting()), lambda script: script().item()),
        (lambda: set(random.Random(0).sample(range(10**6), 50)), set.pop),
        (lambda: (random.random, np.random.rand), lambda draws: draws[0]() + draws[1]()),
        (lambda: io.BytesIO(bytes(range(1, 99))), lambda file: file.read(1)[0]),
        (lambda: functools.cache(lambda: random.random()), lambda cached: cached()),
    ],
    ids=["scripted module", "order of a set", "global generators by name", "file in memory", "cache"],
)
def test_state_that_is_in_no_attribute(make, use):
    def values(replays):
        seed()
        model = Doing(lambda self: use(self.state), state=make())
        return [([replay(model, BATCH) for _ in range(replays)], use(model.state))[1] for _ in range(3)]

    assert values(1) == values(0)


def peak_bytes(work):
    work()  # what is cached for good is not counted
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_what_is_only_held_or_indexed_is_not_copied():
    def work(self):
        return len(self.names[5]) * self.hparams.rate + self.images[3].sum() + len(self.names) + self.images.shape[0]

    names = ["a.jpg"] * 10**6
    model = Doing(work, names=names, images=np.zeros((10**4, 100)), other={"rows": [names.copy()]})
    model.hparams.update(rate=0.1, names=names.copy())
    assert peak_bytes(lambda: replay(model, BATCH)) < 10**6  # each of the four takes eight times that


class Rows(Dataset):
    def __init__(self, change):
        self.arrays, self.change = (np.ones((10**4, 100), "f"), np.ones((10**4, 1), "f")), change

    def __len__(self):
        return 10**4

    def __getitem__(self, index):
        x, y = (array[index] for array in self.arrays)
        return self.change(x), y


def test_a_datasets_arrays_are_not_copied_to_read_them():
    data = Rows(lambda x: x * 2)
    assert peak_bytes(lambda: sample(data, 4)) < 10**6
    assert data.arrays[0].flags.writeable


@pytest.mark.parametrize("change", [lambda x: np.multiply(x, 2, out=x), lambda x: torch.from_numpy(x).mul_(2)])
def test_a_dataset_that_writes_into_its_rows_is_put_back(change):
    data = Rows(change)
    assert (sample(DataLoader(data, 2), 4)[0] == 2).all()
    assert (data.arrays[0] == 1).all() and data.arrays[0].flags.writeable


def saving(self):
    folder = Path(self.logger.log_dir, "samples")
    folder.mkdir(parents=True, exist_ok=True)
    self.calls += 1
    torch.save(self.calls, folder / "next.pt")
    (folder / "next.pt").replace(folder / "last.pt")
    np.savetxt(folder / "last.txt", [self.calls])
    (folder / f"{self.calls}.txt").write_text("new")
    if self.calls > 1:
        remove(folder / f"{self.calls - 1}.txt")  # noqa: PTH107
    with (folder / "log.txt").open("a") as file:
        print(self.calls, file=file)
    print("step", self.calls)
    logging.getLogger("mine").warning("step %d", self.calls)
    self.logger.log_metrics({"calls": self.calls}, self.calls)
    assert isinstance(self.logger, CSVLogger)
    return torch.load(folder / "last.pt") / self.calls


def test_replays_leave_the_files_and_the_logs_of_an_unwatched_run(tmp_path, monkeypatch, capsys, caplog):
    def traces(name, callbacks):
        (folder := tmp_path / name).mkdir()
        monkeypatch.chdir(folder)
        caplog.clear()
        fit(callbacks, functools.partial(Doing, saving, calls=0), logger=CSVLogger("logs"))
        files = {str(path): path.read_bytes() if path.is_file() else None for path in Path().rglob("*")}
        metrics = files.pop("logs/lightning_logs/version_0/metrics.csv").decode()
        column = metrics.splitlines()[0].split(",").index("calls")
        logged = [row.split(",")[column] for row in metrics.splitlines() if row.split(",")[column]]
        printed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
        files = {name: content for name, content in files.items() if not name.endswith(".pt")}
        last = torch.load("logs/lightning_logs/version_0/samples/last.pt")
        return files, last, logged, printed, [record.message for record in caplog.records if record.name == "mine"]

    spectrum = FrequencySpectrum(strict=True, every_n_steps=2)
    unwatched = traces("unwatched", [])
    assert traces("watched", [spectrum]) == unwatched and unwatched[1] == len(unwatched[3]) == 6
    assert len(spectrum.history) == 4


def test_a_direct_wandb_log_is_of_the_run_alone():
    import wandb

    def work(self):
        wandb.log({"a": 1})
        self.log_elsewhere({"b": 1})
        wandb.run.log({"c": 1})

    try:
        with wandb.init() as run:
            fit([FrequencySpectrum(strict=True)], functools.partial(Doing, work, log_elsewhere=run.log))
            assert run.step == 3 * 6
    finally:
        wandb.teardown()


def test_a_summary_writer_gets_nothing_from_a_replay(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        model = Doing(lambda self: writer.add_scalar("a", 1.0))
        replay(model, BATCH)
        model.training_step(BATCH, 0)
    assert len(events.EventAccumulator(str(tmp_path)).Reload().Scalars("a")) == 1


def test_a_plugin_may_still_print_and_write_in_a_reading(tmp_path, capsys):
    with untouched(Doing()):
        print("mine")
        (tmp_path / "mine.txt").write_text("mine")
    assert capsys.readouterr().out == "mine\n" and (tmp_path / "mine.txt").exists()


def test_other_callbacks_hooks_remember_the_runs_batches_and_the_models_own_hooks_work():
    class Listener(pl.Callback):
        def on_fit_start(self, trainer, model):
            self.sizes, self.everywhere = [], []
            model.net[0].register_forward_hook(lambda _, inputs, __: self.sizes.append(len(inputs[0])))
            self.handle = nn.modules.module.register_module_forward_hook(lambda *_: self.everywhere.append(1))

        def teardown(self, *_, **__):
            self.handle.remove()

    def module():
        model = Doing(lambda self: 1 + self.seen.pop().mean(), seen=[])
        prune.l1_unstructured(model.net[0], "weight", 2)
        model.net[1].register_forward_hook(lambda _, __, output: model.seen.append(output))
        return model

    listeners, diagnostics = [Listener(), Listener()], [FrequencySpectrum(strict=True), LyapunovExponents(strict=True)]
    assert_same_weights(fit([listeners[0], *diagnostics], module), fit([listeners[1]], module))
    assert listeners[0].sizes == [16, 16, 15] * 2 and listeners[0].everywhere == listeners[1].everywhere


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda self: threading.Thread(target=self.done.append, args=[1]).start(), "starts a thread"),
        (lambda self: subprocess.run([sys.executable, "-V"]), "starts a process"),
        (lambda self: self.ends[0].send(b"x"), "uses a socket"),
        (lambda self: self.tick(), "iterator"),
    ],
)
def test_what_cannot_be_undone_is_refused_before_it_is_done(work, cause):
    ends, ticks = socket.socketpair(), itertools.count()
    with ends[0], ends[1]:
        model = Doing(work, done=[], ends=ends, tick=ticks.__next__)
        with pytest.raises(NotApplicableError, match=cause):
            replay(model, BATCH)
        ends[0].send(b"first")
        assert (model.done, next(ticks), ends[1].recv(9)) == ([], 0, b"first")


def test_what_another_thread_works_in_is_withheld():
    stop = threading.Event()
    (thread := threading.Thread(target=lambda: stop.wait())).start()
    try:
        store = kept_state.Store(10, *kept_state.KINDS["lock"])
        with pytest.raises(NotApplicableError, match="with another thread"):
            replay(Doing(lambda self: self.store(), store=store), BATCH)
        assert replay(Doing(store=store), BATCH).loss is not None  # held, and not used
    finally:
        stop.set()
        thread.join()
    assert store.items.calls == 0


def test_a_write_that_cannot_be_seen_is_not_passed_over_in_silence():
    model = Doing(total=torch.zeros(3))
    with pytest.raises(NotApplicableError, match=r"shape \(3,\)"), rehearsal(model), unrecorded():
        model.total.add_(1)


def test_nothing_stays_patched():
    before = (os.mkdir, open, sys.stdout, vars(threading.Thread)["start"], dict(vars(Doing)))
    with pytest.raises(NotApplicableError):
        replay(Doing(lambda self: 1 / 0), BATCH)
    assert (os.mkdir, open, sys.stdout, vars(threading.Thread)["start"], dict(vars(Doing))) == before
