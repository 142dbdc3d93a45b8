"""``lfp demo``: the synthetic preset, between the theory's forecast and its comparison with what happened."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lfp_lightning.forecast import Forecast
    from lfp_lightning.record import Record


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="lfp demo",
        description="Forecast when a wide two-layer network learns each wave of sin x + sin 5x, then train it and see. "
        "To change the experiment, use `lfp fit --preset synthetic`.",
    )
    parser.add_argument("--run_dir", help="where to write (default: runs/demo-DATE-TIME)")
    parser.add_argument(
        "--wandb", choices=["auto", "online", "offline", "disabled"], help="default: online only if you are logged in"
    )
    given = [f"--{key}={value}" for key, value in vars(parser.parse_args(argv)).items() if value is not None]
    print("A wide two-layer network learns sin x + sin 5x. Which wave comes first?\n", flush=True)

    from pytorch_lightning.callbacks import LambdaCallback

    from lfp_lightning.cli.fit import fit
    from lfp_lightning.cli.fit_settings import FitSettings
    from lfp_lightning.forecast import forecast

    settings = FitSettings(["--preset=synthetic", *given])
    expected = forecast(settings.model, settings.datamodule)
    print(f"{expected}\n")
    # Not before training starts, since a new run begins with an empty context.
    spectrum, stored = settings.config_init["spectrum"], _stored(expected)
    attach = LambdaCallback(on_train_start=lambda *_: spectrum.context.update(expected=stored))
    settings.config_init.trainer.callbacks = [attach]
    result = fit(settings, "demo")
    if result is not None:
        print(f"\n{_table(result.records['spectrum'])}")
    return 0


def _stored(expected: "Forecast") -> dict[str, object]:
    """The forecast as the report reads it."""
    import torch

    steps = torch.logspace(-0.05, 3.35, 69).long().unique()
    return {"learned": expected.steps, "steps": steps, "error": expected.errors(steps.tolist())}


def _table(spectrum: "Record") -> str:
    from lfp_lightning.report.expected import outcomes

    verdicts = {True: "agrees", False: "DISAGREES", None: ""}
    rows = [("frequency", "forecast", "measured", "")]
    rows += [(o.label, o.forecast, o.measured, verdicts[o.agrees]) for o in outcomes(spectrum)]
    table = [
        f"  {label:<11}{forecast:<16}{measured:<32}{verdict}".rstrip() for label, forecast, measured, verdict in rows
    ]
    return "\n".join([f"When the error falls to {spectrum.context['threshold']:.0%}:", *table])
