from pathlib import Path

import pytest
import yaml

from lfp_lightning.cli.fit_settings import FitSettings
from lfp_lightning.models import DeepNarrowNet

CONFIGS = Path(__file__).parents[2] / "configs"


def settings(command):
    return FitSettings(command.split())


def test_later_settings_override_earlier_ones():
    Path("mine.yaml").write_text("model: {init_args: {lr: 0.1, activation: tanh}}\nlyapunov: null\n")
    run = settings("--preset parity --config mine.yaml --model.lr 0.2 --data.in_features 8 --spectrum.probe_size 9")
    assert dict(run.model.hparams).items() >= {"lr": 0.2, "activation": "tanh", "in_features": 8}.items()
    assert [callback.name for callback in run.callbacks()] == ["spectrum", "lfp", "forecast", "held_out"]
    assert run.callbacks()[0].options.probe_size == 9


def test_another_model_or_data_set_gets_none_of_the_presets_arguments():
    assert settings("--preset synthetic --model DeepNarrowNet").model.width == DeepNarrowNet().width
    assert settings("--preset parity --data SyntheticData").datamodule.n_train == 48


@pytest.mark.parametrize(
    ("command", "epochs", "steps"),
    [
        ("--preset parity", 40, -1),
        ("--preset parity --trainer.max_steps 17000", None, 17000),
        ("--model MLP --data ParityData", 20, -1),
    ],
)
def test_a_limit_of_the_users_replaces_the_presets(command, epochs, steps):
    options = settings(command).trainer_options()
    assert (options["max_epochs"], options["max_steps"]) == (epochs, steps)


def test_a_listed_callback_replaces_the_diagnostic_of_its_name():
    run = settings("--preset parity --trainer.callbacks+=LyapunovExponents --trainer.callbacks.k=3")
    assert [callback.k for callback in run.callbacks() if callback.name == "lyapunov"] == [3]


def test_the_saved_settings_read_back_as_they_are():
    saved = settings("--preset synthetic --model.width 64 --lfp null").as_dict()
    Path("config.yaml").write_text(yaml.safe_dump(saved))
    assert settings("--config config.yaml").as_dict() == saved


def test_print_config_shows_what_would_run(capsys):
    with pytest.raises(SystemExit, match="0"):
        settings("--preset parity --print_config")
    assert yaml.safe_load(capsys.readouterr().out)["trainer"]["max_epochs"] == 40


def test_the_multi_gpu_config_goes_with_a_preset():
    options = FitSettings(["--preset=cifar10", f"--config={CONFIGS / 'multi_gpu.yaml'}"]).trainer_options()
    assert (options["accelerator"], options["strategy"], options["max_epochs"]) == ("gpu", "ddp", 10)


def test_a_target_function_is_named_by_its_import_path():
    x, y = settings("--preset synthetic --data.target torch.sign").datamodule.points()
    assert y.equal(x.sign())


def test_the_held_out_spectrum_takes_the_spectrums_arguments_and_goes_with_it():
    first, *_, second = settings("--preset synthetic --spectrum.threshold 0.3").callbacks()
    assert (first.options.split, second.name, second.options.split, second.threshold) == (None, "held_out", "val", 0.3)
    for off in ("--spectrum null", "--held_out false"):
        assert "held_out" not in [callback.name for callback in settings(f"--preset synthetic {off}").callbacks()]
