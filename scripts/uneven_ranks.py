"""Seeded runs on two and three ranks that differ, unwatched and watched: ``python -m scripts.uneven_ranks``.

None may hang, and each rank must end with its unwatched weights. The ranks are forked, so this needs Linux and no GPU.
"""

import argparse
import logging
import os
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from lightning_fabric.plugins.environments.lightning import LightningEnvironment, find_free_network_port
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import CSVLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lfp_lightning.callbacks import (
    Diagnostic,
    FrequencySpectrum,
    LearningForecast,
    LFPPrediction,
    LyapunovExponents,
    NotApplicableError,
    diagnostics,
)

BATCH, STEPS = 8, 8
SITES = (
    "observing.observation:Observation.__init__",
    "observing.observation:Observation.look",
    "observing.term:Term.values",
    "measure.spectra.bands:Bands.report",
    "forecasting.tracker:Tracker.measure",
    "callbacks:LyapunovExponents.prepare",
    "callbacks:LyapunovExponents.scalars",
    "callbacks:LFPPrediction.before_batch",
    "callbacks:FrequencySpectrum.choose_probe",
)
ERRORS = (RuntimeError, torch.OutOfMemoryError, NotApplicableError, FloatingPointError)
_COMMON = ("nothing", "saves samples", "refuses eval mode", "has other targets", "averages at the end", "has one more")
ACTIONS = (*_COMMON, *_COMMON, "has none")  # which takes a timeout, so it is drawn less often


@dataclass(frozen=True)
class Run:
    """What a seed draws. The ``odd`` rank takes the ``action``, and has any empty loader and the failure."""

    batches: tuple[int, ...]  # in each rank's shard
    odd: int = 0
    streams: bool = False
    validation: str = "none"
    action: str = "nothing"
    gathers: bool = False
    accumulation: int = 1
    callbacks: str = "diagnostics"
    failure: tuple[str, int, type[Exception]] | None = None  # where, at which call, and what is raised
    timeout: int = 40  # seconds, of the run's own group

    @classmethod
    def of(cls, seed: int) -> "Run":
        draw = random.Random(seed)
        ranks, accumulation = draw.choice((2, 2, 3)), draw.choice((1, 1, 2))
        failure = draw.choice(SITES), draw.choice((1, 1, 2, 3, 5, 9)), draw.choice(ERRORS)
        return cls(
            tuple(accumulation * draw.randint(2, 5) for _ in range(ranks)),
            draw.randrange(ranks),
            draw.random() < 0.3,
            draw.choice(("none", "shards", "empty on one rank", "stream", "stream that is empty on one rank")),
            draw.choice(ACTIONS),
            draw.random() < 0.1,
            accumulation,
            draw.choice(("diagnostics", "diagnostics", "with the twin", "each epoch")),
            failure if draw.random() < 0.6 else None,
        )


class _Stream(IterableDataset):
    def __init__(self, points: TensorDataset) -> None:
        self._points = points

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        return (self._points[index] for index in range(len(self._points)))


def _loader(batches: int, seed: int, *, streams: bool) -> DataLoader:
    x = torch.rand(batches * BATCH, 1, generator=torch.Generator().manual_seed(seed)) * 6 - 3
    points = TensorDataset(x, x.sin())
    return DataLoader(_Stream(points) if streams else points, BATCH)


class _Module(pl.LightningModule):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.net = run, nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
        self.allow_zero_length_dataloader_with_multiple_devices = True

    def takes(self, action: str) -> bool:
        return self.run.action == action and self.global_rank == self.run.odd

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        if self.takes("saves samples") and self.logger is not None:
            Path(str(self.logger.log_dir), "samples").mkdir(parents=True, exist_ok=True)
        if self.takes("refuses eval mode") and not self.training:
            raise ValueError("This step is for training only.")
        output = self.net(batch[0])
        loss = F.mse_loss(output, batch[1] + 0.01 * self.global_step * self.takes("has other targets"))
        if self.run.gathers:
            loss = loss + 0.1 * torch.as_tensor(self.all_gather(output, sync_grads=True)).mean() ** 2
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


class _Started(LightningEnvironment):
    creates_processes_externally = True

    def teardown(self) -> None:
        pass


