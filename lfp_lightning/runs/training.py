"""Train a model with diagnostics, and leave a run directory."""

import pickle
import signal
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.loggers import Logger, WandbLogger
from pytorch_lightning.utilities.exceptions import SIGTERMException
from pytorch_lightning.utilities.model_helpers import is_overridden

from lfp_lightning.runs.assembly import build_trainer, is_main_process, quiet_lightning
from lfp_lightning.runs.closing import RunResult, Status, close_run
from lfp_lightning.runs.config_file import write_config
from lfp_lightning.runs.directory import READINGS, find_checkpoint, run_dir_of, tentative_run_dir
from lfp_lightning.runs.metrics_file import MetricsFile
from lfp_lightning.runs.saving import STEPS_KEY
from lfp_lightning.runs.tracking import WandbMode, choose_mode, finish_wandb, start_wandb, workers_write_to


def train(
    model: LightningModule,
    data: LightningDataModule | None = None,
    *,
    callbacks: Iterable[Callback] = (),
    name: str = "run",
    run_dir: str | Path | None = None,
    wandb: WandbMode = "auto",
    ckpt_path: str | Path | None = None,
    config: Mapping[str, Any] | None = None,
    **trainer_options: Any,
) -> RunResult | None:
    """Fit and test a model as ``lfp fit`` does: show progress, print the findings and leave a run directory.

    A run that is interrupted or fails still leaves its readings and its report; one that fails before its first update
    leaves nothing. An interruption raises ``KeyboardInterrupt``.

    Args:
        model: Any LightningModule.
        data: Its data module, unless the model has its own loaders.
        callbacks: The diagnostics, and any other callbacks.
        name: Starts the name of the default run directory, ``runs/NAME-DATE-TIME``.
        run_dir: The run directory. If it is in use, a number is appended.
        wandb: ``"auto"`` follows ``WANDB_MODE``, and otherwise logs online only for a user who is logged in.
        ckpt_path: A checkpoint or a run directory to resume from. The new directory holds the whole run.
        config: What ``config.yaml`` and wandb record; by default the model's hyperparameters and ``trainer_options``.
        **trainer_options: Arguments of the ``Trainer``. A ``logger`` is used besides ours.

    Returns:
        The result, or None in the processes of ranks above 0.
    """
    mode = choose_mode(wandb)
    checkpoint = None if ckpt_path is None else find_checkpoint(ckpt_path)
    given = trainer_options.pop("logger", None)
    loggers: list[Logger] = [given] if isinstance(given, Logger) else [] if given in (None, True, False) else [*given]
    if given is False or trainer_options.get("fast_dev_run") or any(isinstance(x, WandbLogger) for x in loggers):
        mode = "disabled"

    if not is_main_process():
        # Loggers write nothing on these ranks, but every rank must have the same ones.
        loggers = [MetricsFile(Path()), *loggers, *([] if mode == "disabled" else [WandbLogger()])]
        with quiet_lightning():
            _fit_and_test(build_trainer(Path(), callbacks, loggers, trainer_options), model, data, checkpoint, {})
        return None

    with quiet_lightning(), tentative_run_dir(run_dir, name) as directory:
        metrics_file = MetricsFile(directory)
        trainer = build_trainer(directory, callbacks, [metrics_file, *loggers], trainer_options)
        described = {"model": {"class_path": _class_path(model), "init_args": dict(model.hparams)}}
        settings = write_config(directory, config or {**described, "trainer": trainer_options})
        if checkpoint is not None:
            step, earlier_run = _saved_step(checkpoint), run_dir_of(checkpoint)
            if earlier_run is not None:
                metrics_file.continue_from(earlier_run, step)
        tracker = None if mode == "disabled" else start_wandb(mode, directory, settings)
        if tracker is not None:
            trainer.loggers.append(tracker)
        print(f"Run directory: {directory}", flush=True)

        status: Status = "failed"
        metrics: dict[str, float] = {}
        result = None
        try:
            with workers_write_to(directory):
                _fit_and_test(trainer, model, data, checkpoint, metrics)
            status = "finished"
        except (KeyboardInterrupt, SIGTERMException):
            status = "interrupted"
            raise
        finally:
            steps = int(metrics.pop(STEPS_KEY, trainer.global_step))
            try:
                if (directory / READINGS).exists():
                    result = close_run(directory, status, steps, metrics)
            finally:
                if tracker is not None:
                    where = finish_wandb(tracker, {"status": status}, failed=status != "finished")
                    if result is not None:
                        print(f"wandb:  {where}")
    return result


def _fit_and_test(
    trainer: Trainer,
    model: LightningModule,
    data: LightningDataModule | None,
    checkpoint: Path | None,
    metrics: dict[str, float],
) -> None:
    """Fill ``metrics`` with the last logged values, however far the run gets."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        try:
            trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
        finally:
            metrics.update({key: float(value) for key, value in trainer.callback_metrics.items()})
        if is_overridden("test_step", model) and is_overridden("test_dataloader", model if data is None else data):
            metrics.update(_test(trainer, model, data, int(metrics.get(STEPS_KEY, 0))))
    except SystemExit as exit:
        # Lightning answers Ctrl-C by ignoring any further one and ending the process.
        if isinstance(exit.__context__, KeyboardInterrupt):
            signal.signal(signal.SIGINT, on_interrupt)
            raise KeyboardInterrupt from None
        raise


def _test(trainer: Trainer, model: LightningModule, data: LightningDataModule | None, step: int) -> dict[str, float]:
    # Spawned workers would log the results at step 0, since their parent never learns how far training went.
    loggers, trainer.loggers = trainer.loggers, []
    try:
        results = trainer.test(model, datamodule=data, verbose=False)
    finally:
        trainer.loggers = loggers
    metrics = {key: value for result in results for key, value in result.items()}
    for logger in loggers if metrics else ():
        logger.log_metrics(metrics, step)
        logger.save()
    return metrics


def _class_path(model: LightningModule) -> str:
    return f"{type(model).__module__}.{type(model).__qualname__}"


def _saved_step(checkpoint: Path) -> int:
    try:
        return torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)["global_step"]
    except (RuntimeError, KeyError, TypeError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"{checkpoint} is damaged, or is no Lightning checkpoint that loads under weights_only. "
            "Resume from a run's checkpoints/last.ckpt."
        ) from error
