"""Logging to wandb: online for a user who is logged in, and otherwise offline with no question and no connection."""

import inspect
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args

from pytorch_lightning.loggers import WandbLogger

from lfp_lightning.core.errors import UsageError

WandbMode = Literal["auto", "online", "offline", "disabled"]

_MODES = get_args(WandbMode)
_STEP_AXIS = "trainer/global_step"


class RunLogger(WandbLogger):
    """The logger of a run's own wandb run, or of the one that the user has open.

    Args:
        owned: Whether the run is ours to finish.
        corrections: Hyperparameters that take the place of the model's own.
    """

    def __init__(self, *, owned: bool, corrections: dict[str, object], **options: Any) -> None:
        super().__init__(**options)
        self.owned, self._corrections = owned, corrections

    def log_hyperparams(self, params: Any) -> None:
        super().log_hyperparams({**params, **self._corrections})


def choose_mode(requested: WandbMode) -> WandbMode:
    """Settle ``"auto"`` as far as ``WANDB_MODE`` does. What remains ``"auto"`` depends on the login."""
    if requested not in _MODES:
        raise UsageError(f"wandb must be one of {', '.join(_MODES)}, not {requested!r}.")
    from_environment = os.environ.get("WANDB_MODE", "").replace("dryrun", "offline")
    return next((mode for mode in _MODES if requested == "auto" and mode == from_environment), requested)


def start_wandb(mode: WandbMode, directory: Path, config: dict[str, Any]) -> RunLogger:
    """Join the wandb run that is open, or start one that keeps its files in the run directory."""
    # wandb reads this once, on import and in its service process, and reports errors even when offline.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if wandb.run is not None:
        return RunLogger(owned=False, corrections=_optimizer_in_use(config), save_dir=directory, experiment=wandb.run)
    if mode != "offline" and _logged_in():
        try:
            return _start(directory, config, mode="online")
        except wandb.Error as error:
            if mode == "online":
                raise OSError(f"wandb could not start an online run ({error}). Pass --wandb offline.") from error
            print(f"wandb could not start an online run ({error}), so it logs offline.", file=sys.stderr)
    elif mode == "online":
        raise UsageError("wandb cannot log online: run `wandb login` and unset WANDB_MODE, or pass --wandb offline.")
    # The system monitor and the machine's metadata would ask a cloud's metadata server.
    return _start(directory, config, mode="offline", x_disable_stats=True, x_disable_meta=True)


def _logged_in() -> bool:
    import wandb

    if "prompt" in inspect.signature(wandb.login).parameters:
        return wandb.login(prompt=False, verify=False)
    # Older logins would ask for a key.
    return bool(wandb.api.api_key) and wandb.setup().settings.mode not in ("offline", "dryrun")


def _optimizer_in_use(config: Mapping[str, object]) -> dict[str, object]:
    """Where the settings replace the model's optimizer: its hyperparameters, under the names that our models use."""
    chosen = config.get("optimizer")
    if not isinstance(chosen, dict) or "class_path" not in chosen:
        return {}
    settings = dict.fromkeys(("lr", "momentum", "nesterov", "weight_decay")) | chosen.get("init_args", {})
    return {"optimizer": chosen["class_path"].rpartition(".")[2].lower(), **settings}


def _start(directory: Path, config: dict[str, Any], **settings: Any) -> RunLogger:
    import wandb

    if in_use := _optimizer_in_use(config):
        model = config.get("model", {})
        arguments = {key: value for key, value in model.get("init_args", {}).items() if key not in in_use}
        config = {**config, "model": {**model, "init_args": arguments}, **in_use}
    project = os.environ.get("WANDB_PROJECT") or wandb.setup().settings.project or "lfp-lightning"
    name = os.environ.get("WANDB_NAME", directory.name)
    # Started here and not by the logger, which passes arguments that wandb warns about.
    quiet = wandb.Settings(console="off", silent=True, **settings)
    run = wandb.init(project=project, name=name, dir=str(directory), config=config, settings=quiet)
    run.define_metric(_STEP_AXIS)
    run.define_metric("*", step_metric=_STEP_AXIS, step_sync=True)
    return RunLogger(owned=True, corrections=in_use, save_dir=directory, project=project, experiment=run)


@contextmanager
def workers_write_to(directory: Path) -> Iterator[None]:
    """A spawned or forked worker that joins the wandb run puts its figures under WANDB_DIR, not under the run's."""
    previous = os.environ.get("WANDB_DIR")
    os.environ["WANDB_DIR"] = str(directory.absolute())
    try:
        yield
    finally:
        if previous is None:
            del os.environ["WANDB_DIR"]
        else:
            os.environ["WANDB_DIR"] = previous


def finish_wandb(logger: RunLogger, summary: dict[str, object], *, failed: bool) -> str:
    """Close the run if it is ours, and say where to see it."""
    run = logger.experiment
    if not logger.owned:
        return "logged to the run that was open, which stays open"
    if run.offline:
        where = f"offline; to upload it: wandb login && wandb sync {shlex.quote(os.path.relpath(Path(run.dir).parent))}"
    else:
        where = str(run.url)
    run.summary.update(summary)
    run.finish(exit_code=int(failed))
    return where
