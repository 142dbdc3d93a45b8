"""What a diagnosis is made from: the spectra of a run's training and held-out data, side by side."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lfp_lightning.contexts import Outlook
from lfp_lightning.diagnosis.case import UNLEARNED, Case
from lfp_lightning.diagnosis.curve import Curve, Spectra, curve_of
from lfp_lightning.forecasting.curves import Curves, log_of
from lfp_lightning.forecasting.outlook import extrapolated_outlook
from lfp_lightning.history import as_array, column
from lfp_lightning.measure.spectra.units import Unit
from lfp_lightning.wording import MEASURES, Measure, percent

_LEAST_EXPLAINED, _CLEAR_FALL = 0.5, 0.1  # shares of the loss
_RELAPSE = 2.0  # the present error over the best
_ROUNDING, _REPEATED = 1e-5, 0.9
_AS_GOOD, _BEHIND = 1.1, 2.0  # the error over a plain method's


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
        has_relapsed = self.error.now > _RELAPSE * self.error.best and loss.now <= loss.at(self.error.best_step)
        has_grown = self.error.now > max(self.error.start, 1) or (has_relapsed and self.term["constant_target"])
        parts = has_fallen and has_grown and not self.term["coordinates"]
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

    @cached_property
    def score(self) -> tuple[Measure, Curve] | None:
        """What its users quote in place of an error, if anything."""
        psnr = curve_of(self.record, lambda r: r["psnr"])
        curves = {"overlap": self.overlap, "accuracy": self.accuracy, "psnr": psnr}
        return next(((MEASURES[key], curve) for key, curve in curves.items() if curve), None)

    @property
    def reference(self) -> Curve | None:
        """The distance from the solution that the user gave."""
        return curve_of(self.record, lambda r: r["reference_error"])

    @property
    def shortfall(self) -> float:
        """The present error, where 1 is that of guessing. A classifier's is in its mistakes."""
        if overlap := self.overlap:
            return 1 - float(overlap.values[-1])
        if self.accuracy and self.term["chance_error"]:
            return (1 - float(self.accuracy.values[-1])) / self.term["chance_error"]
        return self.error.now

    def figure(self, step: float = math.inf, error: float | None = None) -> str:
        """The score at ``step``, or that of interpolation with this ``error``: an accuracy, a PSNR or an error."""
        if error is None and (score := self.score):
            return score[0](score[1].at(step))
        if error and self.score and self.score[0] is MEASURES["psnr"]:
            # An earlier release stored no PSNR of interpolation.
            from_error = 20 * math.log10(self.term["peak"] / (error * self.term["spread"]))
            return MEASURES["psnr"](self.term.get("interpolation_psnr", from_error))
        return percent(self.error.at(step) if error is None else error)

    def said(self, step: float = math.inf) -> str:
        """The :meth:`figure` at ``step``, with what it is."""
        if self.term["constant_target"]:
            return f"a residual at {self.figure(step)} of its first size"
        return self.score[0].said(self.score[1].at(step)) if self.score else f"an error of {self.figure(step)}"


@dataclass(frozen=True, kw_only=True)
class Evidence(Case):
    """A run whose errors were read.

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
    def threshold(self) -> float:
        return self.train.record.context.get("threshold", 0.1)

    @property
    def error(self) -> float:
        return self._error_of(self.held_out or self.train)

    @property
    def training_error(self) -> float:
        return self._error_of(self.train)

    def _error_of(self, side: Side) -> float:
        if self.has_diverged:
            return math.inf
        if reference := side.reference:
            return reference.now
        if not self.is_equation:
            return side.shortfall
        # An equation is as far from solved as its worst term, and on new points by as much again as its residual is.
        gap = side.error.now / (self.train.error.now or math.inf)
        main, *others = [*self.left_of_terms.values()] or [self.train.error.now]
        return max([main * gap if gap > 1 else main, *others])

    @property
    def is_equation(self) -> bool:
        """Whether the loss differentiates a network on coordinates."""
        return "output" in self.end and self.train.term["coordinates"]

    @property
    def baseline(self) -> float | None:
        """The error of the best plain method, on the same terms as :attr:`error`."""
        found = self.plain
        return None if found is None or self.is_equation or self.train.overlap else found["error"]

    @property
    def repeats_training(self) -> bool:
        """Whether the held-out inputs are nearly all among the training points, and so show nothing new."""
        return "baseline" in self.held_out_end and self.held_out_end["baseline"]["repeated"] > _REPEATED

    @property
    def good_enough(self) -> float:
        """The threshold; less where a plain method does far better, and more where it shows the rest to be noise."""
        side, plain = self.held_out or self.train, self.baseline
        if plain is None or side.reference:
            return self.threshold
        at_least = _AS_GOOD * plain if plain < UNLEARNED else self.threshold
        return max(at_least, min(self.threshold, _BEHIND * plain), self.threshold / 2)

    @property
    def movement(self) -> float:
        """The largest change of any term since the start, as a share of that."""
        loss, curves = self.loss, (self.train.error, *self.terms.values())
        return max(*(curve.movement for curve in curves), loss.movement / 2 if loss and loss.start > 0 else 0.0)

    @property
    def is_annealed(self) -> bool:
        """Whether a schedule has taken the learning rate down to a small part of its highest."""
        return bool(self.rates and self.rates.values[-1] < self.rates.peak / 10)

    @cached_property
    def left_of_terms(self) -> dict[str, float]:
        """Each term's residual over its yardstick, by name.

        In an equation that is the size of what should cancel in the term, or for a condition the solution's spread.
        Otherwise, and in the records of earlier releases, it is the term's own largest size.
        """
        terms = {name: curve for name, curve in self.terms.items() if curve.peak > _ROUNDING}
        if not self.is_equation:
            return {name: curve.now / curve.peak for name, curve in terms.items()}
        scales, left = self.end["loss"]["scales"] if "loss" in self.end else {}, {}
        for at, term in enumerate(self.record.context["terms"]):
            if curve := terms.get(name := term["name"]):
                size = max(scales.get(name, 0), term["spread"], self.end["output"][1] if at else 0)
                left[name] = min(curve.now / (size or curve.peak), 1.0)
        return left

    @property
    def terms(self) -> dict[str, Curve]:
        """Each term's root mean square residual, by name, the main one first."""
        sizes = column(self.train.record, lambda r: r["term_sizes"])
        terms = self.train.record.context["terms"]
        return {term["name"]: Curve(sizes.steps, sizes.values[:, i]) for i, term in enumerate(terms) if sizes}

    def scores(self) -> str:
        """Such as "a PSNR of 31 dB on the training data and 11 dB held out"."""
        if reference := (self.held_out or self.train).reference:
            return f"an error of {percent(reference.values[-1])} against the reference"
        if self.held_out is None:
            where = {"train": " on the training data", "val": " held out"}.get(self.train.source, "")
            return f"{self.train.said()}{where}{self.in_units()}"
        return f"{self.train.said()} on the training data and {self.held_out.figure()} held out{self.in_units()}"

    def in_units(self) -> str:
        """Such as " (an RMSE of 0.27)": the last relative error in the target's own unit, as the forecast gives it."""
        record = self.held_out_record if self.held_out else self.record
        if record is None or self.train.score or self.train.of_all_terms:
            return ""
        measure = MEASURES["residual" if self.train.term["constant_target"] else "rmse"]
        size = curve_of(record, lambda r: r["rmse"])
        return f" ({measure.said(size.values[-1])})" if size else ""
