"""A peak counts as learned only if the band that holds it agrees."""

import math

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.callbacks import FrequencySpectrum
from lfp_lightning.measure import TargetSpectrum
from lfp_lightning.measure.spectra.learning_times import peaks_in_bands, wave_errors
from lfp_lightning.measure.spectra.term_errors import TermErrors
from lfp_lightning.models import MLP
from lfp_lightning.report import summary

LINE = (torch.arange(256.0)[:, None] + 0.5) / 128 - 1
CLOUD = torch.rand(2048, 2, generator=torch.Generator().manual_seed(0)) * 2 - 1


def read(x, y, output, **options):
    spectrum, errors = TargetSpectrum(x, y(x), **options), TermErrors(x, y(x), 0 * y(x))
    return spectrum.compare(output(x)) | errors(output(x)), peaks_in_bands(spectrum, errors.bands) | {"threshold": 0.1}


def slow(x):
    return (math.pi * x[:, :1]).sin()


def fast(x):
    return (8 * math.pi * x[:, :1]).sin()


def tilt(x):
    """On [−1, 1], its coefficient at π is that of sin πx."""
    return math.pi / 2 * x[:, :1]


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (LINE, {}),
        (CLOUD[:, :1], {}),
        (CLOUD, {"frequencies": [math.pi], "direction": [1, 0]}),
        (CLOUD, {"frequencies": [[math.pi, 0]]}),
    ],
    ids=["grid", "scattered", "projection", "vector"],
)
def test_a_tilt_with_the_right_coefficient_is_not_the_wave(x, options):
    reading, context = read(x, lambda x: slow(x) + fast(x), lambda x: tilt(x) + fast(x), **options)
    assert reading["error"][0] < 0.1
    assert wave_errors(reading, context)[0] > 0.7


@pytest.mark.parametrize(("output", "learned"), [(slow, True), (tilt, False)])
def test_the_report_calls_the_wave_learned_but_not_the_tilt(output, learned):
    spectrum = FrequencySpectrum(forward=lambda model, x: output(x))
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=1,
        callbacks=[spectrum],
        logger=False,
        enable_checkpointing=False,
        limit_val_batches=0,
    )
    trainer.fit(MLP(1, hidden=[]), DataLoader(TensorDataset(LINE, slow(LINE)), 256))
    assert spectrum.history[-1]["error"].item() < 0.1
    assert summary([spectrum.record])["spectrum/learned"] == learned
    (logged,) = (value for key, value in spectrum.scalars(spectrum.history[-1]).items() if key.startswith("error_"))
    assert (logged < 0.1) == learned


def test_a_wave_is_learned_although_its_neighbour_in_the_band_is_missing():
    def wave(cycles):
        return lambda x: (cycles * math.pi * x).sin()

    reading, context = read(LINE, lambda x: wave(6)(x) + 2 * wave(9)(x), wave(6))
    assert context["peak_bands"][0] == context["peak_bands"][1]
    assert context["peak_shares"].tolist() == pytest.approx([0.2, 0.8], abs=1e-3)
    assert wave_errors(reading, context).tolist() == pytest.approx([0, 1], abs=1e-3)


def test_a_reading_with_no_bands_keeps_its_errors():
    assert wave_errors({"error": torch.tensor([0.05])}, {"threshold": 0.1}).tolist() == pytest.approx([0.05])
