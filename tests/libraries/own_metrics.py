"""Training under ``diagnostics()``, so that its last figures can be set beside a library's own."""

import lightning.pytorch as pl
import pytest

from lfp_lightning import report
from lfp_lightning.callbacks import diagnostics
from tests.callbacks.harness import QUIET, assert_same_weights, seed


def close_to(expected):
    return pytest.approx([*map(float, expected)] if isinstance(expected, list) else float(expected), rel=1e-4)


def trainer(callbacks, steps):
    return pl.Trainer(max_steps=steps, max_epochs=-1, callbacks=callbacks, accelerator="cpu", **QUIET)


def watched(train):
    """The module that `train(callbacks)` gives, its two spectra and the diagnosis. Watching must change nothing."""
    callbacks, models = diagnostics(), []
    for some in (callbacks, []):
        seed()
        models.append(train(list(some)))
    assert_same_weights(*models)
    spectrum, held_out = callbacks[:2]
    assert spectrum.failures == held_out.failures == []
    assert spectrum.context["reproduced_until"] > 0
    assert spectrum.history[-1]["explained"] == close_to(1)
    diagnosis = report.findings([one.record for one in callbacks[:4]])[0]
    assert diagnosis.key == "spectrum/diagnosis"
    return models[0], spectrum, held_out, diagnosis
