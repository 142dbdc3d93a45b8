"""``diagnostics()``: the callbacks that we recommend, in one line."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.forecast import LearningForecast
from lfp_lightning.callbacks.lfp import LFPPrediction
from lfp_lightning.callbacks.lightning.attachment import Attachment
from lfp_lightning.callbacks.lightning.compatibility import PicklableCallback, callbacks_of
from lfp_lightning.callbacks.lyapunov import LyapunovExponents
from lfp_lightning.callbacks.spectrum import FrequencySpectrum
from lfp_lightning.core.errors import UsageError
from lfp_lightning.watching.closing import Closing, new_report_path
from lfp_lightning.watching.schedule import GRID_STEPS


class HeldOutSpectrum(FrequencySpectrum):
    """The spectrum on the validation data. It keeps quiet in a run that has none."""

    default_name = "held_out"

    def _has_work(self, attachment: Attachment) -> bool:
        return attachment.loop.ranks.agreed(attachment.watch.reader.data_for(self.options).has("val"))


class ClosingReport(PicklableCallback):
    """Has the Trainer's diagnostics end by printing their verdict and writing their report, also after Ctrl-C.

    Args:
        path: The HTML file to write. By default a new one in the Trainer's ``log_dir``.

    Attributes:
        path: Where the last report was written, on rank 0.
    """

    writes_report = True
    _was_asked = False

    def __init__(self, path: str | Path | None = None) -> None:
        self._wanted = path
        self.path: Path | None = None

    def closing_in(self, trainer: pl.Trainer) -> Closing:
        """How the Trainer's present run is to end. Every rank must ask."""
        folder, self._was_asked = trainer.log_dir, True
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return Closing()
        return Closing(Path(self._wanted or new_report_path(folder)), on_written=partial(setattr, self, "path"))

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._was_asked = False

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """A resumed run that had no step left was not watched, but its checkpoint has the records."""
        if not self._was_asked and (closing := self.closing_in(trainer)) and trainer.is_global_zero:
            records = [one.record for one in callbacks_of(trainer) if isinstance(one, Diagnostic)]
            closing.conclude(type(pl_module).__name__, records, ())


def for_a_verdict(spectrum: FrequencySpectrum) -> FrequencySpectrum:
    """The spectrum, set to read the loss where it finds no terms, and to end a bad run with trials of remedies."""
    spectrum._keeps_the_basics = spectrum._tries_remedies = True
    return spectrum


def _without(key: str, options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != key}


def recommended(budget: float | None, options: Mapping[str, Any], *, lfp: bool = False) -> list[Diagnostic]:
    """The diagnostics of :func:`diagnostics` and of ``watch``, all on one schedule."""
    if unknown := options.keys() - {"unpack", "forward", "target", "probe", "probe_size", "strict", "reference"}:
        raise UsageError(f"diagnostics() does not take {min(unknown)}=. Build the callback that needs it yourself.")
    reference, options = options.get("reference"), _without("reference", options)
    forecast = LearningForecast(budget=budget, **options)
    forecast._measured_steps = GRID_STEPS
    shared: dict[str, Any] = {"schedule": GRID_STEPS, "budget": budget, **options}
    return [
        for_a_verdict(FrequencySpectrum(reference=reference, **shared)),
        for_a_verdict(HeldOutSpectrum(split="val", reference=reference, **_without("probe", shared))),
        forecast,
        LyapunovExponents(**_without("probe_size", shared)),  # They need few points.
        *([LFPPrediction(**shared)] if lfp else []),
    ]


def diagnostics(
    *, budget: float | None = 0.05, lfp: bool = False, report_path: str | Path | None = None, **options: Any
) -> list[pl.Callback]:
    """The recommended callbacks, for ``Trainer(callbacks=diagnostics())``.

    They are the spectra on the training and the held-out data, the forecast, the Lyapunov exponents, and a last one
    that prints the diagnosis, a few findings and the path of a report when ``fit`` ends, or ``validate``
    on a model that they have not watched.

    Args:
        budget: The share of the training time that they may take, by reading less often and on fewer points. A short
            run still gets enough readings for a diagnosis, and so may exceed it. None reads twenty times a decade.
        lfp: Add :class:`LFPPrediction`, whose twin works on every step and so lies outside the budget.
        report_path: The HTML file to write. By default a new one in the Trainer's ``log_dir``.
        **options: ``unpack``, ``forward``, ``target``, ``probe``, ``probe_size`` or ``strict``, as in
            :class:`Diagnostic`; or ``reference``, a known solution, as in :class:`FrequencySpectrum`. With a ``probe``,
            the held-out spectrum still reads the validation data.

    Returns:
        A list of new callbacks, to which your own can be added.

    >>> [getattr(callback, "name", None) for callback in diagnostics()]
    ['spectrum', 'held_out', 'forecast', 'lyapunov', None]
    """
    return [*recommended(budget, options, lfp=lfp), ClosingReport(report_path)]