def _callbacks(run: Run, rank: int) -> list[Diagnostic]:
    chosen = [one for one in diagnostics(lfp=run.callbacks == "with the twin") if isinstance(one, Diagnostic)]
    if run.callbacks == "each epoch":
        chosen = [FrequencySpectrum(), LearningForecast(every_n_epochs=1), LyapunovExponents(), LFPPrediction()]
    if run.action == "has none" and rank == run.odd:
        return []
    return chosen + [FrequencySpectrum(name="odd")] * (run.action == "has one more" and rank == run.odd)


def _planted(run: Run, rank: int) -> AbstractContextManager[object]:
    if run.failure is None or rank != run.odd:
        return nullcontext()
    (site, at, error), calls = run.failure, count(1)
    owner, _, name = f"lfp_lightning.{site}".rpartition(".")
    real = getattr(resolve_name(owner), name)

    def failing(*args: object, **kwargs: object) -> object:
        if next(calls) == at:
            raise error("planted")
        return real(*args, **kwargs)

    return patch.object(resolve_name(owner), name, failing)


def _train(run: Run, rank: int, callbacks: list[Diagnostic]) -> Tensor:
    torch.manual_seed(0)
    module, is_empty = _Module(run), "empty" in run.validation and rank == run.odd
    held_out = _loader((1 + rank) * (not is_empty), 9 + rank, streams="stream" in run.validation)

    def average(*_: object) -> None:
        next(module.parameters()).data.mul_(0.5 if module.takes("averages at the end") else 1)

    pl.Trainer(
        accelerator="cpu",
        devices=len(run.batches),
        strategy=pl.strategies.DDPStrategy(cluster_environment=_Started(), timeout=timedelta(seconds=run.timeout)),
        use_distributed_sampler=False,
        max_steps=STEPS,
        accumulate_grad_batches=run.accumulation,
        callbacks=[*callbacks, LambdaCallback(on_train_end=average)],
        logger=CSVLogger("."),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, _loader(run.batches[rank], rank, streams=run.streams), None if run.validation == "none" else held_out)
    return nn.utils.parameters_to_vector(module.parameters())


def _on_a_rank(rank: int, run: Run, folder: str, port: int) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    os.chdir(folder)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    unwatched, callbacks = _train(run, rank, []), _callbacks(run, rank)
    with _planted(run, rank):
        assert torch.equal(_train(run, rank, callbacks), unwatched), f"Rank {rank} ended with other weights."
    torch.distributed.barrier()
    said = {one.name: ([r["step"] for r in one.history], [f["error"] for f in one.failures]) for one in callbacks}
    torch.save(said, f"{rank}.pt")


def outcome(run: Run) -> dict[str, tuple[list[int], list[str]]]:
    """By diagnostic, the steps that rank 0 read and its failures. It raises if a rank hangs, fails or was changed."""
    with tempfile.TemporaryDirectory() as folder:
        arguments, deadline = (run, folder, find_free_network_port()), time.monotonic() + 3 * run.timeout
        ranks = torch.multiprocessing.start_processes(
            _on_a_rank, arguments, len(run.batches), False, start_method="fork"
        )
        while not ranks.join(1):
            if time.monotonic() > deadline:
                for process in ranks.processes:
                    process.kill()
                raise TimeoutError("The ranks hung.")
        return torch.load(Path(folder, "0.pt"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=100)
    arguments, failed, read, timed_out = parser.parse_args(), 0, 0, 0
    torch.set_num_threads(1)
    torch.optim.Adam([nn.Parameter(torch.ones(1))])  # which imports much, once for all the ranks
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.runs):
        try:
            steps, errors = outcome(Run.of(seed)).get("spectrum", ([], []))
            read += STEPS in steps
            timed_out += any("did not come" in error for error in errors)
            print(f"{seed}: read at {steps}. {errors[0][:150] if errors else ''}", flush=True)
        except Exception as error:
            failed += 1
            print(f"{seed}: FAILED {Run.of(seed)}\n{error}", flush=True)
    print(f"{failed} of {arguments.runs} failed. The spectrum read to the end in {read}, and timed out in {timed_out}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
