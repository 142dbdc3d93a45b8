"""``lfp forecast``: when each frequency will be learned, worked out before training."""

import argparse
import json
import math
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lfp_lightning.core.errors import UsageError

if TYPE_CHECKING:
    from lfp_lightning.cli.fit_settings import FitSettings
    from lfp_lightning.forecast import Forecast, PilotForecast

_BIAS_MARGIN = 1.25
_STEP_MARGIN, _LATEST, _FEWEST_STEPS = 1.25, 3, 80


def main(argv: list[str]) -> int:
    # Only a leading word can be the file: any later one may be the value of an option that `lfp fit` defines.
    file, argv = (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else (None, argv)
    arguments, passed_on = _parser().parse_known_args(argv)
    if file is None and not (arguments.preset or passed_on):
        raise UsageError("Say what to forecast: a table or an NPZ file, --preset NAME, or --config FILE.")

    from pytorch_lightning.cli import instantiate_class

    from lfp_lightning.data import TableData
    from lfp_lightning.forecast import forecast
    from lfp_lightning.forecast.saving import save_forecast
    from lfp_lightning.runs import new_run_dir

    settings = _settings(file, arguments, passed_on)
    if isinstance(settings.datamodule, TableData):
        print(settings.datamodule)
    config = settings.as_dict()
    given = ("threshold", "lr", "momentum", "loss", "method", "max_points", "max_steps", "pilot_steps")
    options = {key: getattr(arguments, key) for key in given if getattr(arguments, key) is not None}
    if optimizer := config.get("optimizer"):
        options = {key: value for key, value in options.items() if key not in ("lr", "momentum")}
        options |= {"optimizer": partial(instantiate_class, init=optimizer), "frequencies": arguments.frequencies}
    else:
        spectrum = (config.get("spectrum") or {}).get("init_args", {})
        options |= {key: spectrum[key] for key in ("frequencies", "basis", "direction") if key in spectrum}
    result = forecast(settings.model, settings.datamodule or settings.model, **options)
    print(result)
    if getattr(settings.datamodule, "scaling", None):
        table = "" if optimizer else " function.csv is in the file's own units."
        print(f"- Frequencies are per standard deviation of the inputs.{table}")

    directory = new_run_dir(arguments.run_dir, "forecast")
    files = save_forecast(result, directory, data=settings.datamodule, steps=arguments.steps)
    print(f"\nWrote {', '.join(files)} to {directory}")
    if steps := _save_config(config, result, directory / "config.yaml"):
        print(f"To train this network for {steps:,} steps: lfp fit --config {directory / 'config.yaml'}")
    return 0


def _settings(file: str | None, arguments: argparse.Namespace, passed_on: list[str]) -> "FitSettings":
    import torch

    from lfp_lightning.cli.fit_settings import FitSettings
    from lfp_lightning.models import TwoLayerNet
    from lfp_lightning.runs.assembly import quiet_lightning

    words = _fit_arguments(file, arguments, passed_on)
    with quiet_lightning(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*configure_optimizers` will be overridden")
        settings = FitSettings(words, prog="lfp forecast")
        if file and isinstance(settings.model, TwoLayerNet) and not any("bias_range" in word for word in words):
            inputs = torch.cat([settings.datamodule.points(split)[0] for split in ("train", "test")])
            reach = float(inputs.flatten(1).norm(dim=1).max())
            if reach > settings.model.hparams["bias_range"]:
                bias_range = float(f"{_BIAS_MARGIN * reach:.2g}")
                print(f"The inputs reach {reach:.4g}, so bias_range is {bias_range:g}. --standardize would scale them.")
                words.append(f"--model.bias_range={bias_range}")
                settings = FitSettings(words, prog="lfp forecast")
        if settings.config.get("optimizer") and (more := _optimizer_arguments(settings, arguments, passed_on)):
            settings = FitSettings([*words, *more], prog="lfp forecast")
    if settings.config.ckpt_path or settings.config.get("lr_scheduler"):
        raise UsageError(
            "A forecast starts from step 0 at a constant rate, so it takes no --ckpt_path or --lr_scheduler. "
            "`lfp fit --forecast LearningForecast` follows both."
        )
    if settings.config.get("optimizer") and arguments.steps is not None:
        raise UsageError("A pilot forecasts errors and not the function, so it takes no --steps.")
    if not settings.config.get("optimizer") and arguments.pilot_steps is not None:
        raise UsageError("--pilot_steps needs an optimizer to train with, such as --optimizer Adam.")
    return settings


def _optimizer_arguments(settings: "FitSettings", arguments: argparse.Namespace, passed_on: list[str]) -> list[str]:
    """--lr and --momentum go to the optimizer, and so do the settings of a model that trains by the one named."""
    values = {"lr": arguments.lr, "momentum": arguments.momentum}
    model, name = settings.model, settings.config.optimizer.class_path.rpartition(".")[2].lower()
    if getattr(model, "optimizer", None) == name and any(word.partition("=")[0] == "--optimizer" for word in passed_on):
        for key in ("lr", "weight_decay", *(("momentum", "nesterov") if name == "sgd" else ())):
            if values.get(key) is None and not any(
                word.startswith("--optimizer.") and key in word for word in passed_on
            ):
                values[key] = getattr(model, key, None)
    return [f"--optimizer.{key}={json.dumps(value)}" for key, value in values.items() if value is not None]


def _fit_arguments(file: str | None, arguments: argparse.Namespace, passed_on: list[str]) -> list[str]:
    """The same model and data, as ``lfp fit`` would be told them."""
    table = {key: getattr(arguments, key) for key in ("target", "features", "standardize") if getattr(arguments, key)}
    words = [f"--preset={arguments.preset}"] if arguments.preset else []
    if file is not None:
        table |= {"path": str(Path(file).expanduser().absolute()), "test_fraction": 0.0}
        words.append("--data=" + json.dumps({"class_path": "lfp_lightning.data.TableData", "init_args": table}))
        if not arguments.preset and not any(word.partition("=")[0] == "--model" for word in passed_on):
            words.append("--model=lfp_lightning.models.TwoLayerNet")
    elif table:
        raise UsageError(f"--{next(iter(table))} belongs to a file, which comes first: lfp forecast FILE [options].")
    if arguments.frequencies:
        words.append(f"--spectrum.frequencies={json.dumps(arguments.frequencies)}")
    return words + passed_on


def _save_config(config: dict[str, Any], result: "Forecast | PilotForecast", path: Path) -> int | None:
    """Write the settings of the run that was forecast, and return its steps; None if they cannot describe that run."""
    import yaml

    from lfp_lightning.core.files import write_text
    from lfp_lightning.forecast import PilotForecast

    expected = [step for step in result.steps if step is not None]
    if isinstance(result, PilotForecast):
        # To the late end of each interval, which may be open.
        rows = zip(result.steps, result.intervals, strict=True)
        expected = [min(late or _LATEST * step, _LATEST * step) for step, (_, late) in rows if step is not None]
        expected = [max([result.reading["step"], *expected])] if expected else [result.max_steps]
        config["forecast"] = config.get("forecast") or {"class_path": "lfp_lightning.callbacks.LearningForecast"}
    else:
        model = config["model"].get("init_args", {})
        descent = {"optimizer": "sgd", "lr": result.lr, "momentum": result.momentum, "nesterov": result.nesterov}
        if not result.converges or not descent.keys() <= model.keys():
            return None
        model.update(descent)
    steps = math.ceil(_STEP_MARGIN * max([_FEWEST_STEPS, *expected]))
    config["trainer"] |= {"max_steps": steps, "max_epochs": -1, "max_time": None}
    write_text(path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    return steps


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _column(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lfp forecast",
        usage="lfp forecast (FILE | --preset NAME | --config FILE) [options]",
        description="Before any training: the step at which gradient descent learns each frequency of the data, the "
        "largest stable learning rate, and the function that the network will end at. FILE is a table or NPZ file, and "
        "its network is a wide TwoLayerNet unless you name another. With --optimizer, such as Adam, a copy "
        "is trained for a short pilot, and each band of frequency is forecast from there.",
        epilog="The model and data take the options of `lfp fit`, such as --model.width 2048, --model MLP, "
        "--data.task classification or --config FILE. Every row of FILE is trained on; --data.test_fraction 0.2 holds "
        "some out and forecasts the error on them.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--preset", metavar="NAME", help="the model and data of a preset: synthetic, parity, image or cifar10")
    add("--target", nargs="+", type=_column, metavar="COLUMN", help="by name or position (default: the last)")
    add("--features", nargs="+", type=_column, metavar="COLUMN", help="the inputs (default: all other columns)")
    add("--standardize", action="store_true", help="give every column a mean of 0 and a deviation of 1")
    add("--frequencies", nargs="+", type=float, metavar="XI", help="radians per input unit (default: the peaks)")
    add("--threshold", type=float, help="the relative error that counts as learned (default: 0.1)")
    add("--lr", type=float, help="the learning rate (default: the model's, or half the largest stable one)")
    add("--momentum", type=float, help="SGD's momentum (default: the model's)")
    add("--loss", choices=["half_squared", "mse", "cross_entropy"], help="the loss of a model of your own")
    add("--method", choices=["auto", "lfp", "empirical"], help="the closed-form or the measured kernel")
    add("--steps", type=_count, help="give the function after this many steps (default: at the end)")
    add("--max_steps", type=_count, help="how far to look (default: 10^9, 2,000 for a classifier, or 50 pilots)")
    add("--pilot_steps", type=_count, help="with --optimizer, how long the copy trains (default: 200)")
    add("--max_points", type=_count, help="sample larger data down to this (default: 4,096)")
    add("--run_dir", type=Path, help="where to write (default: runs/forecast-DATE-TIME)")
    return parser
