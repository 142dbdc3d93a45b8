"""Peak memory under ``diagnostics()``, and whether training ends under a cap: ``python -m scripts.bench.memory``.

Each run is a new process, whose whole peak counts. A cap is on its data segment, so this needs Linux.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import resource
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

SHAPES = {"3 × 512 × 512": (3, 512, 512), "64³": (1, 64, 64, 64)}
CAPS, ITEMS, BATCH, STEPS = (1.1, 1.5, 2, 4, 16), 64, 2, 2


class _Fields(Dataset):
    def __init__(self, shape: tuple[int, ...], items: int) -> None:
        self._shape, self._items = shape, items

    def __len__(self) -> int:
        return self._items

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x = torch.randn(self._shape, generator=torch.Generator().manual_seed(index))
        return x, (x + x.roll(1, -1) + x.roll(1, -2)).tanh()


class _Module(pl.LightningModule):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        layer = nn.Conv2d if len(shape) == 3 else nn.Conv3d
        self.net = nn.Sequential(layer(shape[0], 8, 3, padding=1), nn.Tanh(), layer(8, shape[0], 3, padding=1))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


class Outcome(NamedTuple):
    """A run's peaks in MB, and by diagnostic the readings that it took."""

    resident: float
    data: float
    readings: dict[str, int]


def _note_data_sizes(sizes: list[int]) -> None:
    """The system keeps the peak of the resident size, and not of this."""
    while True:
        sizes.append(int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize())
        time.sleep(0.002)


def _train(shape: tuple[int, ...], items: int, watched: bool, cap: float | None) -> Outcome:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sizes, callbacks = [0], []
    if not watched:
        threading.Thread(target=_note_data_sizes, args=(sizes,), daemon=True).start()
    if cap is not None:
        resource.setrlimit(resource.RLIMIT_DATA, (int(cap * 1e6), -1))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if watched:
            from lfp_lightning.callbacks import diagnostics

            callbacks = list(diagnostics(report_path=Path(folder, "report.html")))
        trainer = pl.Trainer(accelerator="cpu", max_steps=STEPS, callbacks=list(callbacks), barebones=True)
        train, held_out = (DataLoader(_Fields(shape, count), BATCH) for count in (items, items // 4))
        trainer.fit(_Module(shape), train, held_out)
    assert trainer.global_step == STEPS
    readings = {r.name: len(r.history) for one in callbacks if (r := getattr(one, "record", None))}
    return Outcome(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, max(sizes) / 1e6, readings)


def run(shape: tuple[int, ...], items: int = ITEMS, *, watched: bool = True, cap: float | None = None) -> Outcome:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_train, shape, items, watched, cap).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["peak", "caps"], help="peak, caps, or by default both")
    parts, missed = parser.parse_args().parts, 0
    for name, shape in SHAPES.items():
        bare = run(shape, watched=False)
        print(f"{name}: {bare.resident:.0f} MB unwatched, so {(allowed := 1.5 * bare.resident + 200):.0f} are allowed")
        for items in (ITEMS, 10 * ITEMS) if "peak" in parts else ():
            watched = run(shape, items)
            missed += watched.resident > allowed or min(watched.readings.values()) < 2
            print(f"  {items} items: {watched.resident:.0f} MB, with readings {watched.readings}", flush=True)
        for cap in CAPS if "caps" in parts else ():
            try:
                print(f"  Capped at {cap}×: finished, with {run(shape, cap=cap * bare.data).readings}", flush=True)
            except Exception as error:
                missed += 1
                print(f"  Capped at {cap}×: FAILED, {type(error).__name__}: {error}", flush=True)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
