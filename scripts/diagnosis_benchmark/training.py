"""Training a case under a real Trainer, once: its records and its test error are kept on disk."""

import hashlib
import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning import Trainer

from lfp_lightning.callbacks import FrequencySpectrum
from lfp_lightning.core.files import write_json
from lfp_lightning.record import Record, load_records, save_records
from lfp_lightning.report import Finding
from lfp_lightning.runs.assembly import quiet_lightning
from scripts.diagnosis_benchmark.cases import Case
from scripts.diagnosis_benchmark.problems import build

_READINGS = 20


def train(case: Case, cache: Path, *, watched: bool) -> tuple[list[Record], float]:
    """The spectra of training and held-out data, if ``watched``, and the error on the test points."""
    stem = cache / hashlib.sha256(repr((case, watched)).encode()).hexdigest()[:16]
    readings, result = stem.with_suffix(".pt"), stem.with_suffix(".json")
    if not result.exists():
        model, data = build(case)
        schedule = np.geomspace(1, case.steps, _READINGS).round().astype(int).tolist()
        size = None if case.problem in ("image", "pinn") else 512
        spectra = [
            FrequencySpectrum(schedule=schedule, probe_size=size, split="train"),
            FrequencySpectrum(schedule=schedule, probe_size=size, split="val", name="held_out"),
        ]
        spectra = spectra if watched else []
        with quiet_lightning():
            trainer = Trainer(
                accelerator="cpu",
                max_steps=case.steps,
                callbacks=[*spectra],
                num_sanity_val_steps=0,
                enable_model_summary=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                logger=False,
            )
            trainer.fit(model, data)
        with torch.no_grad():
            error = model.test_error(*data.points("test"))
        save_records([spectrum.record for spectrum in spectra], readings)
        write_json(result, {"test_error": error if math.isfinite(error) else None})
    error = json.loads(result.read_text())["test_error"]
    return load_records(readings), math.inf if error is None else error


def advised(case: Case, finding: Finding) -> Case | None:
    """The case with the finding's advice followed to the letter, or None if it gives no number to follow."""
    change = {key.rpartition("/advised_")[2]: float(value) for key, value in finding.details.items()}
    if not change:
        return None
    return replace(
        case,
        lr=change.get("rate", case.lr * change.get("rate_factor", 1)),
        steps=int(change.get("steps", case.steps)),
        scale=case.scale * change.get("scale_factor", 1),
        boundary_weight=case.boundary_weight * change.get("weight_factor", 1),
        examples=int(case.examples * change.get("data_factor", 1)),
    )
