"""``lfp demo``: the synthetic preset, between the theory's forecast and its comparison with what happened."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lfp_lightning.forecast import Forecast
    from lfp_lightning.record import Record

_TOLERANCE = 0.02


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

    from lfp_lightning.cli.fit import fit
    from lfp_lightning.cli.fit_settings import FitSettings
    from lfp_lightning.forecast import forecast

    settings = FitSettings(["--preset=synthetic", "--trainer.devices=1", *given])
    expected = forecast(settings.model, settings.datamodule)
    print(f"{expected}\n")
    result = fit(settings, "demo")
    if result is not None:
        print(f"\n{_comparison(expected, result.records['spectrum'])}")
    return 0


def _comparison(expected: "Forecast", spectrum: "Record") -> str:
    import torch

    from lfp_lightning.measure.spectra.learning_times import learning_times

    errors = torch.stack([reading["error"] for reading in spectrum.history])
    measured = learning_times([reading["step"] for reading in spectrum.history], errors, expected.threshold)
    rows = [("frequency", "forecast", "measured", "")]
    for label, step, (before, reached) in zip(expected.labels, expected.steps, measured, strict=True):
        forecast = "never" if step is None else f"{step:,}"
        if reached is None:
            rows.append((label, forecast, f"after {before:,}", ""))
            continue
        # A frequency is known to be learned only somewhere between two readings.
        earliest = 0 if before is None else before + 1
        agrees = step is not None and (1 - _TOLERANCE) * earliest <= step <= (1 + _TOLERANCE) * reached
        span = f"{reached:,}" if earliest == reached else f"{earliest:,} to {reached:,}"
        rows.append((label, forecast, span, "agrees" if agrees else "DISAGREES"))
    table = [f"  {label:<12}{forecast:>9}{span:>18}   {verdict}".rstrip() for label, forecast, span, verdict in rows]
    return "\n".join([f"Steps until the error falls to {expected.threshold:.0%}:", *table])
