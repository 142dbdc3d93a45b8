"""Training a problem under a real Trainer, and keeping what came of it on disk.

The scorers' training uses only the package's public names, so it runs on an earlier release too. With that release
unpacked in RELEASE: ``PYTHONPATH=RELEASE:. python -P -m scripts.bench.diagnosis ...``.
"""

import io
import json
import logging
import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

from pytorch_lightning import Callback, Trainer

from lfp_lightning.callbacks import Diagnostic
from lfp_lightning.record import Record, load_records, save_records
from scripts.bench.problem import Data, Module, Problem


@dataclass
class Outcome:
    """What a training left.

    Attributes:
        records: Those of the diagnostics that read anything.
        test_error: Infinite if the run diverged.
        passes: The cost of each kernel's forecast, in training passes over the probe.
    """

    family: str
    records: list[Record]
    test_error: float
    passes: list[float] = field(default_factory=list)


def fit(problem: Problem, callbacks: Sequence[Callback] = ()) -> Outcome:
    """Train on the CPU. What the callbacks print, and their report, are thrown away."""
    logging.disable(logging.INFO)  # Lightning announces each Trainer at length.
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        trainer = Trainer(
            accelerator="cpu",
            max_steps=problem.steps,
            max_epochs=-1,
            callbacks=list(callbacks),
            limit_val_batches=None if problem.val else 0,
            default_root_dir=folder,
            barebones=True,
        )
        trainer.fit(Module(problem), Data(problem))
    records = [one.record for one in callbacks if isinstance(one, Diagnostic) and (one.history or one.failures)]
    error = problem.test_error()
    return Outcome(problem.family, records, error if math.isfinite(error) else math.inf)


def cached(stem: Path, train: Callable[[], Outcome]) -> Outcome:
    """The outcome in ``stem``.pt and ``stem``.json, which is trained only if it is not there yet."""
    readings, rest = stem.with_name(f"{stem.name}.pt"), stem.with_name(f"{stem.name}.json")
    if not rest.exists():
        outcome = train()
        stem.parent.mkdir(parents=True, exist_ok=True)
        save_records(outcome.records, readings)
        rest.write_text(json.dumps({key: value for key, value in vars(outcome).items() if key != "records"}))
    return Outcome(records=load_records(readings), **json.loads(rest.read_text()))
