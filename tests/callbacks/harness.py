"""One way to run every diagnostic, built in or plugin, and to compare the run with an unwatched one."""

import random

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from callbacks.fp_energy import FPEnergy
from callbacks.layer_spectra import LayerSpectra
from callbacks.sharpness import Sharpness
from lfp_lightning.callbacks import FrequencySpectrum, LearningForecast, LFPPrediction, LyapunovExponents
from lfp_lightning.testing.subject import Subject, subject_data

BUILT_IN = (FrequencySpectrum, LFPPrediction, LyapunovExponents)
PLUGINS = (FPEnergy, LayerSpectra, Sharpness)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class UndrawnLayerSpectra(LayerSpectra):
    """Drawing would take most of the matrix's time, and has tests of its own."""

    default_name = "layer_spectra"

    def figure(self):
        return None


def every_diagnostic(**options):
    forecast = LearningForecast(**{"every_n_epochs": 1} | options)
    return [*(make(**options) for make in (*BUILT_IN, FPEnergy, UndrawnLayerSpectra, Sharpness)), forecast]


def make_trainer(callbacks=(), package=pl, **settings):
    return package.Trainer(callbacks=list(callbacks), **({"accelerator": "cpu", "max_epochs": 2} | QUIET | settings))


def seed(value=0):
    torch.manual_seed(value)
    np.random.seed(value)  # noqa: NPY002
    random.seed(value)


def loader(size=47, batch_size=16, data_seed=0, **options):
    return DataLoader(subject_data(size, data_seed), batch_size, **({"shuffle": True} | options))


class Validated(Subject):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.training_step(batch, batch_idx), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)


def fit(callbacks=(), module=Subject, train=loader, val=None, ckpt_path=None, **settings):
    """Seeds, then builds and trains; returns the module, whose `.trainer` is the Trainer."""
    seed()
    model = module()
    make_trainer(callbacks, **settings).fit(model, train(), val and val(), ckpt_path=ckpt_path)
    return model


def assert_same_weights(one, other):
    states = ({k: v for k, v in model.state_dict().items() if torch.is_tensor(v)} for model in (one, other))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def assert_unnoticed(run, diagnostics, steps):
    """`run(callbacks)` gives bit-identical weights with and without the diagnostics, and each reads at `steps`."""
    assert_same_weights(run(diagnostics), run([]))
    for diagnostic in diagnostics:
        assert diagnostic.failures == []
        assert steps_of(diagnostic) == steps, diagnostic.name
        assert_readings_are_finite(diagnostic)


# An exponent is −∞ where no change gets through, and its error is ∞ from one input. NaN is never right.
_MAY_BE_INFINITE = ("top", "exponent_")


def assert_readings_are_finite(diagnostic):
    """Every logged number of every reading, so that one good value cannot hide a broken one."""
    assert diagnostic.history, diagnostic.name
    for reading in diagnostic.history:
        scalars = diagnostic.scalars(reading)
        broken = {
            k: v for k, v in scalars.items() if np.isnan(v) or (np.isinf(v) and not k.startswith(_MAY_BE_INFINITE))
        }
        assert scalars and not broken, (diagnostic.name, reading["step"], broken)


def largest(values):
    """`max` that gives NaN if any value is NaN, where Python's own passes over it."""
    return float(np.max(list(values)))


def steps_of(diagnostic):
    return [reading["step"] for reading in diagnostic.history]


def column(diagnostic, key):
    return [reading[key] for reading in diagnostic.history]
