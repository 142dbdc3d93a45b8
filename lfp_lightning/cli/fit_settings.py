"""``lfp fit``'s arguments: a preset or a resumed run's settings, then config files and overrides, by LightningCLI."""

import argparse
import inspect
import json
import re
import sys
from pathlib import Path
from typing import Any, Literal

import yaml
from jsonargparse import ArgumentError, Namespace
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

# Importing the classes is what lets --model and --data name them without a module.
import lfp_lightning.data
import lfp_lightning.models  # noqa: F401
from lfp_lightning.callbacks import Diagnostic, FrequencySpectrum, LearningForecast, LFPPrediction, LyapunovExponents
from lfp_lightning.callbacks.recommended import HeldOutSpectrum, for_a_verdict
from lfp_lightning.cli.parse_errors import constructor_errors, one_line
from lfp_lightning.cli.plugin_loading import make_plugins
from lfp_lightning.core.errors import UsageError
from lfp_lightning.runs.assembly import quiet_lightning
from lfp_lightning.runs.config_file import CONFIG_FORMAT, read_config
from lfp_lightning.runs.devices import default_devices
from lfp_lightning.runs.directory import CONFIG, find_checkpoint, run_dir_of
from lfp_lightning.runs.tracking import WandbMode

_PRESET_DIR = Path(__file__).with_name("presets")
PRESETS = tuple(sorted(path.stem for path in _PRESET_DIR.glob("*.yaml")))

_DIAGNOSTICS = {"spectrum": FrequencySpectrum, "lfp": LFPPrediction, "lyapunov": LyapunovExponents}
_FROM_DATA = ("in_features", "input_shape", "out_features", "task")
_LIMITS = ("max_epochs", "max_steps", "max_time")
_DEFAULT_EPOCHS = 20
_UNSAID = 0  # devices


