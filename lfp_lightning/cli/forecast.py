"""``lfp forecast``: when each frequency will be learned, worked out before training."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lfp_lightning.cli.fit_settings import FitSettings
    from lfp_lightning.forecast import Forecast

_BIAS_MARGIN = 1.25


def main(argv: list[str]) -> int:
    # Only a leading word can be the file: any later one may be the value of an option that `lfp fit` defines.
    file, argv = (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else (None, argv)
    arguments, passed_on = _parser().parse_known_args(argv)
    if file is None and not (arguments.preset or passed_on):
        raise ValueError("Say what to forecast: a table or an NPZ file, --preset NAME, or --config FILE.")

    from lfp_lightning.data import TableData
    from lfp_lightning.forecast import forecast
    from lfp_lightning.forecast.saving import save_forecast
    from lfp_lightning.runs import new_run_dir

    settings = _settings(file, arguments, passed_on)
    if isinstance(settings.datamodule, TableData):
        print(settings.datamodule)
    config = settings.as_dict()
    spectrum = (config.get("spectrum") or {}).get("init_args", {})
    options = {key: spectrum[key] for key in ("frequencies", "basis", "direction") if key in spectrum}
    for key in ("threshold", "lr", "momentum", "loss", "method", "max_points", "max_steps"):
        if getattr(arguments, key) is not None:
            options[key] = getattr(arguments, key)
    result = forecast(settings.model, settings.datamodule or settings.model, **options)
    print(result)
    if getattr(settings.datamodule, "scaling", None):
        print("- Frequencies are per standard deviation of the inputs. function.csv is in the file's own units.")

    directory = new_run_dir(arguments.run_dir, "forecast")
    files = save_forecast(result, directory, data=settings.datamodule, steps=arguments.steps)
    print(f"\nWrote {', '.join(files)} to {directory}")
    if _save_config(config, result, directory / "config.yaml"):
        print(f"To train this network: lfp fit --config {directory / 'config.yaml'}")
    return 0


def _settings(file: str | None, arguments: argparse.Namespace, passed_on: list[str]) -> "FitSettings":
    import torch

    from lfp_lightning.cli.fit_settings import FitSettings
    from lfp_lightning.models import TwoLayerNet
    from lfp_lightning.runs.assembly import quiet_lightning

    words = _fit_arguments(file, arguments, passed_on)
    with quiet_lightning():
        settings = FitSettings(words, prog="lfp forecast")
        if file and isinstance(settings.model, TwoLayerNet) and not any("bias_range" in word for word in words):
            inputs = torch.cat([settings.datamodule.points(split)[0] for split in ("train", "test")])
            reach = float(inputs.flatten(1).norm(dim=1).max())
            if reach > settings.model.hparams["bias_range"]:
                bias_range = float(f"{_BIAS_MARGIN * reach:.2g}")
                print(f"The inputs reach {reach:.4g}, so bias_range is {bias_range:g}. --standardize would scale them.")
                settings = FitSettings([*words, f"--model.bias_range={bias_range}"], prog="lfp forecast")
    if settings.config.get("optimizer") or settings.config.ckpt_path:
        raise ValueError("A forecast is for SGD from the start, so it takes no --optimizer or --ckpt_path. Use --lr.")
    return settings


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
        raise ValueError(f"--{next(iter(table))} belongs to a file, which comes first: lfp forecast FILE [options].")
    if arguments.frequencies:
        words.append(f"--spectrum.frequencies={json.dumps(arguments.frequencies)}")
    return words + passed_on


def _save_config(config: dict[str, Any], result: "Forecast", path: Path) -> bool:
    """Write the settings with the forecast's own optimizer, if the model is one that takes it as arguments."""
    import yaml

    from lfp_lightning.core.files import write_text

    model = config["model"].get("init_args", {})
    descent = {"optimizer": "sgd", "lr": result.lr, "momentum": result.momentum, "nesterov": result.nesterov}
    if not result.converges or not descent.keys() <= model.keys():
        return False
    model.update(descent)
    write_text(path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    return True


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
        "its network is a wide TwoLayerNet unless you name another.",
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
    add("--max_steps", type=_count, help="how far to look (default: 10^9, or 2,000 for a classifier)")
    add("--max_points", type=_count, help="sample larger data down to this (default: 4,096)")
    add("--run_dir", type=Path, help="where to write (default: runs/forecast-DATE-TIME)")
    return parser
