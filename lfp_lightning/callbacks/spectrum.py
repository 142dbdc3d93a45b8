"""What has the network learned? Which frequencies of the target, and which not yet."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Unpack, cast

import torch
from torch import Tensor, nn

from lfp_lightning.callbacks.comparison import by_frequency, declared_frequencies
from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.spectra.peaks import Peaks
from lfp_lightning.core.calling import overrides
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.history import peak_key
from lfp_lightning.measure.spectra.learning_times import LearningTime, learning_times, wave_errors
from lfp_lightning.measure.spectra.spectrum import BasisName, Frequencies, check_basis_name
from lfp_lightning.measure.spectra.term_errors import TermErrors
from lfp_lightning.measure.spectra.units import Unit
from lfp_lightning.observing.declaring import OBSERVE_HINT
from lfp_lightning.observing.modes import Mode
from lfp_lightning.observing.term import Term
from lfp_lightning.record import Reading, SpectrumReading, State
from lfp_lightning.watching.errors import ProbeErrors, Start, coordinates, has_coordinates, holds_tokens
from lfp_lightning.watching.options import SharedOptions
from lfp_lightning.watching.probe import Probe, Target
from lfp_lightning.watching.run_data import RunData
from lfp_lightning.watching.whole_domain import whole_domain

_MOST_SCENES = 3
# A reading keeps its scenes if its step is this many times that of the last one which did.
_SCENE_SPACING = 1.4
_NOT_LOGGED = ("rmse", "learning_rate", "variation", "explained", "error_by_batch", "loss_by_batch")
_WITHOUT_BANDS = ("total_error", "variation", "accuracy")


class FrequencySpectrum(Diagnostic):
    """The error of the network in each octave of frequency, and at the target's peaks, over training.

    A classifier's probabilities are compared with one-hot labels, and a residual that should vanish with its own start.
    Each reading holds ``band_edges`` (B + 1,), ``band_error`` (B,), ``resolved_frequency``, ``total_error`` and
    ``trend_error``; for K peaks, ``frequencies``, ``target`` and ``output`` (complex, (K, outputs)) and ``error`` (K,);
    and the Gaussian filter's ``low_error`` and ``high_error``. ``SpectrumReading`` lists the rest.

    Args:
        frequencies: Scalars or vectors, in radians per input unit. By default those that the data module declares,
            or else the target's peaks.
        basis: ``"auto"`` takes ``"walsh"`` for Boolean inputs, ``"fft"`` for grids and signals, else ``"projection"``.
        direction: The direction of the projection; by default the inputs' first principal direction.
        axes: The target's axes along which frequencies lie, such as ``1`` for (n, L, C) or ``(2, 3)`` for (n, C, H, W);
            ``()`` for the inputs. By default they are found from the target.
        threshold: The relative error at which a frequency counts as learned.
        reference: ``x -> solution``, such as a PINN's exact one. Each reading then has ``reference_error``, the
            output's relative distance from it, and the diagnosis goes by that.
        **options: The arguments of :class:`Diagnostic`.

    >>> x = (torch.arange(32.0)[:, None] + 0.5) * torch.pi / 16
    >>> only_the_slow_wave = FrequencySpectrum(forward=lambda model, x: x.sin())
    >>> only_the_slow_wave.read(nn.Identity(), (x, x.sin() + (5 * x).sin()))["error"].round(decimals=4).tolist()
    [0.0, 1.0]
    """

    kind = "spectrum"
    default_name = "spectrum"
    default_probe_size = 2048
    informs_verdict = True
    reads_sharded_models = True
    stands_down_on_errors = True
    axes: int | Sequence[int] | None = None  # for the pickles of a release that had no such argument
    reference: Target | None = None  # likewise
    _tries_remedies = False  # whether a run that does badly ends with short trials on its probe
    _keeps_the_basics = False  # whether it reads the loss where there is no spectrum, and does not stand down
    _working = ("_errors", "_like", "_peaks", "_scenes")

    def __init__(
        self,
        *,
        frequencies: Frequencies | None = None,
        basis: BasisName = "auto",
        direction: Sequence[float] | Tensor | None = None,
        axes: int | Sequence[int] | None = None,
        threshold: float = 0.1,
        reference: Target | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        super().__init__(**options)
        check_basis_name(basis)
        if not 0 < threshold < 1:
            raise UsageError(f"threshold is a relative error, between 0 and 1, not {threshold}.")
        self.frequencies, self.basis, self.direction, self.threshold = frequencies, basis, direction, threshold
        if reference is not None and not callable(reference):
            raise UsageError("reference must be a function from the network's inputs to the solution: lambda x: ...")
        self.axes, self.reference = axes, reference

    @property
    def learned(self) -> dict[str, LearningTime]:
        """For each frequency, the last step read above ``threshold`` and the first read at or below it, or None."""
        if not self.history or "unread" in self.context:
            return {}
        errors = torch.stack([wave_errors(cast(SpectrumReading, reading), self.context) for reading in self.history])
        times = learning_times([reading["step"] for reading in self.history], errors, self.threshold)
        return dict(zip(self.context["labels"], times, strict=True))

    def choose_probe(self, data: RunData) -> Probe:
        """The usual sample, or the whole of a grid or Boolean cube."""
        return self._widened(data, super().choose_probe(data))

    def _widened(self, data: RunData, sample: Probe) -> Probe:
        if self.options.probe_size or self.basis == "projection":
            return sample
        return whole_domain(data, sample, both_splits=self.options.split is None)

    def prepare(self, model: nn.Module, probe: Probe) -> None:
        context, observation = self.record.context, probe.observation
        for key in ("terms", "unread"):
            self.context.pop(key, None)
        if probe.source == "val" and observation and not observation.script.evaluates:
            context["stands_in"] = overrides(model, "validation_step")
        try:
            self._prepare_bands(model, probe)
        except NotApplicableError as error:
            if not self._keeps_the_basics or observation is None or math.isnan(observation.first_loss):
                raise
            context["unread"] = str(error)
            context["several_optimizers"] = len(self._member.loop.optimizers) > 1
            if "_errors" in vars(self) and observation.has_terms:
                context["terms"] = self._described_terms()

    def _described_terms(self) -> list[Reading]:
        reads = observation.reads if (observation := self._sight.probe.observation) else {}
        return [errors.context | {"name": name, "reads": reads.get(name)} for name, errors in self._errors.of.items()]

    def _prepare_bands(self, model: nn.Module, probe: Probe) -> None:
        if not (terms := self._sight.look(model).terms):
            if probe.observation is None:
                raise UsageError("FrequencySpectrum needs a target, and the probe has none. Pass (x, y), or target=.")
            raise NotApplicableError(f"The loss could not be read as a prediction and a target. {OBSERVE_HINT}")
        since, saved = self._member.first_step, self.saved_state or {}
        starts = {name: Start(*start) for name, start in saved.get("starts", {}).items()}
        like = self._training_errors(since) if probe.source == "val" and any(map(has_coordinates, terms)) else None
        self._errors = self._sight.errors(self.axes, since, starts, like)
        main = next(iter(self._errors.terms.values()))
        self._peaks = self._find_peaks(main, self._errors.of[main.name])
        self._describe(main)
        if probe.source == "train+val" and self.run_data is not None:
            self.record.context["training_points"] = self.run_data.count("train") or 0

    def _training_errors(self, since: int) -> ProbeErrors | None:
        """For held-out coordinates, the same terms on the training points: they fix the grid and the yardstick."""
        data, size = self.run_data, self.options.probe_size
        if data is None or not data.has("train") or data.is_stream("train"):
            return None
        if ("train", size) not in data.leading:
            sample = data.sample("train", "train", size, self.default_probe_size)
            data.leading["train", size] = self._widened(data, sample)
        return data.sight_of(data.leading["train", size]).errors(self.axes, since, {})

    def _find_peaks(self, term: Term, errors: TermErrors) -> Peaks:
        x, axes = None if term.inputs is None else coordinates(term), errors.bands.axes
        if x is None and not axes:
            raise NotApplicableError(
                "The predictions have no inputs of their own, as with whole graphs. To name a vector for each, add "
                "lfp_lightning.observe(prediction, target, inputs=vectors) to training_step."
            )
        leading = errors.bands.layout.leading
        for name, values in () if x is None or axes else (("inputs", x), ("targets", errors.reference)):
            if ((rows := values.flatten(0, leading - 1)) == rows[0]).all():
                raise (UsageError if self.context.get("probe_source") == "given" else NotApplicableError)(
                    f"The {name} are the same at all {len(rows):,} points of the probe, so there is no spectrum. "
                    "Pass a probe= in which they vary, with the rare classes in it."
                )
        frequencies = declared_frequencies(self) if self.frequencies is None else self.frequencies
        self.context["frequencies_given"] = frequencies is not None
        earlier = self.history[-1].get("frequencies") if self.history and frequencies is None else None
        earlier = earlier if earlier is not None and len(earlier) else None
        try:
            return Peaks(x, term, errors, earlier, basis=self.basis, frequencies=frequencies, direction=self.direction)
        except ValueError as error:
            chosen = self.frequencies is not None or self.direction is not None or self.basis != "auto"
            raise (UsageError if chosen else NotApplicableError)(str(error)) from error

    def _describe(self, main: Term) -> None:
        terms = self._described_terms()
        seconds = getattr(self.run_data and self.run_data.datamodule, "time_unit", None)
        if seconds and not terms[0]["axes"] and self.options.unpack is None and self.options.probe is None:
            terms[0]["unit"] = asdict(replace(self._errors.of[main.name].bands.unit, seconds=seconds))
        drawn = [(name, errors.scene) for name, errors in self._errors.of.items() if errors.scene is not None]
        self._scenes = dict(drawn[:_MOST_SCENES])
        scenes = [scene.context | {"name": name if len(terms) > 1 else ""} for name, scene in self._scenes.items()]
        self.context.update(self._peaks.context, terms=terms, axes=terms[0]["axes"], scenes=scenes)
        self.context["threshold"] = self.threshold
        if main.inputs is not None and holds_tokens(main.inputs):
            self.note(
                "Integer inputs are read as tokens, and compared one-hot. If they are quantities, make them floats."
            )
        # Where the bands see the target, that no single frequency stands out is no failure.
        if self._peaks.spectrum.labels or not self._errors.of[main.name].bands.present.any():
            for remark in self._peaks.spectrum.notes:
                self.note(remark)

    def get_state(self) -> State:
        starts = self._errors.starts if "terms" in self.context else {}
        return {"starts": {name: tuple(start) for name, start in starts.items()}}

    def measure(self, model: nn.Module, probe: Probe) -> Reading:
        look = self._sight.look(model)
        reading = self._of_terms(look.terms) if "terms" in self.context else {}
        if probe.observation is not None and math.isfinite(look.loss):
            reading |= {"loss": look.loss, "explained": probe.observation.explained}
            shares = probe.observation.shares
            for term in self.record.context.get("terms", ()):
                term["share"] = shares.get(term["name"], 0.0)
        elif not reading:
            raise FloatingPointError("the loss is NaN or infinite")
        if self.reference is not None:
            reading["reference_error"] = self._distance(model, probe, self.reference)
        if "unread" in self.context and probe.source != "val":
            reading["gradient_norm"] = _gradient_norm(model, next(self.steps(model, probe)).loss)
        if probe.source == "val" and self._member.occasion.is_last:
            reading |= self._by_batch(model)
        groups = [group for optimizer in self._member.loop.optimizers for group in optimizer.param_groups]
        if rates := [float(group["lr"]) for group in groups if group.get("lr") is not None]:
            reading["learning_rate"] = max(rates)
        return reading

    def _distance(self, model: nn.Module, probe: Probe, reference: Target) -> float:
        """The output's relative distance from the reference, which gets all the coordinates of ``net(x, t)`` as one."""
        call, terms = probe.observation and probe.observation.call, self._sight.look(model).terms
        points = terms[0].inputs if call and len(call.per_row) > 1 and terms else None
        points = points if points is not None and len(points) == len(probe.x) else probe.x
        output, solution = self.outputs(model, probe.x).cpu(), torch.as_tensor(reference(points.clone())).cpu()
        if solution.numel() != output.numel():
            raise UsageError(
                f"reference gave shape {tuple(solution.shape)} where the network gives {tuple(output.shape)}. It must "
                "give the solution for each of the network's outputs."
            )
        return float((output - solution.reshape(output.shape)).norm() / solution.float().norm())

    def _by_batch(self, model: nn.Module) -> Reading:
        """The held-out scores as training would have them, which tells a gap from running statistics that lag."""
        if not (layers := self._member.data.mode.normalising):
            return {}
        with suppress(ValueError), Mode(normalising=layers).applied(model):  # A batch of one has no statistics.
            look = self._sight.look_anew(model)
            if "terms" not in self.context:
                return {"loss_by_batch": look.loss}
            name, errors = next(iter(self._errors.of.items()))
            values = next(term for term in look.terms if term.name == name).values()[0]
            return {"loss_by_batch": look.loss, "error_by_batch": errors(values)["total_error"]}
        return {}

    def _of_terms(self, present: Sequence[Term]) -> Reading:
        errors, found = self._errors, {term.name: term for term in present}
        main, *others = terms = [found[name] for name in errors.of]
        reading = errors.reading(main, self.threshold)
        reading["term_sizes"] = torch.tensor([errors.of[term.name].size(errors.values(term)) for term in terms])
        if "unread" in self.context:
            return {key: reading[key] for key in (*_WITHOUT_BANDS, "term_sizes") if key in reading}
        reading = self._peaks(errors.values(main)) | reading
        if others:
            reading["term_band_errors"] = [errors.reading(term, self.threshold)["band_error"] for term in terms]
        if count := self.record.context.get("training_points"):
            reading["split_errors"] = errors.of[main.name].split_errors(errors.values(main), count)
        if self._scenes:
            self._thin_scenes()
            reading["scenes"] = [scene(errors.values(found[name])) for name, scene in self._scenes.items()]
        return reading

    def _thin_scenes(self) -> None:
        """The latest reading always has its scenes. It loses them to the next, unless the run has moved on enough."""
        drawn = (reading for reading in reversed(self.history) if "scenes" in reading)
        latest, before = next(drawn, None), next(drawn, None)
        if latest is not None and before is not None and latest["step"] < _SCENE_SPACING * before["step"]:
            del latest["scenes"]

    def scalars(self, reading: Reading) -> dict[str, float]:
        logged = {key: value for key, value in super().scalars(reading).items() if key not in _NOT_LOGGED}
        if "error" not in reading:
            return logged
        errors = wave_errors(cast(SpectrumReading, reading), self.context)
        logged |= by_frequency("error", self.context["labels"], errors)
        if "band_error" not in reading:  # one from a release that had no bands
            return logged
        terms = self.context["terms"]
        unit = Unit(**terms[0]["unit"])
        bands = by_frequency("band_error", unit.keys(reading["band_edges"].tolist()), reading["band_error"])
        logged |= {key: error for key, error in bands.items() if not math.isnan(error)}
        if unit.kind in ("cycles", "period"):
            logged[f"resolved_{unit.kind}"] = unit.value(reading["resolved_frequency"])
        sizes = zip(terms, reading["term_sizes"].tolist(), strict=True) if len(terms) > 1 else ()
        return logged | {peak_key("size", term["name"]): size for term, size in sizes}


def _gradient_norm(model: nn.Module, loss: Tensor | None) -> float:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if loss is None or not loss.requires_grad or not weights:
        return 0.0
    parts = torch.autograd.grad(loss, weights, torch.ones_like(loss), allow_unused=True)
    return math.hypot(*(float(part.norm()) for part in parts if part is not None))