class FitSettings(LightningCLI):
    """The ``model`` and ``datamodule`` that the arguments describe, and the rest of the run. Nothing is trained.

    Raises:
        UsageError: If the arguments are wrong, or the model cannot take the data.
    """

    def __init__(self, argv: list[str], *, prog: str = "lfp fit") -> None:
        # The user's own classes are found in the working directory, as under `python -m`.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        description = (
            "Train a preset or your own configuration, with the diagnostics. Later arguments override earlier."
        )
        try:
            with quiet_lightning():
                super().__init__(
                    args=argv,
                    run=False,
                    seed_everything_default=0,
                    save_config_callback=None,
                    parser_kwargs={"prog": prog, "description": description, "exit_on_error": False},
                )
        except ArgumentError as error:
            raise UsageError(f"{one_line(error).rstrip('.')}. `{prog} --help` lists the options.") from error

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--preset", type=Literal[PRESETS] | None, help="Settings to start from.")
        parser.add_argument("--run_dir", type=str | None, help="Where to write; by default runs/NAME-DATE-TIME.")
        parser.add_argument(
            "--ckpt_path", type=str | None, help="A run directory or checkpoint to resume, with that run's settings."
        )
        parser.add_argument("--wandb", type=WandbMode, default="auto", help="auto is online only if you are logged in.")
        parser.add_argument(
            "--plugins",
            type=list[dict[str, Any] | str],
            default=[],
            help="Plugins, each FILE.py, FILE.py:Class, module.Class, an installed name, or a mapping of source and "
            "arguments. --plugin SOURCE adds one.",
        )
        for key, diagnostic in _DIAGNOSTICS.items():
            parser.add_argument(
                f"--{key}",
                type=diagnostic | None,
                default={"class_path": f"lfp_lightning.callbacks.{diagnostic.__name__}"},
                help=f"{diagnostic.__name__}: --{key}.ARGUMENT sets an argument, and --{key} null turns it off.",
            )
        parser.add_argument(
            "--forecast",
            type=LearningForecast | None,
            help="On in every preset. --forecast LearningForecast turns it on, --forecast.ARGUMENT sets an argument, "
            "and --forecast null turns it off.",
        )
        parser.add_argument(
            "--held_out",
            type=bool,
            default=False,
            help="Read the spectrum on the validation data too, with the same arguments. A diagnosis needs both.",
        )
        parser.add_argument("--format_version", type=int, default=CONFIG_FORMAT, help=argparse.SUPPRESS)
        super().add_default_arguments_to_parser(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.preset, base, arguments = _starting_point(args)
        base.setdefault("trainer", {})
        limits = {key: base["trainer"].pop(key) for key in _LIMITS if key in base["trainer"]}
        base["trainer"].setdefault("devices", _UNSAID)

        # A first pass shows what the user replaces, so that a preset's width does not reach another model, and its
        # max_epochs does not cut short the user's max_steps.
        chosen = parser.parse_args(
            [f"--config={json.dumps(base)}", *(a for a in arguments if "--print_config" not in a)]
        )
        if chosen.format_version > CONFIG_FORMAT:
            raise UsageError(f"These settings are in format {chosen.format_version}. Upgrade lfp-lightning.")
        if chosen.preset is not None:
            raise UsageError(f"A config file cannot name a preset. Pass --preset {chosen.preset} before --config.")
        for key in ("model", "data"):
            if base.get(key) and (chosen[key] is None or chosen[key].class_path != base[key]["class_path"]):
                del base[key]
        if all(chosen.trainer[key] in (None, -1) for key in _LIMITS):
            base["trainer"].update(limits or {"max_epochs": _DEFAULT_EPOCHS})
        if base["trainer"]["devices"] == _UNSAID:
            base["trainer"]["devices"] = default_devices(vars(chosen.trainer))
        self.config = parser.parse_args([f"--config={json.dumps(base)}", *arguments])

    def before_instantiate_classes(self) -> None:
        if self.config.get("lr_scheduler") and not self.config.get("optimizer"):
            raise UsageError("--lr_scheduler needs --optimizer too, such as --optimizer Adam --optimizer.lr 1e-3.")
        if self.config.get("optimizer") and "spawn" in str(self.config.trainer.strategy):
            raise UsageError(
                "Spawned workers would lose --optimizer. Use --trainer.strategy ddp, or --model.optimizer."
            )

    def _add_instantiators(self) -> None:
        """Lightning's would store the parser's settings in place of the model's own hyperparameters.

        ``load_from_checkpoint_support=False`` does the same, but Lightning 2.5.1 does not have it.
        """

    @constructor_errors()
    def instantiate_classes(self) -> None:
        """Make the data first, and give the model its sizes and task."""
        settings = self.config
        data = self.parser.instantiate_classes(Namespace(data=settings.data)).data if settings.get("data") else None
        for key in _FROM_DATA:
            if key in settings.model.get("init_args", ()) and hasattr(data, key):
                value = getattr(data, key)
                settings.model.init_args[key] = list(value) if isinstance(value, tuple) else value
        self.config = settings.clone()
        self.config.data = None
        super().instantiate_classes()
        self.config, self.datamodule = settings, data

    def instantiate_trainer(self, **kwargs: object) -> Any:
        """The Trainer is made with the run directory."""

    def trainer_options(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self.config_init.trainer).items() if key != "callbacks"}

    def callbacks(self) -> list[Callback]:
        """The diagnostics, the plugins and ``trainer.callbacks``. One of the latter replaces ours of the same name."""
        listed = self.config_init.trainer.callbacks or []
        others = [*(listed if isinstance(listed, list) else [listed])]
        others += [plugin for setting in self.config.plugins for plugin in make_plugins(setting)]
        taken = {callback.name for callback in others if isinstance(callback, Diagnostic)}
        ours = [self.config_init[key] for key in (*_DIAGNOSTICS, "forecast")]
        ours.append(self._held_out_spectrum())  # last, so that the other records keep their places
        ours = [for_a_verdict(one) if isinstance(one, FrequencySpectrum) else one for one in ours]
        return [*(diagnostic for diagnostic in ours if diagnostic and diagnostic.name not in taken), *others]

    def _held_out_spectrum(self) -> Diagnostic | None:
        """None where the spectrum is off, or does not read the training data."""
        spectrum = self.config_init.spectrum
        if not self.config.held_out or type(spectrum) is not FrequencySpectrum:
            return None
        if spectrum.options.probe is not None or spectrum.options.split == "val":
            return None
        settings = self.config.spectrum.clone()
        settings.class_path = f"{HeldOutSpectrum.__module__}.{HeldOutSpectrum.__name__}"
        settings.init_args.split, settings.init_args.name = "val", None
        return self.parser.instantiate_classes(Namespace(spectrum=settings)).spectrum

    def as_dict(self) -> dict[str, Any]:
        """Every setting, as plain data that ``--config`` reads back."""
        settings = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        del settings["preset"]
        return settings


def _starting_point(argv: list[str]) -> tuple[str | None, dict[str, Any], list[str]]:
    """The preset's name, the settings beneath the user's own, and the arguments that are left for LightningCLI."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--preset", choices=PRESETS)
    parser.add_argument("--ckpt_path")
    parser.add_argument("--plugin", action="append", default=[])
    try:
        ours, arguments = parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from error
    arguments += [f"--plugins+={plugin}" for plugin in ours.plugin]

    base: dict[str, Any] = {}
    if ours.preset:
        base = read_config(_PRESET_DIR / f"{ours.preset}.yaml")
    if ours.ckpt_path:
        arguments.append(f"--ckpt_path={ours.ckpt_path}")
        earlier_run = run_dir_of(find_checkpoint(ours.ckpt_path))
        if not ours.preset and earlier_run and (earlier_run / CONFIG).is_file():
            base = {**read_config(earlier_run / CONFIG), "run_dir": None}
            # The run may have been started under a later Lightning, whose Trainer has more options.
            known = inspect.signature(Trainer).parameters
            base["trainer"] = {key: value for key, value in (base.get("trainer") or {}).items() if key in known}
    if not base and not any(re.match(r"--model|--config|-c|-h|--(.*\.)?help", argument) for argument in arguments):
        raise UsageError(f"Say what to train: --preset {'|'.join(PRESETS)}, --config FILE, or --model and --data.")
    return ours.preset, base, arguments
