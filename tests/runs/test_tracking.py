"""The choice between online and offline. Starting a run is replaced, and so is the login of a user who has one."""

from pathlib import Path
from unittest.mock import Mock

import pytest
import wandb

from lfp_lightning.runs.tracking import choose_mode, start_wandb


@pytest.fixture
def started(monkeypatch, tmp_path):
    """A user with no login and no WANDB_MODE. Gives the mock of `wandb.init`."""
    wandb.teardown()
    for variable in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CREDENTIALS_FILE", str(tmp_path / "credentials.json"))
    monkeypatch.setattr(wandb, "init", Mock())
    yield wandb.init
    wandb.teardown()


def modes(init):
    return [call.kwargs["settings"].mode for call in init.call_args_list]


@pytest.mark.parametrize(
    ("requested", "environment", "chosen"),
    [
        ("auto", "", "auto"),
        ("auto", "dryrun", "offline"),
        ("auto", "disabled", "disabled"),
        ("offline", "online", "offline"),
    ],
)
def test_the_option_outranks_the_environment(monkeypatch, requested, environment, chosen):
    monkeypatch.setenv("WANDB_MODE", environment)
    assert choose_mode(requested) == chosen


def test_without_a_login_the_run_is_offline_and_asks_nothing(started, capsys):
    start_wandb("auto", Path(), {})
    settings = started.call_args.kwargs["settings"]
    assert (settings.mode, settings.x_disable_stats, settings.x_disable_meta) == ("offline", True, True)
    said = "".join(capsys.readouterr()).splitlines()
    assert [line for line in said if "Using wandb-core" not in line] == []  # which wandb 0.19 always says


def test_online_without_a_login_says_how_to_log_in(started):
    with pytest.raises(ValueError, match="wandb login"):
        start_wandb("online", Path(), {})


def test_with_a_login_the_run_is_online_unless_offline_is_asked_for(started, monkeypatch):
    monkeypatch.setattr("lfp_lightning.runs.tracking._logged_in", Mock(return_value=True))
    start_wandb("auto", Path(), {})
    start_wandb("offline", Path(), {})
    assert modes(started) == ["online", "offline"]


def test_an_unreachable_server_does_not_stop_the_run_unless_online_was_asked_for(started, monkeypatch, capsys):
    monkeypatch.setattr("lfp_lightning.runs.tracking._logged_in", Mock(return_value=True))
    started.side_effect = [wandb.errors.CommError("timed out"), Mock(), wandb.errors.CommError("timed out")]
    start_wandb("auto", Path(), {})
    assert modes(started) == ["online", "offline"]
    assert "logs offline" in capsys.readouterr().err
    with pytest.raises(OSError, match="--wandb offline"):
        start_wandb("online", Path(), {})
