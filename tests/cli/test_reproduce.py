import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from lfp_lightning.cli import main, reproduce
from lfp_lightning.experiments import EXPERIMENTS
from lfp_lightning.experiments.outcome import Check, Outcome


def summary_in(directory):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(Path(directory, "summary.json").read_text(encoding="utf-8"), parse_constant=refuse)


@pytest.fixture
def instant_experiments(monkeypatch):
    """Outcomes without the minutes of work: fig2b lacks its data, and trees fails a check."""

    def run(name, *, quick, seed, data_dir):
        if name == "fig2b":
            raise FileNotFoundError(f"no images in {data_dir}")
        values = {"seed": np.int64(seed), "by_size": {4: torch.tensor([1.0, -torch.inf])}}
        return Outcome([Check("a value", np.float32(0.5), None, "is small", np.bool_(name != "trees"))], {}, values)

    monkeypatch.setattr(reproduce, "run_experiment", run)


def test_every_name_has_a_module():
    assert all(find_spec(f"lfp_lightning.experiments.{name.replace('-', '_')}") for name in EXPERIMENTS)


def test_help_lists_the_experiments_without_importing_torch():
    script = """
import atexit, sys
atexit.register(lambda: print("torch" in sys.modules))
from lfp_lightning.cli import main
main(["reproduce", "--help"])
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert all(name in output for name in EXPERIMENTS) and output.endswith("False\n")


def test_a_failed_check_is_printed_stored_and_sets_the_exit_code(instant_experiments, capsys):
    assert main(["reproduce", "trees", "--seed", "7", "--run_dir", "run"]) == 1
    assert "FAIL" in capsys.readouterr().out
    summary = summary_in("run")
    assert (summary["format_version"], summary["passed"]) == (1, False)
    assert summary["values"] == {"seed": 7, "by_size": {"4": [1.0, None]}}


def test_an_earlier_run_is_never_overwritten(instant_experiments):
    assert [main(["reproduce", "fig1", "--seed", seed, "--run_dir", "run"]) for seed in "12"] == [0, 0]
    assert [summary_in(directory)["seed"] for directory in ("run", "run-2")] == [1, 2]


def test_all_goes_on_past_an_experiment_that_cannot_run(instant_experiments):
    assert main(["reproduce", "all", "--run_dir", "run", "--data_dir", "nowhere"]) == 2
    experiments = summary_in("run")["experiments"]
    assert list(experiments) == list(EXPERIMENTS) and experiments["fig2b"]["error"] == "no images in nowhere"
    assert summary_in("run/order-generalises")["passed"]


@pytest.mark.parametrize(("arguments", "message"), [(["fig2b"], "no images"), (["fig1", "--seed", "-1"], "--seed")])
def test_bad_input_gives_one_line_and_leaves_nothing(instant_experiments, capsys, arguments, message):
    assert main(["reproduce", *arguments, "--run_dir", "run"]) == 2
    assert message in capsys.readouterr().err and not Path("run").exists()
