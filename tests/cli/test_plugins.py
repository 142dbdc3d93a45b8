import sys
from pathlib import Path

import pandas as pd
import pytest

from lfp_lightning.cli import main
from lfp_lightning.cli.plugin_loading import make_plugins

SOURCE = '''
from lfp_lightning.callbacks import Diagnostic, FrequencySpectrum

class Largest(Diagnostic):
    """The largest output."""

    def measure(self, model, probe):
        return {"value": model(probe.x).max()}

class Smallest(Largest):
    def measure(self, model, probe):
        return {"value": model(probe.x).min()}
'''


@pytest.fixture(autouse=True)
def plugin_files(monkeypatch, scratch_directory):
    """A plugin file, and an installed package with one sound plugin and one broken one."""
    for folder in ("mine", "site/extremes-1.0.dist-info"):
        Path(folder).mkdir(parents=True)
    Path("mine/my_extremes.py").write_text(SOURCE)
    Path("site/extremes.py").write_text(SOURCE)
    Path("site/extremes_broken.py").write_text("raise SystemExit('needs a GPU')")
    Path("site/extremes-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: extremes\nVersion: 1.0\n")
    Path("site/extremes-1.0.dist-info/entry_points.txt").write_text(
        "[lfp_lightning.plugins]\nlargest = extremes:Largest\nbroken = extremes_broken:Plugin\n"
    )
    monkeypatch.syspath_prepend(Path("site").absolute())
    yield
    for module in ("my_extremes", "extremes"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("mine/my_extremes.py", ["largest", "smallest"]),
        ("mine/my_extremes.py:Smallest", ["smallest"]),
        ("extremes.Smallest", ["smallest"]),
        ("extremes:Smallest", ["smallest"]),
        ("largest", ["largest"]),
        ({"source": "largest", "name": "top"}, ["top"]),
    ],
)
def test_a_plugin_is_found_by_file_class_path_or_installed_name(source, names):
    assert [plugin.name for plugin in make_plugins(source)] == names


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lagrest", r"installed: .*largest"),
        ("broken", "cannot be loaded: SystemExit: needs a GPU"),
        ("mine/my_extremes.py:Middle", "no attribute 'Middle'"),
        ("mine/random.py", "Rename the file"),
        ("pathlib.Path", "no subclass of Diagnostic"),
        ({"source": "largest", "colour": "red"}, "cannot be made with the arguments"),
        ({"name": "top"}, "names no source"),
    ],
)
def test_a_plugin_that_cannot_be_used_is_named_with_the_cause(source, message):
    Path("mine/random.py").write_text(SOURCE)
    with pytest.raises(ValueError, match=message):
        make_plugins(source)


def test_a_broken_plugin_does_not_break_the_list(capsys):
    assert main(["plugins"]) == 0
    listing = capsys.readouterr().out
    assert "largest = extremes:Largest (extremes 1.0)\n    The largest output.\n" in listing
    assert "BROKEN. The plugin broken cannot be loaded: SystemExit: needs a GPU" in listing


def test_fit_runs_plugins_and_a_resume_finds_them_again():
    plugins = ["--plugin", "mine/my_extremes.py:Smallest", "--plugin", "{source: largest, every_n_steps: 1}"]
    command = "fit --preset parity --data.repeats 2 --spectrum null --lfp null --lyapunov null --wandb disabled"
    assert main([*command.split(), *plugins, "--trainer.max_epochs=1", "--run_dir=start"]) == 0
    assert main(["fit", "--ckpt_path=start", "--trainer.max_epochs=2", "--run_dir=run"]) == 0
    logged = pd.read_csv("run/metrics.csv").set_index("step")
    assert logged["smallest/value"].dropna().index.tolist() == [0, 2, 4]
    assert logged["largest/value"].dropna().index.tolist() == [0, 1, 2, 3, 4]
