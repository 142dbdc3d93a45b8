"""``lfp cure``: try the cures on a run directory, and train the winner as a run of its own."""

import argparse
import copy
import json
from dataclasses import asdict
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any

from lfp_lightning.core.errors import UsageError

if TYPE_CHECKING:
    from lfp_lightning.cli.fit_settings import FitSettings
    from lfp_lightning.cures import Cured


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="lfp cure", description="Try what to change in a run of `lfp fit`, and train the winner as a new run."
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run directory; nothing in it is changed")
    parser.add_argument("--budget", type=float, default=2, help="the trials' steps, in runs of its length (default: 2)")
    parser.add_argument("--run_dir", help="where to write the winner (default: runs/RUN-cured-DATE-TIME)")
    parser.add_argument("--wandb", choices=("auto", "online", "offline", "disabled"), help="(default: as in the run)")
    arguments = parser.parse_args(argv)

    from pytorch_lightning.callbacks import LambdaCallback

    from lfp_lightning.cli.fit import fit
    from lfp_lightning.cures.tracking import log_to_wandb
    from lfp_lightning.runs.config_file import read_config
    from lfp_lightning.runs.directory import CONFIG

    if not (arguments.run / CONFIG).is_file():
        raise UsageError(f"{arguments.run} has no {CONFIG}. Give a directory that `lfp fit` wrote.")
    config: dict[str, Any] = read_config(arguments.run / CONFIG)
    config |= {"run_dir": arguments.run_dir, "ckpt_path": None}
    config |= {"wandb": arguments.wandb} if arguments.wandb else {}
    result = _tried(config, arguments.run, arguments.budget)
    print(result)
    if result.interrupted or result.best is None:
        return 130 if result.interrupted else 0
    listed = config.setdefault("trainer", {}).get("callbacks") or []
    cures = [_as_setting(cure) for cure in result.best.cures]
    config["trainer"]["callbacks"] = [*(listed if isinstance(listed, list) else [listed]), *cures]
    print()
    group = LambdaCallback(on_train_start=lambda trainer, _: log_to_wandb(result, None))
    if (cured := fit(_settings(config), f"{arguments.run.resolve().name}-cured", group)) is not None:
        print(f"Trials: {result.report(cured.directory / 'cures.html')}")
    return 0


def _settings(config: dict[str, Any]) -> "FitSettings":
    from lfp_lightning.cli.fit_settings import FitSettings

    return FitSettings([f"--config={json.dumps(config)}"], prog="lfp cure")


def _as_setting(cure: Any) -> dict[str, object]:
    return {"class_path": f"lfp_lightning.cures.{type(cure).__name__}", "init_args": asdict(cure)}


def _with_its_own_optimizer(model: Any) -> Any:
    """A deep copy. ``--optimizer`` binds a function to the model that holds its weights, which a copy would share."""
    model, function = copy.deepcopy((model, getattr(vars(model).get("configure_optimizers"), "__func__", None)))
    if function is not None:
        model.configure_optimizers = MethodType(function, model)
    return model


def _tried(config: dict[str, Any], run: Path, budget: float) -> "Cured":
    import torch

    from lfp_lightning.cures import try_cures
    from lfp_lightning.report import load_run
    from lfp_lightning.runs.directory import LAST_CHECKPOINT

    settings, randomness = _settings(config), torch.get_rng_state()

    def build() -> Any:
        torch.set_rng_state(randomness)  # as `lfp fit` leaves it, so that the winner's run draws what its trial drew
        return _with_its_own_optimizer(settings.model)

    is_whole = (run / LAST_CHECKPOINT).exists() and not load_run(run).unfinished
    options: dict[str, Any] = settings.trainer_options()
    options |= {"callbacks": settings.callbacks(), "devices": 1, "strategy": "auto"}
    options |= {"num_nodes": 1, "run": run if is_whole else None, "seed": int(settings.config.seed_everything)}
    return try_cures(build, settings.datamodule, budget=budget, **options)
