"""What a diagnosis is made from: the spectra of a run's training and held-out data, side by side."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lfp_lightning.diagnosis.curve import Curve
from lfp_lightning.diagnosis.outlook import Outlook, outlook
from lfp_lightning.history import Getter, as_array, column
from lfp_lightning.measure.spectra.units import Unit
from lfp_lightning.record import Record, SpectrumReading
from lfp_lightning.wording import number, percent

Spectra = Record[SpectrumReading]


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
    def unit(self) -> Unit:
        return Unit(**self.term["unit"])

    @property
    def edges(self) -> list[float]:
        return as_array(self.term["band_edges"]).tolist()

    @property
    def band_errors(self) -> np.ndarray:
        return column(self.record, lambda r: r["band_error"]).at() * (np.nan if self.of_all_terms else 1)

    @property
    def band_sizes(self) -> np.ndarray:
        return column(self.record, lambda r: r["band_size"]).at()

    @property
    def interpolation(self) -> float | None:
        """The error of plain interpolation from the training points, for a network on coordinates."""
        return self.term["interpolation_error"]

    def figure(self, step: float = math.inf, error: float | None = None) -> str:
        """The score at ``step``, or that of a total ``error``, as a user would quote it: accuracy, PSNR or error."""
        if error is None and (accuracy := self.accuracy):
            return percent(accuracy.at(step))
        error = self.error.at(step) if error is None else error
        if self.term["peak"] and error > 0:
            return f"{number(20 * math.log10(self.term['peak'] / (error * self.term['spread'])))} dB"
        return percent(error)

    def said(self, step: float = math.inf) -> str:
        """The :meth:`figure` at ``step``, with what it is."""
        if self.term["constant_target"]:
            return f"a residual at {self.figure(step)} of its first size"
        kind = "an accuracy" if self.accuracy else "a PSNR" if self.term["peak"] else "an error"
        return f"{kind} of {self.figure(step)}"


@dataclass(frozen=True)
class Evidence:
    """A run's readings.

    Attributes:
        train: Those on training data, or on the only data that was read.
        held_out: Those on held-out data, where both were read.
        outlook: What the run's own forecast expects, if it has one.
    """

    train: Side
    held_out: Side | None
    outlook: Outlook | None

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


def _fixed(record: Spectra) -> Spectra:
    """Without the readings that only the clock granted, which another machine would not have taken."""
    extra = set(record.context.get("extra_steps", ()))
    return replace(record, history=[reading for reading in record.history if reading["step"] not in extra])


def gather(records: Sequence[Record]) -> Evidence | None:
    """The evidence in a run's records, or None if no spectrum among them has bands."""
    sides: dict[str, Side] = {}
    for record in records:
        for side in _sides(_fixed(record)) if record.kind == "spectrum" and record.context.get("terms") else ():
            sides.setdefault(side.source, side)
    if "train" in sides:
        return Evidence(sides["train"], sides.get("val"), outlook(records))
    return Evidence(next(iter(sides.values())), None, outlook(records)) if sides else None
