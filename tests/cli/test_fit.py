import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

from lfp_lightning import models
from lfp_lightning.cli import main
from lfp_lightning.record import load_records
from lfp_lightning.report import figures
from tests.data.class_folders import write_class_folders

CONFIGS = Path(__file__).parents[2] / "configs"
SMALL = "--preset synthetic --model.width 512 --data.n_train 47 --data.repeats 5 --trainer.accelerator cpu"
SMALL += " --forecast null"  # Its kernels would take most of these runs' time.


def fit(command, run_dir="run"):
    assert main(["fit", "--wandb=disabled", f"--run_dir={run_dir}", *command.split()]) == 0
    return json.loads(Path(run_dir, "summary.json").read_text())


def assert_same_run(one, other, rtol):
    """The same weights, readings and logged metrics."""
    weights = [torch.load(Path(run, "checkpoints/last.ckpt"), weights_only=True)["state_dict"] for run in (one, other)]
    torch.testing.assert_close(*weights, rtol=rtol, atol=rtol)
    records = [load_records(Path(run, "readings.pt")) for run in (one, other)]
    assert [record.name for record in records[1]] == ["spectrum", "lfp", "lyapunov", "held_out"]
    for first, second, key in zip(*records, ("error", "gap", "exponents", "error"), strict=True):
        readings = [{reading["step"]: reading[key] for reading in record.history} for record in (first, second)]
        torch.testing.assert_close(*readings, rtol=rtol, atol=rtol)
    tables = [pd.read_csv(Path(run, "metrics.csv")).groupby("step").last() for run in (one, other)]
    pd.testing.assert_frame_equal(*tables, rtol=rtol, atol=rtol)


def test_the_parity_preset_fits_its_points_and_does_worse_than_chance_on_the_rest(capsys):
    only = "--spectrum.every_n_epochs 40 --lfp null --lyapunov null --forecast.method extrapolation"
    metrics = fit(f"--preset parity {only}")["metrics"]
    printed = " ".join(capsys.readouterr().out.split())
    # The loss is half the mean square.
    rmse = f"{(2 * metrics['test/loss']) ** 0.5:.3g}"
    assert f"(an RMSE of {rmse})" in printed and f"the held-out RMSE is {rmse} " in printed
    assert printed.endswith("To try changes on this run: lfp cure run")
    assert metrics["train/accuracy"] == 1
    assert metrics["test/accuracy"] < 0.5
    # The chart tells the two kinds of point apart: only training points lie on their targets of ±1.
    lines = figures(load_records("run/readings.pt")[0], keys=["fit"])["fit"].axes[0].lines
    trained, held_out = (abs(abs(line.get_ydata()) - 1).mean() for line in lines[:2])
    assert trained < 0.02 and held_out > 0.2


def test_the_image_preset_diagnoses_a_picture_of_the_users():
    Image.radial_gradient("L").save("my picture.png")
    options = "--data.size 16 --model.hidden [8] --model.lr 0 --trainer.max_steps 10 --wandb disabled --run_dir run"
    assert main(["fit", "--preset=image", "--data.path=my picture.png", *options.split()]) == 0
    found = json.loads(Path("run/summary.json").read_text())["diagnostics"]
    assert found["spectrum/diagnosis"] == "not_learning"
    assert found["held_out/final_psnr"] == pytest.approx(found["spectrum/final_psnr"], abs=3)


def test_a_cause_is_proved_by_a_trial_as_under_diagnostics():
    only = "--lfp null --lyapunov null --forecast null --spectrum.schedule [10,20,40]"
    slow = "--model MLP --model.hidden [64] --model.lr 1e-6 --trainer.max_steps 80"
    found = fit(f"--preset synthetic --data.frequencies [1] {slow} {only}")
    assert "At a rate of 0.001, 40 steps from the first weights" in found["findings"][0]["text"]


