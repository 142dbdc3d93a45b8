"""The base class: schedules, probes, monitors, failures and configuration errors."""

import copy
import math
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import TensorDataset

from lfp_lightning.callbacks import Diagnostic, FrequencySpectrum
from lfp_lightning.testing.subject import Subject, subject_data
from tests.callbacks.harness import (
    Validated,
    assert_same_weights,
    column,
    every_diagnostic,
    fit,
    loader,
    make_trainer,
    steps_of,
)

X, Y = subject_data().tensors


class Returns(Diagnostic):
    def __init__(self, function=lambda model, probe: {"value": 1.0}, **options):
        super().__init__(**options)
        self.function = function

    def measure(self, model, probe):
        self.probe = probe
        return self.function(model, probe)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [0, 3, 6, 9, 12, 15]),
        ({"every_n_epochs": 2}, [0, 6, 12, 15]),
        ({"every_n_steps": 4}, [0, 4, 8, 12, 15]),
        ({"schedule": [7, 2, 100]}, [0, 2, 7, 15]),
        ({"every_n_epochs": None}, [0, 15]),
        ({"schedule": "log"}, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 15]),
    ],
)
def test_schedules(options, steps):
    diagnostic = Returns(**options)
    fit([diagnostic], max_epochs=5)
    assert steps_of(diagnostic) == steps
    assert column(diagnostic, "epoch") == [step // 3 for step in steps]


def test_the_probe_is_rows_of_the_chosen_split_after_the_transfer_hooks():
    class Doubling(Validated):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return 2 * batch[0], batch[1]

    train, val = Returns(probe_size=5), Returns(split="val")
    fit([train, val], Doubling, val=partial(loader, 21, data_seed=1), max_steps=1)
    assert (train.probe.x[:, None] == 2 * X).all(2).sum() == 5
    assert torch.equal(val.probe.x, 2 * subject_data(21, 1).tensors[0])


@pytest.mark.parametrize("probe", [(X, Y), [X.numpy(), Y.double().numpy()], TensorDataset(X, Y), {"x": X, "y": Y}])
def test_forms_of_a_probe(probe):
    reading = Returns(lambda model, probe: {"x": probe.x, "y": probe.y.float()}).read(Subject(), probe)
    torch.testing.assert_close((reading["x"], reading["y"]), (X, Y))


def test_readings_become_plain_copies():
    values = {"a": np.float32(2), "b": np.arange(2), "c": torch.tensor(3), "d": Path("x"), "e": [np.int64(1)], "f": 1j}
    model = Subject()
    reading = Returns(lambda model, _: values | {"weight": model.net[0].weight}).read(model, X)
    assert [type(reading[key]) for key in values] == [float, torch.Tensor, int, str, list, torch.Tensor]
    assert reading["weight"].data_ptr() != model.net[0].weight.data_ptr()


def test_a_careless_plugin_cannot_change_the_run():
    def careless(model, probe):
        model.train()
        with torch.enable_grad():
            model(probe.x + torch.randn_like(probe.x)).sum().backward()
        torch.manual_seed(5)
        return {}

    run = partial(fit, accumulate_grad_batches=2)
    assert_same_weights(run([Returns(careless, every_n_steps=1)]), run())


def test_embeddings_that_rescale_themselves_are_put_back():
    model = nn.Embedding(5, 3, max_norm=0.1)
    before = copy.deepcopy(model)
    Returns(lambda model, probe: {"size": model(probe.x).norm()}).read(model, torch.arange(5))
    assert_same_weights(model, before)


def test_diagnostics_can_be_pickled_after_a_run():
    diagnostics = every_diagnostic()
    fit(diagnostics, max_steps=1)
    assert [steps_of(copied) for copied in pickle.loads(pickle.dumps(diagnostics))] == [[0, 1]] * len(diagnostics)


@pytest.mark.parametrize(
    ("settings", "saving"),
    [({}, {}), ({"check_val_every_n_epoch": 2}, {}), ({"val_check_interval": 2}, {}), ({}, {"every_n_train_steps": 2})],
)
def test_a_monitor_sees_the_value_of_the_weights_it_saves(settings, saving):
    spectrum = FrequencySpectrum(schedule=[], split="val")
    saver = ModelCheckpoint(".", monitor="spectrum/low_error", save_top_k=-1, **saving)
    callbacks = [EarlyStopping("spectrum/low_error", patience=99), spectrum, saver]
    fit(callbacks, Validated, val=loader, enable_checkpointing=True, max_epochs=4, **settings)
    assert len(saver.best_k_models) >= 2
    for path, score in saver.best_k_models.items():
        assert float(score) == spectrum.read(Validated.load_from_checkpoint(path), (X, Y))["low_error"]


@pytest.mark.parametrize("value", [-math.inf, math.nan])
def test_a_value_that_is_not_finite_stops_no_run(value):
    diagnostic = Returns(lambda *_: {"value": value})
    monitors = [EarlyStopping("returns/value", patience=9), ModelCheckpoint(".", monitor="returns/value", mode="max")]
    model = fit([diagnostic, *monitors], Validated, val=loader, enable_checkpointing=True, max_epochs=3)
    assert model.trainer.global_step == 9


class Poison(pl.Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            pl_module.net[0].weight.data.fill_(math.nan)


def test_nan_weights_warn_once_and_are_recorded():
    diagnostics = every_diagnostic()
    with pytest.warns(RuntimeWarning, match="weights hold NaN") as caught:
        model = fit([Poison(), *diagnostics], max_epochs=3)
    assert model.trainer.global_step == 9
    assert sum("weights hold NaN" in str(warning.message) for warning in caught) == len(diagnostics)
    for diagnostic in diagnostics:
        failed = [6, 7, 8, 9] if diagnostic.name == "forecast" else [6, 9]  # It measures between its readings too.
        assert (steps_of(diagnostic), [failure["step"] for failure in diagnostic.failures]) == ([0, 3], failed)
    with pytest.raises(FloatingPointError, match=r"net\.0\.weight"):
        fit([Poison(), FrequencySpectrum(strict=True)])


def test_reading_resumes_after_running_out_of_memory():
    def sometimes(model, probe):
        model.train()
        if model.global_step == 3:
            raise torch.OutOfMemoryError("out of memory")
        return {}

    diagnostic = Returns(sometimes)
    with pytest.warns(RuntimeWarning, match="out of memory"):
        assert_same_weights(fit([diagnostic]), fit())
    assert steps_of(diagnostic) == [0, 6]


def test_failed_step_work_ends_the_readings_for_good():
    class Stumbles(Returns):
        def after_step(self, model, optimizer):
            assert model.global_step != 4

    first, resumed = Stumbles(), Stumbles()
    with pytest.warns(RuntimeWarning, match="no more readings"):
        fit([first]).trainer.save_checkpoint("run.ckpt")
    fit([resumed], max_epochs=3, ckpt_path="run.ckpt")
    assert steps_of(first) == steps_of(resumed) == [0, 3]
    assert len(resumed.failures) == 1


def test_a_state_that_goes_bad_never_breaks_the_checkpoint():
    class Hoarder(Returns):
        def measure(self, model, probe):
            self.context["mean"] = np.float64(1) if model.global_step < 6 else object()
            return {}

        def get_state(self):
            return {"kept": object() if len(self.history) > 1 else None}

    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    with pytest.warns(RuntimeWarning, match="cannot hold safely"):
        model = fit([Hoarder(), saver], enable_checkpointing=True)
    Subject.load_from_checkpoint("epoch=0.ckpt", weights_only=True)
    assert_same_weights(Subject.load_from_checkpoint("epoch=1.ckpt", weights_only=True), model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every_n_steps": 0}, "every_n_steps"),
        ({"schedule": "linear"}, "'log' or a list"),
        ({"schedule": [1.5]}, "whole number"),
        ({"split": "test"}, "'train' or 'val'"),
        ({"probe": X, "split": "val"}, "only one"),
        ({"probe_size": -1}, "probe_size"),
        ({"forward": "net"}, "lambda model, x"),
        ({"name": ""}, "name"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        Returns(**options)


@pytest.mark.parametrize(
    ("diagnostics", "settings", "message"),
    [
        ([FrequencySpectrum(unpack=lambda batch: "text")], {}, "unpack="),
        ([FrequencySpectrum(probe=X)], {}, "target="),
        ([FrequencySpectrum(frequencies=[[1, 2, 3]])], {}, "2 components"),
        ([FrequencySpectrum(split="val")], {}, "has none"),
        ([FrequencySpectrum(probe=(X[:, :1], Y))], {}, "Could not call the model.*forward="),
        ([FrequencySpectrum(probe=(X, Y[:5]))], {}, "47 inputs and 5 targets"),
        ([FrequencySpectrum(probe=(X, X))], {}, "Cannot compare"),
        ([Returns(name="a"), Returns(name="a")], {}, "own name="),
        ([Returns(lambda *_: {"x": object()})], {}, r"reading\['x'\] is a object"),
        ([Returns(lambda *_: 3.0)], {}, "must return a dict"),
    ],
)
def test_configuration_errors_come_before_the_first_step(diagnostics, settings, message):
    trainer = make_trainer(diagnostics)
    with pytest.raises(ValueError, match=message):
        trainer.fit(settings.get("module", Subject)(), settings.get("train", loader)())
    assert trainer.global_step == 0
