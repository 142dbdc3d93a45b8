import pytest
from pytorch_lightning.accelerators import MPSAccelerator

from lfp_lightning.cli.fit_settings import FitSettings
from lfp_lightning.runs.devices import with_default_devices
from tests.runs.helpers import run


@pytest.mark.parametrize(
    ("words", "environment", "devices"),
    [
        ("", {}, 1),
        ("--trainer.accelerator gpu", {}, 1),
        ("--trainer.devices auto", {}, "auto"),
        ("--trainer.devices 4", {}, "4"),
        ("--trainer.strategy ddp", {}, "auto"),
        ("", {"WORLD_SIZE": "8"}, "auto"),
        ("", {"SLURM_NTASKS": "8"}, "auto"),
    ],
)
def test_a_preset_takes_one_device_unless_asked(words, environment, devices, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert FitSettings(["--preset=parity", *words.split()]).trainer_options()["devices"] == devices


@pytest.mark.parametrize(
    ("options", "accelerator"),
    [
        ({}, None),
        ({"precision": "64-true"}, "cpu"),
        ({"devices": 2}, "cpu"),
        ({"accelerator": "mps", "devices": 2}, "mps"),
    ],
)
def test_a_mac_falls_back_on_its_cpu_for_what_its_gpu_cannot_do(options, accelerator, monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", lambda: True)
    assert with_default_devices(options).get("accelerator") == accelerator


@pytest.mark.parametrize(
    ("options", "line"), [({}, "cpu"), ({"devices": 2, "strategy": "ddp_fork"}, "cpu, in 2 processes")]
)
def test_a_run_names_its_device(options, line, capsys):
    run(max_epochs=1, **options)
    assert f"\nDevice: {line}\n" in capsys.readouterr().out