DATA = {
    "sines": "--preset synthetic",
    "parity": "--preset parity --data.in_features 8",
    "cifar10": "--preset cifar10 --data.data_dir images",
    "table": "--preset parity --data TableData --data.path kinds.csv --data.task classification",
}
MODELS = {
    "TwoLayerNet": "--model.width 16",
    "DeepNarrowNet": "--model.depth 2",
    "MLP": "--model.hidden [4]",
    "ConvNet": "--model.channels [2]",
}


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("model", MODELS)
def test_every_model_trains_on_every_data_set_that_its_inputs_allow(model, data, capsys):
    write_class_folders()
    Path("kinds.csv").write_text("a,b,kind\n" + "".join(f"{i / 9},{i % 4},{'xyz'[i % 3]}\n" for i in range(20)))
    command = f"{DATA[data]} --model {model} {MODELS[model]} --trainer.max_steps 1"
    if model == "ConvNet" and data != "cifar10":
        assert main(["fit", *command.split()]) == 2
        assert "ConvNet needs images" in capsys.readouterr().err
        return
    summary = fit(command)
    assert (summary["status"], summary["steps"]) == ("finished", 1)
    assert ("test/accuracy" in summary["metrics"]) == (data != "sines")
    names = ["spectrum", "lfp", "lyapunov", "forecast", "held_out"]
    assert {record.name: len(record.history) for record in load_records("run/readings.pt")} == dict.fromkeys(names, 2)
    loaded = getattr(models, model).load_from_checkpoint("run/checkpoints/last.ckpt")
    assert loaded.out_features == {"cifar10": 10, "table": 3}.get(data, 1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "Say what to train"),
        ("--preset mnist", "invalid choice: 'mnist'"),
        ("--preset parity --model.depth 3", "depth"),
        ("--preset parity --model.lr fast", "Expected a float (given: fast)"),
        ("--preset parity --spectrum.threshold 5", "error: threshold"),
        ("--preset parity --config missing.yaml", "missing.yaml"),
        ("--preset parity --format_version 2", "Upgrade lfp-lightning"),
        ("--preset parity --lr_scheduler StepLR --lr_scheduler.step_size 1", "needs --optimizer"),
        ("--preset parity --optimizer Adam --trainer.strategy ddp_spawn", "would lose --optimizer"),
        ("--preset parity --trainer.max_epochs -5", "max_epochs"),
        ("--preset parity --lfp.method lfp", "closed-form"),
        ("--preset parity --plugin missing.py", "missing.py cannot be loaded"),
        ("--preset cifar10 --data.download false", "no undamaged copy of CIFAR-10"),
        ("--ckpt_path runs/none", "no checkpoint at"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing_behind(command, message, capsys):
    assert main(["fit", "--wandb=disabled", *command.split()]) == 2
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.strip() and "Training" not in line]
    assert message in line
    assert not list(Path().iterdir())


def test_lightnings_optimizer_and_scheduler_options_are_used():
    fit(
        f"{SMALL} --trainer.max_epochs 2 --optimizer SGD --optimizer.lr 1e-4 "
        "--lr_scheduler ExponentialLR --lr_scheduler.gamma 0.5"
    )
    checkpoint = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] == 1e-4 / 4


def test_a_run_directory_is_all_that_a_resume_needs():
    fit(f"{SMALL} --trainer.max_epochs 3", "whole")
    fit(f"{SMALL} --trainer.max_epochs 1", "start")
    assert fit("--ckpt_path start --trainer.max_epochs 3", "resumed")["steps"] == 15
    assert_same_run("whole", "resumed", rtol=1e-9)
    assert main(["fit", "--ckpt_path=start", "--model.width=64"]) == 2


@pytest.mark.launcher
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_processes_follow_the_trajectory_of_one_and_leave_one_whole_directory(strategy, capfd):
    command = f"{SMALL} --trainer.max_epochs 2 --trainer.precision 64-true"
    fit(command, "single")
    distributed = f"{command} --trainer.devices 2 --trainer.strategy {strategy}"
    if strategy == "ddp":  # which starts the other rank by running this process's command line again
        subprocess.run([sys.executable, "-m", "lfp_lightning", "fit", *distributed.split()], check=True, timeout=900)
    else:
        assert main(["fit", *distributed.split()]) == 0
    (run,) = Path("runs").iterdir()
    assert {path.name for path in run.iterdir()} == {path.name for path in Path("single").iterdir()} | {"wandb"}
    assert len(list(run.glob("wandb/offline-run-*"))) == 1
    assert list(run.glob("wandb/offline-run-*/files/media/images/spectrum/*.png"))
    assert capfd.readouterr().out.count("Finished after 10 steps") == 2  # once for each run
    assert_same_run("single", run, rtol=1e-5)


def test_the_sweeps_command_line_trains_with_the_swept_values_and_logs_its_metric():
    sweep = yaml.safe_load((CONFIGS / "sweep.yaml").read_text())
    point = {name: parameter["values"][-1] for name, parameter in sweep["parameters"].items()}
    # What `wandb agent` puts in place of its macros.
    macros = {"${env}": [], "${args}": [f"--{name}={value}" for name, value in point.items()]}
    program, *arguments = [word for entry in sweep["command"] for word in macros.get(entry, [entry])]
    assert program == "lfp"
    assert main([*arguments, "--data.repeats=2", "--trainer.max_epochs=1", "--run_dir=run", "--wandb=disabled"]) == 0
    model = models.DeepNarrowNet.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert (model.gain, model.width) == (point["model.gain"], point["model.width"])
    assert sweep["metric"]["name"] in pd.read_csv("run/metrics.csv")
