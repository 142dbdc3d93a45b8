"""What a diagnosis is made from: the spectra of a run's training and held-out data, side by side."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lfp_lightning.contexts import Outlook
from lfp_lightning.diagnosis.curve import Curve
from lfp_lightning.forecasting.curves import Curves, log_of
from lfp_lightning.forecasting.outlook import extrapolated_outlook
from lfp_lightning.history import Getter, as_array, column
from lfp_lightning.measure.spectra.units import Unit
from lfp_lightning.record import Record, SpectrumReading
from lfp_lightning.wording import number, percent

Spectra = Record[SpectrumReading]
_LEAST_EXPLAINED, _CLEAR_FALL = 0.5, 0.1  # shares of the loss


def curve_of(record: Spectra, get: Getter[SpectrumReading]) -> Curve | None:
    """The finite values that ``get`` finds in the readings, if there are any."""
    found = column(record, get)
    if not found or not (finite := np.isfinite(found.values)).any():
        return None
    return Curve(found.steps[finite], found.values[finite])


@dataclass(frozen=True)
class Side:
    """The readings on one kind of data, ``source``, with the total ``error`` of the loss's main term."""

    record: Spectra
    error: Curve
    source: str
    accuracy: Curve | None = None
    of_all_terms: bool = False  # whether `error` pools the terms, so that the main one's bands do not explain it

    @property
    def term(self) -> dict[str, Any]:
        return self.record.context["terms"][0]

    @property
    def overlap(self) -> Curve | None:
        """What is quoted of a segmentation, whose accuracy is mostly that on its background."""
        return curve_of(self.record, lambda r: r["overlap"])

    @property
    def stands_for_the_loss(self) -> bool:
        """False if the terms are the lesser part of the loss, or if the main one has grown while that fell."""
        loss, explained = curve_of(self.record, lambda r: r["loss"]), curve_of(self.record, lambda r: r["explained"])
        if loss is None or explained is None or self.source != "train":
            return True
        has_fallen = loss.now < loss.start - _CLEAR_FALL * abs(loss.start)
        parts = has_fallen and self.error.now > max(self.error.start, 1) and not self.term["coordinates"]
        return np.median(explained.values) >= _LEAST_EXPLAINED and not parts

    @property
    def unit(self) -> Unit:
        return Unit(**self.term["unit"])

    @property
    def edges(self) -> list[float]:
        return as_array(self.term["band_edges"]).tolist()

    @property
    def band_errors(self) -> np.ndarray:
        return column(self.record, lambda r: r["band_error"]).at() * self.explains

    @property
    def explains(self) -> float:
        """1 where the bands explain the error, and otherwise NaN."""
        return np.nan if self.of_all_terms else 1.0

    @property
    def band_sizes(self) -> np.ndarray:
        return column(self.record, lambda r: r["band_size"]).at()

    @property
    def interpolation(self) -> float | None:
        """The error of plain interpolation from the training points, for a network on coordinates."""
        return self.term["interpolation_error"]

    def figure(self, step: float = math.inf, error: float | None = None) -> str:
        """The score at ``step``, or that of interpolation with this ``error``: an accuracy, a PSNR or an error."""
        if error is None and (accuracy := self.overlap or self.accuracy):
            return percent(accuracy.at(step))
        if error is None and (psnr := curve_of(self.record, lambda r: r["psnr"])):
            return f"{number(psnr.at(step))} dB"
        if error and self.term["peak"]:  # An earlier release stored no PSNR of interpolation.
            from_error = 20 * math.log10(self.term["peak"] / (error * self.term["spread"]))
            return f"{number(self.term.get('interpolation_psnr', from_error))} dB"
        return percent(self.error.at(step) if error is None else error)

    def said(self, step: float = math.inf) -> str:
        """The :meth:`figure` at ``step``, with what it is."""
        if self.term["constant_target"]:
            return f"a residual at {self.figure(step)} of its first size"
        kind = "an accuracy" if self.accuracy else "a PSNR" if self.term["peak"] else "an error"
        kind = "a Dice overlap" if self.overlap else kind
        return f"{kind} of {self.figure(step)}"


