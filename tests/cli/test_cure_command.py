import re
from pathlib import Path

import pytest
import torch

from lfp_lightning.cli import main
from lfp_lightning.data import SyntheticData
from lfp_lightning.models import MLP
from tests.cures.subject import read_runs

SLOW = "--model MLP --model.lr 1e-4 --data SyntheticData --data.n_train 40 --data.repeats 5 --trainer.max_epochs 8"
UNWATCHED = "--lfp null --lyapunov null --wandb disabled --trainer.accelerator cpu"


def weights(run):
    return torch.load(Path(run, "checkpoints/last.ckpt"), weights_only=True)["state_dict"]


def test_the_written_run_is_the_winner_and_its_config_makes_it_again(capsys):
    assert main(["fit", "--run_dir=slow", *SLOW.split(), *UNWATCHED.split()]) == 0
    before = {path: path.read_bytes() for path in Path("slow").rglob("*.*")}
    assert main(["cure", "slow", "--run_dir=cured"]) == 0
    said = re.search(r"error falls from ([\d.]+)% to ([\d.]+)%", " ".join(capsys.readouterr().out.split()))
    x, y = SyntheticData(n_train=40).points("test")
    with torch.no_grad():
        outputs = [MLP.load_from_checkpoint(f"{run}/checkpoints/last.ckpt")(x) for run in ("slow", "cured")]
    errors = [100 * float((output - y).square().mean().sqrt() / y.std()) for output in outputs]
    assert [*map(float, said.groups())] == pytest.approx(errors, abs=1)
    assert before == {path: path.read_bytes() for path in Path("slow").rglob("*.*")}
    assert Path("cured/cures.html").exists()
    assert main(["fit", "--config=cured/config.yaml", "--run_dir=again"]) == 0
    torch.testing.assert_close(weights("again"), weights("cured"), rtol=0, atol=0)


def test_the_optimizer_of_the_command_line_trains_each_trial_and_wandb_gets_the_group(capsys):
    optimizer = ["--optimizer=Adam", "--optimizer.lr=1e-4", "--model.hidden=[16]", "--trainer.max_epochs=3"]
    assert main(["fit", "--run_dir=slow", *SLOW.split(), *UNWATCHED.split(), *optimizer]) == 0
    assert main(["cure", "slow", "--run_dir=cured", "--wandb=offline"]) == 0
    table = re.findall(r"^(\S.*?)  +\d+ +([\d.]+)%", capsys.readouterr().out, re.MULTILINE)
    assert Path("cured").exists(), table
    (own,), trials = ([one for one in read_runs(Path("cured")) if bool(one.group) == wanted] for wanted in (0, 1))
    assert own.name == "cured" and len({(one.group, one.project) for one in trials}) == 1
    logged = {one.name: 100 * one.summary["best held-out error"] for one in trials}
    assert logged == pytest.approx({name: float(error) for name, error in table}, abs=0.5)
    x, y = SyntheticData(n_train=40).points("test")
    with torch.no_grad():
        error = (MLP.load_from_checkpoint("cured/checkpoints/last.ckpt")(x) - y).square().mean().sqrt() / y.std(False)
    (winner,) = (one for one in trials if one.summary["won"])
    assert logged[winner.name] == pytest.approx(100 * error.item(), abs=0.1) and winner.project == own.project


def test_a_folder_that_is_no_run_is_refused(capsys):
    assert main(["cure", "."]) == 2
    assert "Give a directory that `lfp fit` wrote" in capsys.readouterr().err
