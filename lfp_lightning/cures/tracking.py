"""The trials as a group of wandb runs, beside the user's own."""

import os
import sys
import uuid
import warnings
from collections.abc import Mapping
from typing import Any

from lfp_lightning.callbacks.lightning.compatibility import class_names
from lfp_lightning.core import internals
from lfp_lightning.cures.result import Cured


def log_to_wandb(result: Cured, logger: object) -> None:
    """Log one run for each row, if the user has wandb. A failure only warns, since the model must still reach them."""
    try:
        if (settings := _settings(logger)) is not None:
            result.wandb_group = _log_group(settings, result)
    except Exception as error:
        warnings.warn(f"The trials could not be logged to wandb ({error}).", RuntimeWarning, stacklevel=3)


def _settings(logger: object) -> dict[str, Any] | None:
    """Where the user's open run writes, which a ``WandbLogger`` would join, or else that logger. None with neither."""
    if (run := getattr(sys.modules.get("wandb"), "run", None)) is not None:
        if run.disabled:
            return None
        where = {"project": run.project or None, "entity": run.entity or None, "dir": run.settings.root_dir}
        return where | {"mode": run.settings.mode}
    for one in logger if isinstance(logger, list | tuple) else [logger]:
        if "WandbLogger" in class_names(one):
            given = internals.WANDB_ARGUMENTS.of(one)  # Its public `experiment` would start the user's run.
            mode = given.get("mode") or ("offline" if internals.WANDB_OFFLINE.of(one) else None)
            return {key: given.get(key) for key in ("project", "entity", "dir")} | {"mode": mode}
    return None


def _log_group(settings: Mapping[str, Any], result: Cured) -> str:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    group = f"cures-{uuid.uuid4().hex[:8]}"
    # They are written after the training, so the machine's load would say nothing of it.
    quiet = wandb.Settings(console="off", silent=True, x_disable_stats=True, x_disable_meta=True)
    for index, row in enumerate(result.tried):
        own: dict[str, Any] = {
            "id": f"{group}-{index}",
            "name": row.name,
            "group": group,
            "config": {"change": row.change},
        }
        run = wandb.init(**settings, **own, job_type="cure", reinit="create_new", settings=quiet)
        for step, error in row.curve.items():
            run.log({result.measure: error}, step=step)
        run.summary.update({f"best {result.measure}": row.error, "won": row is result.best})
        run.finish()
    return group
