"""Each plain script sets up the very run of its preset."""

import runpy
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from lfp_lightning.callbacks import LearningForecast
from lfp_lightning.cli.fit_settings import PRESETS, FitSettings
from lfp_lightning.runs import train
from tests.data.class_folders import write_class_folders

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.parametrize("preset", PRESETS)
def test_the_script_trains_as_its_preset_does(preset, monkeypatch):
    write_class_folders("data")
    script = SCRIPTS / f"train_{preset}.py"
    monkeypatch.setattr("sys.argv", [str(script)])
    monkeypatch.setattr("lfp_lightning.runs.train", script_train := Mock())
    runpy.run_path(str(script), run_name="__main__")
    (model, data), options = script_train.call_args
    settings = FitSettings([f"--preset={preset}"])

    (limit,) = options.keys() & {"max_epochs", "max_steps"}
    assert options[limit] == settings.trainer_options()[limit]
    assert len(data.train_dataloader()) == len(settings.datamodule.train_dataloader())
    assert model.lr == settings.model.lr
    torch.testing.assert_close(model.state_dict(), settings.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(data.points(), settings.datamodule.points(), rtol=0, atol=0)
    for forecast in (callback for callback in options["callbacks"] if isinstance(callback, LearningForecast)):
        forecast.method = "extrapolation"  # A kernel on the whole picture takes ten seconds, and is tested elsewhere.
    result = train(model, data, **{**options, "max_steps": 1, "wandb": "disabled"})
    assert list(result.records) == [callback.name for callback in settings.callbacks()]
