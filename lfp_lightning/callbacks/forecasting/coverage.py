"""How a probe stands to the training data: all of it or a sample, and one batch or many."""

from typing import Any

import pytorch_lightning as pl

from lfp_lightning.callbacks.engine.run_data import RunData
from lfp_lightning.callbacks.probe import Probe
from lfp_lightning.callbacks.spectra.whole_domain import whole_domain
from lfp_lightning.core.structures import tensors_in
from lfp_lightning.forecasting.tracker import Coverage

_MOST_GROWTH, _FEW_VALUES = 4, 1 << 20  # of the sample, which a budget may have kept small
_NEARLY_ALL = 0.9


def widened(sample: Probe, data: RunData) -> Probe:
    """All the points instead of ``sample``, if they are few, or if the spectrum takes them all."""
    count, size = data.count(sample.source), len(sample.x)
    if count is not None and size < count <= _MOST_GROWTH * size and count * sample.x[0].numel() <= _FEW_VALUES:
        return data.probe(sample.source, None)
    return whole_domain(data, sample, both_splits=False)


def coverage_of(probe: Probe, trainer: pl.Trainer, data: RunData) -> Coverage:
    """The same on every rank. The probe has an observation."""
    assert probe.observation is not None
    rows, count = probe.observation.rows, data.count("train")
    sample = count is None or rows < _NEARLY_ALL * count or data.is_stream("train")
    if sample and len(probe.observation.batches) == 1:
        # A dataset may serve the same full batch many times an epoch. A larger probe then holds nothing new.
        larger = data.probe("train", 3 * rows).observation
        sample = larger is None or larger.rows > rows
    an_update = trainer.strategy.broadcast(_size(data.first_batch)) * trainer.world_size
    return Coverage(sample, _size(probe.observation.batches) / max(1, an_update * trainer.accumulate_grad_batches))


def _size(batch: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))
