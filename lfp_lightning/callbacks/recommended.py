"""``diagnostics()``: the callbacks that we recommend, in one line."""

import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from lfp_lightning import report
from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.engine.budget import Budget
from lfp_lightning.callbacks.engine.compatibility import AnyCallback, class_names
from lfp_lightning.callbacks.engine.publisher import send_report
from lfp_lightning.callbacks.forecast import LearningForecast
from lfp_lightning.callbacks.lfp import LFPPrediction
from lfp_lightning.callbacks.lyapunov import LyapunovExponents
from lfp_lightning.callbacks.spectrum import FrequencySpectrum
from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.randomness import borrowed_randomness

# Of the budget. What is left over goes on the report.
_SHARES = {"spectra": 0.45, "forecast": 0.25, "exponents": 0.05}
_MOST_FINDINGS = 3


class HeldOutSpectrum(FrequencySpectrum):
    """The spectrum on the validation data. It keeps quiet in a run that has none."""

    default_name = "held_out"

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._engine.has_held_out_data(trainer):
            super().on_train_start(trainer, pl_module)


class ClosingReport(AnyCallback):
    """At the end of ``fit``, prints the diagnosis of the Trainer's diagnostics and writes their report.

    Attributes:
        path: Where the last report was written, on rank 0.
    """

    writes_report = True  # so the diagnostics need not make one of their own for wandb

    def __init__(self, path: str | Path | None) -> None:
        self._wanted = path
        self.path: Path | None = None

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        folder = trainer.log_dir  # which every rank must ask for
        others_report = any(getattr(one, "writes_report", False) for one in callbacks if one is not self)
        records = [one.record for one in callbacks if isinstance(one, Diagnostic) and (one.history or one.failures)]
        if not trainer.is_global_zero or others_report or not records or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        try:
            with borrowed_randomness():
                run = report.Run(type(pl_module).__name__, records)
                print(f"\n{report.describe(run, most_findings=_MOST_FINDINGS)}")
                default = Path(folder or ".", f"lfp-report-{time.strftime('%Y%m%d-%H%M%S')}.html")
                self.path = report.write_report(run, self._wanted or default)
                print(f"\nReport: {self.path}")
                for logger in (logger for logger in trainer.loggers if "WandbLogger" in class_names(logger)):
                    send_report(logger, self.path)
        except Exception as error:  # The user's script has yet to save its model.
            warnings.warn(
                f"The diagnostics' report could not be made ({type(error).__name__}: {error}). The readings are in "
                "each callback's .history, and `lfp report` makes the report from any checkpoint.",
                RuntimeWarning,
                stacklevel=1,
            )


def diagnostics(
    *, budget: float | None = 0.05, lfp: bool = False, report_path: str | Path | None = None, **options: Any
) -> list[pl.Callback]:
    """The recommended callbacks, for ``Trainer(callbacks=diagnostics())``.

    They are the spectra on the training and the held-out data, the forecast, the Lyapunov exponents, and a last one
    that prints the diagnosis, a few findings and the path of a report when ``fit`` ends.

    Args:
        budget: The share of the training time that they may take, by reading less often and on fewer points. A short
            run still gets enough readings for a diagnosis, and so may exceed it. None reads twenty times a decade.
        lfp: Add :class:`LFPPrediction`, whose twin works on every step and so lies outside the budget.
        report_path: The HTML file to write. By default a new one in the Trainer's ``log_dir``.
        **options: ``unpack``, ``forward``, ``target``, ``probe_size`` or ``strict``, as in :class:`Diagnostic`.

    Returns:
        A list of new callbacks, to which your own can be added.

    >>> [getattr(callback, "name", None) for callback in diagnostics()]
    ['spectrum', 'held_out', 'forecast', 'lyapunov', None]
    """
    if unknown := options.keys() - {"unpack", "forward", "target", "probe_size", "strict"}:
        raise UsageError(f"diagnostics() does not take {min(unknown)}=. Build the callback that needs it yourself.")
    whole = Budget(budget).share
    shares = {name: whole and whole * share for name, share in _SHARES.items()}
    spectra = [FrequencySpectrum(schedule="log", **options), HeldOutSpectrum(schedule="log", split="val", **options)]
    shared = Budget(shares["spectra"])
    for spectrum in spectra:
        spectrum.options = replace(spectrum.options, budget=shared)
    own_probe = {key: value for key, value in options.items() if key != "probe_size"}  # Exponents need few points.
    return [
        *spectra,
        LearningForecast(budget=shares["forecast"], **options),
        LyapunovExponents(schedule="log", budget=shares["exponents"], **own_probe),
        *([LFPPrediction(schedule="log", budget=whole, **options)] if lfp else []),
        ClosingReport(report_path),
    ]
