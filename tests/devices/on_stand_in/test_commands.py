import json
from pathlib import Path

import pytest
import torch
import yaml

from lfp_lightning.callbacks import Diagnostic
from lfp_lightning.cli import fit_settings, main
from lfp_lightning.record import load_records
from lfp_lightning.testing import check_plugin
from lfp_lightning.testing.processes import can_fork
from tests.data.class_folders import write_class_folders
from tests.devices.stand_in.device import DEVICE, like
from tests.devices.stand_in.trainers import auto_is_fake

SHORTER = {
    "synthetic": "--model.width 512 --data.repeats 3 --trainer.max_epochs 1",
    "parity": "--model.hidden [16,8] --data.repeats 2 --trainer.max_epochs 1",
    "cifar10": "--data.data_dir images --model.channels [4,4] --trainer.max_epochs 1",
}


def readings(run_dir):
    records = load_records(Path(run_dir, "readings.pt"))
    assert all(not record.failures or "forward-mode" in record.context["stood_down"] for record in records)
    return {record.name: record.history for record in records}


@pytest.mark.parametrize("preset", SHORTER)
def test_a_preset_reads_as_on_the_cpu(preset, kind, capsys):
    write_class_folders()
    command = ["fit", f"--preset={preset}", "--wandb=disabled", *SHORTER[preset].split()]
    assert main([*command, "--run_dir=cpu", "--trainer.accelerator=cpu"]) == 0
    with auto_is_fake():
        assert main([*command, "--run_dir=device"]) == 0
    assert "\nDevice: fake:0\n" in capsys.readouterr().out
    found, expected = readings("device"), readings("cpu")
    for name, key in [("spectrum", "low_error"), ("lyapunov", "exponents"), ("lfp", "gap")]:
        if name == "lfp" and kind == "mac" and preset != "synthetic":  # The twin needs forward-mode rules.
            continue
        torch.testing.assert_close(found[name][-1][key], expected[name][-1][key], rtol=1e-2, atol=1e-4)


def test_the_image_preset_runs_on_a_mac():
    command = "fit --preset=image --wandb=disabled --run_dir=run --data.size=16 --trainer.max_steps=2"
    with auto_is_fake(), like(float64=False, forward_rules=False):
        assert main(command.split()) == 0
    assert all(readings("run").values())


def test_the_demo_agrees_with_its_forecast_on_a_mac(capsys, monkeypatch):
    """Only as far as the first wave, since every operation on the stand-in is a call of Python."""
    preset = yaml.safe_load((fit_settings._PRESET_DIR / "synthetic.yaml").read_text())
    preset["data"]["init_args"], preset["trainer"]["max_epochs"] = {"repeats": 32}, 1
    Path("synthetic.yaml").write_text(yaml.safe_dump(preset))
    monkeypatch.setattr(fit_settings, "_PRESET_DIR", Path())
    with auto_is_fake(), like(float64=False, forward_rules=False):
        assert main(["demo", "--run_dir=demo", "--wandb=disabled"]) == 0
    assert capsys.readouterr().out.count(" agrees") == 1
    assert json.loads(Path("demo/summary.json").read_text())["status"] == "finished"


def test_a_plugin_is_checked_on_two_ranks_after_a_backward_pass_on_the_device():
    class Local(Diagnostic):
        def measure(self, model, probe):
            return {"mean": self.outputs(model, probe.x).mean()}

    torch.ones(1, device=DEVICE, requires_grad=True).sum().backward()
    assert not can_fork()
    check_plugin(lambda: Local(probe_size=9))