@dataclass(frozen=True)
class Evidence:
    """A run's readings.

    Attributes:
        train: Those on training data, or on the only data that was read.
        held_out: Those on held-out data, where both were read.
        forecast: The outlook of the run's own forecast, if it has one.
    """

    train: Side
    held_out: Side | None
    forecast: Outlook | None

    @cached_property
    def outlook(self) -> Outlook:
        """That of the forecast, or else of the same extrapolation that a forecast would fall back on."""
        side = self.train
        if self.forecast is not None and not side.of_all_terms:
            return self.forecast
        bands = column(side.record, lambda r: r["band_error"])
        errors = [np.append(bands.at(step) * side.explains, side.error.at(step)) for step in side.error.steps]
        errors = [row for row in errors if len(row) == len(errors[-1])]
        measured = Curves(torch.tensor(side.error.steps[-len(errors) :]), log_of(torch.tensor(np.array(errors))))
        return extrapolated_outlook(measured, torch.tensor(side.band_sizes), self.threshold)

    @property
    def step(self) -> int:
        return int(self.train.error.steps[-1])

    @property
    def threshold(self) -> float:
        return self.train.record.context.get("threshold", 0.1)

    @property
    def learning_rate(self) -> float | None:
        """The highest that was seen."""
        rates = curve_of(self.train.record, lambda r: r["learning_rate"])
        return rates.peak if rates else None

    @property
    def is_annealed(self) -> bool:
        """Whether a schedule has taken the learning rate down to a small part of its highest."""
        rates = curve_of(self.train.record, lambda r: r["learning_rate"])
        return bool(rates and rates.values[-1] < rates.peak / 10)

    @property
    def terms(self) -> dict[str, Curve]:
        """Each term's root mean square residual, by name, the main one first."""
        sizes = column(self.train.record, lambda r: r["term_sizes"])
        terms = self.train.record.context["terms"]
        return {term["name"]: Curve(sizes.steps, sizes.values[:, i]) for i, term in enumerate(terms) if sizes}

    def scores(self) -> str:
        """Such as "a PSNR of 31 dB on the training data and 11 dB held out"."""
        if self.held_out is None:
            return self.train.said() + {"train": " on the training data", "val": " held out"}.get(self.train.source, "")
        return f"{self.train.said()} on the training data and {self.held_out.figure()} held out"


def _is_homogeneous(record: Spectra) -> bool:
    """Whether an equation starts closer to being met than its conditions do, as one with no forcing does.

    Its residual must then grow before it can fall, and its start is no yardstick.
    """
    sizes = column(record, lambda r: r["term_sizes"])
    return bool(record.context["terms"][0]["constant_target"] and sizes and sizes.values[0].argmax() > 0)


def _sides(record: Spectra) -> Iterator[Side]:
    source = record.context.get("probe_source", "given")
    training = curve_of(record, lambda r: r["split_errors"][0])
    held_out = curve_of(record, lambda r: r["split_errors"][1])
    if training and held_out:
        yield from (Side(record, training, "train"), Side(record, held_out, "val"))
    elif _is_homogeneous(record) and (pooled := curve_of(record, lambda r: r["term_sizes"].norm())):
        yield Side(record, Curve(pooled.steps, pooled.values / pooled.start), source, of_all_terms=True)
    elif error := curve_of(record, lambda r: r["total_error"]):
        yield Side(record, error, source, curve_of(record, lambda r: r["accuracy"]))


def fixed(record: Spectra) -> Spectra:
    """Without the readings that only the clock granted, which another machine would not have taken."""
    extra = set(record.context.get("extra_steps", ()))
    return replace(record, history=[reading for reading in record.history if reading["step"] not in extra])


def gather(records: Sequence[Record]) -> Evidence | None:
    """The evidence in a run's records, or None if no spectrum among them has bands."""
    sides: dict[str, Side] = {}
    for record in records:
        for side in _sides(fixed(record)) if record.kind == "spectrum" and record.context.get("terms") else ():
            sides.setdefault(side.source, side)
    forecast = next((record.context["outlook"] for record in records if record.context.get("outlook")), None)
    if "train" in sides:
        return Evidence(sides["train"], sides.get("val"), forecast)
    return Evidence(next(iter(sides.values())), None, forecast) if sides else None
