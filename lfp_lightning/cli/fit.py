"""``lfp fit``: train a preset or the user's own configuration, with the diagnostics."""

import shlex

from pytorch_lightning import Callback
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lfp_lightning.cli.fit_settings import FitSettings
from lfp_lightning.core.errors import UsageError
from lfp_lightning.data import TableData
from lfp_lightning.diagnosis import diagnose
from lfp_lightning.runs import RunResult, train
from lfp_lightning.runs.assembly import is_main_process


def main(argv: list[str]) -> int:
    settings = FitSettings(argv)
    if isinstance(settings.datamodule, TableData) and is_main_process():
        print(f"Data: {settings.datamodule}")
    result = fit(settings, settings.preset or type(settings.model).__name__)
    if result and (found := diagnose([*result.records.values()])) and found.diagnosis != "healthy":
        print(f"To try changes on this run: lfp cure {shlex.quote(str(result.directory))}")
    return 0


def fit(settings: FitSettings, name: str, *callbacks: Callback) -> RunResult | None:
    """Carry out the run that ``settings`` describe, with any further ``callbacks``."""
    try:
        return train(
            settings.model,
            settings.datamodule,
            callbacks=[*settings.callbacks(), *callbacks],
            name=name,
            run_dir=settings.config.run_dir,
            wandb=settings.config.wandb,
            ckpt_path=settings.config.ckpt_path,
            config=settings.as_dict(),
            **settings.trainer_options(),
        )
    except MisconfigurationException as error:
        raise UsageError(str(error)) from error
    except RuntimeError as error:
        if "in loading state_dict" not in str(error):
            raise
        raise UsageError(
            f"The weights in {settings.config.ckpt_path} do not fit this model. Resume with the run's own settings."
        ) from error
