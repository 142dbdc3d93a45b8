import subprocess
import sys

import pytest

from lfp_lightning.cli import main


def test_help_lists_the_commands_and_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lfp_lightning", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert all(name in done.stdout for name in ("demo", "fit", "forecast", "reproduce", "report", "plugins"))
    assert not any(package in done.stderr for package in ("torch", "numpy", "wandb"))


def test_an_unknown_command_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train"])
    assert "invalid choice" in capsys.readouterr().err


def test_the_traceback_of_an_error_is_shown_on_request(monkeypatch):
    monkeypatch.setenv("LFP_TRACEBACK", "1")
    with pytest.raises(ValueError, match="Say what to train"):
        main(["fit"])
